"""A pipeline's history: one small, immutable file for each run of its gate.

Such a file is a `Night`. A date has several if the gate ran several times, and then the last one counts.
"""

import datetime
import functools
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.documents.history import UNFINISHED, Night
from airflow_plugin.core.execution.invocation import today_in_utc
from airflow_plugin.core.options.spec import NAME_PATTERN
from airflow_plugin.core.store.artifact import new_attempt_name
from airflow_plugin.core.store.locations import Location, read_each
from airflow_plugin.core.store.store import Store

_FILE_NAME = re.compile(r"(?P<date>\d{4}-\d\d-\d\d)_[0-9T]+-[0-9a-f]+_(?P<outcome>accepted|rejected|unfinished)\.json")
"""DATE_ATTEMPT_OUTCOME.json, where the attempt starts with the time, so that names sort in the order of the runs."""
_CACHED_NIGHTS = 20_000


def pipeline_folder(base: Location, pipeline: str) -> Location:
    """Return the pipeline's folder under `base`, refusing a name that could lead elsewhere."""
    if not re.fullmatch(NAME_PATTERN, pipeline):
        raise InputError(f'pipeline is "{pipeline}", but it may hold only letters, digits, "_", "." and "-"')
    return base / pipeline


def list_pipelines(store: Store) -> list[str]:
    return (store.root / "history").children()


@functools.lru_cache(maxsize=_CACHED_NIGHTS)
def _read_night(location: Location) -> Night | None:
    """Return None for a file that was removed after it was listed."""
    content = location.read()
    return None if content is None else Night.parse(content, location)


class _NightFile(NamedTuple):
    name: str
    date: str
    outcome: str


class History:
    """Adds and finds one pipeline's nights. A file's name holds its date and outcome, so few need reading."""

    def __init__(self, store: Store, pipeline: str) -> None:
        self._folder = pipeline_folder(store.root / "history", pipeline)

    def add(self, night: Night) -> None:
        outcome = "accepted" if night.accepted else UNFINISHED if night.verdict == UNFINISHED else "rejected"
        (self._folder / f"{night.date}_{new_attempt_name()}_{outcome}.json").write(night.to_bytes())

    def begin_again(self, date: str, run_id: str | None, is_ours: Callable[[Night], bool]) -> None:
        """Take back that date's pass until the run gives its own verdict. A run that dies could not do so later."""
        last = [file for file in self._files() if file.date == date][-1:]
        for night in self._read([file for file in last if file.outcome == "accepted"]):
            if is_ours(night):
                self.add(night.begun_again(run_id))

    def last_good(self, last_date: str, could_ship: Callable[[Night], bool]) -> Night | None:
        """Return the latest accepted verdict of that date or an earlier one whose model could be promoted."""
        files = [file for file in reversed(self._files()) if file.outcome == "accepted" and file.date <= last_date]
        nights = (_read_night(self._folder / file.name) for file in files)
        return next((night for night in nights if night and could_ship(night)), None)

    def runs_on(self, date: str) -> list[Night]:
        """Return every run of that date, oldest first."""
        return self.runs_on_dates({date})

    def runs_on_dates(self, dates: Collection[str]) -> list[Night]:
        return self._read([file for file in self._files() if file.date in dates])

    def latest_runs(self, count: int, is_wanted: Callable[[Night], bool]) -> tuple[list[Night], bool]:
        """Return the wanted runs of at least the last `count` dates that have one, and whether those are all.

        Only as many are read as that needs. A count of 0 asks for all.
        """
        files = self._files()
        dates = sorted({file.date for file in files})
        while dates and is_in_the_future(dates[-1]):
            dates.pop()
        span = count or len(dates)
        while True:
            chosen = set(dates[-span:])
            runs = list(filter(is_wanted, self._read([file for file in files if file.date in chosen])))
            if len({night.date for night in runs}) >= count or span >= len(dates):
                return runs, span >= len(dates)
            span *= 4

    def nights(self, *, every_run: bool = False) -> list[Night]:
        """Return the nights, oldest first. Without `every_run`, only the last run of each date counts."""
        files = self._files()
        if not every_run:
            last_file_by_date = {file.date: file for file in files}
            files = list(last_file_by_date.values())
        return self._read(files)

    def _files(self) -> list[_NightFile]:
        files = []
        for name in self._folder.children():
            if match := _FILE_NAME.fullmatch(name):
                files.append(_NightFile(name=name, date=match["date"], outcome=match["outcome"]))
        last_by_date = {file.date: file for file in files}  # A later verdict has finished what an earlier file began.
        return [file for file in files if file.outcome != UNFINISHED or file is last_by_date[file.date]]

    def _read(self, files: list[_NightFile]) -> list[Night]:
        nights = read_each(_read_night, [self._folder / file.name for file in files], self._folder)
        return [night for night in nights if night is not None]


def is_in_the_future(date: str) -> bool:
    """Tell whether no place on earth has reached the date. East of Greenwich it can be tomorrow already."""
    return date > str(today_in_utc() + datetime.timedelta(days=1))


def refuse_future_date(subject: str, date: str) -> None:
    if is_in_the_future(date):
        raise InputError(f"{subject} is {date}, which is in the future; gate with the date of the night itself")


def known_history(store: Store, pipeline: str) -> History:
    pipelines = list_pipelines(store)
    if pipeline not in pipelines:
        raise InputError(f'the store {store.root} has no pipeline "{pipeline}"; it has {quoted(pipelines)}')
    return History(store, pipeline)
