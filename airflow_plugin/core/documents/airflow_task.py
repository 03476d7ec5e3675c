"""A file under dags/: the result of one Airflow task, kept so that the web pages need nothing but the store."""

from airflow_plugin.core.documents.base import Document, Json, omitted_when


class AirflowTaskResult(Document):
    FORMAT = "quantgate.task"

    task_id: str
    map_index: int
    """-1 for a task that is not mapped."""
    command: str
    artifact: str | None
    """The artifact's path within the store, if the task made one."""
    reused: bool
    summary: Json
    try_number: int | None = omitted_when(None)
    error: str | None = omitted_when(None)
    """Why the task ended with no result."""
