"""From both models' evidence to the task's measurements: over all samples, in each slice and in each class."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.data.blocks import Array, slice_arrays
from airflow_plugin.core.documents.classification import class_name
from airflow_plugin.core.documents.metric import Measurement, Scope
from airflow_plugin.core.documents.task_results import CLASS_COLUMN
from airflow_plugin.core.evaluation.columns import Column
from airflow_plugin.core.tasks.metrics import finite_or_none
from airflow_plugin.core.tasks.resampling import compare_metric
from airflow_plugin.core.tasks.task import Paired, Task
from airflow_plugin.core.tasks.thresholds import at_threshold
from airflow_plugin.core.wording.errors import InputError

_MAX_SLICES = 1000


def measure(task: Task, paired: Paired, groups: Array | None, class_names: list[str] | None) -> Iterator[Measurement]:
    """Yield all but the slices. `groups` has a number for each row of the evidence."""
    chances = task.chance(paired.reference)
    compared = [compare_metric(definition, paired.reference, paired.candidate, groups) for definition in task.metrics]
    for metric, _ in compared:
        if metric.drops and paired.first_rows is not None:
            metric.drops.are_groups = True
        if metric.name in chances:
            metric.chance = finite_or_none(chances[metric.name])
        yield metric
    if task.class_counts:
        sizes = np.count_nonzero(paired.reference[task.class_counts], axis=0).tolist()
        for label, metric in compared[0].by_class.items():
            name = class_name(class_names, label) or str(label)
            metric.scope = Scope(kind="class", column=CLASS_COLUMN, value=name, samples=sizes[label])
            yield metric
    yield from task.more_measurements(paired, groups)


def measure_slices(
    name: str, column: Column, task: Task, paired: Paired, groups: Array | None
) -> Iterator[Measurement]:
    if len(column.values) > _MAX_SLICES:
        raise InputError(
            f'slice_by is "{name}", which has {len(column.values):,} different values, and {_MAX_SLICES:,} is the '
            "most; if it marks samples that belong together, give it as group_by"
        )
    for place, value in enumerate(column.values):
        if (rows := np.flatnonzero(column.places == place)).size:
            sides = slice_arrays(paired.reference, rows), slice_arrays(paired.candidate, rows)
            main, *decisions = (
                compare_metric(definition, *sides, None if groups is None else groups[rows]).overall
                for definition in (task.metrics[0], *task.decision_metrics)
            )
            main.why_undefined = task.why_undefined if main.reference is None else None
            for found in (main, *at_threshold(decisions)):
                found.scope = Scope(kind="slice", column=name, value=value, samples=len(rows))
                yield found


def by_row_of_evidence(cells: Array, paired: Paired, argument: str) -> Array:
    """Return a column for the rows of evidence, each of which may stand for several samples that must then agree."""
    if paired.first_rows is None:
        return cells
    if not np.array_equal(cells[paired.first_rows][paired.units], cells):
        raise InputError(f"{argument} names a column that varies among the windows that make up one score")
    return np.asarray(cells[paired.first_rows])
