"""dataset.json: what a prepared dataset holds. The samples themselves lie beside it, in numbered .npz parts."""

from typing import Literal

from airflow_plugin.core.base.values import Json, Value, omitted_when
from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.tensor import Tensor


class Preprocessing(Value):
    """What was done to each sample. `SourceSpec` explains the settings."""

    preset: Literal["tensorflow", "torchvision"] | None = None
    image_size: int | tuple[int, int] | None = None
    resize: int | None = None
    channels: int | None = None
    divide_by: float | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    layout: Literal["NHWC", "NCHW"] | None = None
    dtype: str | None = None
    shape: list[int] | None = None
    fit: Literal["crop", "stretch", "letterbox"] | None = omitted_when(None)
    pad_value: int | None = omitted_when(None)
    channel_order: Literal["RGB", "BGR"] | None = omitted_when(None)

    @property
    def frame(self) -> tuple[int, int] | None:
        """The height and width that images are brought to."""
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    @property
    def is_preset_crop(self) -> bool:
        """Whether it is the square centre crop, which each preset does in its framework's own arithmetic."""
        return isinstance(self.image_size, int) and self.fit is None


class SoundForm(Value):
    """What each sound was brought to."""

    sample_rate: int
    channels: int = 1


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
    target: Tensor | None = omitted_when(None)
    """What each label is, where it is more than a class number: values, a mask or boxes."""
    columns: list[str] = omitted_when([])
    window_column: str | None = omitted_when(None)
    """The column that names the file or row from which each sample was cut, where one gave several."""
    features: list[str] = omitted_when([])
    """The columns of a table that make up the arrays, in their order."""
    sound: SoundForm | None = omitted_when(None)
    class_ids: list[int] | None = omitted_when(None)
    """Each class's id in a COCO file, where those are not 0, 1, 2 and so on. Some detectors answer with them."""

    def oldest_version(self) -> int:
        steps = self.preprocessing or Preprocessing()
        has_new_steps = steps.fit or steps.channel_order or isinstance(steps.image_size, tuple)
        return 2 if self.target or self.columns or self.features or has_new_steps else 1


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

    def oldest_version(self) -> int:
        return self.description.oldest_version()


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
    label: str | None = omitted_when(None)
    """Its type and shape, where it is no class number."""
    columns: list[str] = omitted_when([])
    classes: int | None
    synthetic: bool
    preprocessing: Json | None


class DatasetSummary(StoredSamplesSummary):
    skipped: int
    """Images that could not be decoded."""
    reused_samples: int = 0
    """Images that an earlier dataset had decoded already."""


class ClassCoverage(Value):
    """How well a calibration set covers the classes of its pool."""

    covered: int
    in_pool: int
    fewest: int
    most: int
    missing: list[int]


class SampleSummary(StoredSamplesSummary):
    pool: int
    strategy: str
    excluded: int
    skipped: int
    class_coverage: ClassCoverage | None
