"""Judging a classifier class by class, since a rare class can vanish while the accuracy hardly moves.

Every class is a test of its own, so each gets its share of the allowed error (Bonferroni's correction).
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.classification import Accuracy, ClassLoss, class_name
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.specs.judging import DEFAULT_MAX_CLASS_DROP, GateSpec
from airflow_plugin.core.tasks.intervals import tango_interval
from airflow_plugin.core.wording.numbers import show

_TITLE = "The largest drop in recall that is proven for any one class"
_MIN_ORDINARY_LOSS_RATE = 0.1
"""A healthy model may lose a hard class's samples at this rate, however few it loses of the others."""
_MAX_SHARE_OF_CLASSES_MISSING = 0.05
"""It leaves room for a background class, which no sample has."""
_RARE_BELOW_SAMPLES = 12
_FALSE_ANSWERS_LISTED = 100


def count_class_losses(
    labels: Array, reference_right: Array, candidate_right: Array, names: list[str] | None, groups: Array | None = None
) -> list[ClassLoss]:
    """Return every class that lost more samples than it gained, the worst first."""
    lost, gained = reference_right & ~candidate_right, candidate_right & ~reference_right
    samples_of, right_of, lost_of, gained_of = (
        Counter(part.tolist()) for part in (labels, labels[reference_right], labels[lost], labels[gained])
    )
    worst_first = sorted(lost_of - gained_of, key=lambda label: (gained_of[label] - lost_of[label], label))
    return [
        ClassLoss(
            label=label,
            name=class_name(names, label),
            samples=samples_of[label],
            lost=lost_of[label],
            gained=gained_of[label],
            reference_right=right_of[label],
            samples_per_group=None if groups is None else usual_group_size(groups[labels == label]),
        )
        for label in worst_first
    ]


def usual_group_size(groups: Array) -> float:
    """Return the mean size of a sample's own group, which is how many samples count as one (Kish's design effect)."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes @ sizes / len(groups))


def pool_rare_classes(labels: Array, reference_right: Array, candidate_right: Array) -> ClassLoss | None:
    """Return what the classes with only a few samples each lost between them, if they lost more than they gained."""
    classes, sizes = np.unique(labels, return_counts=True)
    rare = classes[sizes < _RARE_BELOW_SAMPLES]
    rows = np.isin(labels, rare)
    pooled = count_class_losses(np.full(rows.sum(), len(rare)), reference_right[rows], candidate_right[rows], None)
    return next(iter(pooled), None)


def count_false_answers(labels: Array, reference: Array, candidate: Array, names: list[str] | None) -> list[ClassLoss]:
    """Return the classes that the candidate names wrongly more often than the reference, the worst first."""
    differ = reference != candidate
    answers, added, removed = (
        Counter(part.tolist())
        for part in (candidate, candidate[differ & (candidate != labels)], reference[differ & (reference != labels)])
    )
    return [
        ClassLoss(label=label, name=class_name(names, label), samples=answers[label], lost=net, gained=0)
        for label, net in (added - removed).most_common(_FALSE_ANSWERS_LISTED)
        if label >= 0
    ]


def check_class_recall(losses: list[ClassLoss], classes: int, spec: GateSpec, samples_per_group: float = 1) -> Check:
    """Fail if the whole interval of some class's drop lies beyond the budget. A group counts as one sample."""
    budget, confidence = class_budget(spec), 1 - (1 - spec.confidence) / classes
    shown = [(shown_drop(loss, confidence, samples_per_group), loss) for loss in losses]
    largest, worst = max(shown, key=lambda item: item[0], default=(0, None))
    check = Check.of_limit("max_class_drop", _TITLE, max(0, largest), budget, "points")
    if worst and check.status == "fail":
        check.title = f"The drop in recall that is proven for {_named(worst)}"
        check.detail = (
            f"{_fall(worst)} That is a drop of at least {show(largest, 'points')}, "
            f"and a class may lose {show(budget, 'points')}."
        )
        if others := sum(drop > budget for drop, _ in shown) - 1:
            check.detail += f" The same goes for {others:,} more of the {classes:,} classes."
    return check


def class_warnings(evaluation: Evaluation, spec: GateSpec) -> Iterator[Finding]:
    accuracy = evaluation.accuracy
    if accuracy:
        yield from _missing_classes(accuracy)
        classes = accuracy.classes_in_data or accuracy.classes
        if check_class_recall(accuracy.class_losses, classes, spec, evaluation.samples_per_group).status == "pass":
            yield from islice(_signs_of_damage(accuracy, accuracy.lost / evaluation.count, spec), 1)
    elif evaluation.agreement is not None and evaluation.scores_output and spec.min_agreement is not None:
        classes = max(2, evaluation.outputs[evaluation.scores_output].channels)
        if worst := _most_suspect(evaluation.answer_losses, 1 - evaluation.agreement, classes, spec):
            yield Finding(
                code="class_drop",
                title=f"The {_named(worst)} may be damaged",
                evidence=f"The reference gives it to {worst.samples:,} samples, "
                f"and the candidate gives {worst.lost:,} of those another class.",
                next_step="Evaluate on data with labels, to learn which model is right.",
            )


