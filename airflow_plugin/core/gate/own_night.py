"""Holding a candidate to what the promoted model scored on its own night, where each was fed in its own way.

A promotion asks this too, so it needs no NumPy.
"""

import math
import statistics
from collections.abc import Iterator

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.metric import Interval, Measurement, Scope
from airflow_plugin.core.documents.promotion import OwnNight
from airflow_plugin.core.gate.budgets import (
    check_interval,
    like_the_default,
    overall_share,
    strictest_budget,
    title_of_a_loss,
)
from airflow_plugin.core.gate.replacing import NAME, TURN_IT_OFF, check_parts, kinds_held, with_the_way_on
from airflow_plugin.core.gate.scopes import Judged, with_their_budgets
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.tasks.intervals import unpaired_drop, unpaired_drop_of_a_share

_SPREAD_OF_OTHER_DATA = (0.75, 2)
"""Within these factors, labels that spread otherwise are taken for other samples. A doubt then lowers no bar."""
_Pairs = list[tuple[Measurement, Measurement]]
"""A part as the promoted model scored it, and the same part tonight."""


def by_stored_results(limits: GateSpec, evaluation: Evaluation, own_night: OwnNight | None) -> Iterator[Check]:
    if own_night is None:
        return
    if own_night.metric:
        yield _by_the_metric(limits, evaluation, own_night.metric)
        yield from _by_the_parts(limits, evaluation, own_night)
    if len(evaluation.outputs) < own_night.outputs:
        problem = (
            f"The promoted model has {own_night.outputs} outputs, and the candidate only {len(evaluation.outputs)}."
        )
        yield Check.of_condition(NAME, "The candidate has the promoted model's outputs", problem, TURN_IT_OFF)


def in_the_unit_of(tonight: Measurement, earlier: Measurement) -> Measurement:
    """The labels may be in other units now, which shows in the error of always answering their mean."""
    if earlier.unit == "share" or not (earlier.chance and tonight.chance):
        return earlier
    factor = tonight.chance / earlier.chance
    if _SPREAD_OF_OTHER_DATA[0] < factor < _SPREAD_OF_OTHER_DATA[1]:
        return earlier
    values = {name: getattr(earlier, name) for name in ("candidate", "candidate_error", "reference_error")}
    return earlier.model_copy(update={name: value and value * factor for name, value in values.items()})


def _by_the_metric(limits: GateSpec, evaluation: Evaluation, earlier: Measurement) -> Check:
    tonight = evaluation.metric_by_labels
    title = f"{title_of_a_loss(earlier)} from what the promoted model scored on its own night"
    if tonight is None or tonight.title != earlier.title or tonight.candidate is None or earlier.candidate is None:
        problem = f"The promoted model was judged by its {earlier.title}, and this run has no such figure to compare."
        return Check.of_condition(NAME, title, problem, TURN_IT_OFF)
    earlier = in_the_unit_of(tonight, earlier)
    compared = tonight.model_copy(update={"reference": earlier.candidate})
    budget = strictest_budget(limits, evaluation, tonight)._replace(metric=compared)
    if limits.max_baseline_drop is not None:
        budget = like_the_default(NAME, compared, limits.max_baseline_drop, evaluation)
    error = tonight.candidate_error or tonight.reference_error
    interval = unpaired_drop(earlier, tonight.candidate, error, evaluation.independent_count, limits.confidence)
    check = check_interval(NAME, title, interval, budget.allowed, tonight.drop_unit, limits.confidence)
    if check.status == "fail":
        check.detail += " The two ran on different samples, so it may also be the data that has become harder."
    return with_the_way_on(check, budget, limits, evaluation)


def _by_the_parts(limits: GateSpec, evaluation: Evaluation, own_night: OwnNight) -> list[Check]:
    kinds = kinds_held(limits, evaluation)
    before, now = (
        {
            (found.name, found.scope.kind, found.scope.title): found
            for found in side
            if found.scope.kind in kinds and found.scope.value is not None and found.candidate is not None
            if not (found.at_threshold and limits.ignores("threshold_moved"))
        }
        for side in (own_night.parts, OwnNight.of(evaluation).parts)
    )
    pairs = [(found, now[key]) for key, found in before.items() if key in now]
    judged = _judge(pairs, limits, evaluation)
    if (
        before.keys() == now.keys()
        and not evaluation.classes
        and not check_parts(_judge(_by_rank(pairs), limits, evaluation))
    ):
        return []  # The classes may only have been numbered anew.
    # An older evaluation holds only the classes that had lost, beside which all others would look new.
    stored = sum(found.scope.samples for found in before.values() if found.scope.kind == "class" and not found.is_side)
    is_complete = own_night.metric and own_night.metric.drops and stored >= own_night.metric.drops.count
    has_new_classes = is_complete and any(kind == "class" for _, kind, _ in now.keys() - before.keys())
    return check_parts(judged) or check_parts(_known_classes_together(pairs, limits) if has_new_classes else [])


def _judge(pairs: _Pairs, limits: GateSpec, evaluation: Evaluation) -> list[Judged]:
    level = 1 - (1 - limits.confidence) / max(1, len(pairs))
    drops = [
        (
            now.model_copy(update={"reference": before.candidate, "drops": None}),
            unpaired_drop_of_a_share(_share_and_count(before), _share_and_count(now), level),
        )
        for before, now in pairs
    ]
    return with_their_budgets(drops, limits, evaluation)


def _share_and_count(found: Measurement) -> tuple[float, float]:
    """Return the candidate's score, and how many independent samples it rests on."""
    count = min(found.scope.samples, found.drops.count / found.drops.samples_per_group if found.drops else math.inf)
    return found.candidate or 0, max(1, count)


def _by_rank(pairs: _Pairs) -> _Pairs:
    """Pair each night's worst class, then its second worst, and so on. Slices keep their names."""
    classes = [pair for pair in pairs if pair[0].scope.kind == "class"]
    before, now = (
        sorted((pair[side] for pair in classes), key=lambda found: (found.name, found.candidate)) for side in (0, 1)
    )
    return [*zip(before, now, strict=True), *(pair for pair in pairs if pair[0].scope.kind != "class")]


def _known_classes_together(pairs: _Pairs, limits: GateSpec) -> list[Judged]:
    """A new class that is easy and common would hide a loss in all the others. Each weighs what it did before."""
    classes = [pair for pair in pairs if pair[0].scope.kind == "class" and not pair[0].is_side]
    if not classes:
        return []
    total = sum(before.scope.samples for before, _ in classes)
    means, variance = [0.0, 0.0], 0.0
    for pair in classes:
        weight = pair[0].scope.samples / total
        for side, (share, count) in enumerate(map(_share_and_count, pair)):
            guarded = (share * count + 1) / (count + 2)  # A perfect score on a few samples is no certainty.
            means[side] += weight * share
            variance += weight**2 * guarded * (1 - guarded) / count
    drop, margin = means[0] - means[1], statistics.NormalDist().inv_cdf(0.5 + limits.confidence / 2) * variance**0.5
    scope = Scope(
        kind="class", column="the classes that both models know", samples=sum(now.scope.samples for _, now in classes)
    )
    found = classes[0][1].measured(means[0], means[1], scope=scope)
    return [Judged(found, Interval(estimate=drop, lower=drop - margin, upper=drop + margin), overall_share(limits))]
