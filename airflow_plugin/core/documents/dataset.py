"""dataset.json: what a prepared dataset holds. The samples themselves lie beside it, in numbered .npz parts."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, TypeAdapter, WrapValidator

from airflow_plugin.core.base.values import Json, Value
from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.tensor import Tensor

TOKENIZER_FILE = "tokenizer.json"
"""Its name in a prepared dataset, and among the extra assets of a model."""
SPEECH, TAGGING, RETRIEVAL = TASKS_WITH_TEXT_LABELS = "speech", "tagging", "retrieval"
TEXT = "str"
"""The type of a label or an output that is a text of any length."""
BACKGROUND = "document"


def _one_side_or_two(value: object, _handler: object) -> object:
    """Read 224, or a height and a width as `48x64`, `48,64` or a list."""
    if value is None:
        return None
    if isinstance(value, str):
        value = re.split(r"\s*[x×,]\s*", value.strip("[]() "))
    sides = value if isinstance(value, list | tuple) else [value]
    sides = TypeAdapter(Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=2)]).validate_python(sides)
    return sides[0] if sides[0] == sides[-1] else sides


class Preprocessing(Value):
    """What is done to each sample. These are options of `dataset` and `sample`, and are stored with the result."""

    preset: Literal["tensorflow", "torchvision", "transformers"] | None = Field(
        None, description="Image recipe: resize, centre crop, values and layout. Default: tensorflow."
    )
    image_size: Annotated[str | int | tuple[int, int] | None, WrapValidator(_one_side_or_two)] = Field(
        None, description="Such as 224, or HEIGHTxWIDTH. Default: the model's, or 224 with a preset, or no resizing."
    )
    fit: Literal["crop", "stretch", "letterbox", "scale"] | None = Field(
        None,
        description="How an image gets that size. Default: crop, which takes the centre. "
        "scale keeps its proportions, and takes image_size as the most for its shorter and its longer side.",
    )
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = Field(
        None, description="How the presets torchvision and transformers resize. Default: bilinear."
    )
    pad_value: int | None = Field(None, ge=0, le=255, description="The grey of a letterbox's bars. Default: 114.")
    channel_order: Literal["RGB", "BGR"] | None = Field(None, description="Default: RGB.")
    resize: PositiveInt | None = Field(
        None, description="Shorter side before the crop. Default: image_size × 256 / 224."
    )
    channels: PositiveInt | None = Field(
        None, description="1 decodes images to grey, and more than 1 keeps a sound's channels apart."
    )
    divide_by: float | None = Field(None, gt=0, description="Divide values by this first, such as 255.")
    mean: list[float] | None = Field(None, min_length=1, description="Then subtract this: one, or one per channel.")
    std: list[Annotated[float, Field(gt=0)]] | None = Field(
        None, min_length=1, description="Then divide by this: one, or one per channel."
    )
    layout: Literal["NHWC", "NCHW"] | None = Field(None, description="Axis order to store; sources are NHWC.")
    dtype: Literal["float32", "float16", "uint8"] | None = Field(None, description="Type to store.")
    shape: list[PositiveInt] | None = Field(
        None, description="Shape of one sample, such as 28,28,1: arrays are reshaped to it."
    )

    @property
    def sides(self) -> tuple[int, int] | None:
        assert not isinstance(self.image_size, str)  # It is parsed already.
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    @property
    def frame(self) -> tuple[int, int] | None:
        """The height and width that all images are brought to."""
        return None if self.fit == "scale" else self.sides

    @property
    def is_for_pytorch(self) -> bool:
        """Such presets resize with Pillow, scale the values, and put the channels first."""
        return self.preset in ("torchvision", "transformers")

    @property
    def is_preset_crop(self) -> bool:
        """Whether it is the square centre crop, which each preset does in its framework's own arithmetic."""
        return isinstance(self.image_size, int) and self.fit is None


class SoundForm(Value):
    """What each sound was brought to."""

    sample_rate: int
    channels: int = 1
    feature_extractor: Json | None = None
    """The settings of the transformers class that then made the model's input."""


