"""Metrics, as functions of weighted evidence."""

import abc
import math
from dataclasses import dataclass

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.metric import Metric, MetricLabel, PairedDrops

Evidence = Arrays
"""What a task keeps of one model's outputs: small named arrays, with one row for each sample."""


@dataclass(frozen=True)
class MetricDefinition(abc.ABC):
    label: MetricLabel

    @abc.abstractmethod
    def value(self, evidence: Evidence, weights: Array | None = None) -> float:
        """Return one model's figure. A weight says how often a sample counts, so a resample needs no new evidence."""

    @abc.abstractmethod
    def drops(self, reference: Evidence, candidate: Evidence) -> PairedDrops | None:
        """Return what the interval of the drop is computed from, or None if the evidence allows none."""

    def compare(self, reference: Evidence, candidate: Evidence) -> Metric:
        values = finite_or_none(self.value(reference)), finite_or_none(self.value(candidate))
        return self.label.measured(*values, self.drops(reference, candidate))


@dataclass(frozen=True)
class MeanOf(MetricDefinition):
    """The mean of one array of the evidence, which holds a score for each sample. A bool array is hits and misses."""

    array: str

    def value(self, evidence: Evidence, weights: Array | None = None) -> float:
        return float(np.average(evidence[self.array].astype(np.float64), weights=weights))

    def drops(self, reference: Evidence, candidate: Evidence) -> PairedDrops | None:
        drops = reference[self.array].astype(np.float64) - candidate[self.array]
        if not self.label.higher_is_better:
            drops = -drops
        if reference[self.array].dtype == bool:
            lost_and_gained = int(np.count_nonzero(drops > 0)), int(np.count_nonzero(drops < 0))
            return PairedDrops(count=len(drops), mean=drops.mean(), lost_and_gained=lost_and_gained)
        if len(drops) < 2 or not np.isfinite(drops).all():
            return None
        return PairedDrops(count=len(drops), mean=drops.mean(), deviation=drops.std(ddof=1))


def finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
