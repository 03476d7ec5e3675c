"""Is the candidate as good as the model that it would replace?"""

import math
import statistics
from collections.abc import Iterator

from airflow_plugin.core.base.errors import quoted
from airflow_plugin.core.base.wording import option, show
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.history import OwnNight
from airflow_plugin.core.documents.language import PERPLEXITY
from airflow_plugin.core.documents.measurements import Interval, Measurement, Scope
from airflow_plugin.core.metrics.intervals import (
    confidence_of_each,
    is_near_chance,
    unpaired_drop,
    unpaired_drop_of_a_share,
)
from airflow_plugin.core.stages.gate.rules.budgets import (
    Budget,
    check_budget,
    check_interval,
    like_the_default,
    main_metric,
    overall_share,
    strictest_budget,
    title_of_a_loss,
    why_no_metric,
)
from airflow_plugin.core.stages.gate.rules.case import Case, Outcomes, if_meant
from airflow_plugin.core.stages.gate.rules.scopes import (
    Judged,
    check_worst,
    judge_decisions,
    judge_scopes,
    suspect_class,
    with_their_budgets,
)
from airflow_plugin.core.stages.gate.spec import GateSpec

NAME = "max_baseline_drop"
TURN_IT_OFF = f"To replace that model all the same, add {option('ignore', NAME)} for one night."
_SPREAD_OF_OTHER_DATA = (0.75, 2)
"""Within these factors, labels that spread otherwise are taken for other samples. A doubt then lowers no bar."""
_Pairs = list[tuple[Measurement, Measurement]]
"""A part as the promoted model scored it, and the same part tonight."""
_UNLIKE_BELOW_SHARE = 0.5


def kinds_held(limits: GateSpec, evaluation: Evaluation) -> list[str]:
    """Return the scopes that are held to the promoted model. One that is meant to be weaker is so in its parts too."""
    is_meant_to_be_weaker = (limits.max_baseline_drop or 0) > strictest_budget(limits, evaluation).share
    arguments = {"class": "max_class_drop", "channel": "max_class_drop", "slice": "max_slice_drop"}
    return [
        kind
        for kind, argument in arguments.items()
        if getattr(limits, argument) is not None or not (is_meant_to_be_weaker or limits.ignores(argument))
    ]


def check_parts(judged: list[Judged]) -> list[Check]:
    """Return a failed check for the worst of them, or none."""
    if not judged or judged[0].status != "fail":
        return []
    check = check_worst(NAME, "part of the promoted model", judged, TURN_IT_OFF)
    return [check.model_copy(update={"detail": f"Against the promoted model: {check.detail}"})]


def with_the_way_on(check: Check, budget: Budget, limits: GateSpec, evaluation: Evaluation) -> Check:
    if limits.max_baseline_drop is not None:
        return check
    metric = budget.metric
    if check.status == "inconclusive":  # A retrained model that is only a little different must still ship.
        before, after = (show(value, metric.unit) for value in (metric.reference, metric.candidate))
        detail = f"The samples are too few to tell its {metric.title} of {after} from the promoted model's {before}."
        return check.model_copy(
            update={"status": "unjudged", "detail": detail, "samples_needed": None, "interval": None, "next_step": None}
        )
    if check.status == "fail":
        check.next_step = TURN_IT_OFF
        if check.interval and metric.name == main_metric(evaluation).name:
            whole = like_the_default(NAME, metric, 1, evaluation).allowed or 1e-9
            if (percent := math.ceil(100 * check.interval.upper / whole)) < 100:
                check.next_step = if_meant(NAME, f"{percent}%")
    return check


def by_stored_results(limits: GateSpec, evaluation: Evaluation, own_night: OwnNight | None) -> Iterator[Check]:
    if own_night is None:
        return
    if own_night.metric:
        yield _by_the_metric(limits, evaluation, own_night.metric)
        yield from _by_the_stored_parts(limits, evaluation, own_night)
    if len(evaluation.outputs) < own_night.outputs:
        problem = (
            f"The promoted model has {own_night.outputs} outputs, and the candidate only {len(evaluation.outputs)}."
        )
        yield Check.of_condition(NAME, "The candidate has the promoted model's outputs", problem, TURN_IT_OFF)


def in_the_unit_of(tonight: Measurement, earlier: Measurement) -> Measurement:
    """The labels may be in other units now, which shows in the error of always answering their mean."""
    if earlier.unit == "share" or earlier.name == PERPLEXITY.name or not (earlier.chance and tonight.chance):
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


def _by_the_stored_parts(limits: GateSpec, evaluation: Evaluation, own_night: OwnNight) -> list[Check]:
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
    level = confidence_of_each(limits.confidence, len(pairs))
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


