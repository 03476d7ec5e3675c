"""Picking the few figures of a verdict that the history keeps."""

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.metric import Metric
from airflow_plugin.core.documents.night import KeyFigures
from airflow_plugin.core.gate.case import Case
from airflow_plugin.core.tasks.intervals import drop_interval, has_interval


def key_figures(case: Case, checks: list[Check]) -> KeyFigures:
    figures = KeyFigures()
    if evaluation := case.evaluation:
        ratios_db = [errors.sqnr_db for errors in evaluation.outputs.values() if errors.sqnr_db is not None]
        figures.samples, figures.agreement = evaluation.count, evaluation.agreement
        figures.sqnr_db = min(ratios_db, default=None)
        figures.size_bytes = evaluation.candidate.size_bytes if evaluation.candidate else None
    metric = _main_metric(evaluation)
    if metric and metric.drops:
        figures.set_main_metric(metric)
        limits = [check.limit for check in checks if check.metric == metric.name and check.limit is not None]
        figures.drop, figures.budget = metric.drops.mean, min(limits, default=None)
        if has_interval(metric.drops):
            drop = drop_interval(metric.drops, case.limits.confidence)
            figures.drop_lower, figures.drop_upper = drop.lower, drop.upper
    against_promoted = _main_metric(case.baseline_evaluation)
    if against_promoted and against_promoted.drops:
        figures.baseline_drop = against_promoted.drops.mean
    if test := case.load_test:
        figures.p50_ms, figures.p99_ms = test.figures.latency_ms.p50, test.figures.latency_ms.p99
        figures.samples_per_second = test.figures.samples_per_second
    return figures


def _main_metric(evaluation: Evaluation | None) -> Metric | None:
    return evaluation.main_metric if evaluation else None
