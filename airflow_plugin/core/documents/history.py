"""What a store remembers between runs: each night, each promotion, and each task's result."""

import datetime
from collections.abc import Sequence
from typing import Literal, Self

from airflow_plugin.core.base.host import Host
from airflow_plugin.core.base.values import Json, Value
from airflow_plugin.core.documents.base import Document
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.manifest import InputOrigin
from airflow_plugin.core.documents.measurements import TOP1, Measurement, Metric, MetricLabel
from airflow_plugin.core.documents.model import ModelSource, Recipe
from airflow_plugin.core.documents.target import TargetFacts

_SAME_TOP_CLASS = MetricLabel(name="agreement", title="same top class", unit="share", by_labels=False)


class KeyFigures(Value):
    """The figures by which nights and models are compared. `drop` and `budget` are those of the main metric."""

    samples: int | None = None
    reference_top1: float | None = None
    candidate_top1: float | None = None
    """The released names of a classifier's main metric. Read any task's through `main_metric`."""
    drop: float | None = None
    drop_lower: float | None = None
    drop_upper: float | None = None
    budget: float | None = None
    baseline_drop: float | None = None
    """The drop from the promoted model, where `drop` is that from the float model."""
    agreement: float | None = None
    sqnr_db: float | None = None
    """The lowest over the outputs."""
    size_bytes: int | None = None
    p50_ms: float | None = None
    p99_ms: float | None = None
    samples_per_second: float | None = None
    latency_ratio: float | None = None
    """The candidate's time over the float model's."""
    task_metric: Metric | None = None
    """The main metric of any other task."""

    @property
    def main_metric(self) -> Metric:
        """The metric that the gate judged. Its values are None where there was none."""
        return self.task_metric or TOP1.measured(self.reference_top1, self.candidate_top1)

    @property
    def quality(self) -> Metric:
        """The one figure to show: the main metric, or for a classifier without labels its agreement."""
        main = self.main_metric
        has_only_that = main.candidate is None and self.drop is None and self.agreement is not None
        return _SAME_TOP_CLASS.measured(None, self.agreement) if has_only_that else main

    @property
    def evidence(self) -> str:
        """How much the main metric rests on, as in "299 pairs", which are twice as many samples."""
        drops = self.main_metric.drops
        return f"{drops.count:,} {drops.counted_as}" if drops and drops.counted_as else f"{self.samples:,} samples"

    def set_main_metric(self, metric: Metric) -> None:
        if metric.name == TOP1.name:
            self.reference_top1, self.candidate_top1 = metric.reference, metric.candidate
        else:
            self.task_metric = metric.model_copy(update={"drops": metric.drops and metric.drops.by_labels_alone})

    def drop_of(self, metric: MetricLabel) -> float | None:
        """Return the drop only if it is of this metric, so that a chart or a column never mixes two."""
        return self.drop if (self.task_metric or TOP1).name == metric.name else None

    def candidate_value_of(self, metric: MetricLabel) -> float | None:
        own = self.quality
        return own.candidate if own.name == metric.name else None

    def numbers(self) -> dict[str, float | None]:
        """Return the plain figures by name, in the order of the history's columns."""
        return self.model_dump(exclude={"task_metric", "latency_ratio"})

    def any_tasks_metric(self) -> Json:
        """Return the main metric's name and both values, under names that suit every task."""
        metric = self.main_metric
        name = None if metric.reference is None and self.drop is None else metric.name
        return {"metric": name, "reference_value": metric.reference, "candidate_value": metric.candidate}


def shared_metric(rows: Sequence[KeyFigures]) -> Metric:
    """Return the metric that heads a table or a chart of several results: that of the last one that has any."""
    measured = [figures for figures in rows if figures.drop is not None]
    agreeing = [figures for figures in rows if figures.agreement is not None]
    return (measured or agreeing or [KeyFigures()])[-1].quality


class Provenance(Value):
    """What a verdict rested on. Models and data are named by digests, so a file that was moved is no change."""

    model: str | None = None
    """What the candidate was made from."""
    reference: str | None = None
    candidate: str | None = None
    source: ModelSource | None = None
    candidate_source: ModelSource | None = None
    """Where on the Hub the float model is from, and a candidate that came quantised."""
    model_format: str | None = None
    data: str | None = None
    data_note: str | None = None
    calibration: str | None = None
    calibration_note: str | None = None
    calibration_is_of_the_data: bool = False
    settings: Json
    recipe: Recipe | None = None
    libraries: dict[str, str]
    host: Host
    target: TargetFacts | None = None


