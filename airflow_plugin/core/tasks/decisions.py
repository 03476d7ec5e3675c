"""What a model decides, in each class and at a threshold, and which of those decisions a candidate loses."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.evaluation import CLASS_COLUMN, ClassLoss, Decisions, ThresholdShift
from airflow_plugin.core.documents.measurements import (
    CLASS_AGREEMENT,
    CLASS_RECALL,
    FALSE_ANSWERS,
    RIGHT_DECISIONS,
    Measurement,
    MetricLabel,
    PairedDrops,
    Scope,
    class_name,
)
from airflow_plugin.core.metrics.definitions import RANK, Evidence, MeanOf, Measure, Ranking, RatioOf, few_columns_of
from airflow_plugin.core.metrics.resampling import compare_metric, samples_per_group
from airflow_plugin.core.tasks.task import Paired

_BALANCED_ACCURACY = MetricLabel(name="balanced_accuracy", title="balanced accuracy", unit="share")
_RARE_BELOW_SAMPLES = 12


class _OfDecisions(RatioOf):
    """It needs only `fires` and `is_positive`, from which the counts are made for a few classes at a time."""

    def by_classes(self, evidence: Evidence) -> Iterator[Evidence]:
        return few_columns_of(evidence, "fires", "is_positive")

    def measure(self, evidence: Evidence) -> Measure:
        return super().measure(self._with_counts(evidence))

    def sample_weights(self, evidence: Evidence) -> list[Array]:
        return super().sample_weights(self._with_counts(evidence))

    def _with_counts(self, evidence: Evidence) -> Evidence:
        fires, is_positive = evidence["fires"], evidence["is_positive"]
        return evidence | {"is_hit": fires & is_positive, "f1_weight": (fires.astype(np.float32) + is_positive) / 2}


RECALL = _OfDecisions(CLASS_RECALL, "is_hit", "is_positive", "is_positive")
PRECISION = _OfDecisions(
    MetricLabel(name="precision", title="precision", unit="share"), "is_hit", "fires", "is_positive"
)
F1 = _OfDecisions(MetricLabel(name="f1", title="F1", unit="share"), "is_hit", "f1_weight", "is_positive")
POOLED_RECALL = RatioOf(RECALL.label, "hit_count", "positive_count", "positive_count")
POOLED_PRECISION = RatioOf(PRECISION.label, "hit_count", "answer_count", "positive_count")
"""These two count over all classes at once, and so also see answers in a class that no label has."""
_RIGHT_DECISIONS = MeanOf(RIGHT_DECISIONS, "decided_rightly")


def measure_classes(
    labels: Array, before: Array, after: Array, name_of: Callable[[int], str | None], groups: Array | None
) -> Iterator[Measurement]:
    """Yield each class's recall, and its new false answers if it has any. A class with no name is left out."""
    was_right, is_right = before == labels, after == labels
    for label, rows in _rows_by_value(labels):
        if name := name_of(label):
            yield share_kept(CLASS_RECALL, was_right[rows], is_right[rows], _of_rows(groups, rows), name)
    wrong_before = {label: len(rows) for label, rows in _rows_by_value(before[~was_right])}
    for label, rows in _rows_by_value(after):
        added = np.count_nonzero(~is_right[rows]) - wrong_before.get(label, 0)
        if added > 0 and label >= 0 and (name := name_of(label)):
            is_no_new_mistake = np.arange(len(rows)) >= added
            found = share_kept(FALSE_ANSWERS, np.ones(len(rows), bool), is_no_new_mistake, _of_rows(groups, rows), name)
            yield found.model_copy(update={"reference": 0.0, "candidate": added / len(rows), "is_side": True})


def agreement_by_class(
    before: Array, after: Array, names: list[str] | None, groups: Array | None
) -> Iterator[Measurement]:
    """Where there are no labels, the reference's decisions stand in for them: a class, or a flag for each class."""

    def name_of(label: int) -> str:
        return class_name(names, label) or str(label)

    for column in range(before.shape[1]):
        named = {1: name_of(column)}.get if before.dtype == bool else name_of
        for found in measure_classes(before[:, column], before[:, column], after[:, column], named, groups):
            if not found.is_side:
                yield CLASS_AGREEMENT.measured(found.reference, found.candidate, found.drops, scope=found.scope)


