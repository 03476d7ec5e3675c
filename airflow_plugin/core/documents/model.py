"""model.json: what is known of a model. It is copied into its recordings, their evaluation and the verdict."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import ConfigDict, Field, field_validator, model_validator

from airflow_plugin.core.base.values import Json, Value
from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.dataset import TAGGING, Pooling, Preprocessing, SoundForm, ValueRange
from airflow_plugin.core.documents.tensor import Tensor

GgufType = Literal[
    "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS",
    "Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S", "IQ3_XS", "IQ3_XXS", "Q2_K", "Q2_K_S", "Q2_0", "IQ2_M", "IQ2_S",
    "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "Q1_0", "TQ2_0", "TQ1_0", "MXFP4_MOE",
]  # fmt: skip
GGUF_TYPES = get_args(GgufType)
WIDER_TYPE = "Q8_0"
Mode = Literal["int8", "int16", "dynamic", "weights", "float16", "int4", GgufType]
LANGUAGE_MODEL = "language_model"
CALIBRATED_MODES = ("int8", "int16")
Pass = Literal["equalize", "smooth", "split_outputs", "clip_ranges", "round_weights", "correct_bias"]
PASSES_BY_MODE: dict[str, tuple[Pass, ...]] = {
    "int8": get_args(Pass),
    "dynamic": ("smooth",),
    "weights": ("round_weights",),
}
_DONE_BY = {
    "equalize": "equalised channels",
    "smooth": "smoothed activations",
    "split_outputs": "a range for each part of the outputs",
    "clip_ranges": "fitted ranges",
    "round_weights": "weights rounded by their error",
    "correct_bias": "corrected biases",
}
ULTRALYTICS = "Ultralytics"
_NAMES_LISTED = 4


class Recipe(Value):
    """All the choices that decide a quantised model, besides its float model and its calibration set."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Mode = "int8"
    per_channel: bool = True
    passes: tuple[Pass, ...] = ()
    """They always run in the order in which `Pass` lists them."""
    without_outliers: bool = False
    """Whether the calibration set's outliers are left out."""
    range_percentile: float = Field(default=100, gt=0, le=100)
    """Each activation's range ends at this percentile of the calibration samples' own lowest and highest values."""
    keep_float: tuple[str, ...] = ()
    int16_layers: tuple[str, ...] = ()
    """Layers whose activations have 16 bits, while their weights have 8."""
    wider_tensors: tuple[str, ...] = ()
    """Tensors of a .gguf that get the type Q8_0, whatever the mode would give them."""

    @field_validator("passes")
    @classmethod
    def _in_order(cls, passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
        return tuple(name for name in get_args(Pass) if name in passes)

    @model_validator(mode="after")
    def _details_need_int8(self) -> Self:
        if self.mode != "int8" and self.is_selective:
            raise ValueError(f"mode {self.mode} treats all layers and samples alike")
        if self.wider_tensors and self.mode not in GGUF_TYPES:
            raise ValueError("wider_tensors is for the types of a .gguf")
        if unfit := [name for name in self.passes if name not in PASSES_BY_MODE.get(self.mode, ())]:
            raise ValueError(f"the pass {unfit[0]} cannot go with mode {self.mode}")
        if "round_weights" in self.passes and not self.per_channel:
            raise ValueError("the pass round_weights needs per_channel")
        return self

    @property
    def is_calibrated(self) -> bool:
        return self.mode in CALIBRATED_MODES or bool(self.passes)

    @property
    def changes_ranges(self) -> bool:
        return self.without_outliers or self.range_percentile < 100

    @property
    def is_selective(self) -> bool:
        """Whether it singles out any layers or calibration samples."""
        return self.changes_ranges or bool(self.keep_float or self.int16_layers)

    def changed(self, **choices: object) -> "Recipe":
        return Recipe.model_validate(dict(self) | choices)

    def steps_from(self, plain: "Recipe") -> Iterator["Recipe"]:
        """Yield the plain recipe, and the way from it to this one, a choice at a time. Some steps change nothing."""
        yield plain
        yield (step := plain if plain.mode == self.mode else Recipe(mode=self.mode))
        for name in ("per_channel", "without_outliers"):
            yield (step := step.changed(**{name: getattr(self, name)}))
        for count in range(len(self.passes)):
            yield (step := step.changed(passes=self.passes[: count + 1]))
        yield step.changed(range_percentile=self.range_percentile)
        yield self

    def beyond(self, earlier: "Recipe") -> str:
        """Return words for what this recipe has, and the step before it has not."""
        new = self.changed(passes=[name for name in self.passes if name not in earlier.passes])
        phrases = [phrase for phrase in new.phrases() if phrase not in list(earlier.phrases())]
        return "mode " * (self.mode != earlier.mode) + ", ".join(phrases) or "one scale for each channel of the weights"

    def __str__(self) -> str:
        """Return words such as "int8, without the calibration outliers, with conv2 and hidden in float"."""
        return ", ".join(self.phrases())

    def phrases(self) -> Iterator[str]:
        yield self.mode
        if self.passes:
            yield f"with {_joined([_DONE_BY[name] for name in self.passes])}"
        if not self.per_channel:
            yield "one scale for each weight tensor"
        if self.without_outliers:
            yield "without the calibration outliers"
        if self.range_percentile < 100:
            yield f"ranges clipped at percentile {self.range_percentile:g}"
        if self.keep_float:
            yield f"with {_listed(self.keep_float)} in float"
        if self.int16_layers:
            yield f"with 16-bit activations in {_listed(self.int16_layers)}"
        if self.wider_tensors:
            yield f"with {_listed(self.wider_tensors)} in {WIDER_TYPE}"


def _listed(names: tuple[str, ...]) -> str:
    if len(names) > _NAMES_LISTED:
        names = (*names[: _NAMES_LISTED - 1], f"{len(names) - _NAMES_LISTED + 1} more layers")
    return _joined(names)


def _joined(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


class RecipeFile(Document):
    FORMAT = "quantgate.recipe"
    FILE_NAME = "recipe.json"

    recipe: Recipe
    tuning_fingerprints: str = Field(default="", pattern="^([0-9a-f]{16})*$")
    """A hash of each sample that the recipe was chosen on. No such sample may judge a model that is made by it."""


class Structure(Value):
    """What a model's graph says of its quantisation."""

    quantized: bool = False
    mode: str | None = None
    """The mode of `quantize` that gives such a graph."""
    simulated_int8: bool = False
    """The integers are simulated in float, so the model's speed here says nothing about a device's."""
    needs_vnni: bool = False
    """Its integer sums can overflow on an x86 processor without those instructions."""
    content_digest: str | None = None
    """Of a float model's operators and constants, where its file also holds such things as the date of its export."""
    operators: int | None = None
    float_operators: list[str] | None = None
    float_weights: float | None = None
    """The share of the weights that are stored in float32."""
    tensor_types: dict[str, int] | None = None
    bits_per_weight: float | None = None
    """Of a language model: how many tensors of each type its file really holds, and the whole file's size by weight."""
    input_limits: dict[str, tuple[float, float]] = {}
    output_limits: dict[str, tuple[float, float]] = {}
    """The lowest and highest real value that each quantised input and output can hold."""


class ModelCard(Value):
    """What a file says of its model, if Ultralytics exported it, or Quantgate did from the Hugging Face Hub."""

    library: str = ULTRALYTICS
    task: str
    """One of Quantgate's, or in Ultralytics' words detect, segment, pose, obb, classify and so on."""
    classes: list[str] = []
    preprocessing: Preprocessing | None = None
    pooling: Pooling | None = None
    sound: SoundForm | None = None
    prompts: dict[str, str] = {}
    """What an embedder wants before each "query" and each "document"."""
    compares_by_dot_product: bool = False
    mode: Mode | None = None
    """The one that suits it."""
    tokenizer_file: Path | None = Field(default=None, exclude=True)
    image_size: tuple[int, int] | None = None
    head: str | None = None
    """The class of its last layer. Older files do not name it."""
    key_point_values: int = 0
    """The numbers that follow each box of a pose model."""

    @property
    def is_from_ultralytics(self) -> bool:
        return self.library == ULTRALYTICS

    @property
    def classes_to_choose_from(self) -> list[str]:
        return self.classes if self.task in ("classify", "classification", TAGGING) else []


class ModelSource(Value):
    """A model on the Hugging Face Hub, at the very commit that was used."""

    name: str
    revision: str

    def __str__(self) -> str:
        return f"{self.name} at revision {self.revision[:12]}"


class Calibration(Value):
    """The samples from which a quantiser took its ranges."""

    digest: str
    count: int
    ranges: dict[str, ValueRange]
    synthetic: bool = False
    set_aside: bool = False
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
    card: ModelCard | None = None
    settings: Json = {}
    """The arguments with which it was quantised."""
    possible_modes: list[str] = []
    """The modes that its source can be quantised in, for advice."""
    calibration: Calibration | None = None
    recipe: Recipe | None = None
    """Set where a repair had to depart from the plain settings, or where `quantize` was given a recipe."""
    tuning_fingerprints: str = ""
    """The hashes of the samples that a repair chose this model on, written as the calibration set's are."""

    def without_its_samples(self) -> Self:
        return self.model_copy(update={"calibration": None, "tuning_fingerprints": ""})

    @property
    def is_a_language_model(self) -> bool:
        return self.structure.tensor_types is not None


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
    found_mode: str | None = None
    """For a model that was quantised already: the mode that its graph shows."""
    interface: list[str] = []
    """The types in which the model takes and gives real values."""
    calibration_samples: int | None
    operators: int | None
    float_operators: list[str] | None
    float_weights: float | None = None
    simulated_int8: bool
    tensor_types: dict[str, int] | None = None
    bits_per_weight: float | None = None
