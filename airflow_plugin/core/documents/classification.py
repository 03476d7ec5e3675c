"""A classifier's results, under the names that stored evaluations and summaries were released with.

The gate reads none of these, but the evaluation's measurements.
"""

from airflow_plugin.core.documents.base import Value, omitted_when
from airflow_plugin.core.documents.metric import Interval, MetricLabel, MetricSummary, PairedDrops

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
    top1_if_renumbered: float | None = omitted_when(None)
    """About what the reference would score with the classes in another order, where that is clearly more."""
    classes_in_data: int | None = omitted_when(None)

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

    def metrics(self, count: int) -> list[MetricSummary]:
        drops = PairedDrops(count=count, mean=self.drop.estimate, lost_and_gained=(self.lost, self.gained))
        top1 = TOP1.measured(self.reference.top1, self.candidate.top1, drops)
        top5 = TOP5.measured(self.reference.top5, self.candidate.top5)
        return [MetricSummary(**dict(top1), drop=self.drop), MetricSummary(**dict(top5), drop=None)]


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
