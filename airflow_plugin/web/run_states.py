"""What Airflow's database says of a DAG's runs. The store alone cannot tell that a task was cleared or never ran."""

import datetime
from collections.abc import Collection
from typing import NamedTuple

from airflow.models import DagRun, TaskInstance
from airflow.utils.session import create_session
from sqlalchemy import or_, select

GATE_OPERATOR = "QualityGateOperator"


class TaskState(NamedTuple):
    task_id: str
    map_index: int
    state: str | None
    try_number: int
    operator: str | None


class FailedRun(NamedTuple):
    run_id: str
    date: str


class RunStates:
    def __init__(self, dag_id: str) -> None:
        self._dag_id = dag_id

    def tasks(self, run_id: str) -> list[TaskState]:
        """Return the run's tasks. There are none if Airflow does not know the run."""
        columns = [getattr(TaskInstance, name) for name in TaskState._fields]
        query = select(*columns).where(TaskInstance.dag_id == self._dag_id, TaskInstance.run_id == run_id)
        with create_session(scoped=False) as session:
            return [TaskState(*row) for row in session.execute(query.order_by(*columns[:2]))]

    def date(self, run_id: str) -> str | None:
        query = select(DagRun.logical_date, DagRun.run_after)
        with create_session(scoped=False) as session:
            row = session.execute(query.where(DagRun.dag_id == self._dag_id, DagRun.run_id == run_id)).first()
        return _date_in_utc(*row) if row else None

    def gates_that_have_not_passed(self, task_ids: Collection[str]) -> set[tuple[str, str, int]]:
        """Return the run, the id and the map index of each such task, whether it failed or was cleared."""
        query = select(TaskInstance.run_id, TaskInstance.task_id, TaskInstance.map_index).where(
            TaskInstance.dag_id == self._dag_id,
            or_(TaskInstance.task_id.in_(task_ids), TaskInstance.operator == GATE_OPERATOR),
            TaskInstance.state.is_distinct_from("success"),
        )
        with create_session(scoped=False) as session:
            return {(run_id, task_id, map_index) for run_id, task_id, map_index in session.execute(query)}

    def failed_runs(self, limit: int) -> list[FailedRun]:
        """Return the latest runs that failed, newest first, each with its date in UTC."""
        query = select(DagRun.run_id, DagRun.logical_date, DagRun.run_after)
        query = query.where(DagRun.dag_id == self._dag_id, DagRun.state == "failed")
        with create_session(scoped=False) as session:
            rows = session.execute(query.order_by(DagRun.run_after.desc()).limit(limit)).all()
        return [FailedRun(run_id, _date_in_utc(logical_date, run_after)) for run_id, logical_date, run_after in rows]


def _date_in_utc(logical_date: datetime.datetime | None, run_after: datetime.datetime) -> str:
    return str((logical_date or run_after).astimezone(datetime.UTC).date())
