"""Is the candidate as good as the model that it would replace?"""

from collections.abc import Iterator

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.gate.budgets import (
    Budget,
    check_budget,
    like_the_default,
    main_metric,
    overall_share,
    strictest_budget,
    title_of_a_loss,
    why_no_metric,
)
from airflow_plugin.core.gate.case import Case, Outcomes
from airflow_plugin.core.gate.own_night import by_stored_results
from airflow_plugin.core.gate.replacing import NAME, TURN_IT_OFF, check_parts, kinds_held, with_the_way_on
from airflow_plugin.core.gate.scopes import judge_decisions, judge_scopes, suspect_class
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.tasks.chance import is_near_chance
from airflow_plugin.core.wording.errors import quoted
from airflow_plugin.core.wording.numbers import show

_UNLIKE_BELOW_SHARE = 0.5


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
        budgets = [like_the_default(NAME, main_metric(baseline), limits.max_baseline_drop, baseline)]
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
