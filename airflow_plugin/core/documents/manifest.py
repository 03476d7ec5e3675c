"""manifest.json: how an artifact was made. It is written last, so a folder without one is unfinished."""

from airflow_plugin.core.base.host import Host
from airflow_plugin.core.base.values import Json, Value, digest_json
from airflow_plugin.core.documents.base import Document

INSTRUCTIONS = "the processor's instructions"
"""Their name among a manifest's libraries, where they choose the kernels just as a library's version does."""


class StoredFile(Value):
    size: int
    digest: str


class InputOrigin(Value):
    """Where one of a stage's inputs came from, and the digest of its bytes."""

    uri: str
    digest: str
    artifact: str | None = None
    """The input's path within the same store, if it was an artifact there. It stays true when the store is moved."""


class Manifest(Document):
    FORMAT = "quantgate.manifest"
    FILE_NAME = "manifest.json"

    kind: str
    command: str
    revision: int
    key: str
    """A digest of all that decides the result. A stage with the same key is reused."""
    spec: Json
    inputs: dict[str, InputOrigin]
    members: list[str] = []
    """Names of the inputs whose files count as part of this artifact, in order: the shards of a joined recording."""
    files: dict[str, StoredFile]
    summary: Json
    libraries: dict[str, str]
    host: Host
    created: str
    duration_seconds: float

    @property
    def digest(self) -> str:
        """A digest of the artifact's content, which is the same whichever attempt wrote it."""
        files = {name: file.digest for name, file in self.files.items()}
        return digest_json([files, [self.inputs[name].digest for name in self.members]])


class Listing(Value):
    """The objects behind one URL, as the storage describes them without sending their content."""

    uri: str
    beside: list[str] = []
    """Further objects that belong to a single file, as an .onnx's data files do."""
    digest: str


class SeenObjects(Document):
    FORMAT = "quantgate.sighting"

    artifact: str
    """The result's path within the store."""
    inputs: dict[str, InputOrigin]
    listings: list[Listing]
    """Of every input, and of the result."""
