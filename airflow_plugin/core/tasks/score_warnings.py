"""Doubts that only a classifier raises: classes without samples, and scores that change below the top class."""

from collections.abc import Iterator

from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.wording.numbers import show

_MAX_SHARE_OF_CLASSES_MISSING = 0.05
"""It leaves room for a background class, which no sample has."""
_MAX_CONFIDENCE_SHIFT = 0.1
_MAX_TOP5_DROP_BEYOND_TOP1 = 0.05
_MIN_SAMPLES_LOST_FROM_TOP5 = 10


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
