"""Noticing labels that number the classes in another order than the model does."""

import math
from collections import Counter

import numpy as np

from airflow_plugin.core.base.errors import quoted
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.measurements import ClassFit

_MIN_OFFSET_FACTOR, _MIN_OFFSET_GAIN = 2, 0.2
"""Labels are called off by one if shifting them multiplies top-1 by this factor, and also adds this much."""
_MIN_IMAGES_OF_A_CLASS, _FOUND_FROM = 3, 0.01
_MIN_GAIN = 0.05
_GAIN_BY_LUCK = 3
"""Divided by the root of the number of samples, it is far more than luck gives."""


def _top1_if_renumbered(answers: Array, labels: Array) -> float | None:
    """Pair each label with the answer that it gets most often. Return that top-1, if it is clearly the higher."""
    answer_by_label: dict[int, int] = {}
    taken_answers, right_count = set(), 0
    for (label, answer), count in Counter(zip(labels.tolist(), answers.tolist(), strict=True)).most_common():
        if label not in answer_by_label and answer not in taken_answers:
            answer_by_label[label] = answer
            taken_answers.add(answer)
            right_count += count - (label != answer)  # Any pair can be made to fit one sample.
    renumbered, as_given = right_count / len(labels), float((answers == labels).mean())
    return renumbered if renumbered - as_given > max(_MIN_GAIN, _GAIN_BY_LUCK / math.sqrt(len(labels))) else None


def class_fit(answers: Array, labels: Array) -> ClassFit:
    return ClassFit(
        right=np.mean(answers == labels),
        by_offset={offset: np.mean(answers == labels + offset) for offset in (-1, 1)},
        if_renumbered=_top1_if_renumbered(answers, labels),
    )


def offset_finding(fit: ClassFit, chance: float, measure: str = "") -> Finding | None:
    """`measure` says what the shares are of, where that is not the top-1."""
    offset, shifted = max(fit.by_offset.items(), key=lambda item: item[1])
    if shifted <= max(_MIN_OFFSET_FACTOR * max(fit.right, chance), fit.right + _MIN_OFFSET_GAIN):
        return None
    return Finding(
        code="label_offset",
        title="The labels are off by one",
        evidence=f"The reference scores {fit.right:.1%}{measure}, "
        f"but {shifted:.1%} with {offset:+d} added to each label.",
        next_step=f"Prepare the dataset with label_offset changed by {offset:+d}, "
        f"which is {option('label_offset', offset)} if it has none now.",
    )


def order_finding(fit: ClassFit, measure: str = "") -> Finding | None:
    if not fit.if_renumbered:
        return None
    return Finding(
        code="class_order",
        title="The classes seem to be in another order than the model's",
        evidence=f"The reference scores {fit.right:.1%}{measure}, but would score about {fit.if_renumbered:.0%} "
        "with the classes numbered otherwise.",
        next_step="Folders and names are numbered alphabetically by default, so write one name on each "
        f"line of a file, in the model's order, and give it as {option('classes', 'classes.txt')}.",
    )


def unfound_classes_finding(evaluation: Evaluation) -> Finding | None:
    """A class that the reference does not find can show no loss, so a verdict on the other few would mislead."""
    classes = [
        found
        for found in evaluation.measurements_of("class")
        if not found.is_side and found.reference is not None and found.scope.samples >= _MIN_IMAGES_OF_A_CLASS
    ]
    unfound = [str(found.scope.value) for found in classes if (found.reference or 0) < _FOUND_FROM]
    if len(unfound) == len(classes) or 2 * len(unfound) <= len(
        classes
    ):  # With none found, it is no better than chance.
        return None
    return Finding(
        code="unfound_classes",
        title="The float model finds few of the labelled classes",
        evidence=f"It scores under {_FOUND_FROM:.0%} in {len(unfound)} of {len(classes)}, "
        f"such as {quoted(unfound, 4)}.",
        next_step="Check that the classes are numbered as the model's are, "
        f"and give its list as {option('classes', 'classes.txt')}.",
    )
