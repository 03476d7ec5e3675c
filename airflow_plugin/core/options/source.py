"""How to read and preprocess a source, which `dataset` and `sample` are both told."""

import re
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, TypeAdapter, WrapValidator

from airflow_plugin.core.options.spec import OptionalInput, Role, Spec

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
