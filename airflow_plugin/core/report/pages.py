"""Self-contained reports: no script, and nothing fetched."""

from airflow_plugin.core.evaluation.classification import class_name
from airflow_plugin.core.gate.comparison import Comparison
from airflow_plugin.core.gate.verdict import Verdict
from airflow_plugin.core.report import charts
from airflow_plugin.core.report.rendering import render

REPORT = "report.html"


def verdict_page(verdict: Verdict) -> str:
    found = verdict.evaluation
    return render(
        "verdict",
        v=verdict,
        e=found,
        intervals=[(check, charts.interval_chart(check)) for check in verdict.checks if check.interval],
        layer_chart=charts.layer_chart(found.layers) if found and found.layers else None,
        latency_charts=charts.latency_charts(verdict.load_test) if verdict.load_test else [],
        class_name=lambda label: "NaN" if label == -1 else class_name(found.classes if found else None, label) or label,
    )


def comparison_page(comparison: Comparison) -> str:
    return render("comparison", c=comparison, chart=charts.comparison_chart(comparison))
