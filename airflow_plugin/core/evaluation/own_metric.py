"""A per-sample score that the DAG's author supplies as `module:function`, averaged over both models' outputs."""

import math

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays, row_count
from airflow_plugin.core.documents.evaluation import OwnMetricResult
from airflow_plugin.core.documents.metric import MetricLabel, PairedDrops
from airflow_plugin.core.environment.user_code import load_function
from airflow_plugin.core.tasks.metrics import MeanOf, finite_or_none
from airflow_plugin.core.tasks.resampling import compare_metric
from airflow_plugin.core.wording.errors import InputError


class OwnMetric:
    def __init__(self, name: str, groups: Array | None) -> None:
        self._name, self._function, self._groups = name, load_function(name), groups
        self._scores: list[tuple[float, float]] = []
        """Kept only for samples in groups, which are not independent."""
        self._count = self._non_finite = 0
        self._mean_reference = self._mean_drop = self._drop_squares = 0.0
        self._lost = self._gained = 0
        self._is_hits_and_misses = True

    def add(self, reference: Arrays, candidate: Arrays, inputs: Arrays, labels: Array | None) -> None:
        for row in range(row_count(reference)):
            sample_inputs = _sample(inputs, row)
            label = None if labels is None else labels[row].item() if labels.ndim == 1 else labels[row]
            reference_score = self._score(_sample(reference, row), sample_inputs, label)
            self._add_scores(reference_score, self._score(_sample(candidate, row), sample_inputs, label))

    def _score(self, outputs: Arrays, inputs: Arrays, label: object) -> float:
        value = self._function(outputs, inputs, label)
        try:
            return float(value)
        except (TypeError, ValueError):
            raise InputError(f'"{self._name}" returned {value!r:.60}, but one number is needed') from None

    def _add_scores(self, reference: float, candidate: float) -> None:
        drop = reference - candidate
        self._count += 1
        if self._groups is not None:
            self._scores.append((reference, candidate))
        self._non_finite += not math.isfinite(drop)
        self._lost += drop > 0
        self._gained += drop < 0
        if not {reference, candidate} <= {0, 1}:
            self._is_hits_and_misses = False
        # Welford's updates, which keep a mean and a variance exact without holding the scores.
        self._mean_reference += (reference - self._mean_reference) / self._count
        step = drop - self._mean_drop
        self._mean_drop += step / self._count
        self._drop_squares += step * (drop - self._mean_drop)

    def result(self) -> OwnMetricResult:
        deviation = math.sqrt(max(0, self._drop_squares) / (self._count - 1)) if self._count > 1 else math.nan
        return OwnMetricResult(
            name=self._name,
            reference=finite_or_none(self._mean_reference),
            candidate=finite_or_none(self._mean_reference - self._mean_drop),
            drop=finite_or_none(self._mean_drop),
            deviation=finite_or_none(deviation),
            # Student's interval would have no width where such scores never disagree, so these get Tango's.
            lost_and_gained=(self._lost, self._gained) if self._is_hits_and_misses else None,
            non_finite=self._non_finite,
            grouped_drops=self._grouped_drops(),
        )

    def _grouped_drops(self) -> PairedDrops | None:
        if self._groups is None or self._non_finite:
            return None
        label = MetricLabel(name=self._name, title=self._name, unit="share" if self._is_hits_and_misses else "number")
        reference, candidate = ({"score": scores} for scores in np.array(self._scores).T)
        return compare_metric(MeanOf(label, "score"), reference, candidate, self._groups).overall.drops


def _sample(arrays: Arrays, row: int) -> Arrays:
    return {name: array[row] for name, array in arrays.items()}
