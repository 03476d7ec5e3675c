"""How to read and preprocess a source, which `dataset` and `sample` are both told."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from airflow_plugin.core.documents.dataset import Preprocessing
from airflow_plugin.core.options.spec import OptionalInput, Role, Spec

_LONGEST_SIDE = 8192
_MaskValue = Annotated[int, Field(ge=0, lt=2**16)]


class SourceSpec(Spec, Preprocessing):
    """How to read and preprocess a source."""

    KIND = "dataset"
    REVISION = 7
    RUNS_THE_MODEL = False
    LIBRARIES = (
        "numpy",
        "pillow",
        "simplejpeg",
        "opencv-python-headless",
        "pyarrow",
        "soundfile",
        "soxr",
        "tokenizers",
        "transformers",
    )
    OUTPUT_SUFFIXES = (".npz", ".tfrec")

    like: OptionalInput = Field(None, description="A prepared dataset whose preprocessing and classes to use.")
    classes: OptionalInput = Field(None, description="A file of class names in the model's order, or a data.yaml.")
    labels: OptionalInput = Field(
        None,
        description="Labels apart from the data: a table, IDX, .npy, COCO JSON, qrels, "
        "or a folder of YOLO, VOC or masks.",
    )
    label_map: dict[Annotated[str, Field(pattern=r"^(\*|[0-5]?\d{1,4}|#[0-9a-fA-F]{6})$")], _MaskValue] | None = Field(
        None, description="The model's class for each value or #rrggbb in the masks, as OLD=NEW, with * for the rest."
    )
    metadata: OptionalInput = Field(None, description="A table that gives each file further columns, such as a camera.")
    columns: list[str] | None = Field(
        None, description="Arrays or table columns of numbers that are only for slicing and grouping."
    )
    features: list[str] | None = Field(
        None,
        description="The table's columns that the model reads, in its order. "
        "Default: all that hold numbers, or with a tokenizer the one that holds the text.",
    )
    tokenizer: OptionalInput = Field(
        None, description="For text: a tokenizer.json, a model's folder or hf://ORG/NAME. Default: a hub model's own."
    )
    max_tokens: PositiveInt | None = Field(None, description="Longer texts are cut. Default: the tokenizer's limit.")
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
    workers: Annotated[PositiveInt | None, Role.TUNING] = Field(
        None, description="Images decoded, or calls of preprocess, at once. Default: the usable cores."
    )

    @model_validator(mode="after")
    def _images_fit_in_memory(self) -> Self:
        for name, side in {"image_size": max(self.sides or [0]), "resize": self.resize or 0}.items():
            if side > _LONGEST_SIDE:
                raise ValueError(f"{name} is {side}, but it should be at most {_LONGEST_SIDE}")
        return self