ChangeKind = Literal["model", "data", "calibration", "settings", "libraries", "host", "target"]


class Change(Value):
    """One difference from the last night that passed."""

    what: ChangeKind
    detail: str


UNFINISHED = "unfinished"


class Night(Document):
    FORMAT = "quantgate.night"

    pipeline: str
    date: str
    verdict: str
    """Or UNFINISHED, in a night that stands for a later run of a date that had passed."""
    accepted: bool
    reason: str
    warnings: list[str] = []
    """Their codes."""
    figures: KeyFigures
    provenance: Provenance
    changes: list[Change]
    artifact: str
    """The verdict's path within the store."""
    dag_id: str | None = None
    run_id: str | None = None
    task: tuple[str, int] | None = None
    """The id and the map index of the gate's task."""

    def begun_again(self, run_id: str | None) -> "Night":
        """Return what takes this night's place while a later try at its date has given no verdict."""
        run = f'The run "{run_id}"' if run_id else "A later check"
        reason = f"{run} began this night again, and has given no verdict. It failed, or is still at work."
        no_result = {"warnings": [], "figures": KeyFigures(), "changes": [], "artifact": ""}
        return self.model_copy(
            update={"verdict": UNFINISHED, "accepted": False, "reason": reason, "run_id": run_id, **no_result}
        )

    @property
    def outcome(self) -> str:
        return with_warning_count(self.verdict, len(self.warnings))


def with_warning_count(verdict: str, count: int) -> str:
    return f"{verdict} with {count} warning{'s' if count > 1 else ''}" if count else verdict


def promoted_asset_name(pipeline: str) -> str:
    return f"quantgate.promoted.{pipeline}"


class Promotion(Document):
    FORMAT = "quantgate.promotion"

    version: int
    date: str
    """Never earlier than that of the entry before."""
    model_digest: str
    float_digests: list[str] | None = None
    """Those of the float model, as the user gave it and as it was exported. Releases before 0.4 stored none."""
    model: str
    verdict: str
    """The paths of the model's and the verdict's artifacts within the store."""
    first_verdict: str | None = None
    """That of the night on which its float model first shipped. Bad data on a later night must not lower the bar."""
    new_version: bool = True
    """False where a later night passed the same model, which a backfill must then not replace."""
    restores: int | None = None
    """After a rollback, the earlier version that this one repeats."""
    withdrawn: list[str] = []
    """Digests of the models that were rolled back, and of their float models. No run promotes these again."""
    run_id: str | None = None
    target: TargetFacts | None = None
    """Where it was judged, if not on the worker's own runtime."""
    published_at: datetime.datetime | None = None
    by: str | None = None
    """When its version was published, and by whom. A later night of the same version repeats both."""
    reason: str | None = None
    """Of a rollback."""


class OwnNight(Value):
    """What a promoted model scored on its own night, as the candidate there."""

    metric: Measurement | None
    """The first that rests on labels."""
    parts: list[Measurement]
    """The shares of its classes and slices that rest on labels."""
    outputs: int

    @classmethod
    def of(cls, evaluation: Evaluation) -> Self:
        parts = evaluation.measurements_of("class", "slice")
        metric = evaluation.metric_by_labels
        return cls(
            metric=metric and metric.model_copy(update={"drops": metric.drops and metric.drops.by_labels_alone}),
            parts=[found for found in parts if found.by_labels and found.unit == "share" and found.higher_is_better],
            outputs=len(evaluation.outputs),
        )


class StageUse(Value):
    """One stage as one run used it. A reused artifact's manifest tells only of the run that first made it."""

    command: str
    artifact: str | None
    """The artifact's path within the store, if the stage made one."""
    inputs: dict[str, InputOrigin] = {}
    from_the_run: dict[str, str] = {}
    """The arguments that can change its result and that the run's parameters set, each with its name in the form."""


class AirflowTaskResult(Document, StageUse):
    FORMAT = "quantgate.task"

    task_id: str
    map_index: int
    """-1 for a task that is not mapped."""
    reused: bool
    summary: Json
    try_number: int | None = None
    error: str | None = None
    """Why the task ended with no result."""
