"""Classifiers: top-1 and top-5 accuracy where there are labels, and agreement and confidence in any case."""

import math
from collections import Counter
from statistics import NormalDist

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.classification import TOP1, TOP5, Accuracy, Confidence, Flip, TopK
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.tasks.class_order import top1_if_renumbered
from airflow_plugin.core.tasks.class_recall import (
    check_class_recall,
    class_warnings,
    count_class_losses,
    count_false_answers,
    pool_rare_classes,
)
from airflow_plugin.core.tasks.class_scores import (
    NO_CLASS,
    are_probabilities,
    as_score_rows,
    decide,
    find_scores,
    is_among_five_best,
    vector_length,
)
from airflow_plugin.core.tasks.metrics import GROUPS, Evidence, MeanOf, MetricDefinition, finite_or_none
from airflow_plugin.core.tasks.score_warnings import score_warnings
from airflow_plugin.core.tasks.task import Task, TaskSetting
from airflow_plugin.core.wording.errors import InputError
from airflow_plugin.core.wording.options import option

_TOP1 = MeanOf(TOP1, "is_right")
_TOP5 = MeanOf(TOP5, "is_among_five_best")
_ANSWER_LOSSES_LISTED = 100
_FLIPS_LISTED = 12
_MIN_SAMPLES_TO_RULE_OUT_LUCK = 30
_MIN_OFFSET_FACTOR, _MIN_OFFSET_GAIN = 2, 0.2
"""Labels are called off by one if shifting them multiplies top-1 by this factor, and also adds this much."""
_OVERCONFIDENT_ABOVE = 0.995
_TOP1_THAT_JUSTIFIES_CONFIDENCE = 0.95