def _signs_of_damage(accuracy: Accuracy, loss_rate: float, spec: GateSpec) -> Iterator[Finding]:
    """Yield the plainest sign first. One fault often shows in several, since what one class loses another gets."""
    classes = accuracy.classes_in_data or accuracy.classes
    if worst := _most_suspect(accuracy.class_losses, loss_rate, classes, spec):
        yield Finding(
            code="class_drop",
            title=f"The {_named(worst)} may be damaged",
            evidence=f"{_fall(worst)} That is more than chance explains, "
            "but the samples are too few to show that the drop is beyond its budget.",
            next_step="Evaluate on more samples of this class.",
        )
    if accuracy.rare_classes and (rare := _most_suspect([accuracy.rare_classes], loss_rate, 2, spec)):
        yield Finding(
            code="class_drop",
            title="The rarest classes may be damaged",
            evidence=f"Classes with under {_RARE_BELOW_SAMPLES} samples each lost {rare.lost:,} "
            f"of their {rare.samples:,} samples, and gained {rare.gained:,}.",
            next_step="Evaluate on more samples of them.",
        )
    if worst := _most_suspect(accuracy.false_answers, loss_rate, accuracy.classes, spec):
        yield Finding(
            code="false_answers",
            title=f"The candidate names the {_named(worst)} too often",
            evidence=f"It gives that answer {worst.samples:,} times, "
            f"and is wrong {worst.lost:,} times more than the reference.",
            next_step="If false alarms matter, gate them with a metric of your own.",
        )


def class_budget(spec: GateSpec) -> float:
    """By default, a class may fall at least as far as the user lets the whole model fall."""
    if spec.max_class_drop is not None:
        return spec.max_class_drop
    relative = None if spec.min_relative_accuracy is None else 1 - spec.min_relative_accuracy
    named = [*(spec.max_drop or {}).values(), *(spec.max_relative_drop or {}).values()]
    overall = min((budget for budget in (spec.max_accuracy_drop, relative, *named) if budget is not None), default=0)
    return max(DEFAULT_MAX_CLASS_DROP, overall)


def shown_drop(loss: ClassLoss, confidence: float, samples_per_group: float) -> float:
    """`samples_per_group` is that of all classes, for an evaluation that did not store each one's own."""
    counting_as_one = loss.samples_per_group or samples_per_group
    lost, gained, samples = (count / counting_as_one for count in (loss.lost, loss.gained, loss.samples))
    return tango_interval(lost, gained, samples, confidence).lower


def _most_suspect(losses: list[ClassLoss], loss_rate: float, classes: int, spec: GateSpec) -> ClassLoss | None:
    """Return a class that fell by more than the budget, and lost more samples than an ordinary one would by chance."""
    from scipy.special import bdtrc

    def chance_of(loss: ClassLoss) -> float:
        return float(bdtrc(loss.lost - loss.gained - 1, loss.samples, max(loss_rate, _MIN_ORDINARY_LOSS_RATE)))

    worst = min((loss for loss in losses if loss.drop > class_budget(spec)), key=chance_of, default=None)
    return worst if worst and chance_of(worst) < (1 - spec.confidence) / 2 / classes else None


def _missing_classes(accuracy: Accuracy) -> Iterator[Finding]:
    present = accuracy.classes_in_data
    if present is not None and accuracy.classes - present > _MAX_SHARE_OF_CLASSES_MISSING * accuracy.classes:
        yield Finding(
            code="missing_classes",
            title=f"The data has only {present:,} of the model's {accuracy.classes:,} classes",
            evidence=f"Damage to the other {accuracy.classes - present:,} could not show.",
            next_step="Evaluate on samples of every class.",
        )


def _named(loss: ClassLoss) -> str:
    return f'class "{loss.name}"' if loss.name else f"class {loss.label}"


def _fall(loss: ClassLoss) -> str:
    if loss.recalls is None:
        return f"The {_named(loss)} lost {loss.lost:,} of its {loss.samples:,} samples, and gained {loss.gained:,}."
    before, after = (show(recall, "share") for recall in loss.recalls)
    return f"The recall of {_named(loss)} fell from {before} to {after}, on {loss.samples:,} samples."
