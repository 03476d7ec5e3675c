"""evaluation.json: how a candidate's recording compares with a reference's.

docs/reference/evaluation.md defines each figure.
"""

from airflow_plugin.core.documents.base import Document, Json, Summary, Value, omitted_when
from airflow_plugin.core.documents.classification import Accuracy, AccuracySummary, ClassLoss, Confidence, Flip
from airflow_plugin.core.documents.metric import Interval, Metric, MetricSummary, PairedDrops
from airflow_plugin.core.documents.model import Calibration, ModelFacts
from airflow_plugin.core.documents.recording import InputUse
from airflow_plugin.core.documents.task_results import Chart, Example, JudgedSlice, SideMetric, Slice, ThresholdShift

CLASSIFICATION = "classification"


class ChannelError(Value):
    channel: int
    sqnr_db: float
    max_absolute_error: float


class SampleError(Value):
    id: int | str
    max_absolute_error: float


class SampleCosine(Value):
    id: int | str
    cosine: float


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


class ErrorAgainstVariation(Value):
    """Errors as multiples of how much the reference varies. Unlike the SQNR, a large mean does not flatter them."""

    overall: float
    worst_sample: float
    worst_sample_id: int | str


class OutputErrors(ErrorFigures):
    channels: int
    collapsed_channels: list[int]
    """Channels whose error is about as large as their signal."""
    worst_channels: list[ChannelError]
    worst_samples: list[SampleError]
    collapse_is_faint: bool = omitted_when(False)
    """What collapsed were probabilities that hardly moved, as those of a class that is not in the data."""
    against_variation: ErrorAgainstVariation | None = omitted_when(None)
    vanished_channels: list[int] = omitted_when([])
    """In a map of pixels, such as a segmenter's: channels that were the highest somewhere, and hardly are now."""

    @property
    def has_collapsed(self) -> bool:
        return self.constant or bool(self.collapsed_channels)


class LayerError(Value):
    """How much noise quantisation has added by the end of one layer."""

    name: str
    operator: str
    has_weights: bool
    weights: int = omitted_when(0)
    """How many it has, where that is known."""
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
    non_finite: int = omitted_when(0)
    """The samples whose score was NaN or infinite for either model. With any, there are no means."""
    grouped_drops: PairedDrops | None = omitted_when(None)

    def drops(self, count: int) -> PairedDrops | None:
        if self.grouped_drops:
            return self.grouped_drops
        if self.drop is None or (self.deviation is None and count > 1):
            return None
        deviation = self.deviation or 0
        return PairedDrops(count=count, mean=self.drop, deviation=deviation, lost_and_gained=self.lost_and_gained)

    def why_missing(self, count: int) -> str:
        which = f"{self.non_finite:,} of the {count:,}" if self.non_finite else "some"
        return f"it gave NaN or infinity for {which} samples"


class Finding(Value):
    """A likely cause of damage, or as one of a verdict's warnings a reason to doubt it."""

    code: str
    title: str
    evidence: str
    next_step: str
    keep_float: list[str] | None = None


class FindingSummary(Finding):
    keep_float: list[str] | None = omitted_when(None)

    @staticmethod
    def of_each(findings: list[Finding]) -> list["FindingSummary"]:
        return [FindingSummary(**dict(finding)) for finding in findings]


