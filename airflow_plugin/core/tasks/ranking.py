"""Metrics of how well scores rank positive samples above negative ones. Equal scores share one point of the curve."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.metric import MetricLabel
from airflow_plugin.core.tasks.metrics import Evidence, Measure, MetricDefinition, as_columns, divide, shares_of

_PARTIAL_RATE = 0.1
_PARTIAL_AREA_BY_CHANCE = _PARTIAL_RATE**2 / 2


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
    negative_stake: float = 1
    """What the negatives together can cost, where the positives can cost 1."""

    def measure(self, evidence: Evidence) -> Measure:
        scores, is_positive = (evidence[name].reshape(len(evidence[name]), -1).T for name in ("score", "is_positive"))
        rankings = list(map(Ranking, scores, is_positive))
        return lambda kept: np.array([self.of_counts(*ranking.counts(kept)) for ranking in rankings])

    def stakes(self, evidence: Evidence) -> list[Array]:
        is_positive = as_columns(evidence["is_positive"])
        is_negative = (1 - is_positive) * ~np.isnan(evidence["score"]).reshape(is_positive.shape)
        return [shares_of(is_positive), self.negative_stake * shares_of(is_negative)]


AUC = RankingMetric(MetricLabel(name="auc", title="AUC", unit="share"), _area_under_curve)
PARTIAL_AUC = RankingMetric(
    MetricLabel(name="partial_auc", title="partial AUC", unit="share"),
    _partial_area,
    negative_stake=0.5 / (_PARTIAL_RATE - _PARTIAL_AREA_BY_CHANCE),
)
AVERAGE_PRECISION = RankingMetric(
    MetricLabel(name="average_precision", title="average precision", unit="share"), _average_precision
)


def ranking_scores(values: Array) -> Array:
    """Return scores that can be sorted. NaN, which fails the gate anyway, ranks last."""
    return np.nan_to_num(values.astype(np.float64), nan=-np.finfo(np.float64).max)
