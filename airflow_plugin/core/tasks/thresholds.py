"""What a model decides at a threshold, and where the candidate's threshold would have to lie to decide the same."""

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.classification import ClassLoss
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.metric import MetricLabel
from airflow_plugin.core.documents.task_results import Decisions, ThresholdShift
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.tasks.class_recall import check_class_recall, shown_drop, usual_group_size
from airflow_plugin.core.tasks.metrics import GROUPS, Evidence, RatioOf
from airflow_plugin.core.tasks.ranking import Ranking
from airflow_plugin.core.wording.numbers import show

RECALL = RatioOf(MetricLabel(name="recall", title="recall", unit="share"), "is_hit", "is_positive", "is_positive")
PRECISION = RatioOf(MetricLabel(name="precision", title="precision", unit="share"), "is_hit", "fires", "is_positive")
F1 = RatioOf(MetricLabel(name="f1", title="F1", unit="share"), "is_hit", "f1_weight", "is_positive")

POOLED_RECALL = RatioOf(RECALL.label, "hit_count", "positive_count", "positive_count")
POOLED_PRECISION = RatioOf(PRECISION.label, "hit_count", "answer_count", "positive_count")
"""These two count over all classes at once, and so also see answers in a class that no label has."""

_MOVED_BEYOND_SHARE = 0.01
"""A threshold has moved once its misses, or its false alarms, are shown to rise by this share of their class."""


def decisions_at(threshold: float, scores: Array, is_positive: Array) -> Evidence:
    fires = scores >= threshold
    return {"fires": fires, "is_hit": fires & is_positive, "f1_weight": (fires.astype(np.float32) + is_positive) / 2}


def threshold_shift(threshold: float, is_given: bool, reference: Evidence, candidate: Evidence) -> ThresholdShift:
    is_positive, groups = reference["is_positive"], reference.get(GROUPS)

    def decisions(scores: Array, level: float) -> Decisions:
        fires = scores >= level
        return Decisions(
            threshold=level, false_alarms=(fires & ~is_positive).sum(), misses=(is_positive & ~fires).sum()
        )

    before, after = (decisions(side["score"], threshold) for side in (reference, candidate))
    was_right, is_right = ((side["score"] >= threshold) == is_positive for side in (reference, candidate))
    return ThresholdShift(
        is_given=is_given,
        reference=before,
        candidate=after,
        restored=decisions(candidate["score"], _restoring_threshold(before, candidate)),
        classes=[
            ClassLoss(
                label=label,
                name=name,
                samples=rows.sum(),
                lost=(rows & was_right & ~is_right).sum(),
                gained=(rows & is_right & ~was_right).sum(),
                reference_right=(rows & was_right).sum(),
                samples_per_group=None if groups is None else usual_group_size(groups[rows]),
            )
            for label, name, rows in ((0, "negative", ~is_positive), (1, "positive", is_positive))
        ],
    )


def _restoring_threshold(wanted: Decisions, candidate: Evidence) -> float:
    """Return the threshold with the rates closest to the wanted ones, and among equals the nearest to the old one."""
    ranking = Ranking(candidate["score"], candidate["is_positive"])
    positives, negatives = ranking.counts(np.ones(len(candidate["score"]), bool))
    miss_gap = np.abs(positives[-1] - positives - wanted.misses) / max(1, positives[-1])
    distance = miss_gap + np.abs(negatives - wanted.false_alarms) / max(1, negatives[-1])
    closest = np.flatnonzero(distance == distance.min())
    # Each point of the curve holds from just above the next lower score up to its own.
    highest, lowest = np.append(np.inf, ranking.thresholds)[closest], np.append(ranking.thresholds, -np.inf)[closest]
    if ((lowest < wanted.threshold) & (wanted.threshold <= highest)).any():
        return wanted.threshold
    best = np.abs(np.clip(wanted.threshold, lowest, highest) - wanted.threshold).argmin()
    return _shortest_between(float(lowest[best]), float(highest[best]))


def _shortest_between(lowest: float, highest: float) -> float:
    """Return a number well inside the range that has few digits, so that it survives being printed and pasted."""
    if np.isinf(lowest) or np.isinf(highest):
        return highest if np.isinf(lowest) else float(np.nextafter(lowest, np.inf))
    middle = lowest / 2 + highest / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next((value for value in rounded if abs(value - middle) < (highest - lowest) / 4), highest)


def threshold_checks(evaluation: Evaluation, spec: GateSpec) -> list[Check]:
    """Hold the recall of positives and of negatives to a class's budget, at a threshold that the user relies on."""
    shift = evaluation.threshold
    if shift is None or spec.ignores("max_class_drop") or not (shift.is_given or spec.max_class_drop is not None):
        return []
    check = check_class_recall(shift.classes, len(shift.classes), spec, evaluation.samples_per_group)
    if check.status == "fail":
        check.detail = f"At the threshold {shift.reference.threshold!r}, t{check.detail[1:]}"
    return [check]


def threshold_warnings(evaluation: Evaluation, spec: GateSpec) -> list[Finding]:
    shift = evaluation.threshold
    if shift is None:
        return []

    def has_risen(loss: ClassLoss) -> bool:
        rise = shown_drop(loss, 1 - (1 - spec.confidence) / 2, evaluation.samples_per_group)
        mistakes_before = 1 - (loss.reference_right or 0) / loss.samples
        return rise > min(_MOVED_BEYOND_SHARE, mistakes_before / 2)  # Rare false alarms matter once they multiply.

    if not any(map(has_risen, shift.classes)):
        return []
    before, after, restored = shift.reference, shift.candidate, shift.restored
    return [
        Finding(
            code="threshold_moved",
            title=f"The threshold {before.threshold!r} no longer gives the same decisions",
            evidence=f"False alarms went from {show(before.false_alarms, 'count')} to "
            f"{show(after.false_alarms, 'count')}, and misses from {before.misses:,} to {after.misses:,}.",
            next_step=f"With the threshold {restored.threshold!r}, the candidate has {restored.false_alarms:,} false "
            f"alarms and {restored.misses:,} misses. It was chosen on these samples, so check it on others.",
        )
    ]
