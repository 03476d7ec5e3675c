"""Named metrics with intervals: all that the gate, the report, the history and the trend know of a task."""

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

    @property
    def heading(self) -> str:
        has_its_own_capitals = self.title[1:2].isupper()  # As "mAP" has.
        return self.title if has_its_own_capitals else self.title[:1].upper() + self.title[1:]

    @property
    def drop_unit(self) -> Unit:
        return "points" if self.unit == "share" else self.unit

    def measured(self, reference: float | None, candidate: float | None, drops: PairedDrops | None = None) -> "Metric":
        """Return this metric with both models' values."""
        return Metric(**dict(self), reference=reference, candidate=candidate, drops=drops)


class Metric(MetricLabel):
    """One metric of both models. A positive drop always means that the candidate is worse."""

    reference: float | None
    candidate: float | None
    drops: PairedDrops | None = None
    """None where no interval can be given."""
    chance: float | None = omitted_when(None)
    """What a model that knows nothing would score, where the reference is held to that."""
    reference_error: float | None = omitted_when(None)
    """The standard error of `reference`, beside `chance`."""


class MetricSummary(Metric):
    drop: Interval | None
    """At 95% confidence."""
