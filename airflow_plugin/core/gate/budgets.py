"""Holding each metric's drop to its budget."""

from collections.abc import Iterator

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import CLASSIFICATION, Evaluation
from airflow_plugin.core.documents.metric import Metric
from airflow_plugin.core.gate.limits import NO_EVALUATION, check_drop
from airflow_plugin.core.specs.judging import DEFAULT_MAX_ACCURACY_DROP, GateSpec
from airflow_plugin.core.tasks.table import task_of
from airflow_plugin.core.wording.errors import InputError, quoted


def main_metric_of(evaluation: Evaluation | None) -> Metric:
    """Return the main metric, with no values if it could not be measured."""
    measured = evaluation.main_metric if evaluation else None
    return measured or task_of(evaluation).metrics[0].label.measured(None, None)


def budget_checks(spec: GateSpec, evaluation: Evaluation | None, has_other_limits: bool) -> Iterator[Check]:
    main, why_missing = main_metric_of(evaluation), _why_no_metric(evaluation, NO_EVALUATION)
    named = {"max_drop": spec.max_drop or {}, "max_relative_drop": spec.max_relative_drop or {}}
    budget = None if any(main.name in budgets for budgets in named.values()) else spec.max_accuracy_drop
    has_any_budget = budget is not None or spec.min_relative_accuracy is not None or any(named.values())
    if not has_any_budget and _needs_default_budget(evaluation, has_other_limits):
        budget = DEFAULT_MAX_ACCURACY_DROP
    if budget is not None:
        yield _check("max_accuracy_drop", main, budget, _is_relative(evaluation), spec, why_missing)
    if spec.min_relative_accuracy is not None:
        yield _check("min_relative_accuracy", main, 1 - spec.min_relative_accuracy, True, spec, why_missing)
    for argument, budgets in named.items():
        for name, limit in budgets.items():
            metric = _named_metric(argument, name, evaluation) or main.model_copy(update={"name": name, "title": name})
            yield _check(argument, metric, limit, argument == "max_relative_drop", spec, why_missing)


def baseline_checks(
    spec: GateSpec, baseline: Evaluation | None, is_expected: bool, why_void: str | None
) -> Iterator[Check]:
    """Check the drop from the promoted model. No comparison is expected where there is no other such model yet."""
    if spec.max_baseline_drop is not None and (baseline or is_expected):
        metric, why_missing = main_metric_of(baseline), _why_no_metric(baseline, "the two were not compared")
        if why_void:
            metric, why_missing = metric.model_copy(update={"drops": None}), why_void
        subject = f"The {metric.title} drop from the promoted model" if baseline else "The drop from the promoted model"
        check = _check(
            "max_baseline_drop", metric, spec.max_baseline_drop, _is_relative(baseline), spec, why_missing, subject
        )
        yield check.model_copy(update={"metric": None})


def _is_relative(evaluation: Evaluation | None) -> bool:
    """A classifier's budget is in points. One point would mean little for an mAP of 0.2, and nothing for an RMSE."""
    return evaluation is not None and evaluation.task != CLASSIFICATION


def _needs_default_budget(evaluation: Evaluation | None, has_other_limits: bool) -> bool:
    """Labels call for a budget. Without a metric it fails, which is right unless other limits judge the model."""
    return evaluation is not None and (
        evaluation.main_metric is not None or (evaluation.labelled and not has_other_limits)
    )


def _why_no_metric(evaluation: Evaluation | None, why_no_evaluation: str) -> str:
    if evaluation is None:
        return why_no_evaluation
    if evaluation.main_metric:
        return "some samples gave NaN"
    return "set task or scores_output in evaluate" if evaluation.labelled else "the data has no labels"


def _named_metric(argument: str, name: str, evaluation: Evaluation | None) -> Metric | None:
    metrics = {metric.name: metric for metric in evaluation.metrics} if evaluation else {}
    if metrics and name not in metrics:
        raise InputError(f'{argument} names "{name}", but the evaluation has the metrics {quoted(metrics)}')
    return metrics.get(name)


def _check(
    argument: str, metric: Metric, budget: float, is_relative: bool, spec: GateSpec, why_missing: str, subject: str = ""
) -> Check:
    title = subject or f"The {metric.title} {'drop' if metric.higher_is_better else 'increase'}"
    if is_relative:
        title += f", whose budget is {round(100 * budget, 9):g}% of the reference's score,"
        budget *= 1 if metric.reference is None else abs(metric.reference)
    if metric.drops is None:
        check = Check.of_limit(argument.replace("min_", "max_"), title, None, budget, metric.drop_unit, why_missing)
    else:
        check = check_drop(argument, title, metric.drops, budget, metric.drop_unit, spec)
    return check.model_copy(update={"name": argument, "metric": metric.name, "bound": "at most"})