def share_kept(label: MetricLabel, was_right: Array, is_right: Array, groups: Array | None, name: str) -> Measurement:
    count, lost, gained = len(was_right), int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum())
    drops = PairedDrops(count=count, mean=(lost - gained) / count, lost_and_gained=(lost, gained))
    drops.samples_per_group = samples_per_group(groups)
    scope = Scope(kind="class", column=CLASS_COLUMN, value=name, samples=count)
    return label.measured(was_right.mean(), is_right.mean(), drops, scope=scope)


def with_the_rarest_together(classes: list[Measurement]) -> list[Measurement]:
    """Add the recall of the classes that have too few samples to be judged one by one."""
    rare = [found for found in classes if not found.is_side and found.scope.samples < _RARE_BELOW_SAMPLES]
    counts = [found.drops for found in rare if found.drops]
    if len(rare) < 2:
        return classes
    count = sum(drops.count for drops in counts)
    lost, gained = np.sum([drops.lost_and_gained or (0, 0) for drops in counts], axis=0).tolist()
    before = sum((found.reference or 0) * found.scope.samples for found in rare) / count
    drops = PairedDrops(count=count, mean=(lost - gained) / count, lost_and_gained=(lost, gained))
    drops.samples_per_group = sum(own.samples_per_group * own.count for own in counts) / count
    scope = Scope(kind="class", column=f"the {len(rare):,} rarest classes together", samples=count)
    return [*classes, rare[0].measured(before, before - drops.mean, drops, scope=scope)]


def balanced_accuracy(recalls: Array, sizes: Array, chance: float) -> Measurement:
    """Return the reference's mean recall over the classes, which unlike its accuracy no common class can inflate."""
    error = math.sqrt((recalls * (1 - recalls) / sizes).sum()) / len(recalls)
    return _BALANCED_ACCURACY.measured(recalls.mean(), None, chance=chance, reference_error=error, is_side=True)


def _rows_by_value(values: Array) -> Iterator[tuple[int, Array]]:
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def _of_rows(groups: Array | None, rows: Array) -> Array | None:
    return None if groups is None else groups[rows]


def at_threshold(measurements: Iterable[Measurement]) -> Iterator[Measurement]:
    return (found.model_copy(update={"is_side": True, "at_threshold": True}) for found in measurements)


def right_decisions(paired: Paired, groups: Array | None) -> Measurement:
    """Measure the share of all decisions that are right, which for two classes is a classifier's main metric."""
    sides = []
    for side in (paired.reference, paired.candidate):
        is_right = (side["fires"] == side["is_positive"]).reshape(len(side["fires"]), -1)
        shares = is_right.mean(axis=1, where=~np.isnan(side["score"]).reshape(is_right.shape))
        sides.append({"decided_rightly": is_right[:, 0] if is_right.shape[1] == 1 else shares})
    return compare_metric(_RIGHT_DECISIONS, sides[0] | {RANK: paired.reference[RANK]}, sides[1], groups).overall


def best_balanced_accuracy(reference: Evidence) -> Iterator[Measurement]:
    """Measure the reference at each class's best threshold, since its own threshold need not be known."""
    scores, flags = (reference[name].reshape(len(reference[name]), -1).T for name in ("score", "is_positive"))
    recalls, sizes = [], []
    for positives, negatives in (
        Ranking(*pair).counts(np.ones(len(pair[0]), bool)) for pair in zip(scores, flags, strict=True)
    ):
        if positives[-1] and negatives[-1]:
            best = np.argmax(positives / positives[-1] - negatives / negatives[-1])
            recalls += [positives[best] / positives[-1], 1 - negatives[best] / negatives[-1]]
            sizes += [positives[-1], negatives[-1]]
    if recalls:
        yield balanced_accuracy(np.array(recalls), np.array(sizes), chance=0.5)


def threshold_shift(threshold: float, is_given: bool, reference: Evidence, candidate: Evidence) -> ThresholdShift:
    is_positive = reference["is_positive"]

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
