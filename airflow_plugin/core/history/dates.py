"""Which dates a night can have."""

import datetime

from airflow_plugin.core.execution.invocation import today_in_utc
from airflow_plugin.core.wording.errors import InputError


def is_in_the_future(date: str) -> bool:
    """Tell whether no place on earth has reached the date. East of Greenwich it can be tomorrow already."""
    return date > str(today_in_utc() + datetime.timedelta(days=1))


def refuse_future_date(subject: str, date: str) -> None:
    if is_in_the_future(date):
        raise InputError(f"{subject} is {date}, which is in the future; gate with the date of the night itself")
