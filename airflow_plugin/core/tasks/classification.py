"""Classifiers: top-1 and top-5 accuracy where there are labels, and agreement and confidence in any case."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import option, show
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.measurements import (
    TOP1,
    TOP5,
    Accuracy,
    ClassFit,
    Confidence,
    Flip,
    Measurement,
    TopK,
    class_name,
)
from airflow_plugin.core.metrics.definitions import Evidence, MeanOf, MetricDefinition, finite_or_none
from airflow_plugin.core.tasks.class_order import class_fit, offset_finding, order_finding
from airflow_plugin.core.tasks.class_scores import (
    NO_CLASS,
    are_probabilities,
    as_score_rows,
    decide,
    find_scores,
    is_among_five_best,
    names_of_classes,
    vector_length,
)
from airflow_plugin.core.tasks.decisions import (
    agreement_by_class,
    balanced_accuracy,
    measure_classes,
    with_the_rarest_together,
)
from airflow_plugin.core.tasks.task import Answers, Paired, Task, TaskSetting

_MAX_SHARE_OF_CLASSES_MISSING = 0.05
"""It leaves room for a background class, which no sample has."""
_MAX_CONFIDENCE_SHIFT = 0.1
_MAX_TOP5_DROP_BEYOND_TOP1 = 0.05
_MIN_SAMPLES_LOST_FROM_TOP5 = 10
_TOP1 = MeanOf(TOP1, "is_right")
_TOP5 = MeanOf(TOP5, "is_among_five_best")
_FLIPS_LISTED = 12
_OVERCONFIDENT_ABOVE = 0.995
_TOP1_THAT_JUSTIFIES_CONFIDENCE = 0.95


def score_warnings(evaluation: Evaluation) -> Iterator[Finding]:
    confidence, accuracy = evaluation.confidence, evaluation.accuracy
    present = accuracy and accuracy.classes_in_data
    if accuracy and present and accuracy.classes - present > _MAX_SHARE_OF_CLASSES_MISSING * accuracy.classes:
        yield Finding(
            code="missing_classes",
            title=f"The data has only {present:,} of the model's {accuracy.classes:,} classes",
            evidence=f"Damage to the other {accuracy.classes - present:,} could not show.",
            next_step="Evaluate on samples of every class.",
        )
    if confidence and abs(confidence.shift or 0) > _MAX_CONFIDENCE_SHIFT:
        before, after = (show(value, "share") for value in (confidence.reference, confidence.candidate))
        yield Finding(
            code="confidence_shift",
            title="A threshold on the scores would no longer hold",
            evidence=f"The mean probability of the top class went from {before} to {after}.",
            next_step="If your program applies a threshold, choose it again on the candidate's scores.",
        )
    if accuracy:
        top5_drop = accuracy.reference.top5 - accuracy.candidate.top5
        excess = top5_drop - max(0, accuracy.reference.top1 - accuracy.candidate.top1)
        if excess > max(_MAX_TOP5_DROP_BEYOND_TOP1, _MIN_SAMPLES_LOST_FROM_TOP5 / evaluation.count):
            before, after = (show(side.top5, "share") for side in (accuracy.reference, accuracy.candidate))
            yield Finding(
                code="top5_drop",
                title="The order below the top class is damaged",
                evidence=f"Top-5 fell from {before} to {after}, and the budget applies to top-1.",
                next_step="If you use lower classes too, export logits: INT8 rounds small probabilities to 0.",
            )


class Classification(Task):
    name = "classification"
    metrics: tuple[MetricDefinition, ...] = (_TOP1, _TOP5)
    decided = TOP1
    output: str

    def __init__(self, setting: TaskSetting) -> None:
        if setting.target:
            setting.class_numbers("a class for each sample")
        scores = find_scores(setting)
        self.output, self._setting = scores.name, setting
        self.metrics = () if setting.labels is None else self.metrics
        self.class_count = max(2, vector_length(scores))
        if setting.labels is not None and setting.class_names and len(setting.class_names) != self.class_count:
            raise InputError(
                f'the dataset has {len(setting.class_names):,} classes, but "{scores.name}" has '
                f"{vector_length(scores):,} scores, so the labels may not be the model's; "
                "prepare the dataset with a classes file that lists all of the model's classes"
            )
        if setting.labels is None:
            self.class_names = names_of_classes(setting.class_names, setting.card, self.class_count)
        self._are_probabilities = are_probabilities(setting.reference, scores)
        self.probability_outputs = [scores.name] if self._are_probabilities else []

    def evidence(self, outputs: Arrays, labels: Array | None, inputs: Arrays) -> Evidence:
        scores = as_score_rows(outputs[self.output], self._are_probabilities)
        top_class, confidence = decide(scores, self._are_probabilities)
        evidence = {"top_class": top_class, "confidence": confidence}
        if labels is not None:
            evidence["is_right"] = (top_class == labels) & (top_class != NO_CLASS)
            evidence["is_among_five_best"] = is_among_five_best(scores, top_class, labels)
        return evidence

    def answers(self, outputs: Arrays) -> Answers:
        evidence = self.evidence(outputs, None, {})
        return Answers(evidence["top_class"][:, np.newaxis], evidence["confidence"])

    def more_measurements(self, paired: Paired, groups: Array | None) -> Iterator[Measurement]:
        labels, before, after = self._setting.labels, paired.reference["top_class"], paired.candidate["top_class"]

        def name_of(label: int) -> str:
            return class_name(self._setting.class_names, label) or str(label)

        if labels is None:
            yield from agreement_by_class(before[:, None], after[:, None], self.class_names, groups)
            return
        classes, places, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        # Dealt to the samples at random, an answer would be right as often as it is given.
        by_luck = np.isin(before, classes).mean() / len(classes) if len(classes) > 1 else 0
        recalls = np.bincount(places, before == labels) / sizes
        yield balanced_accuracy(recalls, sizes, chance=max(1 / self.class_count, float(by_luck)))
        yield from with_the_rarest_together(list(measure_classes(labels, before, after, name_of, groups)))

    def add_results(self, evaluation: Evaluation, reference: Evidence, candidate: Evidence) -> None:
        agree = (reference["top_class"] == candidate["top_class"]) & (candidate["top_class"] != NO_CLASS)
        evaluation.agreement, evaluation.scores_are_probabilities = float(agree.mean()), self._are_probabilities
        evaluation.confidence = _mean_confidence(reference, candidate)
        evaluation.flips = self._flips(reference, candidate)
        if self._setting.labels is not None:
            evaluation.accuracy = self._accuracy(reference, candidate, self._setting.labels)

    def _accuracy(self, reference: Evidence, candidate: Evidence, labels: Array) -> Accuracy:
        lost = reference["is_right"] & ~candidate["is_right"]
        gained = candidate["is_right"] & ~reference["is_right"]
        fit = class_fit(reference["top_class"], labels)
        return Accuracy(
            reference=TopK(top1=_TOP1.value(reference), top5=_TOP5.value(reference)),
            candidate=TopK(top1=_TOP1.value(candidate), top5=_TOP5.value(candidate)),
            lost=int(lost.sum()),
            gained=int(gained.sum()),
            classes=self.class_count,
            labels_out_of_range=int(((labels < 0) | (labels >= self.class_count)).sum()),
            top1_by_offset=fit.by_offset,
            top1_if_renumbered=fit.if_renumbered,
            classes_in_data=len(np.unique(labels)),
        )

    def _flips(self, reference: Evidence, candidate: Evidence) -> list[Flip]:
        """List lost samples first, and among them those that the reference was surest of."""
        labels, ids = self._setting.labels, self._setting.reference.ids()
        rows = np.flatnonzero(reference["top_class"] != candidate["top_class"])
        is_lost = np.zeros(len(rows), bool) if labels is None else reference["top_class"][rows] == labels[rows]
        worst_first = rows[np.lexsort((-reference["confidence"][rows], ~is_lost))]
        return [
            Flip(
                id=ids[row].item(),
                row=row,
                label=None if labels is None else int(labels[row]),
                reference=int(reference["top_class"][row]),
                candidate=int(candidate["top_class"][row]),
                reference_confidence=finite_or_none(reference["confidence"][row]),
                candidate_confidence=finite_or_none(candidate["confidence"][row]),
            )
            for row in worst_first[:_FLIPS_LISTED].tolist()
        ]

    @staticmethod
    def warnings(evaluation: Evaluation) -> list[Finding]:
        return list(score_warnings(evaluation))

    @staticmethod
    def findings(evaluation: Evaluation) -> list[Finding]:
        if not (evaluation.accuracy and evaluation.confidence):
            return []
        findings = _label_finding(evaluation.accuracy), _scaling_finding(evaluation.accuracy, evaluation.confidence)
        return [finding for finding in findings if finding]


def _mean_confidence(reference: Evidence, candidate: Evidence) -> Confidence:
    before, after = (float(evidence["confidence"].mean(dtype=np.float64)) for evidence in (reference, candidate))
    return Confidence(
        reference=finite_or_none(before), candidate=finite_or_none(after), shift=finite_or_none(after - before)
    )


def _label_finding(accuracy: Accuracy) -> Finding | None:
    fit = ClassFit(
        right=accuracy.reference.top1, by_offset=accuracy.top1_by_offset, if_renumbered=accuracy.top1_if_renumbered
    )
    if finding := offset_finding(fit, chance=1 / accuracy.classes):
        return finding
    if accuracy.labels_out_of_range:
        return Finding(
            code="labels_out_of_range",
            title="Some labels are not among the model's classes",
            evidence=f"{accuracy.labels_out_of_range:,} labels lie outside 0 to {accuracy.classes - 1}.",
            next_step=f"Check the class list and label_offset. If they are values, use {option('task', 'regression')}.",
        )
    return order_finding(fit)


def _scaling_finding(accuracy: Accuracy, confidence: Confidence) -> Finding | None:
    if confidence.reference is None or confidence.reference <= _OVERCONFIDENT_ABOVE:
        return None
    if accuracy.reference.top1 >= _TOP1_THAT_JUSTIFIES_CONFIDENCE:
        return None
    return Finding(
        code="overconfident_reference",
        title="The float model is sure even of its mistakes, as if its inputs were too large",
        evidence=f"Its mean confidence is {confidence.reference:.2%}, "
        f"while its top-1 is {accuracy.reference.top1:.1%}.",
        next_step=f"Check that the data is scaled as in training, for example with {option('divide_by', 255)}.",
    )