class Classification(Task):
    name = "classification"
    metrics: tuple[MetricDefinition, ...] = (_TOP1, _TOP5)
    output: str

    def __init__(self, setting: TaskSetting) -> None:
        if setting.target:
            setting.class_numbers("a class for each sample")
        scores = find_scores(setting)
        self.output, self._setting = scores.name, setting
        self.metrics = () if setting.labels is None else self.metrics
        self._class_count = max(2, vector_length(scores))
        if setting.labels is not None and setting.class_names and len(setting.class_names) != self._class_count:
            raise InputError(
                f'the dataset has {len(setting.class_names):,} classes, but "{scores.name}" has '
                f"{vector_length(scores):,} scores, so the labels may not be the model's; "
                "prepare the dataset with a classes file that lists all of the model's classes"
            )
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

    def add_results(self, evaluation: Evaluation, reference: Evidence, candidate: Evidence) -> None:
        agree = (reference["top_class"] == candidate["top_class"]) & (candidate["top_class"] != NO_CLASS)
        evaluation.agreement = float(agree.mean())
        evaluation.confidence = _mean_confidence(reference, candidate)
        evaluation.flips = self._flips(reference, candidate)
        if self._setting.labels is not None:
            evaluation.accuracy = self._accuracy(reference, candidate, self._setting.labels)
        else:
            losses = count_class_losses(reference["top_class"], np.ones_like(agree), agree, self._setting.class_names)
            evaluation.answer_losses = losses[:_ANSWER_LOSSES_LISTED]

    def _accuracy(self, reference: Evidence, candidate: Evidence, labels: Array) -> Accuracy:
        lost = reference["is_right"] & ~candidate["is_right"]
        gained = candidate["is_right"] & ~reference["is_right"]
        return Accuracy(
            reference=TopK(top1=_TOP1.value(reference), top5=_TOP5.value(reference)),
            candidate=TopK(top1=_TOP1.value(candidate), top5=_TOP5.value(candidate)),
            lost=int(lost.sum()),
            gained=int(gained.sum()),
            classes=self._class_count,
            chance=max(1 / self._class_count, _score_by_luck(reference["top_class"], labels)),
            labels_out_of_range=int(((labels < 0) | (labels >= self._class_count)).sum()),
            top1_by_offset={offset: np.mean(reference["top_class"] == labels + offset) for offset in (-1, 1)},
            top1_if_renumbered=top1_if_renumbered(reference["top_class"], labels),
            class_losses=count_class_losses(
                labels, reference["is_right"], candidate["is_right"], self._setting.class_names, reference.get(GROUPS)
            ),
            classes_in_data=len(np.unique(labels)),
            rare_classes=pool_rare_classes(labels, reference["is_right"], candidate["is_right"]),
            false_answers=count_false_answers(
                labels, reference["top_class"], candidate["top_class"], self._setting.class_names
            ),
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
    def sanity_checks(evaluation: Evaluation, spec: GateSpec) -> list[Check]:
        accuracy, checks = evaluation.accuracy, []
        if accuracy and spec.min_reference_accuracy is None:  # The user's own floor replaces this one.
            checks.append(_check_above_chance(accuracy, evaluation.count))
        if accuracy and accuracy.labels_out_of_range:
            title = "The number of labels beyond the model's classes"
            checks.append(Check.of_limit("labels_in_range", title, accuracy.labels_out_of_range, 0, "count"))
        if accuracy and not spec.ignores("max_class_drop"):
            classes = accuracy.classes_in_data or accuracy.classes
            checks.append(check_class_recall(accuracy.class_losses, classes, spec, evaluation.samples_per_group))
        return checks

    @staticmethod
    def warnings(evaluation: Evaluation, spec: GateSpec) -> list[Finding]:
        return [*class_warnings(evaluation, spec), *score_warnings(evaluation)]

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


def _score_by_luck(answers: Array, labels: Array) -> float:
    """Return the top-1 to expect if the answers were shuffled among the samples, or 0 with only one class."""
    times_answered, times_labelled = Counter(answers.tolist()), Counter(labels.tolist())
    if len(times_labelled) < 2:
        return 0
    return sum(times * times_answered[label] for label, times in times_labelled.items()) / len(labels) ** 2


def _clearly_above(chance: float) -> float:
    """Return the lowest top-1 that is clearly better than guessing."""
    half_as_much_again = 1.5 * chance
    a_quarter_of_the_way_to_perfect = (1 + 3 * chance) / 4
    return min(half_as_much_again, a_quarter_of_the_way_to_perfect)


def _check_above_chance(accuracy: Accuracy, count: int) -> Check:
    top1, chance = accuracy.reference.top1, accuracy.chance
    check = Check.of_limit("min_reference_accuracy", "The reference's top-1", top1, _clearly_above(chance), "share")
    luckiest_guessing = NormalDist(chance, math.sqrt(chance * (1 - chance) / count) or 1e-9).inv_cdf(0.975)
    could_be_luck = count >= _MIN_SAMPLES_TO_RULE_OUT_LUCK and top1 <= luckiest_guessing
    if check.status == "fail" or could_be_luck:
        check.status = "fail"
        check.detail = f"The reference's top-1 of {top1:.1%} is near chance ({chance:.1%}), so no drop could show."
    return check


def _label_finding(accuracy: Accuracy) -> Finding | None:
    top1 = accuracy.reference.top1
    offset, shifted_top1 = max(accuracy.top1_by_offset.items(), key=lambda item: item[1])
    if shifted_top1 > max(_MIN_OFFSET_FACTOR * max(top1, accuracy.chance), top1 + _MIN_OFFSET_GAIN):
        return Finding(
            code="label_offset",
            title="The labels are off by one",
            evidence=f"The reference scores {top1:.1%}, but {shifted_top1:.1%} with {offset:+d} added to each label.",
            next_step=f"Prepare the dataset with label_offset changed by {offset:+d}. "
            f"If it has none now, that is {option('label_offset', offset)}.",
        )
    if accuracy.labels_out_of_range:
        return Finding(
            code="labels_out_of_range",
            title="Some labels are not among the model's classes",
            evidence=f"{accuracy.labels_out_of_range:,} labels lie outside 0 to {accuracy.classes - 1}.",
            next_step=f"Check the class list and label_offset. If they are values, use {option('task', 'regression')}.",
        )
    if accuracy.top1_if_renumbered:
        return Finding(
            code="class_order",
            title="The classes seem to be in another order than the model's",
            evidence=f"The reference scores {top1:.1%}, but would score about {accuracy.top1_if_renumbered:.0%} "
            "with the classes numbered otherwise.",
            next_step="Without a class list, folders and names are numbered alphabetically. Write one name on each "
            f"line of a file, in the model's order, and give it as {option('classes', 'classes.txt')}.",
        )
    if top1 < _clearly_above(accuracy.chance):
        return Finding(
            code="reference_near_chance",
            title="The float model is no better than guessing on this data",
            evidence=f"It scores {top1:.1%}, and guessing scores {accuracy.chance:.1%}.",
            next_step="Check that the preprocessing and the class list are those that the model was trained with. "
            "If it is no classifier, set task in evaluate: anomaly, embedding and regression all give such vectors.",
        )
    return None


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
