"""Models that score each of several classes by itself, so that a sample can have any number of them."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.backends.feeding import dequantize
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.measurements import RIGHT_DECISIONS, Measurement, class_name
from airflow_plugin.core.metrics.definitions import AUC, AVERAGE_PRECISION, Evidence, MetricDefinition, ranking_scores
from airflow_plugin.core.tasks.class_scores import vector_length
from airflow_plugin.core.tasks.decisions import (
    F1,
    POOLED_PRECISION,
    RECALL,
    agreement_by_class,
    at_threshold,
    best_balanced_accuracy,
    measure_classes,
    right_decisions,
    with_the_rarest_together,
)
from airflow_plugin.core.tasks.task import Answers, MisfitError, Paired, Task, TaskSetting, TooLittleDataError

_NEEDS = "0 or 1 for each class"
_NAMES_LISTED = 6


class Multilabel(Task):
    name = "multilabel"
    metrics: tuple[MetricDefinition, ...] = (AVERAGE_PRECISION, AUC, F1)
    decision_metrics = (RECALL, POOLED_PRECISION)
    class_counts = "is_positive"
    takes_gaps = True
    decided = RIGHT_DECISIONS

    def __init__(self, setting: TaskSetting) -> None:
        labels = None if setting.is_unlabelled_for(self.name) else setting.first_labels(_NEEDS)
        # Rows that all happen to hold just one 1 were stored as class numbers.
        width = labels[0].size if labels is not None and setting.labels is None else None
        scores = setting.find_output(
            f"{width or 'two or more'} scores for each sample",
            lambda tensor: vector_length(tensor) == width if width else vector_length(tensor) > 1,
        )
        self.output, self.class_count, self._names = scores.name, vector_length(scores), setting.class_names
        if labels is None:
            self.metrics = ()
        else:
            self._as_flags(labels if setting.labels is None else setting.labels)
        head = setting.reference.head(256)
        values = [dequantize(block.arrays[scores.name], scores.scale, scores.zero_point) for block in head]
        are_probabilities = all(block.min() >= 0 and block.max() <= 1.001 for block in values)
        self.probability_outputs = [scores.name] if are_probabilities else []
        default = 0.5 if are_probabilities else 0.0
        self._threshold = default if setting.spec.threshold is None else setting.spec.threshold

    def _as_flags(self, labels: Array) -> Array:
        if labels.ndim == 1 and labels.dtype.kind == "i" and labels.min() >= 0 and labels.max() < self.class_count:
            return np.asarray(labels[:, None] == np.arange(self.class_count))
        if labels.ndim == 1 or not (np.isin(labels, (0, 1)) | np.isnan(labels)).all():
            span = f"{np.nanmin(labels):g} to {np.nanmax(labels):g}"
            raise MisfitError(f"it needs {_NEEDS}, or a gap where that is unknown, but the labels run from {span}")
        return np.asarray(labels.reshape(len(labels), -1) == 1)

    def evidence(self, outputs: Arrays, labels: Array | None, inputs: Arrays) -> Evidence:
        assert self.output
        if labels is None:
            return {"fires": self.answers(outputs).decisions}
        scores, is_positive = ranking_scores(outputs[self.output].reshape(len(labels), -1)), self._as_flags(labels)
        if labels.ndim > 1:
            scores[np.isnan(labels).reshape(scores.shape)] = np.nan
        fires = scores >= self._threshold
        with np.errstate(over="ignore"):
            narrow = scores.astype(np.float32)
        counted = {"hit_count": fires & is_positive, "answer_count": fires, "positive_count": is_positive}
        return {
            "score": narrow if np.array_equal(narrow, scores, equal_nan=True) else scores,  # Most memory goes to these.
            "is_positive": is_positive,
            "fires": fires,
            **{name: flags.sum(axis=1) for name, flags in counted.items()},
        }

    def answers(self, outputs: Arrays) -> Answers:
        assert self.output
        scores = ranking_scores(outputs[self.output].reshape(len(outputs[self.output]), -1))
        return Answers(scores >= self._threshold, scores.max(axis=1))

    def combine(self, reference: Evidence, candidate: Evidence, windows: Array | None) -> Paired:
        if not self.metrics:
            return Paired(reference, candidate)
        is_gap, is_positive = np.isnan(reference["score"]), reference["is_positive"]
        only_ones = is_gap.any(axis=0) & is_positive.any(axis=0) & (is_gap | is_positive).all(axis=0)
        if only_ones.any():
            name = class_name(self._names, int(only_ones.argmax())) or only_ones.argmax()
            raise TooLittleDataError(
                f'the class "{name}" has only 1s and gaps, so any model would be right; write 0 for no'
            )
        return Paired(reference, candidate)

    def chance(self, reference: Evidence) -> dict[str, float]:
        return {AUC.label.name: 0.5}

    def more_measurements(self, paired: Paired, groups: Array | None) -> Iterator[Measurement]:
        if not self.metrics:
            yield from agreement_by_class(paired.reference["fires"], paired.candidate["fires"], self._names, groups)
            return
        yield from best_balanced_accuracy(paired.reference)
        classes: list[Measurement] = []
        decisions = paired.reference["is_positive"], paired.reference["fires"], paired.candidate["fires"]
        for label in range(self.class_count):
            names = {1: class_name(self._names, label) or str(label)}
            is_positive, before, after = (flags[:, label] for flags in decisions)
            rows = is_positive | before | after  # No other sample counts for the class, and most are such.
            own_groups = None if groups is None else groups[rows]
            classes += measure_classes(is_positive[rows], before[rows], after[rows], names.get, own_groups)
        yield from at_threshold([*with_the_rarest_together(classes), right_decisions(paired, groups)])

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        if not self.metrics:
            return super().damage(reference, candidate)
        before, after = ((side["fires"] != side["is_positive"]).sum(axis=1) for side in (reference, candidate))
        return np.asarray(after - before)

    def describe_label(self, evidence: Evidence) -> str:
        return self._listed(evidence["is_positive"])

    def describe_answer(self, evidence: Evidence) -> str:
        return self._listed(evidence["fires"])

    def _listed(self, flags: Array) -> str:
        names = [class_name(self._names, label) or str(label) for label in np.flatnonzero(flags).tolist()]
        return ", ".join(names[:_NAMES_LISTED]) + (", …" if len(names) > _NAMES_LISTED else "") or "none"
