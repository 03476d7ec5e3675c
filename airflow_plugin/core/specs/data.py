"""Arguments of the stages that make datasets."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, TypeAdapter, WrapValidator, model_validator

from airflow_plugin.core.documents.matching import DecodedImages
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.specs.base import Input, OptionalInput, Role, Spec
from airflow_plugin.core.specs.limit_types import Share

DEFAULT_TUNING_SHARE = 0.3
_Size = Annotated[int, Field(ge=1, le=8192)]
_MaskValue = Annotated[int, Field(ge=0, lt=2**16)]


def _one_side_or_two(value: object, _handler: object) -> object:
    """Read 224, or a height and a width as `48x64`, `48,64` or a list."""
    if isinstance(value, str):
        value = re.split(r"\s*[x×,]\s*", value.strip("[]() "))
    sides = value if isinstance(value, list | tuple) else [value]
    sides = TypeAdapter(Annotated[tuple[_Size, ...], Field(min_length=1, max_length=2)]).validate_python(sides)
    return sides[0] if sides[0] == sides[-1] else sides


class SourceSpec(Spec):
    """How to read and preprocess a source."""

    KIND = "dataset"
    REVISION = 4
    RUNS_THE_MODEL = False
    LIBRARIES = ("numpy", "pillow", "simplejpeg", "opencv-python-headless", "pyarrow", "soundfile", "soxr")
    OUTPUT_SUFFIXES = (".npz", ".tfrec")

    like: OptionalInput = Field(None, description="A prepared dataset whose preprocessing and classes to use.")
    classes: OptionalInput = Field(None, description="A file of class names in the model's order, or a data.yaml.")
    labels: OptionalInput = Field(
        None,
        description="Labels apart from the data: a table, IDX, .npy, COCO JSON, or a folder of YOLO, VOC or masks.",
    )
    label_map: dict[Annotated[str, Field(pattern=r"^(\*|[0-5]?\d{1,4}|#[0-9a-fA-F]{6})$")], _MaskValue] | None = Field(
        None, description="The model's class for each value or #rrggbb in the masks, as OLD=NEW, with * for the rest."
    )
    metadata: OptionalInput = Field(None, description="A table that gives each file further columns, such as a camera.")
    columns: list[str] | None = Field(
        None, description="Arrays or table columns of numbers that are only for slicing and grouping."
    )
    features: list[str] | None = Field(
        None, description="The table's columns that the model reads, in its order. Default: all that hold numbers."
    )
    preprocess: Annotated[str | None, Role.AUTHOR] = Field(
        None,
        description="Your module:function from a file, sound or row to a dict of arrays, or a list of such windows.",
    )
    sample_rate: Annotated[int, Field(ge=100, le=768_000)] | None = Field(
        None, description="Read sound files, mix them down and resample them to this many Hz, such as 16000."
    )
    label_offset: int | None = Field(None, description="Added to every label: -1 for ImageNet TFRecords.")
    image_feature: str | None = Field(None, description="TFRecord feature of the image. Default: image/encoded.")
    label_feature: str | None = Field(
        None, description="Feature, array or columns of the label. Default: image/class/label, or label."
    )
    skip_bad_images: bool = Field(
        False, description="Leave out and count images that cannot be decoded, or lack a mask."
    )
    preset: Literal["tensorflow", "torchvision"] | None = Field(
        None, description="Image recipe: resize, centre crop, values and layout. Default: tensorflow."
    )
    image_size: Annotated[str | int | tuple[int, int] | None, WrapValidator(_one_side_or_two)] = Field(
        None, description="Such as 224, or HEIGHTxWIDTH. Default: the model's, or 224 with a preset, or no resizing."
    )
    fit: Literal["crop", "stretch", "letterbox"] | None = Field(
        None, description="How an image gets that size. Default: crop, which takes the centre."
    )
    pad_value: int | None = Field(None, ge=0, le=255, description="The grey of a letterbox's bars. Default: 114.")
    channel_order: Literal["RGB", "BGR"] | None = Field(None, description="Default: RGB.")
    resize: _Size | None = Field(None, description="Shorter side before the crop. Default: image_size × 256 / 224.")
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
    workers: Annotated[PositiveInt | None, Role.TUNING] = Field(
        None, description="Images decoded, or calls of preprocess, at once. Default: the usable cores."
    )


class DatasetSpec(SourceSpec):
    """Prepare a dataset: read a source once, preprocess it and store it."""

    COMMAND = "dataset"
    STAGE = "dataset"
    GROWING_INPUT = "source"
    MATCHING_FILE = DecodedImages.FILE_NAME

    source: OptionalInput = Field(
        None, description="Arrays, tables, TFRecords, images or sound: a file, folder, prefix or glob."
    )
    synthetic: Literal["truncated_normal", "uniform"] | None = Field(
        None, description="Instead of a source, draw samples of `shape` or of the model's inputs."
    )
    model: OptionalInput = Field(None, description="A model whose inputs give the names, shapes and image size.")
    count: PositiveInt | None = Field(None, description="Samples to draw, or to take from the start of the source.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of synthetic data, and of the split.")
    split: Literal["tuning", "evaluation"] | None = Field(
        None, description="Keep only one side of a split: the tuning data for a repair, or the rest that judges it."
    )
    tuning_share: Annotated[Share, Field(gt=0, lt=1)] | None = Field(
        None, description="About how much of the split is tuning data. Default: 30%."
    )
    group_by: str | None = Field(None, description="The column whose equal values stay on one side of the split.")
    value_range: list[float] | None = Field(
        None, min_length=2, max_length=2, description="Lowest and highest synthetic value. Default: 0,255."
    )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.source is None) == (self.synthetic is None):
            raise ValueError("give either source or synthetic")
        if self.synthetic and not (self.count and (self.shape or self.model)):
            raise ValueError("synthetic data needs count, and either shape or model")
        if not self.split and (self.tuning_share or self.group_by):
            raise ValueError("tuning_share and group_by need split")
        if self.value_range and not (self.synthetic and self.value_range[0] < self.value_range[1]):
            raise ValueError("value_range is for synthetic data, with the lowest value first")
        return self


class FittedDatasetSpec(DatasetSpec):
    """What the stage is given. Of a stored model it needs only what outlasts a night's new weights."""

    model_inputs: list[Tensor] | None = None
    model_card: ModelCard | None = None


class SampleSpec(SourceSpec):
    """Pick a seeded, stable calibration set from a pool."""

    COMMAND = "sample"
    STAGE = "sample"

    dataset: Input = Field(description="The pool: a prepared dataset or any source.")
    count: PositiveInt = Field(description="Samples to pick.")
    allow_fewer: bool | None = Field(None, description="Take all of a pool that has fewer samples than count.")
    seed: int = Field(0, ge=0, lt=2**63, description="Another seed picks other samples.")
    strategy: Literal["uniform", "stratified"] | None = Field(
        None, description="Default: stratified where the pool has labels, otherwise uniform."
    )
    exclude: OptionalInput = Field(None, description="A dataset whose samples, by content, are never picked.")
