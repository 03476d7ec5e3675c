"""Metrics, as functions of the evidence of some of the samples."""

import abc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays, row_count
from airflow_plugin.core.documents.measurements import MetricLabel

Evidence = Arrays
"""What a task keeps of one model's outputs: small named arrays, with one row for each sample."""
RANK = "rank"
"""In the reference's evidence: each row's place in an order that follows from its content alone."""
Measure = Callable[[Array], Array]
"""From a mask of the samples that count to the figure of each class, or to one figure. NaN is an undefined one."""
_VALUES_AT_ONCE = 1 << 18
_PARTIAL_RATE = 0.1
_PARTIAL_AREA_BY_CHANCE = _PARTIAL_RATE**2 / 2


@dataclass(frozen=True)
class MetricDefinition(abc.ABC):
    """A metric's value is the mean over the classes in which it is defined."""

    label: MetricLabel
    dependence: ClassVar[float] = 1
    """How many times its own weight one sample's answer can cost, through the scores of others."""
    usual_loss: ClassVar[float] = 1
    """The share of its weight that a damaged sample usually loses. The simulation shows how low it may be."""

    @abc.abstractmethod
    def measure(self, evidence: Evidence) -> Measure:
        """Do once what does not depend on the mask, such as sorting. An interval calls the result many times."""

    @abc.abstractmethod
    def sample_weights(self, evidence: Evidence) -> list[Array]:
        """Return how much each class's figure would lose if one sample's answer were lost, as [samples, classes].

        It bounds the damage that the samples may happen not to show. Each array is one kind of damage.
        """

    def hits(self, evidence: Evidence) -> Array | None:
        """Return each sample's hit or miss, if the metric is just the share of hits. That has a better interval."""
        return None

    def by_classes(self, evidence: Evidence) -> Iterator[Evidence]:
        """Yield the evidence a few classes at a time, if each class's figure needs only its own. That bounds memory."""
        yield evidence

    def value(self, evidence: Evidence) -> float:
        return mean_over_classes(self.measure(evidence)(np.ones(row_count(evidence), bool)))


@dataclass(frozen=True)
class MeanOf(MetricDefinition):
    """The mean of one array of the evidence, which holds a score for each sample. A bool array is hits and misses."""

    array: str
    root: bool = False
    """Take the square root of the mean."""
    counted_by: str | None = None
    """The array that says how much each score counts, where that is not 1. The scores are multiplied by it already."""

    def measure(self, evidence: Evidence) -> Measure:
        scores, power = as_columns(evidence[self.array]), 0.5 if self.root else 1
        counts = as_columns(evidence[self.counted_by]) if self.counted_by else None
        return lambda kept: divide(kept @ scores, kept.sum() if counts is None else kept @ counts) ** power

    def sample_weights(self, evidence: Evidence) -> list[Array]:
        scores = as_columns(evidence[self.array])
        if self.label.unit == "share":
            return [shares_of(np.ones_like(scores))]
        # An error has no bound, so it is taken to double. That adds three times its square, and half of that to a root.
        figures = np.abs(self.measure(evidence)(np.ones(len(scores), bool)))
        return [shares_of(np.abs(scores)) * figures * (1.5 if self.root else 1)]

    def hits(self, evidence: Evidence) -> Array | None:
        return evidence[self.array] if evidence[self.array].dtype == bool else None


@dataclass(frozen=True)
class RatioOf(MetricDefinition):
    """The sum of one array of the evidence over that of another, in the classes that the labels hold."""

    numerator: str
    denominator: str
    labelled: str
    """The array that counts each class in a sample's label."""

    def measure(self, evidence: Evidence) -> Measure:
        columns = [as_columns(evidence[name]) for name in (self.numerator, self.denominator, self.labelled)]

        def ratios(kept: Array) -> Array:
            weights = kept.astype(np.float64)
            numerator, denominator, labelled = (weights @ column for column in columns)
            return np.where(labelled > 0, np.nan_to_num(divide(numerator, denominator)), np.nan)

        return ratios

    def sample_weights(self, evidence: Evidence) -> list[Array]:
        return [shares_of(as_columns(evidence[name])) for name in (self.labelled, self.denominator)]

    def by_classes(self, evidence: Evidence) -> Iterator[Evidence]:
        return few_columns_of(evidence, self.numerator, self.denominator, self.labelled)


@dataclass(frozen=True)
class Overlap(RatioOf):
    """What is right, over all that is labelled or answered, as in an IoU or an F1."""

    def sample_weights(self, evidence: Evidence) -> list[Array]:
        """A sample can lose what it has right."""
        right, union = (as_columns(evidence[name]) for name in (self.numerator, self.denominator))
        return [right / np.maximum(1, union.sum(axis=0))]


def as_columns(array: Array) -> Array:
    return array.reshape(len(array), -1).astype(np.float64)