def promoted_model(case: Case) -> Outcomes:
    """With `max_baseline_drop`, the whole interval must be within it. Without, only a loss that is shown fails."""
    limits, baseline = case.limits, case.baseline_evaluation
    if limits.ignores(NAME):
        return
    would_replace = case.promoted is not None and case.promoted.model_digest != case.candidate_digest
    why_void = _why_no_drop_could_show(case, baseline) if baseline else "the two were not compared"
    outcomes = []
    if baseline and not why_void:
        outcomes = [
            *_by_the_metrics(limits, baseline),
            *_by_the_parts(limits, baseline),
            *_by_the_outputs(limits, baseline),
        ]
    elif would_replace and case.evaluation:
        outcomes = list(by_stored_results(limits, case.evaluation, case.own_night))
    if outcomes:
        yield from outcomes
    # Outside a pipeline, nothing could tell that there is no model to compare with yet.
    elif limits.max_baseline_drop is not None and (baseline or would_replace or not limits.pipeline):
        title = "The drop from the promoted model"
        yield Check.of_limit(NAME, title, None, limits.max_baseline_drop, "points", why_void or "")
    elif would_replace and case.candidate_digest:
        detail = "Without labels for both, nothing can tell whether the candidate is as good as the promoted model."
        check = Check.of_condition(NAME, "The candidate is as good as the promoted model", None)
        yield check.model_copy(update={"status": "unjudged", "detail": detail})


def _why_no_drop_could_show(case: Case, baseline: Evaluation) -> str | None:
    """Say what is wrong with the promoted model on tonight's data, if it would flatter any candidate."""
    if any(errors.non_finite_references for errors in baseline.outputs.values()):
        return "that model gives NaN or infinite outputs on tonight's data"
    is_weakness_allowed = case.limits.ignores("reference_near_chance") or case.limits.min_reference_accuracy is not None
    if any(map(is_near_chance, baseline.measurements)) and not is_weakness_allowed:
        return "that model is no better than chance on tonight's data, which may mean something else to it"
    return None


def _by_the_metrics(limits: GateSpec, baseline: Evaluation) -> Iterator[Check]:
    if limits.max_baseline_drop is not None:
        # Two language models that were trained apart diverge, however good both are.
        main = (baseline.metric_by_labels if baseline.language else None) or main_metric(baseline)
        budgets = [like_the_default(NAME, main, limits.max_baseline_drop, baseline)]
    else:
        budgets = [strictest_budget(limits, baseline, metric) for metric in [baseline.metric_by_labels] if metric]
        if baseline.metric and limits.max_metric_drop is not None:
            budgets.append(Budget(NAME, baseline.metric.measurement(baseline.count), limits.max_metric_drop, False))
    for budget in budgets:
        title = f"{title_of_a_loss(budget.metric)} from the promoted model"
        check = check_budget(budget._replace(argument=NAME), title, limits, why_no_metric(baseline, ""))
        yield with_the_way_on(check, budget, limits, baseline)


def _by_the_parts(limits: GateSpec, baseline: Evaluation) -> Outcomes:
    """A retrained model can lose a class, a slice or its decisions, as a quantised one can."""
    has_own_scale = baseline.threshold is not None and not baseline.threshold.is_given and baseline.task == "anomaly"
    kinds = kinds_held(limits, baseline)
    parts = [
        item
        for item in judge_scopes(limits, baseline, *kinds)
        if item.found.by_labels and not (item.found.at_threshold and has_own_scale)
    ]
    decisions = judge_decisions(limits, baseline, overall_share(limits)) if "class" in kinds else []
    yield from check_parts(parts) or check_parts(decisions)
    classes = [item for item in parts if item.found.scope.kind == "class"]
    for warning in suspect_class(classes, baseline, limits.confidence):
        yield warning.model_copy(update={"evidence": f"Against the promoted model: {warning.evidence}"})


def _by_the_outputs(limits: GateSpec, baseline: Evaluation) -> Iterator[Check]:
    """Two models that were trained apart differ in every value, so only gross differences mean anything."""
    title, main = "The candidate's outputs can stand in for the promoted model's", baseline.main_metric
    likeness = main.candidate if main else baseline.agreement if baseline.scores_are_probabilities else None
    if dead := [name for name, errors in baseline.outputs.items() if errors.constant]:
        problem = f"The candidate's {quoted(dead)} is the same for every sample, and the promoted model's is not."
        yield Check.of_condition(NAME, title, problem, TURN_IT_OFF)
    elif likeness is not None and likeness < _UNLIKE_BELOW_SHARE and not baseline.metric_by_labels:
        problem = (
            f"The candidate gives only {show(likeness, 'share')} of the promoted model's answers, "
            "and no labels tell which are better."
        )
        if limits.max_baseline_drop is None:
            yield Check.of_condition(NAME, title, problem, TURN_IT_OFF)
