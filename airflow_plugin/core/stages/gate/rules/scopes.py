"""Damage that the main metric hides: in a class, a channel or a slice, and in the decisions at a threshold.

These rules fail a model only where a loss is shown, since few datasets could show the opposite for every class.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.wording import option, show
from airflow_plugin.core.documents.check import Check, Status
from airflow_plugin.core.documents.evaluation import CLASSIFICATION, Evaluation, Finding
from airflow_plugin.core.documents.language import KL_DIVERGENCE
from airflow_plugin.core.documents.measurements import FALSE_ANSWERS, Interval, Measurement
from airflow_plugin.core.metrics.intervals import widened_intervals
from airflow_plugin.core.options.limits import amount_of
from airflow_plugin.core.stages.gate.rules.budgets import (
    Budget,
    as_written,
    overall_share,
    position_of,
    strictest_budget,
)
from airflow_plugin.core.stages.gate.rules.case import NO_EVALUATION, Case, Figure, Outcomes, check_limits, if_meant
from airflow_plugin.core.stages.gate.spec import GateSpec

_DEFAULT_BUDGET, _LEAST_DEFAULT_BUDGET = 0.2, 0.05
"""In between, it is half of the reference's value, since a class that scores under 20% could otherwise never fail."""
_MIN_ORDINARY_LOSS_RATE = 0.1
"""A healthy model may lose a hard class's samples at this rate, however few it loses of the others."""
_MIN_SAMPLES_OF_A_VANISHED_CLASS, _VANISHED_BELOW_SHARE = 3, 0.1


class Judged(NamedTuple):
    found: Measurement
    interval: Interval | None
    """Widened for the number of its like."""
    allowed: float

    @property
    def has_too_little_to_lose(self) -> bool:
        before = self.found.reference
        return self.found.higher_is_better and before is not None and before <= self.allowed

    @property
    def status(self) -> Status:
        return "pass" if self.has_too_little_to_lose else position_of(self.interval, self.allowed)

    @property
    def shown(self) -> float:
        return max(0, self.interval.lower if self.interval else 0)

    def fall(self) -> str:
        found, scope = self.found, self.found.scope
        subject = f"{found.title} at the threshold" if found.at_threshold else found.title
        change = f"went from {show(found.reference, found.unit)} to {show(found.candidate, found.unit)}"
        if found.reference is None and found.drops:
            change = f"fell by {show(found.drops.mean, found.drop_unit)}"
        start = f"For {scope.title}, the" if scope.title else "The"
        samples = f" on {scope.samples:,} samples" if scope.samples else ""
        shown = f", which is worse by at least {show(self.shown, found.drop_unit)}" if self.shown else ""
        return f"{start} {subject} {change}{samples}{shown}."


def judge_scopes(limits: GateSpec, evaluation: Evaluation, *kinds: str) -> list[Judged]:
    """Return the measurements of these scopes with their budgets, the one that is shown furthest beyond first."""
    relies_on_answers = (
        evaluation.scores_are_probabilities or limits.min_agreement is not None or bool(evaluation.unlabelled_data)
    )
    measurements = [
        found
        for found in evaluation.measurements_of(*kinds)
        if not (found.at_threshold and limits.ignores("threshold_moved"))
        # With no labels, any vector could pass for class scores.
        and (evaluation.labelled or evaluation.task != CLASSIFICATION or relies_on_answers)
    ]
    intervals = widened_intervals(measurements, limits.confidence)
    return with_their_budgets(zip(measurements, intervals, strict=True), limits, evaluation)


def with_their_budgets(
    drops: Iterable[tuple[Measurement, Interval | None]], limits: GateSpec, evaluation: Evaluation
) -> list[Judged]:
    main = strictest_budget(limits, evaluation)
    judged = [Judged(found, interval, _allowed(found, limits, main)) for found, interval in drops]
    return sorted(
        judged,
        key=lambda item: (item.status == "fail", item.found.higher_is_better, item.shown / (item.allowed or 1)),
        reverse=True,
    )


