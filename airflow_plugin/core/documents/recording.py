"""recording.json: which model ran on which dataset. Its outputs lie beside it, in numbered .npz parts."""

from pydantic_core import to_json

from airflow_plugin.core.base.values import Json, Value
from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.dataset import Description, PartsIndex, Pooling, ValueRange
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.target import TargetFacts


class Layer(Value):
    """One step of a model's graph, whose values were kept for the first few samples."""

    name: str
    operator: str
    tensor: str | None = None
    """The name of its output in the float model, in a format whose tools keep that."""
    shape: tuple[int, ...]
    """The shape of one sample's output, with channels last."""
    has_weights: bool = False
    weights: int = 0
    """How many it has, where that is known."""
    limits: tuple[float, float] | None = None
    """The lowest and highest value that a quantised output can hold."""


class InputUse(Value):
    """What one of the model's inputs was fed."""

    range: ValueRange = ValueRange()
    values: int = 0
    clipped: int = 0
    """How many of the values lay beyond what the quantised input can hold."""

    def merge(self, other: "InputUse") -> None:
        self.range.merge(other.range)
        self.values += other.values
        self.clipped += other.clipped


class RecordingIndex(PartsIndex):
    FORMAT = "quantgate.recording"
    FILE_NAME = "recording.json"
    VERSION = 2

    dataset_digest: str
    dataset: Description
    fed_checksum: str | None = None
    """A hash of the arrays that were fed. With it, the parts hold each sample's fingerprint as its source held it."""
    model: ModelFacts | None
    """None for a server's answers."""
    settings: Json
    target: TargetFacts | None = None
    batches: str | None = None
    """How the model was fed, in words, if the user stated that."""
    pooling: Pooling | None = None
    holds_single_answers: bool = True
    """Whether the outputs are those that a server would give to each sample by itself."""
    inputs: dict[str, InputUse]
    can_overflow: bool = False
    """Whether the model's integer sums can overflow on the processor that ran it."""
    layers: list[Layer] = []
    shard_index: int = 0
    shard_count: int = 1
    members: list[int] = []
    """For joined shards: the place of each among the manifest's members, in the order of the samples."""


class OutputsSummary(Summary):
    count: int
    outputs: dict[str, Json]
    clipped_inputs: dict[str, float]
    synthetic: bool
    target: TargetFacts | None = None

    @staticmethod
    def of(index: RecordingIndex) -> "OutputsSummary":
        shown = {"dtype", "shape", "scale", "zero_point"}
        return OutputsSummary(
            count=sum(index.parts),
            outputs={tensor.name: tensor.model_dump(include=shown) for tensor in index.description.tensors},
            clipped_inputs={name: use.clipped / max(1, use.values) for name, use in index.inputs.items()},
            synthetic=index.description.synthetic,
            target=index.target,
        )


class RecordSummary(OutputsSummary):
    workers: int
    threads: int
    batch_size: int
    reason: str
    """Why those three were chosen."""
    resumed: int
    reused_samples: int = 0
    """Samples whose outputs an earlier recording held already."""
    samples_per_second: float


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
