"""Models that give values, such as a price, a depth map or the coordinates of landmarks."""

import math
from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.base.wording import show
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.evaluation import Chart, Evaluation, Series
from airflow_plugin.core.documents.measurements import Measurement, MetricLabel, Scope
from airflow_plugin.core.documents.tensor import format_shape, shapes_fit
from airflow_plugin.core.metrics.definitions import Evidence, MeanOf
from airflow_plugin.core.metrics.resampling import compare_metric
from airflow_plugin.core.tasks.task import MisfitError, Paired, Task, TaskSetting

_RMSE = MeanOf(MetricLabel(name="rmse", title="RMSE", higher_is_better=False), "squared_error", True, "known_share")
_MAE = MeanOf(MetricLabel(name="mae", title="MAE", higher_is_better=False), "absolute_error", False, "known_share")
_RMSE_BY_VALUE = MeanOf(_RMSE.label, "squared_errors", True, "is_known")
_MAX_VALUES_WATCHED = 64
_POINTS_DRAWN = 300


def _without_ones(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return None if shape is None else tuple(size for size in shape if size != 1)


class Regression(Task):
    name = "regression"
    metrics = (_RMSE, _MAE)
    takes_gaps = True

    def __init__(self, setting: TaskSetting) -> None:
        shape = setting.first_labels("values in the output's shape").shape[1:]
        self.output = setting.find_output(
            f"an output in the labels' shape, {format_shape(shape or (1,))}",
            lambda tensor: shapes_fit(_without_ones(tensor.shape), _without_ones(shape)),
        ).name
        self._label_sums: Array | None = np.zeros((2, math.prod(shape)))
        """Each value's sum, and how often it is known. None once the labels have turned out to differ in size."""
        has_one_size = -1 not in ((setting.target and setting.target.shape) or ())
        self._watches_each_value = has_one_size and 1 < math.prod(shape) <= _MAX_VALUES_WATCHED

    def evidence(self, outputs: Arrays, labels: Array | None, inputs: Arrays) -> Evidence:
        assert labels is not None and self.output
        if _without_ones(outputs[self.output].shape[1:]) != _without_ones(labels.shape[1:]):
            raise MisfitError(f"a label is {format_shape(labels.shape[1:])}, and its output has another shape")
        answers, truths = (
            array.reshape(len(labels), -1).astype(np.float64) for array in (outputs[self.output], labels)
        )
        if np.isinf(truths).any():
            raise MisfitError("some labels are infinite; write NaN for a value that is unknown")
        is_known = ~np.isnan(truths)
        errors, truths = np.where(is_known, answers - truths, 0), np.nan_to_num(truths)
        has_same_size = self._label_sums is not None and self._label_sums.shape[1] == truths.shape[1]
        sums = np.array([truths.sum(axis=0), is_known.sum(axis=0)])
        self._label_sums = self._label_sums + sums if has_same_size else None
        rows, worst = np.arange(len(labels)), np.where(is_known, np.abs(errors), -1).argmax(axis=1)
        return {
            "squared_error": np.square(errors).mean(axis=1),
            **({"squared_errors": np.square(errors), "is_known": is_known} if self._watches_each_value else {}),
            "absolute_error": np.abs(errors).mean(axis=1),
            "known_share": is_known.mean(axis=1),
            "label_square": np.square(truths).mean(axis=1),
            "label": truths[rows, worst],  # Of a sample's values, the report shows the one that is furthest off.
            "answer": answers[rows, worst],
        }

    def chance(self, reference: Evidence) -> dict[str, float]:
        """Return the error of a model that always gives the labels' mean."""
        sums, counts = (np.zeros(1), np.ones(1)) if self._label_sums is None else self._label_sums
        square_of_means = (np.square(sums) / np.maximum(1, counts)).sum() / counts.sum()
        mean_square = reference["label_square"].sum() / reference["known_share"].sum()
        return {_RMSE.label.name: math.sqrt(max(0, mean_square - square_of_means))}

    def more_measurements(self, paired: Paired, groups: Array | None) -> Iterator[Measurement]:
        """A large value's error would hide the loss of a small one."""
        if self._watches_each_value:
            by_value = compare_metric(_RMSE_BY_VALUE, paired.reference, paired.candidate, groups).by_class
            for place, found in by_value.items():
                samples = paired.reference["is_known"][:, place].sum()
                scope = Scope(kind="channel", column="value", value=str(place), samples=samples)
                yield found.model_copy(update={"scope": scope, "is_side": True})

    def add_results(self, evaluation: Evaluation, reference: Evidence, candidate: Evidence) -> None:
        count = len(reference["label"])
        largest = np.argsort(-candidate["squared_error"])[: _POINTS_DRAWN // 10]
        rows = np.union1d(largest, np.linspace(0, count - 1, _POINTS_DRAWN).astype(int))
        rows = rows[np.isfinite(reference["answer"][rows] + candidate["answer"][rows])]
        series = [
            Series(name=name, x=side["label"][rows].tolist(), y=(side["answer"] - side["label"])[rows].tolist())
            for name, side in (("reference", reference), ("candidate", candidate))
        ]
        title = "Residuals" if len(rows) == count else f"Residuals of {len(rows)} samples, with the candidate's largest"
        evaluation.charts = [Chart(title=title, x_title="label", y_title="answer − label", series=series, joined=False)]

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        return np.asarray(candidate["absolute_error"] - reference["absolute_error"])

    def describe_answer(self, evidence: Evidence) -> str:
        return f"{show(float(evidence['answer']))}, label {show(float(evidence['label']))}"
