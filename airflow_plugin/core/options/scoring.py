"""How a model's outputs are scored, and which night a stage belongs to."""

import datetime
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from airflow_plugin.core.documents.model import LANGUAGE_MODEL
from airflow_plugin.core.options.spec import NAME_PATTERN, Role, Spec

MAIN_METRICS = {
    "classification": "top1",
    "binary": "auc",
    "anomaly": "auc",
    "detection": "map",
    "segmentation": "miou",
    "embedding": "neighbour_recall",
    "multilabel": "average_precision",
    "regression": "rmse",
    "speech": "wer",
    "tagging": "entity_f1",
    "retrieval": "ndcg10",
    LANGUAGE_MODEL: "kl_divergence",
}
"""Every task, by the name of its file in `tasks`, with its main metric. Advice names them in this order."""
if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[tuple(MAIN_METRICS)]
BUILT_IN_DECODERS = ("boxes", "detr", "tflite", "yolo")
_TASKS_WITH_A_THRESHOLD = ("binary", "multilabel", "anomaly", "segmentation", "detection")


class TaskSpec(Spec):
    """How a model's outputs are read and scored."""

    task: TaskName | None = Field(
        None, description="The kind of model. Default: as the model's file says, or classification where it fits."
    )
    scores_output: str | None = Field(None, description="The output that the task reads, among several.")
    threshold: float | None = Field(
        None, description="The score from which a sample is positive, or a box counts. The default depends on the task."
    )
    decoder: str | None = Field(
        None,
        pattern=r"^(boxes|detr|tflite|yolo|[A-Za-z_][\w.]*:[A-Za-z_][\w.]*)$",
        description="How a detector's outputs become boxes: boxes, detr, tflite, yolo, or your module:function.",
    )
    group_by: str | None = Field(
        None, description="The column whose equal values mark samples that are not independent, such as one video's."
    )

    @model_validator(mode="after")
    def _only_what_the_task_uses(self) -> Self:
        if self.threshold is not None and self.task not in _TASKS_WITH_A_THRESHOLD:
            raise ValueError(f"threshold needs task to be one of {', '.join(_TASKS_WITH_A_THRESHOLD)}")
        if self.decoder and self.task not in (None, "detection"):
            raise ValueError("decoder needs task to be detection")
        return self

    def author_arguments(self) -> set[str]:
        names_code = self.decoder is not None and self.decoder not in BUILT_IN_DECODERS
        return super().author_arguments() | ({"decoder"} if names_code else set())


class ScoringSpec(TaskSpec):
    """What is scored beside the task's metrics over all samples."""

    slice_by: list[str] | None = Field(
        None, description="Columns of the dataset, or class, for each of whose values the main metric is judged too."
    )
    metric: Annotated[str | None, Role.AUTHOR] = Field(
        None, description="Your own per-sample score, as module:function. Higher is better."
    )


class ContextSpec(Spec):
    max_tokens: int | None = Field(
        None,
        ge=2,
        description="A language model reads longer texts in windows of this many. Default: 2,048, or its own limit.",
    )


class NightSpec(Spec):
    """A stage that belongs to one night of a pipeline."""

    pipeline: Annotated[str | None, Role.AUTHOR] = Field(
        None, pattern=NAME_PATTERN, description="Name of the history to use. In a task, the default is the DAG's id."
    )
    date: datetime.date | None = Field(None, description="The night. Default: the run's date, or today in UTC.")
