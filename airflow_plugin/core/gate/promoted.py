"""Is the candidate as good as the model that it would replace? A promotion asks this too, so it needs no NumPy."""

import math
from collections.abc import Iterator

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.metric import Measurement
from airflow_plugin.core.gate.budgets import (
    Budget,
    check_budget,
    check_interval,
    like_the_default,
    main_metric,
    strictest_budget,
    why_no_metric,
)
from airflow_plugin.core.gate.case import Case, Outcomes, if_meant
from airflow_plugin.core.gate.scopes import check_worst, judge_scopes
from airflow_plugin.core.tasks.chance import is_near_chance
from airflow_plugin.core.tasks.intervals import unpaired_drop
from airflow_plugin.core.wording.numbers import show
from airflow_plugin.core.wording.options import option

_NAME = "max_baseline_drop"
_TURN_IT_OFF = f"To replace that model all the same, add {option('ignore', _NAME)} for one night."


def promoted_model(case: Case) -> Outcomes:
    """With `max_baseline_drop`, the whole interval must be within it. Without, only a loss that is shown fails."""
    limits, baseline = case.limits, case.baseline_evaluation
    would_replace = case.promoted is not None and case.promoted.model_digest != case.candidate_digest
    why_void = _why_no_drop_could_show(case, baseline) if baseline else "the two were not compared"
    if baseline and not why_void:
        checks = list(_on_the_same_samples(case, baseline))
    elif would_replace and case.evaluation and case.promoted_metric:
        checks = [by_stored_results(case, case.evaluation, case.promoted_metric)]
    # Outside a pipeline, nothing could tell that there is no model to compare with yet.
    elif limits.max_baseline_drop is not None and (baseline or would_replace or not limits.pipeline):
        title = "The drop from the promoted model"
        checks = [Check.of_limit(_NAME, title, None, limits.max_baseline_drop, "points", why_void or "")]
    else:
        checks = []
    if would_replace and case.candidate_digest and not checks:
        checks = [Check.of_condition(_NAME, "The candidate is as good as the promoted model", None)]
        checks[0].status = "unjudged"
        checks[
            0
        ].detail = "Without labels for both, nothing can tell whether the candidate is as good as the promoted model."
    yield from checks


def _why_no_drop_could_show(case: Case, baseline: Evaluation) -> str | None:
    """Say what is wrong with the promoted model on tonight's data, if it would flatter any candidate."""
    if any(errors.non_finite_references for errors in baseline.outputs.values()):
        return "that model gives NaN or infinite outputs on tonight's data"
    is_weakness_allowed = case.limits.ignores("reference_near_chance") or case.limits.min_reference_accuracy is not None
    if any(map(is_near_chance, baseline.measurements)) and not is_weakness_allowed:
        return "that model is no better than chance on tonight's data, which may mean something else to it"
    return None


def _on_the_same_samples(case: Case, baseline: Evaluation) -> Iterator[Check]:
    limits = case.limits
    if limits.max_baseline_drop is not None:
        budgets = [like_the_default(_NAME, main_metric(baseline), limits.max_baseline_drop, baseline)]
    else:
        budgets = [strictest_budget(limits, baseline, metric) for metric in [baseline.metric_by_labels] if metric]
        if baseline.metric and limits.max_metric_drop is not None:
            budgets.append(Budget(_NAME, baseline.metric.measurement(baseline.count), limits.max_metric_drop, False))
    for budget in budgets:
        title = f"The {budget.metric.title} drop from the promoted model"
        check = check_budget(budget._replace(argument=_NAME), title, limits, why_no_metric(baseline, ""))
        yield _with_the_way_on(check, budget, case, baseline)
    if limits.max_baseline_drop is None:  # A retrained model can lose a class or a slice as a quantised one can.
        kinds = [kind for kind in ("class", "slice") if not limits.ignores(f"max_{kind}_drop")]
        has_own_scale = (
            baseline.threshold is not None and not baseline.threshold.is_given and baseline.task == "anomaly"
        )
        judged = [
            item
            for item in judge_scopes(limits, baseline, *kinds, *["channel"] * ("class" in kinds))
            if item.found.by_labels and not (item.found.at_threshold and has_own_scale)
        ]
        if judged and judged[0].status == "fail":
            check = check_worst(_NAME, f"{judged[0].found.scope.kind} of the promoted model", judged, _TURN_IT_OFF)
            yield check.model_copy(update={"detail": f"Against the promoted model: {check.detail}"})


def by_stored_results(case: Case, evaluation: Evaluation, earlier: Measurement) -> Check:
    """Compare each model's score on its own night, where each was fed in its own way."""
    tonight, limits = evaluation.metric_by_labels, case.limits
    title = f"The {earlier.title} drop from what the promoted model scored on its own night"
    if tonight is None or tonight.title != earlier.title or tonight.candidate is None or earlier.candidate is None:
        problem = f"The promoted model was judged by its {earlier.title}, and this run has no such figure to compare."
        return Check.of_condition(_NAME, title, problem, _TURN_IT_OFF)
    if earlier.unit != "share" and earlier.chance and tonight.chance:  # The labels may be in other units now.
        earlier = _scaled(earlier, tonight.chance / earlier.chance)
    compared = tonight.model_copy(update={"reference": earlier.candidate})
    budget = strictest_budget(limits, evaluation, tonight)._replace(metric=compared)
    if limits.max_baseline_drop is not None:
        budget = like_the_default(_NAME, compared, limits.max_baseline_drop, evaluation)
    error = tonight.candidate_error or tonight.reference_error
    interval = unpaired_drop(earlier, tonight.candidate, error, evaluation.independent_count, limits.confidence)
    check = check_interval(_NAME, title, interval, budget.allowed, tonight.drop_unit, limits.confidence)
    return _with_the_way_on(check, budget, case, evaluation)


def _scaled(metric: Measurement, factor: float) -> Measurement:
    values = {name: getattr(metric, name) for name in ("candidate", "candidate_error", "reference_error")}
    return metric.model_copy(update={name: value and value * factor for name, value in values.items()})


def _with_the_way_on(check: Check, budget: Budget, case: Case, evaluation: Evaluation) -> Check:
    if case.limits.max_baseline_drop is not None:
        return check
    if check.status == "inconclusive":  # A retrained model that is only a little different must still ship.
        before, after = (
            show(value, budget.metric.unit) for value in (budget.metric.reference, budget.metric.candidate)
        )
        title = budget.metric.title
        detail = (
            f"The samples are too few to tell the candidate's {title} of {after} from the promoted model's {before}."
        )
        return check.model_copy(
            update={"status": "unjudged", "detail": detail, "samples_needed": None, "interval": None}
        )
    if check.status == "fail":
        check.next_step = _TURN_IT_OFF
        if check.interval and budget.metric.name == main_metric(evaluation).name:
            percent = math.ceil(
                100 * check.interval.upper / (like_the_default(_NAME, budget.metric, 1, evaluation).allowed or 1e-9)
            )
            check.next_step = if_meant(_NAME, f"{percent}%") if percent < 100 else _TURN_IT_OFF
    return check
