"""The reports of a verdict and of a comparison. Each is one file, with no script and nothing fetched."""

import math

from airflow_plugin.core.base.wording import spelt_for_python, switch
from airflow_plugin.core.documents.comparison import Comparison
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.history import shared_metric
from airflow_plugin.core.documents.verdict import Verdict
from airflow_plugin.core.metrics.intervals import drop_interval, has_interval, share_interval
from airflow_plugin.core.report.rendering import render
from airflow_plugin.core.stages.gate.charts import (
    comparison_chart,
    interval_chart,
    latency_charts,
    layer_chart,
    task_chart,
    trials_chart,
)
from airflow_plugin.core.stages.gate.rules.scopes import Judged, judge_scopes
from airflow_plugin.core.stages.gate.spec import GateSpec


class VerdictPage:
    """Draws a verdict's charts once, for its page with samples and its page without."""

    def __init__(self, verdict: Verdict, limits: GateSpec, is_in_python: bool) -> None:
        self._is_in_python = is_in_python
        evaluation, agreement = verdict.evaluation, None
        if evaluation and evaluation.agreement is not None:
            agreement = share_interval(evaluation.agreement, evaluation.independent_count, verdict.confidence)
        self._task_charts = [(chart, task_chart(chart)) for chart in (evaluation.charts if evaluation else [])]
        self._values = {
            "agreement": agreement,
            "drops": {
                metric.name: drop_interval(metric.drops, verdict.confidence)
                for metric in (evaluation.metrics if evaluation else [])
                if metric.drops and has_interval(metric.drops)
            },
            "slices": _listed(limits, evaluation, "slice"),
            "classes": _listed(limits, evaluation, "class"),
            "interval_charts": [(check, interval_chart(check)) for check in verdict.checks if check.interval],
            "layer_chart": layer_chart(evaluation.layers) if evaluation and evaluation.layers else None,
            "trials_chart": trials_chart(verdict.repair) if verdict.repair and len(verdict.repair.tried) > 1 else None,
            "latency_charts": latency_charts(verdict.load_test) if verdict.load_test else [],
        }

    def of(self, verdict: Verdict) -> str:
        evaluation = verdict.evaluation
        task_charts = [
            (chart, drawing) for chart, drawing in self._task_charts if evaluation and chart in evaluation.charts
        ]
        cause = _cause_of(verdict)
        next_step = cause.next_step if cause else _next_step_of(verdict)
        leading = {"cause": cause, "next_step": spelt_for_python(next_step) if self._is_in_python else next_step}
        return render(
            "verdict", verdict=verdict, evaluation=evaluation, task_charts=task_charts, **leading, **self._values
        )


def _cause_of(verdict: Verdict) -> Finding | None:
    """Return the one thing to look at: a pass's first doubt, or else the likeliest cause of damage."""
    findings = verdict.evaluation.findings if verdict.evaluation else []
    if verdict.verdict == "inconclusive" and not verdict.accepted:  # No damage is shown, and more samples come first.
        return None
    return next(iter([*verdict.warnings, *findings] if verdict.accepted else findings), None)


def _next_step_of(verdict: Verdict) -> str:
    if verdict.accepted:
        return "Ship it." if verdict.evaluation else "Judge the model's answers before you ship it."
    deciding = next(check for check in verdict.checks if check.status == verdict.verdict)
    if deciding.next_step or verdict.verdict == "inconclusive":
        return deciding.next_step or "Evaluate on more samples."
    if deciding.metric and not verdict.repair:
        return f"Let Quantgate search for a model within the budget, with {switch('repair')}."
    return "Open the checks below, which say how far the model is from each limit."


def _listed(limits: GateSpec, evaluation: Evaluation | None, kind: str) -> list[Judged]:
    """Return the main figure of each class or slice as the rules judged it, the worst first."""
    judged = [item for item in judge_scopes(limits, evaluation, kind) if not item.found.is_side] if evaluation else []
    return sorted(
        judged,
        key=lambda item: (item.status == "fail", item.shown, item.found.drops.mean if item.found.drops else -math.inf),
        reverse=True,
    )


def comparison_page(comparison: Comparison) -> str:
    metric = shared_metric([model.figures for model in comparison.models])
    return render("comparison", comparison=comparison, metric=metric, chart=comparison_chart(comparison))
