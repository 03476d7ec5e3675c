"""Measuring decisions class by class, since a rare class can vanish while the main metric hardly moves.

A classifier's top class and a score's side of its threshold are measured alike, so that they are judged alike.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.classification import CLASS_RECALL, FALSE_ANSWERS
from airflow_plugin.core.documents.metric import Measurement, MetricLabel, PairedDrops, Scope
from airflow_plugin.core.documents.task_results import CLASS_COLUMN

_BALANCED_ACCURACY = MetricLabel(name="balanced_accuracy", title="balanced accuracy", unit="share")
_RARE_BELOW_SAMPLES = 12


def measure_classes(
    labels: Array, before: Array, after: Array, name_of: Callable[[int], str | None], groups: Array | None
) -> Iterator[Measurement]:
    """Yield each class's recall, and its new false answers if it has any. A class with no name is left out."""
    was_right, is_right = before == labels, after == labels
    for label, rows in _rows_by_value(labels):
        if name := name_of(label):
            yield share_kept(CLASS_RECALL, was_right[rows], is_right[rows], _of_rows(groups, rows), name)
    wrong_before = {label: len(rows) for label, rows in _rows_by_value(before[~was_right])}
    for label, rows in _rows_by_value(after):
        added = np.count_nonzero(~is_right[rows]) - wrong_before.get(label, 0)
        if added > 0 and label >= 0 and (name := name_of(label)):
            is_no_new_mistake = np.arange(len(rows)) >= added
            found = share_kept(FALSE_ANSWERS, np.ones(len(rows), bool), is_no_new_mistake, _of_rows(groups, rows), name)
            yield found.model_copy(update={"reference": 0.0, "candidate": added / len(rows), "is_side": True})


def share_kept(label: MetricLabel, was_right: Array, is_right: Array, groups: Array | None, name: str) -> Measurement:
    count, lost, gained = len(was_right), int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum())
    drops = PairedDrops(count=count, mean=(lost - gained) / count, lost_and_gained=(lost, gained))
    if groups is not None:  # The mean size of a sample's own group is how many count as one (Kish's design effect).
        sizes = np.unique(groups, return_counts=True)[1]
        drops.samples_per_group = float(sizes @ sizes / count)
    scope = Scope(kind="class", column=CLASS_COLUMN, value=name, samples=count)
    return label.measured(was_right.mean(), is_right.mean(), drops, scope=scope)


def with_the_rarest_together(classes: list[Measurement]) -> list[Measurement]:
    """Add the recall of the classes that have too few samples to be judged one by one."""
    rare = [found for found in classes if not found.is_side and found.scope.samples < _RARE_BELOW_SAMPLES]
    counts = [found.drops for found in rare if found.drops]
    if len(rare) < 2:
        return classes
    count = sum(drops.count for drops in counts)
    lost, gained = np.sum([drops.lost_and_gained or (0, 0) for drops in counts], axis=0).tolist()
    before = sum((found.reference or 0) * found.scope.samples for found in rare) / count
    drops = PairedDrops(count=count, mean=(lost - gained) / count, lost_and_gained=(lost, gained))
    drops.samples_per_group = sum(own.samples_per_group * own.count for own in counts) / count
    scope = Scope(kind="class", column=f"the {len(rare):,} rarest classes together", samples=count)
    return [*classes, rare[0].measured(before, before - drops.mean, drops, scope=scope)]


def balanced_accuracy(recalls: Array, sizes: Array, chance: float) -> Measurement:
    """Return the reference's mean recall over the classes, which unlike its accuracy no common class can inflate."""
    error = math.sqrt((recalls * (1 - recalls) / sizes).sum()) / len(recalls)
    return _BALANCED_ACCURACY.measured(recalls.mean(), None, chance=chance, reference_error=error, is_side=True)


def _rows_by_value(values: Array) -> Iterator[tuple[int, Array]]:
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def _of_rows(groups: Array | None, rows: Array) -> Array | None:
    return None if groups is None else groups[rows]
