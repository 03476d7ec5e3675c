"""evaluation.json: how a candidate's recording compares with a reference's.

docs/reference/evaluation.md defines the main figures.
"""

from typing import Any, Self

from pydantic import model_validator

from airflow_plugin.core.base.values import Json, Value
from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.check import Status
from airflow_plugin.core.documents.language import LanguageResults
from airflow_plugin.core.documents.measurements import (
    Accuracy,
    AccuracySummary,
    ClassFit,
    Confidence,
    Flip,
    Interval,
    Measurement,
    MetricLabel,
    MetricSummary,
    PairedDrops,
)
from airflow_plugin.core.documents.model import Calibration, ModelFacts
from airflow_plugin.core.documents.recording import InputUse
from airflow_plugin.core.documents.target import HostComparison, TargetFacts
from airflow_plugin.core.documents.upgrade import upgrade_evaluation, upgrade_summary

CLASS_COLUMN = "class"
CLASS_NAMES = (CLASS_COLUMN, "label")
"""What an argument that takes a column may call the classes."""
CLASSIFICATION = "classification"


class JudgedSlice(Value):
    """The main metric in one slice or class, as summaries and reports list it."""

    column: str
    value: str
    samples: int
    reference: float | None
    candidate: float | None
    drops: PairedDrops | None
    why_undefined: str | None = None
    drop: Interval | None
    """Widened for the number of slices. None where the slice is too small to have one."""
    status: Status | None = None

    @property
    def title(self) -> str:
        return f'{self.column} "{self.value}"'


class ClassLoss(Value):
    """What became of the positive or the negative samples at a threshold."""

    label: int
    name: str | None
    samples: int
    lost: int
    gained: int
    reference_right: int


class Decisions(Value):
    threshold: float
    false_alarms: int
    misses: int


class ThresholdShift(Value):
    is_given: bool
    """False if the threshold is only the default."""
    reference: Decisions
    candidate: Decisions
    restored: Decisions
    """The candidate at the threshold that comes closest to the reference's decisions."""
    classes: list[ClassLoss]
    """The negatives, then the positives."""


class Series(Value):
    name: str
    x: list[float]
    y: list[float]


class Chart(Value):
    title: str
    x_title: str
    y_title: str
    series: list[Series]
    joined: bool = True
    """Whether the points are joined by a line."""


class View(Value):
    """A sample's label, or one model's answer to it."""

    text: str
    picture: str | None = None
    """A JPEG, in base 64."""
    pieces: list[str] = []
    """A longer text, of which every second piece is marked as wrong."""


class Example(Value):
    """A sample on which the candidate did worse than the reference."""

    id: int | str
    label: View
    reference: View
    candidate: View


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
    collapse_is_faint: bool = False
    """What collapsed were probabilities that hardly moved, as those of a class that is not in the data."""
    against_variation: ErrorAgainstVariation | None = None
    vanished_channels: list[int] = []
    """In a map of pixels, such as a segmenter's: channels that were the highest somewhere, and hardly are now."""

    @property
    def has_collapsed(self) -> bool:
        return self.constant or bool(self.collapsed_channels)


class LayerError(Value):
    """How much noise quantisation has added by the end of one layer."""

    name: str
    operator: str
    has_weights: bool
    weights: int = 0
    """How many it has, where that is known."""
    sqnr_db: float
    channel_sqnr_db: float
    """The median over channels. One huge channel can keep `sqnr_db` high while it wipes out the others."""
    channel_spread: float | None = None
    """In the reference, the range of the widest channel over that of the median one."""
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
    non_finite: int = 0
    """The samples whose score was NaN or infinite for either model. With any, there are no means."""
    grouped_drops: PairedDrops | None = None

    def drops(self, count: int) -> PairedDrops | None:
        if self.grouped_drops:
            return self.grouped_drops
        if self.drop is None or (self.deviation is None and count > 1):
            return None
        deviation = self.deviation or 0
        return PairedDrops(count=count, mean=self.drop, deviation=deviation, lost_and_gained=self.lost_and_gained)

    def measurement(self, count: int) -> Measurement:
        label = MetricLabel(name=self.name, title="metric of your own")
        why_undefined = None if (drops := self.drops(count)) else self.why_missing(count)
        return label.measured(self.reference, self.candidate, drops, why_undefined=why_undefined)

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
    samples: list[int | str] = []
    """The ids of those that it is about. They stand apart from its words, which may be sent to others."""