def _allowed(found: Measurement, limits: GateSpec, main: Budget) -> float:
    """By default, a part may fall at least as far as the user lets the whole model fall."""
    whole_share = overall_share(limits) if found.is_side else main.share
    whole = main.metric if found.scope.kind == "slice" and not found.is_side else None
    if whole and limits.max_slice_drop is not None:
        return as_written("max_slice_drop", whole, limits.max_slice_drop).allowed
    if limits.max_class_drop is not None and (found.scope.kind != "slice" or found.is_side):
        share = limits.max_class_drop
    elif found.unit == "share" and found.higher_is_better and found.reference is not None:
        share = max(whole_share, min(_DEFAULT_BUDGET, max(_LEAST_DEFAULT_BUDGET, found.reference / 2)))
    else:
        share = max(whole_share, _DEFAULT_BUDGET)
    return (
        share
        if found.unit == "share" or found.name == KL_DIVERGENCE.name
        else share * abs((whole or found).reference or 0)
    )


def check_worst(name: str, kind: str, judged: list[Judged], way_on: str | None = None) -> Check:
    worst, losses = judged[0], [item for item in judged if _is_a_loss(item.found)]
    title = f"No {kind} is shown to lose more than it may"
    check = Check.of_condition(name, title, None)
    check.limit, check.unit = worst.allowed, worst.found.drop_unit
    if worst.status == "fail":
        check.status, check.value = "fail", worst.shown
        check.detail = f"{worst.fall()} At most {show(worst.allowed, check.unit)} may be lost."
        if others := _count_named(
            item for item in judged if item.status == "fail" and item.found.scope.title != worst.found.scope.title
        ):
            check.detail += f" The same goes for {others:,} more."
        check.next_step = way_on or _how_to_allow(name, worst)
    elif unknown := [item for item in losses if item.status != "pass"]:
        check.status = "unjudged"
        how_many = f", for {_count_named(unknown):,} of {_count_named(losses):,}" if _count_named(unknown) else ""
        check.detail = f"The samples are too few to tell whether a {kind} loses too much{how_many}."
    else:
        check.value = max(0, worst.found.drops.mean if worst.found.drops else 0)
    return check


def _count_named(judged: Iterable[Judged]) -> int:
    """Count each class or slice once, and not the groups of them that are judged together."""
    return len({item.found.scope.title for item in judged if item.found.scope.value is not None})


def _is_a_loss(found: Measurement) -> bool:
    """False answers are measured only where there are some, so no class could be cleared of them."""
    return found.name != FALSE_ANSWERS.name


def _how_to_allow(name: str, worst: Judged) -> str:
    if worst.found.at_threshold:
        return f"If you choose the threshold afresh for each model, add {option('ignore', 'threshold_moved')}."
    percent = math.ceil(100 * worst.found.drops.mean) if worst.found.drops and worst.found.unit == "share" else 100
    return if_meant(name, f"{percent}%") if percent < 100 else if_meant("ignore", name)


def classes(case: Case) -> Outcomes:
    limits, evaluation = case.limits, case.evaluation
    judged = judge_scopes(limits, evaluation, "class", "channel") if evaluation else []
    if evaluation and judged:
        yield check_worst("max_class_drop", judged[0].found.scope.kind, judged)
        yield from suspect_class(judged, evaluation, limits.confidence)
    elif (
        evaluation
        and evaluation.metrics
        and not evaluation.measurements_of("class")
        and limits.max_class_drop is not None
    ):
        raise InputError(f"max_class_drop cannot apply to this {evaluation.task}, which has no classes; leave it out")
    elif not (evaluation and evaluation.metrics):
        figure = Figure("max_class_drop", "The drop in each class", None, "points")
        yield from check_limits(limits, [figure], "it takes classes and labels" if evaluation else NO_EVALUATION)


