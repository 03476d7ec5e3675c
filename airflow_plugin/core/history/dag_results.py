"""Which result each task of an Airflow run had, so that the UI needs nothing but the store."""

from urllib.parse import quote

from airflow_plugin.core.artifacts.digests import digest_json
from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.base import Document, Json


class AirflowTaskResult(Document):
    FORMAT = "quantgate.task"

    task_id: str
    map_index: int
    command: str
    artifact: str | None
    """Its path within the store."""
    reused: bool
    summary: Json


def _step(name: str) -> str:
    """Any text as one harmless step of a path."""
    return f"{quote(name, safe='').replace('%', '_').replace('.', '_')[:80]}-{digest_json(name)[:16]}"


class DagResults:
    def __init__(self, store: Store, dag_id: str) -> None:
        self._folder = store.root / "dags" / _step(dag_id)

    def _file(self, run_id: str, task_id: str, map_index: int) -> Location:
        return self._folder / "runs" / _step(run_id) / f"{_step(task_id)}.{map_index}.json"

    def add(self, run_id: str, record: AirflowTaskResult) -> None:
        self._file(run_id, record.task_id, record.map_index).write(record.to_bytes())

    def forget(self, run_id: str, task_id: str, map_index: int) -> None:
        """A task that runs again must not show its last try's result."""
        self._file(run_id, task_id, map_index).remove()

    def task(self, run_id: str, task_id: str, map_index: int) -> AirflowTaskResult | None:
        return _read(self._file(run_id, task_id, map_index))

    def run(self, run_id: str) -> list[AirflowTaskResult]:
        folder = self._folder / "runs" / _step(run_id)
        return list(filter(None, (_read(folder / name) for name in folder.children())))

    def add_pipeline(self, pipeline: str) -> None:
        (self._folder / "pipelines" / pipeline).write(b"")

    def pipelines(self) -> list[str]:
        return (self._folder / "pipelines").children()


def _read(location: Location) -> AirflowTaskResult | None:
    content = location.read()
    return None if content is None else AirflowTaskResult.parse(content, location)
