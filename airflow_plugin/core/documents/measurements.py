"""What a task measures: a metric in a scope, and the figures of a classifier."""

from typing import Any, Literal

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.base.wording import Unit


class Interval(Value):
    """A confidence interval around an estimate."""

    estimate: float
    lower: float
    upper: float


class Disagreements(Value):
    """The samples on which two models answer differently. No other can be lost or gained, with a label or without.

    They stand in a random order. One's weight is the share of its decisions that differ, so for a classifier it is 1.
    """

    samples: int
    """All that were compared, the labelled ones too."""
    samples_per_group: float = 1
    count: int
    weight: float
    labelled: list[tuple[int, float, float]]
    """For each that has a label: its place in the order, its weight, and how much worse the candidate did on it."""
    by_dataset: "PairedDrops | None" = None
    """What the labelled dataset shows by itself, if there is one."""

    @property
    def open_count(self) -> int:
        return self.count - len(self.labelled)


class PairedDrops(Value):
    """How much worse the candidate scored than the reference, sample by sample.

    It is enough to compute the drop's interval at any confidence, so a gate needs no samples.
    """

    count: int
    """The samples, or the groups of them, that are independent of each other."""
    mean: float
    deviation: float = 0.0
    lost_and_gained: tuple[int, int] | None = None
    """Where every score is 0 or 1: how many samples only the reference gets right, and how many only the candidate."""
    stake: float | None = None
    """What the metric would lose with one sample's answer, times `count`. It is set where the jackknife was used."""
    usual_stake: float | None = None
    """The same for a usual loss, which need not be of the whole answer."""
    freedom: float | None = None
    """The degrees of freedom of that jackknife's `deviation`."""
    are_groups: bool = False
    counted_as: str | None = None
    """The task's own word for them, such as "queries"."""
    is_share: bool = False
    samples_per_group: float = 1
    """Beside `lost_and_gained`, where samples are related: how many of them count as one."""
    disagreements: Disagreements | None = None
    """Where unlabelled samples count too. Of the other fields, only `count` and `mean` are then set."""

    @property
    def by_labels_alone(self) -> "PairedDrops | None":
        return self.disagreements.by_dataset if self.disagreements else self

    @property
    def counted(self) -> str:
        return self.counted_as or ("groups" if self.are_groups else "samples")


class MetricLabel(Value):
    """What a metric is called, and how to read it."""

    name: str
    """Its key in summaries, such as "mae"."""
    title: str
    """Its name within a sentence, such as "mean error"."""
    unit: Unit = "number"
    higher_is_better: bool = True
    by_labels: bool = True
    """False for likeness to the reference, which cannot tell the better of two models that were trained apart."""
    question: str | None = None
    """One that every verdict answers, by whether this metric would hold the main one's budget."""

    @property
    def heading(self) -> str:
        has_its_own_capitals = self.title[1:2].isupper()  # As "mAP" has.
        return self.title if has_its_own_capitals else self.title[:1].upper() + self.title[1:]

    @property
    def drop_unit(self) -> Unit:
        return "points" if self.unit == "share" else self.unit

    def measured(
        self, reference: float | None, candidate: float | None, drops: PairedDrops | None = None, **more: Any
    ) -> "Measurement":
        """Return this metric with both models' values."""
        label = {name: getattr(self, name) for name in MetricLabel.model_fields}
        return Measurement(**label, reference=reference, candidate=candidate, drops=drops, **more)


class Metric(MetricLabel):
    """One metric of both models. A positive drop always means that the candidate is worse."""

    reference: float | None
    candidate: float | None
    drops: PairedDrops | None = None
    """None where no interval can be given."""
    chance: float | None = None
    """What a model that knows nothing would score, where the reference is held to that."""
    reference_error: float | None = None
    candidate_error: float | None = None
    """The standard errors of the two values, each by itself."""


class Scope(Value, frozen=True):
    """What a measurement is about: the whole set, a class, a slice of the samples, or a channel of the output."""

    kind: Literal["whole", "class", "slice", "channel"] = "whole"
    column: str = ""
    value: str | None = None
    """None where `column` is words for several at once, such as "the 12 rarest classes together"."""
    samples: int = 0

    @property
    def title(self) -> str:
        return self.column if self.value is None else f'{self.column} "{self.value}"'


class Measurement(Metric):
    """One metric in one scope. It is all that a task tells the gate's rules."""

    scope: Scope = Scope()
    is_side: bool = False
    """No budget can name it. It is watched for gross damage that the main metric is blind to."""
    at_threshold: bool = False
    """It counts decisions, and so means nothing to someone who chooses the threshold afresh for each model."""
    why_undefined: str | None = None


class MetricSummary(Metric):
    drop: Interval | None
    """At 95% confidence."""


TOP1 = MetricLabel(name="top1", title="top-1", unit="share")
TOP5 = MetricLabel(name="top5", title="top-5", unit="share")
CLASS_RECALL = MetricLabel(name="recall", title="recall", unit="share")
CLASS_AGREEMENT = MetricLabel(name="agreement", title="agreement with the reference", unit="share", by_labels=False)
FALSE_ANSWERS = MetricLabel(
    name="false_answers", title="share of new mistakes among its answers", unit="share", higher_is_better=False
)
RIGHT_DECISIONS = MetricLabel(name="accuracy", title="accuracy", unit="share")


class TopK(Value):
    """The share of samples whose label has the highest score, and one of the five highest."""

    top1: float
    top5: float


class Accuracy(Value):
    reference: TopK
    candidate: TopK
    lost: int
    """Samples that only the reference gets right."""
    gained: int
    """Samples that only the candidate gets right."""
    classes: int
    labels_out_of_range: int
    top1_by_offset: dict[int, float]
    """The reference's top-1 if the key were added to every label."""
    top1_if_renumbered: float | None = None
    """About what the reference would score with the classes in another order, where that is clearly more."""
    classes_in_data: int | None = None

    def summary(self, drop: Interval) -> "AccuracySummary":
        return AccuracySummary(
            reference=self.reference, candidate=self.candidate, lost=self.lost, gained=self.gained, drop=drop
        )


class AccuracySummary(Value):
    reference: TopK
    candidate: TopK
    lost: int
    gained: int
    drop: Interval


class Confidence(Value):
    """The mean probability that each model gives its top class."""

    reference: float | None
    candidate: float | None
    shift: float | None


class Flip(Value):
    """A sample on which the two models name different classes. The class -1 stands for scores that hold NaN."""

    id: int | str
    row: int
    label: int | None
    reference: int
    candidate: int
    reference_confidence: float | None
    candidate_confidence: float | None
    picture: str | None = None
    """A PNG, in base 64."""


def class_name(names: list[str] | None, label: int) -> str | None:
    return names[label] if names and 0 <= label < len(names) else None


class ClassFit(Value):
    """The share of right answers with the labels as they are, with 1 added or taken off, and in another order."""

    right: float
    by_offset: dict[int, float]
    if_renumbered: float | None = None