class TextForm(Value):
    """How each text became tokens."""

    tokenizer: str
    """Its kind, the size of its vocabulary and the start of its digest."""
    max_tokens: int
    pad_id: int
    is_padded: bool = False
    """Whether every sample has `max_tokens`, as a model with a fixed length needs."""


class Pooling(Value):
    """How a vector for each token becomes one for the sample."""

    method: str
    normalized: bool = False


class Description(Value):
    """What is known of a set of samples besides the samples."""

    tensors: list[Tensor] = []
    labelled: bool = False
    """Whether each sample has a class number."""
    has_ids: bool = False
    """False where a sample's id is only its row number."""
    classes: list[str] | None = None
    synthetic: bool = False
    preprocessing: Preprocessing | None = None
    target: Tensor | None = None
    """What each label is, where it is more than a class number: values, a mask or boxes."""
    columns: list[str] = []
    window_column: str | None = None
    """The column that names the file or row from which each sample was cut, where one gave several."""
    features: list[str] = []
    """The columns of a table that make up the arrays, in their order."""
    sound: SoundForm | None = None
    text: TextForm | None = None
    pooling: Pooling | None = None
    """That of the model which the samples were prepared for. Its candidate may give only token vectors."""
    set_aside: bool = False
    """Whether they are a part of the evaluation data, which was picked to calibrate on."""
    class_ids: list[int] | None = None
    """Each class's id in a COCO file, where those are not 0, 1, 2 and so on. Some detectors answer with them."""
    task: str | None = None
    """The one that the samples were read for, where they would be read otherwise for another."""
    background_column: str | None = None
    """It is BACKGROUND for each sample that is searched, and not judged. None of those is ever left out."""
    tokenizer_file: Path | None = Field(default=None, exclude=True)

    @property
    def has_text_labels(self) -> bool:
        return self.target is not None and self.target.dtype == TEXT


class DrawnLabels(Value):
    """What a written .npz or .tfrec must say of its boxes or masks, so that they come back the same."""

    name: str
    classes: list[str] | None = None
    class_ids: list[int] | None = None

    def restore_in(self, description: Description) -> None:
        if description.target:
            description.target = description.target.model_copy(update={"name": self.name})
            description.classes, description.class_ids = self.classes, self.class_ids


class PartsIndex(Document):
    """The index of samples that are stored in parts, as datasets and recordings both are."""

    description: Description
    parts: list[int]
    """The number of samples in each part."""


class DatasetIndex(PartsIndex):
    FORMAT = "quantgate.dataset"
    FILE_NAME = "dataset.json"
    VERSION = 2

    def to_json(self) -> Json:
        """Leave defaults out, so that a new option does not change the digest of every dataset that lacks it."""
        written = self.model_dump(mode="json", exclude_defaults=True)
        return {"format": self.FORMAT, "format_version": self.VERSION, **written}


class Outlier(Value):
    id: int | str
    peak: float
    """The largest magnitude among the sample's values."""


class ValueRange(Value):
    """The lowest and highest finite value of one array over all samples, and the samples that stand out."""

    min: float | None = None
    max: float | None = None
    non_finite: int = 0
    typical_peak: float | None = None
    """The magnitude within which nine samples in ten stay."""
    outlier_count: int = 0
    outliers: list[Outlier] = []

    def merge(self, other: "ValueRange") -> None:
        """Widen this range to cover the other one too."""
        self.non_finite += other.non_finite
        if other.min is not None and other.max is not None:
            self.min = other.min if self.min is None else min(self.min, other.min)
            self.max = other.max if self.max is None else max(self.max, other.max)


class StoredSamplesSummary(Summary):
    count: int
    inputs: dict[str, Json]
    """Each array's type, shape and range."""
    labelled: bool
    label: str | None = None
    """Its type and shape, where it is no class number."""
    columns: list[str] | None = None
    classes: int | None
    synthetic: bool
    preprocessing: Json | None


class DatasetSummary(StoredSamplesSummary):
    skipped: int
    """Images that could not be decoded."""
    reused_samples: int = 0
    """Images that an earlier dataset had decoded already."""
