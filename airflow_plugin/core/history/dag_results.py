"""Which result each task of a DAG's runs had, and which pipelines the DAG has gated. The web pages read both."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote

from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.history import AirflowTaskResult, Night
from airflow_plugin.core.execution.invocation import AirflowRun, Result
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.store.locations import Location, read_each
from airflow_plugin.core.store.store import Store


def _path_step(name: str) -> str:
    """Turn any text, such as a run's id, into one harmless and unique step of a path."""
    return f"{quote(name, safe='').replace('%', '_').replace('.', '_')[:80]}-{digest_json(name)[:16]}"


_PATH_STEP = r"[\w~-]*-[0-9a-f]{16}"


def results_by_run(store: Store) -> Iterator[list[Location]]:
    """Yield the files of each run of each DAG. Users keep their own DAGs in folders of that name too."""

    def own_children(folder: Location, pattern: str = _PATH_STEP) -> list[Location]:
        return [folder / name for name in folder.children() if re.fullmatch(pattern, name)]

    for dag in own_children(store.root / "dags"):
        for run in own_children(dag / "runs"):
            yield own_children(run, rf"{_PATH_STEP}\.-?\d+\.json")


def dags_with_results(store: Store, dag_ids: Collection[str]) -> list[str]:
    present = set((store.root / "dags").children())
    return sorted(dag_id for dag_id in dag_ids if _path_step(dag_id) in present)


class TaskTry(NamedTuple):
    run_id: str
    task_id: str
    map_index: int
    try_number: int


class DagResults:
    def __init__(self, store: Store, dag_id: str) -> None:
        self._folder = store.root / "dags" / _path_step(dag_id)

    def _file(self, run_id: str, task_id: str, map_index: int) -> Location:
        return self._folder / "runs" / _path_step(run_id) / f"{_path_step(task_id)}.{map_index}.json"

    def add(
        self,
        attempt: TaskTry,
        command: str,
        result: Result,
        error: str | None = None,
        from_the_run: Mapping[str, str] = {},
    ) -> None:
        run_id, task_id, map_index, try_number = attempt
        document = AirflowTaskResult(
            task_id=task_id,
            map_index=map_index,
            try_number=try_number,
            error=error,
            **dict(result.as_use(command)) | {"from_the_run": from_the_run},
            reused=result.reused,
            summary=result.summary,
        )
        self._file(run_id, task_id, map_index).write(document.to_bytes())

    def forget(self, attempt: TaskTry) -> None:
        """Remove a task's result, since a task that runs again must not show that of its last try."""
        self._file(attempt.run_id, attempt.task_id, attempt.map_index).remove()

    def task(self, run_id: str, task_id: str, map_index: int) -> AirflowTaskResult | None:
        return _read(self._file(run_id, task_id, map_index))

    def run(self, run_id: str) -> list[AirflowTaskResult]:
        folder = self._folder / "runs" / _path_step(run_id)
        return list(filter(None, read_each(_read, [folder / name for name in folder.children()], folder)))

    def add_pipeline(self, pipeline: str) -> None:
        (self._folder / "pipelines" / pipeline).write(b"")

    def pipelines(self) -> list[str]:
        return (self._folder / "pipelines").children()


def begin_night_again(store: Store, run: AirflowRun, gate_ids: Collection[str]) -> None:
    """Take back the passes that these gates gave on the run's date, since the given task is on the way to them."""

    def is_ours(night: Night) -> bool:
        if night.dag_id != run.dag_id or night.task is None:
            return night.dag_id == run.dag_id
        gate_id, map_index = night.task
        if map_index == -1:
            return gate_id in gate_ids
        # Another run may map the gate over other pipelines, and would then never give this one a verdict.
        return gate_id in gate_ids and night.run_id == run.run_id and run.map_index in (-1, map_index)

    for pipeline in DagResults(store, str(run.dag_id)).pipelines():
        History(store, pipeline).begin_again(str(run.date), run.run_id, is_ours)


def _read(location: Location) -> AirflowTaskResult | None:
    content = location.read()
    return None if content is None else AirflowTaskResult.parse(content, location)
