"""Gross damage that the main metric is blind to: decisions at a threshold, and one of a regression's values."""

from collections.abc import Iterator

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.tasks.class_recall import class_budget
from airflow_plugin.core.tasks.intervals import drop_interval, has_interval
from airflow_plugin.core.wording.numbers import show

_DECISIONS_MOVED_BEYOND = 0.05


def side_checks(spec: GateSpec, evaluation: Evaluation) -> Iterator[Check]:
    """Hold the decisions to a class's budget, if the user named the threshold, and so relies on it."""
    if "threshold" in evaluation.task_settings and not spec.ignores("max_class_drop"):
        shown, fall = _worst_fall(evaluation, spec.confidence)
        if shown > class_budget(spec):
            yield Check.of_condition("max_class_drop", "The decisions at the threshold hold", fall)


def side_warnings(spec: GateSpec, evaluation: Evaluation) -> Iterator[Finding]:
    shown, fall = _worst_fall(evaluation, spec.confidence)
    are_decisions = all(side.metric.unit == "share" for side in evaluation.side_metrics)
    if are_decisions and shown > _DECISIONS_MOVED_BEYOND:
        yield Finding(
            code="threshold_moved",
            title="The threshold no longer gives the same decisions",
            evidence=fall,
            next_step="Choose it again on the candidate's scores, and give it to evaluate as threshold.",
        )
    elif not are_decisions and shown > class_budget(spec):
        yield Finding(
            code="noisy_output",
            title="One of the output's values loses more than the pooled error shows",
            evidence=fall,
            next_step="Give values of different sizes outputs of their own, or scale them alike.",
        )


def _worst_fall(evaluation: Evaluation, confidence: float) -> tuple[float, str]:
    """Return the largest loss that is shown, for an error as a share of the reference's, and a sentence on it."""
    sides = [side for side in evaluation.side_metrics if has_interval(side.metric.drops)]
    falls = [(0.0, "")]
    for side in sides:
        metric = side.metric
        assert metric.drops
        shown = drop_interval(metric.drops, 1 - (1 - confidence) / len(sides)).lower
        is_share = metric.unit == "share"
        subject = " ".join(filter(None, [f"The {metric.title}", "at the threshold" * is_share, side.where]))
        values = f"{show(metric.reference, metric.unit)} to {show(metric.candidate, metric.unit)}"
        falls.append((shown if is_share else shown / (metric.reference or 1), f"{subject} went from {values}."))
    return max(falls)
