"""What all pages of one DAG share: its results in the store, its states in Airflow, and their addresses."""

import datetime
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol
from urllib.parse import quote, urlencode

from airflow_plugin.core.documents.history import Night
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.history.states import NightState, states_of
from airflow_plugin.core.store.store import Store
from airflow_plugin.web.frame import NoSuchPageError, PageLink

GATE_OPERATOR = "QualityGateOperator"
REPORTING_OPERATORS = (GATE_OPERATOR, "CompareVerdictsOperator")


class TaskState(NamedTuple):
    task_id: str
    map_index: int
    state: str | None
    try_number: int
    operator: str | None
    map_name: str | None = None


class RunState(NamedTuple):
    run_id: str
    state: str
    date: str
    """In UTC."""
    run_after: datetime.datetime


class AirflowStates(Protocol):
    def tasks(self, run_id: str) -> list[TaskState]:
        """There are none if Airflow does not know the run."""

    def run(self, run_id: str) -> RunState | None: ...

    def gates_that_have_not_passed(self, task_ids: Collection[str]) -> set[tuple[str, str, int]]: ...

    def failed_runs(self, limit: int) -> dict[RunState, list[str | None]]:
        """Return the latest, newest first, each with the operators of its failed tasks."""


def among_the_cleared(gates: Collection[tuple[str, str, int]]) -> Callable[[Night], bool]:
    runs = {run_id for run_id, *_ in gates}
    return lambda night: (night.run_id, *night.task) in gates if night.task else night.run_id in runs


class DagSite:
    def __init__(self, store: Store, dag_id: str, web_root: str, airflow: AirflowStates | None = None) -> None:
        self.store, self.dag_id, self.airflow, self._web_root = store, dag_id, airflow, web_root
        self.results = DagResults(store, dag_id)
        self._root = f"{web_root}/dags/{quote(dag_id, safe='')}"
        self._in_airflow = f"{web_root.removesuffix('/quantgate')}/dags/{quote(dag_id, safe='')}"

    def ledger(self, pipeline: str) -> Ledger:
        if pipeline not in self.results.pipelines():
            raise NoSuchPageError("No such pipeline", "This DAG has no pipeline of that name.")
        return Ledger(self.store, pipeline)

    def is_ours(self, night: Night) -> bool:
        """Two DAGs can share a pipeline, and the reader may be allowed to see only this one."""
        return night.dag_id == self.dag_id

    def states_of(self, pipeline: str, nights: Sequence[Night]) -> list[NightState]:
        gate_ids = {night.task[0] for night in nights if night.task}
        cleared = self.airflow.gates_that_have_not_passed(gate_ids) if self.airflow and nights else set()
        return states_of(nights, Ledger(self.store, pipeline), among_the_cleared(cleared))

    def links(self, run_id: str | None = None) -> list[PageLink]:
        links = [PageLink(f"DAG {self.dag_id}", self._in_airflow, is_airflows=True)]
        if run_id:
            links.append(
                PageLink(f"Run {run_id}", f"{self._in_airflow}/runs/{quote(run_id, safe='')}", is_airflows=True)
            )
            links.append(PageLink("The run's report", f"{self.run_link(run_id)}/report"))
        return [
            *links,
            PageLink("Trend", f"{self._root}/trend"),
            PageLink("All pipelines", f"{self._web_root}/pipelines"),
        ]

    def trend_link(self, pipeline: str, page: int = 1) -> str:
        return f"{self._root}/trend?{urlencode({'pipeline': pipeline, 'page': page})}"

    def versions_link(self, pipeline: str) -> str:
        return f"{self._root}/pipelines/{pipeline}"

    def night_link(self, night: Night) -> str:
        return f"{self._root}/nights/{night.pipeline}/{night.date}"

    def run_link(self, run_id: str) -> str:
        return f"{self._root}/runs/{quote(run_id, safe='')}"

    def task_link(self, run_id: str, task_id: str, map_index: int) -> str:
        return f"{self.run_link(run_id)}/tasks/{quote(task_id, safe='')}/{map_index}"

    def log_link(self, run_id: str, task_id: str, map_index: int) -> str:
        task = f"{self._in_airflow}/runs/{quote(run_id, safe='')}/tasks/{quote(task_id, safe='')}"
        return task if map_index < 0 else f"{task}/mapped/{map_index}"
