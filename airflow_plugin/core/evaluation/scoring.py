"""From both models' evidence to the task's metrics: over all samples, in each slice and in each class."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.data.blocks import Array, row_count, slice_arrays
from airflow_plugin.core.documents.classification import class_name
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.metric import Metric
from airflow_plugin.core.documents.task_results import CLASS_COLUMN, SideMetric, Slice
from airflow_plugin.core.evaluation.columns import Column
from airflow_plugin.core.tasks.binary import ScoringTask
from airflow_plugin.core.tasks.metrics import finite_or_none
from airflow_plugin.core.tasks.resampling import compare_metric
from airflow_plugin.core.tasks.task import Paired, Task
from airflow_plugin.core.wording.errors import InputError

_MAX_SLICES = 1000


def add_metrics(evaluation: Evaluation, task: Task, paired: Paired, groups: Array | None) -> None:
    """`groups` has a number for each row of the evidence."""
    if groups is not None:
        evaluation.samples_per_group = row_count(paired.reference) / len(np.unique(groups))
    chances = task.chance(paired.reference)
    if not isinstance(task, ScoringTask):  # Over all samples, its `threshold` says the same and more.
        evaluation.side_metrics = list(side_metrics(task, paired, groups, evaluation.classes))
    for definition in task.metrics:
        metric, by_class, reference_error = compare_metric(definition, paired.reference, paired.candidate, groups)
        if metric.drops and paired.first_rows is not None:
            metric.drops.are_groups = True
        if metric.name in chances:
            metric.chance, metric.reference_error = (
                finite_or_none(chances[metric.name]),
                finite_or_none(reference_error),
            )
        if task.class_counts and not evaluation.task_metrics:
            sizes = np.count_nonzero(paired.reference[task.class_counts], axis=0).tolist()
            evaluation.class_slices = [
                _as_slice(CLASS_COLUMN, class_name(evaluation.classes, label) or str(label), sizes[label], own, task)
                for label, own in by_class.items()
            ]
        evaluation.task_metrics.append(metric)


def side_metrics(
    task: Task, paired: Paired, groups: Array | None, class_names: list[str] | None, where: str = ""
) -> Iterator[SideMetric]:
    """Yield the task's side metrics. In a slice, which `where` names, its classes are not told apart."""
    for definition in task.side_metrics:
        compared = compare_metric(definition, paired.reference, paired.candidate, groups)
        yield SideMetric(where=where, metric=compared.overall)
        for label, metric in {} if where else compared.by_class.items():
            kind = CLASS_COLUMN if task.class_counts else "value"
            yield SideMetric(where=f'for {kind} "{class_name(class_names, label) or label}"', metric=metric)


def add_slices(
    evaluation: Evaluation, name: str, column: Column, task: Task, paired: Paired, groups: Array | None
) -> None:
    if len(column.values) > _MAX_SLICES:
        raise InputError(
            f'slice_by is "{name}", which has {len(column.values):,} different values, and {_MAX_SLICES:,} is the '
            "most; if it marks samples that belong together, give it as group_by"
        )
    for place, value in enumerate(column.values):
        if (rows := np.flatnonzero(column.places == place)).size:
            own = Paired(slice_arrays(paired.reference, rows), slice_arrays(paired.candidate, rows))
            own_groups = None if groups is None else groups[rows]
            compared = compare_metric(task.metrics[0], own.reference, own.candidate, own_groups)
            evaluation.slices.append(_as_slice(name, value, len(rows), compared.overall, task))
            if task.metrics[0].label.unit == "share":  # An error's slices show all that its side metrics would.
                evaluation.side_metrics += side_metrics(
                    task, own, own_groups, None, f"for {evaluation.slices[-1].title}"
                )


def by_row_of_evidence(cells: Array, paired: Paired, argument: str) -> Array:
    """Return a column for the rows of evidence, each of which may stand for several samples that must then agree."""
    if paired.first_rows is None:
        return cells
    if not np.array_equal(cells[paired.first_rows][paired.units], cells):
        raise InputError(f"{argument} names a column that varies among the windows that make up one score")
    return np.asarray(cells[paired.first_rows])


def _as_slice(column: str, value: str, samples: int, metric: Metric, task: Task) -> Slice:
    return Slice(
        column=column,
        value=value,
        samples=samples,
        reference=metric.reference,
        candidate=metric.candidate,
        drops=metric.drops,
        why_undefined=task.why_undefined if metric.reference is None else None,
    )
