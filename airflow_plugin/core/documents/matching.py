"""images.json and fed.json: what a dataset and a recording keep so that a later run can take their samples over."""

from pydantic_core import to_json

from airflow_plugin.core.documents.base import Document, Value
from airflow_plugin.core.documents.dataset import ValueRange
from airflow_plugin.core.documents.recording import InputUse


class _LongDocument(Document):
    def to_bytes(self) -> bytes:
        """No person reads these thousands of entries, and indenting them would take half a second."""
        return to_json({"format": self.FORMAT, "format_version": self.VERSION, **dict(self)}, inf_nan_mode="null")


class ImageFacts(Value, frozen=True):
    """What only decoding an image tells, besides its pixels."""

    original_size: tuple[int, int]
    stored_shape: tuple[int, ...]
    notes: tuple[str, ...] = ()


class ImagePart(Value):
    digest: str
    """Of all that decides the part's bytes, so that it is known before the part is made."""
    range: ValueRange


class DecodedImages(_LongDocument):
    FORMAT = "quantgate.images"
    FILE_NAME = "images.json"

    facts: list[ImageFacts]
    facts_of_samples: list[int]
    """For each sample, its place in `facts`, which many share."""
    file_digests: list[str]
    """For each sample, the start of its file's digest. It is empty for one of a file's many records."""
    parts: list[ImagePart]


class FedPart(Value):
    """One part of a prepared dataset, and all that a recording learnt by reading it."""

    digest: str
    """That of the part's file, followed by the place of the array that fed each input."""
    first_row: int
    inputs: dict[str, InputUse]
    checksum: str


class FedParts(_LongDocument):
    FORMAT = "quantgate.fed"
    FILE_NAME = "fed.json"

    parts: list[FedPart]
