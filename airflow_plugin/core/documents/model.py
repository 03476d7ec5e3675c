"""model.json: what is known of a model. It is copied into its recordings, their evaluation and the verdict."""

from airflow_plugin.core.documents.base import Document, Json, Summary, Value, omitted_when
from airflow_plugin.core.documents.dataset import Preprocessing, ValueRange
from airflow_plugin.core.documents.recipe import Recipe
from airflow_plugin.core.documents.tensor import Tensor


class Structure(Value):
    """What a model's graph says of its quantisation."""

    quantized: bool = False
    mode: str | None = omitted_when(None)
    """The mode of `quantize` that gives such a graph."""
    simulated_int8: bool = False
    """The integers are simulated in float, so the model's speed here says nothing about a device's."""
    needs_vnni: bool = omitted_when(False)
    """Its integer sums can overflow on an x86 processor without those instructions."""
    content_digest: str | None = omitted_when(None)
    """Of a float model's operators and constants, where its file also holds such things as the date of its export."""
    operators: int | None = None
    float_operators: list[str] | None = None
    float_weights: float | None = omitted_when(None)
    """The share of the weights that are stored in float32."""
    input_limits: dict[str, tuple[float, float]] = {}
    output_limits: dict[str, tuple[float, float]] = {}
    """The lowest and highest real value that each quantised input and output can hold."""


class ModelCard(Value):
    """What a file from Ultralytics says of its model."""

    task: str
    """In their words: detect, segment, pose, obb, classify and so on."""
    classes: list[str]
    image_size: tuple[int, int] | None = None
    head: str | None = None
    """The class of its last layer. Older files do not name it."""
    key_point_values: int = 0
    """The numbers that follow each box of a pose model."""


class Calibration(Value):
    """The samples from which a quantiser took its ranges."""

    digest: str
    count: int
    ranges: dict[str, ValueRange]
    synthetic: bool = False
    classes: list[str] | None = None
    preprocessing: Preprocessing | None = None
    fingerprints: str = ""
    """Each sample's hash as its source held it, then as it was stored: 16 hex digits each."""


class ModelFacts(Document):
    FORMAT = "quantgate.model"
    FILE_NAME = "model.json"

    model_format: str
    digest: str
    source_digest: str | None = None
    """The digest of the file that the model was first exported or quantised from."""
    size_bytes: int
    compressed_bytes: int
    inputs: list[Tensor]
    outputs: list[Tensor]
    structure: Structure
    card: ModelCard | None = omitted_when(None)
    settings: Json = {}
    """The arguments with which it was quantised."""
    possible_modes: list[str] = omitted_when([])
    """The modes that its source can be quantised in, for advice."""
    calibration: Calibration | None = None
    recipe: Recipe | None = omitted_when(None)
    """Set where a repair had to depart from the plain settings, or where `quantize` was given a recipe."""
    tuning_fingerprints: str = omitted_when("")
    """The hashes of the samples that a repair chose this model on, written as the calibration set's are."""


class ModelSummary(Summary):
    format: str
    digest: str
    size_bytes: int
    inputs: dict[str, Json]
    outputs: dict[str, Json]

    @staticmethod
    def of(facts: ModelFacts) -> "ModelSummary":
        return ModelSummary(
            format=facts.model_format,
            digest=facts.digest,
            size_bytes=facts.size_bytes,
            inputs={tensor.name: tensor.model_dump(include={"dtype", "shape"}) for tensor in facts.inputs},
            outputs={tensor.name: tensor.model_dump(include={"dtype", "shape"}) for tensor in facts.outputs},
        )


class QuantizeSummary(ModelSummary):
    mode: str | None
    """The mode that it was quantised in, if by Quantgate."""
    found_mode: str | None = omitted_when(None)
    """For a model that was quantised already: the mode that its graph shows."""
    interface: list[str]
    """The types in which the model takes and gives real values."""
    calibration_samples: int | None
    operators: int | None
    float_operators: list[str] | None
    float_weights: float | None
    simulated_int8: bool
