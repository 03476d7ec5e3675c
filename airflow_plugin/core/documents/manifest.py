"""The record of how an artifact was made. It is written last: no manifest, no artifact."""

from airflow_plugin.core.artifacts.digests import digest_json
from airflow_plugin.core.documents.base import Document, Json, Value
from airflow_plugin.core.environment.host import Host

MANIFEST = "manifest.json"


class StoredFile(Value):
    size: int
    digest: str


class InputOrigin(Value):
    uri: str
    digest: str
    artifact: str | None = None
    """The input's path within the same store, if it was an artifact there. It stays true when the store is moved."""


class Manifest(Document):
    FORMAT = "quantgate.manifest"

    kind: str
    command: str
    revision: int
    key: str
    spec: Json
    inputs: dict[str, InputOrigin]
    members: list[str] = []  # noqa: RUF012
    """Names of the inputs whose files count as part of this artifact, in order."""
    files: dict[str, StoredFile]
    summary: Json
    libraries: dict[str, str]
    host: Host
    created: str
    duration_seconds: float

    @property
    def digest(self) -> str:
        """Identifies the content, whichever attempt wrote it."""
        files = {name: file.digest for name, file in self.files.items()}
        return digest_json([files, [self.inputs[name].digest for name in self.members]])
