"""How far any metric's drop can be trusted, found by leaving some of the samples out at a time (the jackknife).

The result is a spread and a weight. `intervals.guarded_interval` turns the two into an interval at any confidence.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array, row_count
from airflow_plugin.core.documents.measurements import Measurement, PairedDrops
from airflow_plugin.core.metrics.definitions import RANK, Evidence, MetricDefinition, finite_or_none, mean_over_classes

_MAX_FOLDS = 50
"""With more, an interval would be under 3% narrower."""


class ComparedMetric(NamedTuple):
    overall: Measurement
    by_class: dict[int, Measurement]
    """Each class that the labels hold, if the metric is a mean over several."""


def rank_by_content(reference: Evidence, candidate: Evidence, inputs: Array | None) -> Array:
    """Rank the rows so that their order, the numbers of the classes and the units do not decide their folds.

    `inputs` is a hash of each row's input, which tells rows with the same evidence apart.
    """
    keys = []
    for array in (array for side in (reference, candidate) for array in side.values()):
        if array.dtype.kind == "f" or (array.dtype.kind == "i" and array.ndim > 1):
            keys.append(np.fmax.reduce(array.reshape(len(array), -1), axis=1))
        elif array.dtype == object and isinstance(array[0], np.ndarray) and array[0].dtype.names:  # A detector's boxes.
            keys.append(np.array([boxes["score"].sum() for boxes in array]))
    keys += [] if inputs is None else [inputs]
    ranks = np.arange(row_count(reference))
    ranks[np.lexsort(keys[::-1]) if keys else ranks] = ranks.copy()
    return ranks


def compare_metric(
    definition: MetricDefinition, reference: Evidence, candidate: Evidence, groups: Array | None = None
) -> ComparedMetric:
    """Measure both models, and the drop between them. `groups` holds a number for each sample."""
    before, after = definition.hits(reference), definition.hits(candidate)
    if before is not None and after is not None and groups is None:
        return _compare_hits(definition, before, after)
    units = _units(reference.get(RANK, np.arange(row_count(reference))), groups)
    reference_figures, candidate_figures = (_leave_out(definition, side, units) for side in (reference, candidate))
    drops = (reference_figures - candidate_figures) * (1 if definition.label.higher_is_better else -1)
    is_defined = ~np.isnan(reference_figures[0, :-1])

    def compared(column: int, column_weights: Array) -> Measurement:
        paired = _paired_drops(drops[:, column], [np.bincount(units, weight) for weight in column_weights])
        if paired:
            paired.deviation *= definition.dependence
            paired.usual_stake = max(paired.usual_stake or 0, definition.usual_loss * (paired.stake or 0))
            paired.are_groups, paired.is_share = groups is not None, definition.label.unit == "share"
        values = (finite_or_none(figures[0, column]) for figures in (reference_figures, candidate_figures))
        return definition.label.measured(next(values), next(values), paired)

    by_class, total_weights = {}, np.zeros(())
    for label, weights in enumerate(_weights_of_each_class(definition, reference)):
        total_weights = total_weights + (weights if is_defined[label] else np.zeros_like(weights))
        if is_defined[label] and len(is_defined) > 1:
            by_class[label] = compared(label, weights)
    overall = compared(-1, total_weights / max(1, is_defined.sum()))
    overall.reference_error, overall.candidate_error = (
        finite_or_none(math.sqrt(np.square(_influences(figures[1:, -1])).sum()))
        for figures in (reference_figures, candidate_figures)
    )
    return ComparedMetric(overall, by_class)


def _weights_of_each_class(definition: MetricDefinition, reference: Evidence) -> Iterator[Array]:
    """Yield arrays with a row for each kind of damage, and a column for each sample."""
    for some_classes in definition.by_classes(reference):
        yield from definition.dependence * np.stack(definition.sample_weights(some_classes)).transpose(2, 0, 1)


def samples_per_group(groups: Array | None) -> float:
    """Return the mean size of a sample's own group, which is how many count as one (Kish's design effect)."""
    sizes = np.ones(1) if groups is None else np.unique(groups, return_counts=True)[1]
    return float(sizes @ sizes / sizes.sum())


def _units(ranks: Array, groups: Array | None) -> Array:
    """Number what is independent, each sample or each group, from 0 in the order of the ranks."""
    if groups is not None:
        places = np.unique(groups, return_inverse=True)[1]
        lowest = np.full(places.max() + 1, ranks.max())
        np.minimum.at(lowest, places, ranks)
        ranks = lowest[places]
    return ranks if groups is None and ranks.max() < len(ranks) else np.unique(ranks, return_inverse=True)[1]


def _compare_hits(definition: MetricDefinition, before: Array, after: Array) -> ComparedMetric:
    count, lost, gained = len(before), int((before & ~after).sum()), int((after & ~before).sum())
    drops = PairedDrops(count=count, mean=(lost - gained) / count, lost_and_gained=(lost, gained))
    metric = definition.label.measured(before.mean(), after.mean(), drops)
    metric.reference_error, metric.candidate_error = (float(side.std()) / math.sqrt(count) for side in (before, after))
    return ComparedMetric(metric, {})


def _leave_out(definition: MetricDefinition, evidence: Evidence, units: Array) -> Array:
    """Return a row for all samples, then one without each fold. Its columns are the classes, and last their mean."""
    unit_count = int(units.max()) + 1
    fold_count = min(unit_count, _MAX_FOLDS)
    folds = (np.random.default_rng(0).permutation(unit_count) % fold_count).astype(np.int8)[units]
    measures = map(definition.measure, definition.by_classes(evidence))
    rows = np.hstack([[measure(folds != fold) for fold in range(-1, fold_count)] for measure in measures])
    return np.array([[*figures, mean_over_classes(figures)] for figures in rows])


def _influences(without_each_fold: Array) -> Array:
    """Return what each fold adds to a figure, scaled so that their squares sum to its variance."""
    count = len(without_each_fold)
    return np.asarray((without_each_fold.mean() - without_each_fold) * math.sqrt((count - 1) / count))


def _paired_drops(drops: Array, weights_by_kind: list[Array]) -> PairedDrops | None:
    if not np.isfinite(drops[0]):
        return None
    count = len(weights_by_kind[0])
    if not np.isfinite(drops).all():  # The metric hangs on one fold, such as that of the only positive.
        return PairedDrops(count=count, mean=drops[0], stake=0, freedom=0)
    influences = _influences(drops[1:])
    variance = np.square(influences).sum()
    weights_by_kind = [sample_weights for sample_weights in weights_by_kind if sample_weights.any()]
    # Damage strikes a share of the metric, so a sample is struck in proportion to its weight.
    typical_weights = [sample_weights @ sample_weights / sample_weights.sum() for sample_weights in weights_by_kind]
    effective_counts = [
        sample_weights.sum() ** 2 / (sample_weights @ sample_weights) for sample_weights in weights_by_kind
    ]
    skew = (influences**3).sum() / variance if variance else 0  # It is the size of the losses, if they are few.
    return PairedDrops(
        count=count,
        mean=drops[0],
        deviation=math.sqrt(variance * count),
        stake=max(0, skew, *typical_weights) * count,
        usual_stake=max(0, skew) * count,
        freedom=min([len(influences), *effective_counts]) - 1,
    )
