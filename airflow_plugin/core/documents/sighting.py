"""What a stage saw in object storage when it last gave a result."""

from airflow_plugin.core.documents.base import Document, Value
from airflow_plugin.core.documents.manifest import InputOrigin


class Listing(Value):
    """The objects behind one URL, as the storage describes them without sending their content."""

    uri: str
    beside: list[str] = []
    """Further objects that belong to a single file, as an .onnx's data files do."""
    digest: str


class Sighting(Document):
    FORMAT = "quantgate.sighting"

    artifact: str
    """The result's path within the store."""
    inputs: dict[str, InputOrigin]
    listings: list[Listing]
    """Of every input, and of the result."""
