"""Which result each task of a DAG's runs had, and which pipelines the DAG has gated. The web pages read both."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.airflow_task import AirflowTaskResult
from airflow_plugin.core.documents.digest import digest_json
from airflow_plugin.core.execution.invocation import Result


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

    def add(self, attempt: TaskTry, command: str, result: Result, error: str | None = None) -> None:
        run_id, task_id, map_index, try_number = attempt
        document = AirflowTaskResult(
            task_id=task_id,
            map_index=map_index,
            try_number=try_number,
            error=error,
            command=command,
            artifact=result.artifact.path_in_store if result.artifact else None,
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
        return list(filter(None, (_read(folder / name) for name in folder.children())))

    def add_pipeline(self, pipeline: str) -> None:
        (self._folder / "pipelines" / pipeline).write(b"")

    def pipelines(self) -> list[str]:
        return (self._folder / "pipelines").children()


def _read(location: Location) -> AirflowTaskResult | None:
    content = location.read()
    return None if content is None else AirflowTaskResult.parse(content, location)
