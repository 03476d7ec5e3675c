"""Named metrics with intervals: all that the gate, the report, the history and the trend know of a task."""

from typing import Any, Literal

from airflow_plugin.core.documents.base import Value, omitted_when
from airflow_plugin.core.wording.numbers import Unit


class Interval(Value):
    """A confidence interval around an estimate."""

    estimate: float
    lower: float
    upper: float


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
    stake: float | None = omitted_when(None)
    """What the metric would lose with one sample's answer, times `count`. It is set where the jackknife was used."""
    freedom: float | None = omitted_when(None)
    """The degrees of freedom of that jackknife's `deviation`."""
    are_groups: bool = omitted_when(False)
    is_share: bool = omitted_when(False)
    samples_per_group: float = omitted_when(1)
    """Beside `lost_and_gained`, where samples are related: how many of them count as one."""

    @property
    def counted(self) -> str:
        return "groups" if self.are_groups else "samples"


class MetricLabel(Value):
    """What a metric is called, and how to read it."""

    name: str
    """Its key in summaries, such as "mae"."""
    title: str
    """Its name within a sentence, such as "mean error"."""
    unit: Unit = "number"
    higher_is_better: bool = True
    by_labels: bool = omitted_when(True)
    """False for likeness to the reference, which cannot tell the better of two models that were trained apart."""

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
    chance: float | None = omitted_when(None)
    """What a model that knows nothing would score, where the reference is held to that."""
    reference_error: float | None = omitted_when(None)
    candidate_error: float | None = omitted_when(None)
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

    scope: Scope = omitted_when(Scope())
    is_side: bool = omitted_when(False)
    """No budget can name it. It is watched for gross damage that the main metric is blind to."""
    at_threshold: bool = omitted_when(False)
    """It counts decisions, and so means nothing to someone who chooses the threshold afresh for each model."""
    why_undefined: str | None = omitted_when(None)


class MetricSummary(Metric):
    drop: Interval | None
    """At 95% confidence."""