def few_columns_of(evidence: Evidence, *names: str) -> Iterator[Evidence]:
    arrays = {name: evidence[name].reshape(len(evidence[name]), -1) for name in names}
    rows, columns = arrays[names[0]].shape
    step = max(1, _VALUES_AT_ONCE // rows)
    for start in range(0, columns, step):
        yield {name: array[:, start : start + step] for name, array in arrays.items()}


def divide(numerator: Array | float, denominator: Array | float) -> Array:
    """Divide, with NaN for 0 / 0 and no warning."""
    with np.errstate(all="ignore"):
        return np.asarray(np.true_divide(numerator, denominator))


def shares_of(amounts: Array) -> Array:
    """Return each sample's share of each column's sum."""
    return np.nan_to_num(divide(amounts, amounts.sum(axis=0)))


def mean_over_classes(figures: Array) -> float:
    defined = figures[~np.isnan(figures)]
    return float(defined.mean()) if defined.size else math.nan


def finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


class Ranking:
    """One class's samples from the highest score down. One whose label is unknown has NaN, and is left out."""

    def __init__(self, scores: Array, is_positive: Array) -> None:
        self._order = np.argsort(-scores)[: np.count_nonzero(~np.isnan(scores))]
        self._is_positive, ranked = is_positive[self._order], scores[self._order]
        self._ends = np.flatnonzero(ranked != np.append(ranked[1:], np.nan))
        self.thresholds = ranked[self._ends]

    def counts(self, kept: Array) -> tuple[Array, Array]:
        """Return the positives and the negatives that score at least each threshold, after a first point of none."""
        ranked = kept.take(self._order)
        positives, seen = (
            np.cumsum(mask, dtype=np.int32).take(self._ends) for mask in (ranked & self._is_positive, ranked)
        )
        return np.append(0.0, positives), np.append(0.0, seen - positives)


def _area_under_curve(positives: Array, negatives: Array) -> float:
    return float(divide(np.diff(negatives) @ (positives[1:] + positives[:-1]), 2 * positives[-1] * negatives[-1]))


def _partial_area(positives: Array, negatives: Array) -> float:
    """Return the area up to a tenth of the negatives, scaled by McClish's rule so that chance is 0.5 and perfect 1."""
    if not (positives[-1] and negatives[-1]):
        return math.nan
    end = _PARTIAL_RATE * negatives[-1]
    stop = int(np.searchsorted(negatives, end, "right"))
    last_step = slice(stop - 1, stop + 1)
    heights = np.append(positives[:stop], np.interp(end, negatives[last_step], positives[last_step]))
    widths = np.diff(np.append(negatives[:stop], end))
    area = np.sum(widths * (heights[1:] + heights[:-1]) / 2) / (positives[-1] * negatives[-1])
    return float(0.5 + 0.5 * (area - _PARTIAL_AREA_BY_CHANCE) / (_PARTIAL_RATE - _PARTIAL_AREA_BY_CHANCE))


def _average_precision(positives: Array, negatives: Array) -> float:
    precisions = positives[1:] / np.maximum(1, positives[1:] + negatives[1:])
    return float(divide(np.diff(positives) @ precisions, positives[-1]))


@dataclass(frozen=True)
class RankingMetric(MetricDefinition):
    """It reads the arrays `score` and `is_positive`, which have a column for each class."""

    of_counts: Callable[[Array, Array], float]
    negative_weight: float = 1
    """What the negatives together can cost, where the positives can cost 1."""

    def measure(self, evidence: Evidence) -> Measure:
        scores, is_positive = (evidence[name].reshape(len(evidence[name]), -1).T for name in ("score", "is_positive"))
        rankings = list(map(Ranking, scores, is_positive))
        return lambda kept: np.array([self.of_counts(*ranking.counts(kept)) for ranking in rankings])

    def sample_weights(self, evidence: Evidence) -> list[Array]:
        is_positive = as_columns(evidence["is_positive"])
        is_negative = (1 - is_positive) * ~np.isnan(evidence["score"]).reshape(is_positive.shape)
        return [shares_of(is_positive), self.negative_weight * shares_of(is_negative)]

    def by_classes(self, evidence: Evidence) -> Iterator[Evidence]:
        return few_columns_of(evidence, "score", "is_positive")


AUC = RankingMetric(MetricLabel(name="auc", title="AUC", unit="share"), _area_under_curve)
PARTIAL_AUC = RankingMetric(
    MetricLabel(name="partial_auc", title="partial AUC", unit="share"),
    _partial_area,
    negative_weight=0.5 / (_PARTIAL_RATE - _PARTIAL_AREA_BY_CHANCE),
)
AVERAGE_PRECISION = RankingMetric(
    MetricLabel(name="average_precision", title="average precision", unit="share"), _average_precision
)


def ranking_scores(values: Array) -> Array:
    """Return scores that can be sorted. NaN, which fails the gate anyway, ranks last."""
    return np.nan_to_num(values.astype(np.float64), nan=-np.finfo(np.float64).max)
