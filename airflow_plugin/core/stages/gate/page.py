"""The reports of a verdict and of a comparison. Each is one file, with no script and nothing fetched."""

import math

from airflow_plugin.core.documents.comparison import Comparison
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.history import shared_metric
from airflow_plugin.core.documents.verdict import Verdict
from airflow_plugin.core.metrics.intervals import drop_interval, has_interval, share_interval
from airflow_plugin.core.report.rendering import render
from airflow_plugin.core.stages.gate.charts import (
    comparison_charts,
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

    def __init__(self, verdict: Verdict, limits: GateSpec) -> None:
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
        return render("verdict", verdict=verdict, evaluation=evaluation, task_charts=task_charts, **self._values)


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
    return render("comparison", comparison=comparison, metric=metric, charts=comparison_charts(comparison.models))
