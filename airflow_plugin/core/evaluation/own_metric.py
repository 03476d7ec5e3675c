"""A per-sample score that the DAG's author supplies."""

import math
from collections import Counter

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.environment.user_code import load_function
from airflow_plugin.core.wording.errors import InputError


class MetricResult(Value):
    name: str
    reference: float | None
    candidate: float | None
    drop: float | None
    deviation: float | None
    """Of the per-sample drop."""
    lost_and_gained: tuple[int, int] | None = None
    """Set if every score is 0 or 1. Student's interval would have no width where the models never disagree."""


class OwnMetric:
    def __init__(self, name: str) -> None:
        self._name, self._function = name, load_function(name)
        self._count = 0
        self._outcomes: Counter[tuple[float, float] | None] = Counter()
        self._reference = self._drop = self._squares = 0.0

    def add(self, reference: Arrays, candidate: Arrays, inputs: Arrays, labels: Array | None) -> None:
        for row in range(len(next(iter(reference.values())))):
            sample = {name: array[row] for name, array in inputs.items()}
            label = None if labels is None else int(labels[self._count])
            ours, theirs = (
                self._score({n: a[row] for n, a in side.items()}, sample, label) for side in (reference, candidate)
            )
            self._count += 1
            self._outcomes[(ours, theirs) if {ours, theirs} <= {0, 1} else None] += 1
            self._reference += (ours - self._reference) / self._count
            step = ours - theirs - self._drop  # Welford's update.
            self._drop += step / self._count
            self._squares += step * (ours - theirs - self._drop)

    def _score(self, outputs: Arrays, inputs: Arrays, label: int | None) -> float:
        value = self._function(outputs, inputs, label)
        try:
            return float(value)
        except (TypeError, ValueError):
            raise InputError(f'"{self._name}" returned {value!r:.60}, but one number is needed') from None

    def result(self) -> MetricResult:
        deviation = math.sqrt(max(0, self._squares) / (self._count - 1)) if self._count > 1 else math.nan
        figures = {
            "reference": self._reference,
            "candidate": self._reference - self._drop,
            "drop": self._drop,
            "deviation": deviation,
        }
        return MetricResult(
            name=self._name,
            lost_and_gained=None if self._outcomes[None] else (self._outcomes[1, 0], self._outcomes[0, 1]),
            **{name: v if math.isfinite(v) else None for name, v in figures.items()},
        )