def suspect_class(judged: list[Judged], evaluation: Evaluation, confidence: float) -> Iterator[Finding]:
    """Warn of a class that fell beyond its budget, and further than chance explains, on too few samples for proof."""
    from scipy.special import bdtrc

    whole = evaluation.main_metric.drops if evaluation.main_metric else None
    whole = whole and whole.by_labels_alone
    lost_in_all = whole.lost_and_gained[0] / whole.count if whole and whole.lost_and_gained else 0
    count = len({item.found.scope for item in judged})

    def is_suspect(item: Judged) -> bool:
        found, drops = item.found, item.found.drops
        if drops is None or drops.mean <= item.allowed or found.unit != "share":
            return False
        if drops.lost_and_gained is None:
            has_vanished = (found.candidate or 0) < _VANISHED_BELOW_SHARE * (found.reference or 0)
            return has_vanished and found.scope.samples >= _MIN_SAMPLES_OF_A_VANISHED_CLASS
        lost, gained = drops.lost_and_gained
        by_chance = bdtrc(lost - gained - 1, drops.count, max(lost_in_all, _MIN_ORDINARY_LOSS_RATE))
        return bool(by_chance < (1 - confidence) / 2 / count)

    if suspect := next(filter(is_suspect, judged), None):
        evidence = suspect.fall()
        next_step = "Evaluate on more samples of it, to show whether that is beyond its budget."
        if _is_a_loss(suspect.found):
            yield Finding(code="class_drop", title="A class may be damaged", evidence=evidence, next_step=next_step)
        else:
            yield Finding(
                code="false_answers", title="A class may be named too often", evidence=evidence, next_step=next_step
            )


def slices(case: Case) -> Outcomes:
    limits, evaluation = case.limits, case.evaluation
    judged = judge_scopes(limits, evaluation, "slice") if evaluation else []
    if evaluation is None or not judged:
        if limits.max_slice_drop is not None:
            title, limit = "The drop in each slice", amount_of(limits.max_slice_drop)
            yield Check.of_limit("max_slice_drop", title, None, limit, why_missing="evaluate had no slice_by")
        return
    yield check_worst("max_slice_drop", "slice", judged)
    main = [item for item in judged if not item.found.is_side]
    worst = max(main, key=lambda item: item.shown)
    if limits.max_slice_drop is None and worst.shown > strictest_budget(limits, evaluation).allowed:
        yield Finding(
            code="slice_drop",
            title=f"The {worst.found.scope.title} loses more than the whole model may",
            evidence=worst.fall(),
            next_step=f"To say what a slice may lose, set {option('max_slice_drop', 'LIMIT')}.",
        )
    if unjudged := [item.found for item in main if item.interval is None]:
        yield Finding(
            code="unjudged_slice",
            title=f"{len(unjudged):,} of the {len(main):,} slices could not be judged",
            evidence=f"They are {quoted(found.scope.value for found in unjudged)}, "
            f"and in {unjudged[0].scope.title}, {unjudged[0].why_undefined or 'the samples are too few'}.",
            next_step="Evaluate on more samples of them, or slice by a coarser column.",
        )


def judge_decisions(limits: GateSpec, evaluation: Evaluation, allowed: float) -> list[Judged]:
    """Return the share of all decisions at the threshold that are right, if the task has one and it is gated."""
    judged = [] if limits.ignores("max_accuracy_drop") else judge_scopes(limits, evaluation, "whole")
    return [item._replace(allowed=allowed) for item in judged if item.found.at_threshold]


def threshold(case: Case) -> Outcomes:
    """An AUC sees only the order of the scores, so the decisions are held to its budget too, as a classifier's are."""
    limits, evaluation = case.limits, case.evaluation
    if evaluation is None or limits.ignores("threshold_moved"):
        return
    share = overall_share(limits)
    if judged := judge_decisions(limits, evaluation, share):
        check = check_worst("threshold_moved", "threshold", judged)
        check.title = "The decisions at the threshold are not shown to lose more than the main metric may"
        if check.status == "unjudged":
            check.detail = "The samples are too few to tell whether the decisions at the threshold lose too much."
        yield check
    for item in judge_scopes(limits, evaluation, "class", "slice"):
        # Rare mistakes matter once they multiply, however little that costs of all decisions.
        if (
            item.found.at_threshold
            and _is_a_loss(item.found)
            and item.shown > min(share, (1 - (item.found.reference or 0)) / 2)
        ):
            yield Finding(
                code="threshold_moved",
                title="The threshold no longer gives the same decisions",
                evidence=item.fall(),
                next_step=_better_threshold(evaluation),
            )
            return


def _better_threshold(evaluation: Evaluation) -> str:
    if evaluation.threshold is None or evaluation.threshold.restored == evaluation.threshold.candidate:
        return "Choose it again on the candidate's scores."
    restored = evaluation.threshold.restored
    return (
        f"With the threshold {restored.threshold!r}, the candidate has {restored.false_alarms:,} false alarms and "
        f"{restored.misses:,} misses. It was chosen on these samples, so check it on others."
    )