class Evaluation(Document):
    FORMAT = "quantgate.evaluation"
    FILE_NAME = "evaluation.json"
    VERSION = 2

    count: int
    """The samples that the figures rest on, without their copies."""
    copies: int | None = omitted_when(None)
    """How many more were passed over as copies. None if that was not looked into."""
    distinct_outputs: int | None = omitted_when(None)
    """Where the inputs are not known: how many different pairs of outputs there are."""
    labelled: bool
    synthetic: bool
    classes: list[str] | None
    dataset_digest: str | None
    same_dataset: bool
    """False if the two recordings name different datasets, unless both models are known to have been fed alike."""
    different_samples: int = omitted_when(0)
    """How many samples are known to differ in content between the two recordings."""
    only_reference_is_quantized: bool = omitted_when(False)
    """As far as the models, or else the types of the outputs, tell. It suggests that the two were swapped."""
    settings: Json
    """The settings of the candidate's recording."""
    reference: ModelFacts | None
    candidate: ModelFacts | None
    calibration: Calibration | None
    inputs: dict[str, InputUse]
    can_overflow: bool = omitted_when(False)
    """Whether the candidate's integer sums can overflow on the processor that ran it."""
    outputs: dict[str, OutputErrors]
    worst_cosines: dict[str, SampleCosine] = omitted_when({})
    """For each output with several values: the sample whose own cosine is lowest."""
    task: str = omitted_when(CLASSIFICATION)
    task_settings: Json = omitted_when({})
    """The arguments that say how the task was judged, such as its threshold."""
    task_metrics: list[Metric] = omitted_when([])
    groups: int | None = omitted_when(None)
    samples_per_group: float = omitted_when(1)
    """On average, where an anomaly detector's sample is all the windows that one score is averaged over."""
    slices: list[Slice] = omitted_when([])
    class_slices: list[Slice] = omitted_when([])
    """Where the main metric is a mean over classes: each class's own."""
    side_metrics: list[SideMetric] = omitted_when([])
    threshold: ThresholdShift | None = omitted_when(None)
    charts: list[Chart] = omitted_when([])
    examples: list[Example] = omitted_when([])
    scores_output: str | None = None
    """The one output that the task read. The next four fields, and `flips`, are a classifier's alone."""
    agreement: float | None = None
    confidence: Confidence | None = None
    accuracy: Accuracy | None = None
    answer_losses: list[ClassLoss] = omitted_when([])
    """With no labels: the classes that lost samples, where the reference's answers stand in for the labels."""
    metric: OwnMetricResult | None
    flips: list[Flip] = []
    layers: list[LayerError]
    calibration_overlap: int | None
    tuning_overlap: int = omitted_when(0)
    """How many of the samples a repair chose the candidate on."""
    findings: list[Finding] = []
    left_out: list[str] = omitted_when([])
    """A sentence for each part of the diagnosis that the inputs did not allow."""

    def oldest_version(self) -> int:
        return 2 if self.task != CLASSIFICATION or self.groups or self.slices else 1

    @property
    def count_with_copies(self) -> int:
        return self.count + (self.copies or 0)

    @property
    def metrics(self) -> list[Metric]:
        """The named metrics of any task. The first release stored only a classifier's `accuracy`."""
        return self.task_metrics or (self.accuracy.metrics(self.count) if self.accuracy else [])

    @property
    def independent_count(self) -> int:
        """How many independent units an interval rests on: the groups, or else the samples."""
        return self.groups or self.count

    @property
    def main_metric(self) -> Metric | None:
        """The metric that the gate's accuracy budgets apply to."""
        return next(iter(self.metrics), None)

    @property
    def float_digests(self) -> list[str]:
        """The float model as its file was given, and as it was exported, which stays the same if it is saved again."""
        digests = {self.reference.source_digest, self.reference.digest} if self.reference else set()
        if self.candidate:
            digests = {*digests, self.candidate.source_digest} - {self.candidate.digest}
        return sorted(filter(None, digests))

    @property
    def size_ratio(self) -> float | None:
        if self.candidate and self.reference:
            return self.candidate.size_bytes / self.reference.size_bytes
        return None


class OutputErrorsSummary(ErrorFigures):
    collapsed_channels: list[int]
    worst_cosine: SampleCosine | None = None


class ModelSize(Value):
    bytes: int
    compression_ratio: float


class Sizes(Value):
    reference: ModelSize | None
    candidate: ModelSize | None
    ratio: float | None


class EvaluationSummary(Summary):
    count: int
    distinct: int | None = None
    groups: int | None = None
    task: str | None = None
    metrics: dict[str, MetricSummary] = {}
    """The main one comes first."""
    slices: list[JudgedSlice] = []
    threshold: ThresholdShift | None = None
    accuracy: AccuracySummary | None
    agreement: float | None
    agreement_interval: Interval | None = None
    """At 95% confidence."""
    confidence: Confidence | None
    outputs: dict[str, OutputErrorsSummary]
    metric: OwnMetricResult | None
    size: Sizes
    calibration_overlap: int | None
    synthetic: bool
    findings: list[FindingSummary]
    left_out: list[str] = []

    @property
    def listed_metrics(self) -> list[MetricSummary]:
        """The first release's summaries have only a classifier's `accuracy`."""
        return list(self.metrics.values()) or (self.accuracy.metrics(self.count) if self.accuracy else [])


class SkippedBaselineSummary(Summary):
    """What `baseline` gives where there is no promoted model to compare with."""

    compared: bool = False
    reason: str
