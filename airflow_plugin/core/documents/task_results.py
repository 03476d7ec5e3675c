"""The parts of an evaluation that any task may have: slices, a threshold, charts and examples."""

from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.documents.check import Status
from airflow_plugin.core.documents.metric import Interval, PairedDrops

CLASS_COLUMN = "class"
"""The name under which slices by class are asked for and listed."""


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


class Example(Value):
    """A sample on which the candidate did worse than the reference."""

    id: int | str
    label: View
    reference: View
    candidate: View
