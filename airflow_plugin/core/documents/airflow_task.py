"""A file under dags/: the result of one Airflow task, kept so that the web pages need nothing but the store."""

from airflow_plugin.core.documents.base import Document, Json, Value, omitted_when
from airflow_plugin.core.documents.manifest import InputOrigin


class StageUse(Value):
    """One stage as one run used it. A reused artifact's manifest tells only of the run that first made it."""

    command: str
    artifact: str | None
    """The artifact's path within the store, if the stage made one."""
    inputs: dict[str, InputOrigin] = omitted_when({})
    from_the_run: dict[str, str] = omitted_when({})
    """The arguments that can change its result and that the run's parameters set, each with its name in the form."""


class AirflowTaskResult(Document, StageUse):
    FORMAT = "quantgate.task"

    task_id: str
    map_index: int
    """-1 for a task that is not mapped."""
    reused: bool
    summary: Json
    try_number: int | None = omitted_when(None)
    error: str | None = omitted_when(None)
    """Why the task ended with no result."""
