"""Autoencoders that find anomalies by how badly they rebuild their input."""

import math

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.metrics.definitions import AUC, PARTIAL_AUC, Evidence, ranking_scores
from airflow_plugin.core.tasks.binary import ScoringTask
from airflow_plugin.core.tasks.task import MisfitError, Paired, TaskSetting

_DEFAULT_FALSE_ALARM_RATE = 0.1
"""The scores have no natural threshold, so without the user's, a shift is shown where the reference has this rate."""


def reproduces(output: Tensor, array: Tensor) -> bool:
    """Tell whether the output has the size of the array, which is not a single value."""
    return bool(output.shape and array.shape) and math.prod(output.shape or ()) == math.prod(array.shape or ()) != 1


class Anomaly(ScoringTask):
    name = "anomaly"
    metrics = (AUC, PARTIAL_AUC)
    needs_inputs = True
    has_natural_threshold = False

    def __init__(self, setting: TaskSetting) -> None:
        super().__init__(setting)
        if setting.dataset is None:
            raise MisfitError("it compares the output with the input, so give dataset")
        output = setting.find_output(
            "an output of the input's size", lambda tensor: any(reproduces(tensor, array) for array in setting.inputs)
        )
        array = next(array for array in setting.inputs if reproduces(output, array))
        if not array.dtype.startswith("float"):
            raise MisfitError(f'"{array.name}" is {array.dtype}, so its real values are not known; store it as float32')
        self.output, self._input = output.name, array.name

    def evidence(self, outputs: Arrays, labels: Array | None, inputs: Arrays) -> Evidence:
        assert labels is not None and self.output
        output, sample = (array.reshape(len(labels), -1) for array in (outputs[self.output], inputs[self._input]))
        squared_errors = np.square(output.astype(np.float64) - sample)
        return {"score": ranking_scores(squared_errors.mean(axis=1)), "is_positive": labels == 1}

    def combine(self, reference: Evidence, candidate: Evidence, windows: Array | None) -> Paired:
        paired = Paired(reference, candidate) if windows is None else self._averaged(reference, candidate, windows)
        if self.threshold is None:
            normal_scores = paired.reference["score"][~paired.reference["is_positive"]]
            self.threshold = float(f"{np.quantile(normal_scores, 1 - _DEFAULT_FALSE_ALARM_RATE):.4g}")
        for side in (paired.reference, paired.candidate):
            side["fires"] = side["score"] >= self.threshold
        return paired

    def _averaged(self, reference: Evidence, candidate: Evidence, windows: Array) -> Paired:
        """Average the scores of each file's windows, or of each group."""
        _, first_rows, units, sizes = np.unique(windows, return_index=True, return_inverse=True, return_counts=True)
        is_positive = reference["is_positive"][first_rows]
        if (mixed := np.flatnonzero(is_positive[units] != reference["is_positive"])).size:
            raise InputError(
                f'the group of sample "{self.setting.reference.ids()[mixed[0]]}" holds both labels, but an anomaly '
                "score is averaged over a group; group by the recording that the windows were cut from"
            )
        before, after = (
            {"score": np.bincount(units, side["score"]) / sizes, "is_positive": is_positive}
            for side in (reference, candidate)
        )
        return Paired(before, after, first_rows, units)
