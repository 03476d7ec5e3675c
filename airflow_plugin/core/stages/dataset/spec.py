"""The arguments of `dataset`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from airflow_plugin.core.documents.dataset import TASKS_WITH_TEXT_LABELS
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.documents.recording import DecodedImages
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.options.limits import Share
from airflow_plugin.core.options.scoring import TaskName
from airflow_plugin.core.options.source import SourceSpec
from airflow_plugin.core.options.spec import OptionalInput

DEFAULT_TUNING_SHARE = 0.3


class DatasetSpec(SourceSpec):
    """Prepare a dataset: read a source once, preprocess it and store it."""

    COMMAND = "dataset"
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
    without_labels: bool | None = Field(None, description="Drop any labels, such as the names of the images' folders.")
    task: TaskName | None = Field(
        None, description="speech, tagging and retrieval have data of their own kinds. Default: as the model says."
    )
    value_range: list[float] | None = Field(
        None, min_length=2, max_length=2, description="Lowest and highest synthetic value. Default: 0,255."
    )

    @field_validator("task")
    @classmethod
    def _only_where_it_matters(cls, task: str | None) -> str | None:
        return task if task in TASKS_WITH_TEXT_LABELS else None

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
