"""A classifier's results, under the names that stored evaluations and summaries were released with.

Other modules read them as named metrics, through `Accuracy.metrics` and `AccuracySummary.metrics`.
"""

from airflow_plugin.core.documents.base import Value, omitted_when
from airflow_plugin.core.documents.metric import Interval, Metric, MetricLabel, MetricSummary, PairedDrops

TOP1 = MetricLabel(name="top1", title="top-1", unit="share")
TOP5 = MetricLabel(name="top5", title="top-5", unit="share")


class TopK(Value):
    """The share of samples whose label has the highest score, and one of the five highest."""

    top1: float
    top5: float


class ClassLoss(Value):
    """A class of which the candidate lost more samples than it gained."""

    label: int
    name: str | None
    samples: int
    lost: int
    gained: int
    reference_right: int | None = omitted_when(None)
    """How many of the samples the reference gets right. The first release did not store it."""
    samples_per_group: float | None = omitted_when(None)
    """With groups: how many of this class's samples count as one. Classes can differ much in that."""

    @property
    def drop(self) -> float:
        """The fall in the class's recall."""
        return (self.lost - self.gained) / self.samples

    @property
    def recalls(self) -> tuple[float, float] | None:
        """The reference's recall and the candidate's."""
        if self.reference_right is None:
            return None
        return self.reference_right / self.samples, (self.reference_right - self.lost + self.gained) / self.samples


class Accuracy(Value):
    reference: TopK
    candidate: TopK
    lost: int
    """Samples that only the reference gets right."""
    gained: int
    """Samples that only the candidate gets right."""
    classes: int
    chance: float
    """What the reference would score if its answers were dealt to the samples at random."""
    labels_out_of_range: int
    top1_by_offset: dict[int, float]
    """The reference's top-1 if the key were added to every label."""
    top1_if_renumbered: float | None = omitted_when(None)
    """About what the reference would score with the classes in another order, where that is clearly more."""
    class_losses: list[ClassLoss]
    """Those that lost the most samples come first."""
    classes_in_data: int | None = omitted_when(None)
    rare_classes: ClassLoss | None = omitted_when(None)
    """The classes with too few samples to be judged one by one, taken together. Its label is the number of them."""
    false_answers: list[ClassLoss] = omitted_when([])
    """Classes that the candidate names wrongly more often. `samples` are its answers, and `lost` its new wrong ones."""

    def metrics(self, count: int) -> list[Metric]:
        drops = PairedDrops(
            count=count, mean=(self.lost - self.gained) / count, lost_and_gained=(self.lost, self.gained)
        )
        top1 = TOP1.measured(self.reference.top1, self.candidate.top1, drops)
        if self.classes <= 5:  # Every label is then among the five highest scores.
            return [top1, TOP5.measured(None, None)]
        return [top1, TOP5.measured(self.reference.top5, self.candidate.top5)]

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
