"""What Airflow's database says of DAGs and their runs. The store cannot tell that a task was cleared or never ran."""

import datetime
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from airflow.models import DagModel, DagRun, TaskInstance
from airflow.utils.session import create_session
from sqlalchemy import and_, func, or_, select

from airflow_plugin.core.base.values import Json
from airflow_plugin.web.site import GATE_OPERATOR, RunState, TaskState

_RUN_COLUMNS = DagRun.run_id, DagRun.state, DagRun.logical_date, DagRun.run_after


def _rows(query: Any) -> list[Any]:
    with create_session(scoped=False) as session:
        return list(session.execute(query))


def _run_state(
    run_id: str, state: str, logical_date: datetime.datetime | None, run_after: datetime.datetime
) -> RunState:
    return RunState(run_id, state, str((logical_date or run_after).astimezone(datetime.UTC).date()), run_after)


class RunStates:
    def __init__(self, dag_id: str) -> None:
        self._dag_id = dag_id

    def tasks(self, run_id: str) -> list[TaskState]:
        columns = [*(getattr(TaskInstance, name) for name in TaskState._fields[:-1]), TaskInstance._rendered_map_index]
        query = select(*columns).where(TaskInstance.dag_id == self._dag_id, TaskInstance.run_id == run_id)
        return [TaskState(*row) for row in _rows(query.order_by(*columns[:2]))]

    def run(self, run_id: str) -> RunState | None:
        rows = _rows(select(*_RUN_COLUMNS).where(DagRun.dag_id == self._dag_id, DagRun.run_id == run_id))
        return _run_state(*rows[0]) if rows else None

    def gates_that_have_not_passed(self, task_ids: Collection[str]) -> set[tuple[str, str, int]]:
        return gates_that_have_not_passed([self._dag_id], task_ids)[self._dag_id]

    def failed_runs(self, limit: int) -> dict[RunState, list[str | None]]:
        query = select(*_RUN_COLUMNS).where(DagRun.dag_id == self._dag_id, DagRun.state == "failed")
        runs = {row[0]: _run_state(*row) for row in _rows(query.order_by(DagRun.run_after.desc()).limit(limit))}
        operators: dict[RunState, list[str | None]] = {run: [] for run in runs.values()}
        failed = select(TaskInstance.run_id, TaskInstance.operator).where(
            TaskInstance.dag_id == self._dag_id, TaskInstance.run_id.in_(runs), TaskInstance.state == "failed"
        )
        for run_id, operator in _rows(failed):
            operators[runs[run_id]].append(operator)
        return operators


def gates_that_have_not_passed(
    dag_ids: Collection[str], task_ids: Collection[str], run_ids: Collection[str] | None = None
) -> dict[str, set[tuple[str, str, int]]]:
    """Return, by DAG, the run, the id and the map index of each such task, whether it failed or was cleared."""
    query = select(TaskInstance.dag_id, TaskInstance.run_id, TaskInstance.task_id, TaskInstance.map_index).where(
        TaskInstance.dag_id.in_(dag_ids),
        or_(TaskInstance.task_id.in_(task_ids), TaskInstance.operator == GATE_OPERATOR),
        TaskInstance.state.is_distinct_from("success"),
    )
    found = defaultdict(set)
    for dag_id, *task in _rows(query if run_ids is None else query.where(TaskInstance.run_id.in_(run_ids))):
        found[dag_id].add(tuple(task))
    return found


class DagState(NamedTuple):
    is_paused: bool
    is_gone: bool
    """Its file was removed, or has an error."""
    due_at: datetime.datetime | None
    """When its next run should be made, if it has a schedule."""
    latest_run: RunState | None


def dag_states(dag_ids: Collection[str]) -> dict[str, DagState]:
    latest = select(DagRun.dag_id, func.max(DagRun.run_after).label("run_after")).where(DagRun.dag_id.in_(dag_ids))
    newest = latest.group_by(DagRun.dag_id).subquery()
    is_newest = and_(DagRun.dag_id == newest.c.dag_id, DagRun.run_after == newest.c.run_after)
    runs = {
        dag_id: _run_state(*run) for dag_id, *run in _rows(select(DagRun.dag_id, *_RUN_COLUMNS).join(newest, is_newest))
    }
    columns = DagModel.dag_id, DagModel.is_paused, DagModel.is_stale, DagModel.next_dagrun_create_after
    return {
        dag_id: DagState(is_paused, is_stale, due_at, runs.get(dag_id))
        for dag_id, is_paused, is_stale, due_at in _rows(select(*columns).where(DagModel.dag_id.in_(dag_ids)))
    }


def announce(asset_name: str, extra: Json) -> None:
    """Wake the DAGs that wait for the asset, as a task that publishes does."""
    from airflow.assets.manager import asset_manager
    from airflow.models.asset import AssetModel

    with create_session(scoped=False) as session:
        if asset := session.scalars(select(AssetModel).where(AssetModel.name == asset_name)).first():
            asset_manager.register_asset_change(asset=asset, extra=extra, session=session)