def findings_without_samples(findings: list[Finding]) -> list[Finding]:
    return [finding.model_copy(update={"samples": []}) for finding in findings]


class Unlabelled(Value):
    """What became of the samples that have no labels."""

    samples: int
    digest: str | None = None
    """Of their data, where a labelled dataset stands beside it."""
    disagreements: int = 0
    labelled: int = 0
    """Those of the disagreements that a person has labelled."""
    to_label: int = 0
    non_finite: int = 0
    """The NaN and infinite outputs among them, where the evaluation's `outputs` are of other samples."""
    has_one_answer: bool = False
    """Whether no sample has a label, and the reference gives all of them the same answer."""
    why_unused: str | None = None
    """Why the main metric does not rest on them."""
    are_unlike: bool = False
    """Whether that is because they plainly come from another source than the labelled samples."""


class Evaluation(Document):
    FORMAT = "quantgate.evaluation"
    FILE_NAME = "evaluation.json"
    VERSION = 3

    count: int
    """The samples that the figures rest on."""
    copies: int | None = None
    """How many more were passed over as copies. None if that was not looked into."""
    unlabelled: int = 0
    """The samples that were left out because their labels are missing."""
    calibration_left_out: int = 0
    """How many more were passed over since the candidate was calibrated on them."""
    only_calibration_samples: bool = False
    """None would have been left, so the figures rest on those."""
    distinct_outputs: int | None = None
    """Where the inputs are not known: how many different pairs of outputs there are."""
    labelled: bool
    synthetic: bool = False
    classes: list[str] | None = None
    dataset_digest: str | None
    same_dataset: bool = True
    """False if the two recordings name different datasets, unless both models are known to have been fed alike."""
    different_samples: int = 0
    """How many samples are known to differ in content between the two recordings."""
    identical_outputs: bool = False
    are_whole_numbers: bool = False
    """Whether both sides are the same to the last bit, and if so, whether they hold only such values as classes."""
    only_reference_is_quantized: bool = False
    """As far as the models, or else the types of the outputs, tell. It suggests that the two were swapped."""
    settings: Json
    """The settings of the candidate's recording."""
    target: TargetFacts | None = None
    on_host: HostComparison | None = None
    setup: dict[str, str] = {}
    """The task, the preprocessing, the pooling and the classes, in words."""
    batches: str | None = None
    """How the candidate was fed, in words, where that was stated or matters."""
    in_batches: "Evaluation | None" = None
    """The same in batches, where the candidate's answers depend on a batch size that was not stated."""
    reference: ModelFacts | None
    candidate: ModelFacts | None
    calibration: Calibration | None
    inputs: dict[str, InputUse] = {}
    can_overflow: bool = False
    """Whether the candidate's integer sums can overflow on the processor that ran it."""
    outputs: dict[str, OutputErrors] = {}
    worst_cosines: dict[str, SampleCosine] = {}
    """For each output with several values: the sample whose own cosine is lowest."""
    task: str = CLASSIFICATION
    task_settings: Json = {}
    """The arguments that say how the task was judged, such as its threshold."""
    measurements: list[Measurement]
    """The main metric of the whole set comes first."""
    also_gated: list[str] = []
    """The names of further metrics that get the main one's budget, as each of several benchmarks does."""
    language: LanguageResults | None = None
    unlabelled_data: Unlabelled | None = None
    groups: int | None = None
    threshold: ThresholdShift | None = None
    charts: list[Chart] = []
    examples: list[Example] = []
    scores_output: str | None = None
    """The one output that the task read. The next four fields, and `flips`, are a classifier's alone."""
    agreement: float | None = None
    confidence: Confidence | None = None
    accuracy: Accuracy | None = None
    scores_are_probabilities: bool = False
    metric: OwnMetricResult | None = None
    flips: list[Flip] = []
    layers: list[LayerError] = []
    calibration_overlap: int | None
    tuning_overlap: int = 0
    """How many of the samples a repair chose the candidate on."""
    findings: list[Finding] = []
    are_samples_hidden: bool = False
    box_classes: ClassFit | None = None
    """For the labelled boxes that the reference found, whatever class it gave them."""
    left_out: list[str] = []
    """A sentence for each part of the diagnosis that the inputs did not allow."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, fields: Any) -> Any:
        """A verdict holds its evaluations without their versions, so an older one is told by what it lacks."""
        return upgrade_evaluation(fields) if isinstance(fields, dict) and "measurements" not in fields else fields

    def without_samples(self) -> Self:
        """Return a copy with no sample's picture, values or id. An id is often a file's name, or a person's number."""
        shared = self.model_copy(update={"flips": [], "examples": []}).model_copy(deep=True)
        shared.in_batches = self.in_batches and self.in_batches.without_samples()
        shared.charts = [chart for chart in shared.charts if chart.joined]  # Each lone point is a sample.
        shared.findings, shared.are_samples_hidden = findings_without_samples(shared.findings), True
        if shared.language:
            shared.language.passages, shared.language.continuations = [], []
        for errors in shared.outputs.values():
            errors.worst_samples = []
            if errors.against_variation:
                errors.against_variation.worst_sample_id = ""
        for worst in shared.worst_cosines.values():
            worst.id = ""
        calibrated = shared.calibration.ranges.values() if shared.calibration else ()
        for value_range in (*calibrated, *(use.range for use in shared.inputs.values())):
            value_range.outliers = []
        return shared

    @property
    def total(self) -> int:
        """The samples that were given, with those that were passed over."""
        return self.count + (self.copies or 0) + self.unlabelled + self.calibration_left_out

    @property
    def metrics(self) -> list[Measurement]:
        """The metrics of the whole set that a budget can name."""
        return [found for found in self.measurements_of("whole") if not found.is_side]

    def measurements_of(self, *kinds: str) -> list[Measurement]:
        return [found for found in self.measurements if found.scope.kind in kinds]

    @property
    def metric_by_labels(self) -> Measurement | None:
        """The first metric that can tell the better of any two models."""
        return next((metric for metric in self.metrics if metric.by_labels), None)

    @property
    def independent_count(self) -> int:
        """How many independent units an interval rests on: the groups, or else the samples."""
        return self.groups or self.count

    @property
    def main_metric(self) -> Measurement | None:
        """The metric that the gate's accuracy budgets apply to."""
        return next(iter(self.metrics), None)

    @property
    def float_digests(self) -> list[str]:
        """The float model as its file was given, and as it was exported, which stays the same if it is saved again."""
        model = self.reference
        digests = {model.source_digest, model.digest, model.structure.content_digest} if model else set()
        if self.candidate:
            digests = {*digests, self.candidate.source_digest} - {self.candidate.digest}
        return sorted(filter(None, digests))

    @property
    def lowest_sqnr_db(self) -> float | None:
        return min((errors.sqnr_db for errors in self.outputs.values() if errors.sqnr_db is not None), default=None)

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
    judged: int | None = None
    """The distinct samples that the candidate was not calibrated on, on which the figures rest."""
    groups: int | None = None
    tokens: int | None = None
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
    findings: list[Finding]
    left_out: list[str] = []
    to_label: int | None = None
    labelled: int | None = None
    """The disagreements among unlabelled samples that still have no label, and those that have one."""
    target: TargetFacts | None = None
    on_host: HostComparison | None = None
    batches: str | None = None
    in_batches: "EvaluationSummary | None" = None

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, fields: Any) -> Any:
        return upgrade_summary(fields) if isinstance(fields, dict) and not fields.get("metrics") else fields
