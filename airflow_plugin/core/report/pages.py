"""The reports of a verdict and of a comparison. Each is one file, with no script and nothing fetched."""

from airflow_plugin.core.documents.comparison import Comparison
from airflow_plugin.core.documents.night import shared_metric
from airflow_plugin.core.documents.verdict import Verdict
from airflow_plugin.core.report.latency_charts import latency_charts
from airflow_plugin.core.report.quality_charts import comparison_chart, interval_chart, layer_chart
from airflow_plugin.core.report.rendering import render
from airflow_plugin.core.tasks.intervals import share_interval


def verdict_page(verdict: Verdict) -> str:
    evaluation, agreement = verdict.evaluation, None
    if evaluation and evaluation.agreement is not None:
        agreement = share_interval(evaluation.agreement, evaluation.count, verdict.confidence)
    return render(
        "verdict",
        verdict=verdict,
        evaluation=evaluation,
        agreement=agreement,
        interval_charts=[(check, interval_chart(check)) for check in verdict.checks if check.interval],
        layer_chart=layer_chart(evaluation.layers) if evaluation and evaluation.layers else None,
        latency_charts=latency_charts(verdict.load_test) if verdict.load_test else [],
    )


def comparison_page(comparison: Comparison) -> str:
    metric = shared_metric([model.figures for model in comparison.models])
    return render("comparison", comparison=comparison, metric=metric, chart=comparison_chart(comparison.models))
