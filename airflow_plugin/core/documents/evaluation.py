"""evaluation.json: how a candidate's recording compares with a reference's. docs/evaluation.md defines each figure."""

from airflow_plugin.core.documents.base import Document, Json, Summary, Value, omitted_when
from airflow_plugin.core.documents.classification import Accuracy, AccuracySummary, Confidence, Flip
from airflow_plugin.core.documents.metric import Metric, MetricSummary, PairedDrops
from airflow_plugin.core.documents.model import Calibration, ModelFacts
from airflow_plugin.core.documents.recording import InputUse


class ChannelError(Value):
    channel: int
    sqnr_db: float
    max_absolute_error: float


class SampleError(Value):
    id: int | str
    max_absolute_error: float


class ErrorFigures(Value):
    """One output's errors, as reference minus candidate. A figure is None where no finite pair of values gives it."""

    max_error: float | None
    max_absolute_error: float | None
    max_percentage_error: float | None
    mean_absolute_error: float | None
    rmse: float | None
    cosine: float | None
    sqnr_db: float | None
    """The signal to quantisation noise ratio. Higher is better."""
    values: int
    zero_references: int
    non_finite: int
    """NaN and infinite values of the candidate."""
    non_finite_references: int
    saturated: float | None
    """The share of values that the reference has beyond the candidate's range."""
    constant: bool
    """The candidate gives every sample the same values, and the reference does not."""


class OutputErrors(ErrorFigures):
    channels: int
    collapsed_channels: list[int]
    """Channels whose error is about as large as their signal."""
    worst_channels: list[ChannelError]
    worst_samples: list[SampleError]


class LayerError(Value):
    """How much noise quantisation has added by the end of one layer."""

    name: str
    operator: str
    has_weights: bool
    sqnr_db: float
    channel_sqnr_db: float
    """The median over channels. One huge channel can keep `sqnr_db` high while it wipes out the others."""
    clipped: float | None
    sudden_drop: bool = False

    @property
    def quality_db(self) -> float:
        return min(self.sqnr_db, self.channel_sqnr_db)


class OwnMetricResult(Value):
    """The mean of the per-sample score that the DAG's author supplied as `metric`."""

    name: str
    reference: float | None
    candidate: float | None
    drop: float | None
    deviation: float | None
    lost_and_gained: tuple[int, int] | None = None

    def drops(self, count: int) -> PairedDrops | None:
        if self.drop is None or self.deviation is None:
            return None
        return PairedDrops(count=count, mean=self.drop, deviation=self.deviation, lost_and_gained=self.lost_and_gained)


class Finding(Value):
    """A likely cause of damage. Findings explain a verdict, and never decide it."""

    code: str
    title: str
    evidence: str
    next_step: str
    keep_float: list[str] | None = None


class FindingSummary(Finding):
    keep_float: list[str] | None = omitted_when(None)


class Evaluation(Document):
    FORMAT = "quantgate.evaluation"
    FILE_NAME = "evaluation.json"

    count: int
    labelled: bool
    synthetic: bool
    classes: list[str] | None
    dataset_digest: str | None
    same_dataset: bool
    """False if the two recordings name different datasets."""
    settings: Json
    """The settings of the candidate's recording."""
    reference: ModelFacts | None
    candidate: ModelFacts | None
    calibration: Calibration | None
    inputs: dict[str, InputUse]
    outputs: dict[str, OutputErrors]
    task: str = omitted_when("classification")
    task_metrics: list[Metric] = omitted_when([])
    """The task's metrics, except a classifier's, which has the next four fields and `flips`."""
    scores_output: str | None = None
    agreement: float | None = None
    confidence: Confidence | None = None
    accuracy: Accuracy | None = None
    metric: OwnMetricResult | None
    flips: list[Flip] = []
    layers: list[LayerError]
    calibration_overlap: int | None
    findings: list[Finding] = []

    @property
    def metrics(self) -> list[Metric]:
        """The named metrics of any task. There are none where the data has no labels."""
        return self.accuracy.metrics(self.count) if self.accuracy else self.task_metrics

    @property
    def main_metric(self) -> Metric | None:
        """The metric that the gate's accuracy budgets apply to."""
        return next(iter(self.metrics), None)

    @property
    def size_ratio(self) -> float | None:
        if self.candidate and self.reference:
            return self.candidate.size_bytes / self.reference.size_bytes
        return None


class OutputErrorsSummary(ErrorFigures):
    collapsed_channels: list[int]


class ModelSize(Value):
    bytes: int
    compression_ratio: float


class Sizes(Value):
    reference: ModelSize | None
    candidate: ModelSize | None
    ratio: float | None


class EvaluationSummary(Summary):
    count: int
    accuracy: AccuracySummary | None
    task_metrics: list[MetricSummary] = omitted_when([])
    agreement: float | None
    confidence: Confidence | None
    outputs: dict[str, OutputErrorsSummary]
    metric: OwnMetricResult | None
    size: Sizes
    calibration_overlap: int | None
    synthetic: bool
    findings: list[FindingSummary]

    @property
    def metrics(self) -> list[MetricSummary]:
        return self.accuracy.metrics(self.count) if self.accuracy else self.task_metrics


class SkippedBaselineSummary(Summary):
    """What `baseline` gives where there is no promoted model to compare with."""

    compared: bool = False
    reason: str
