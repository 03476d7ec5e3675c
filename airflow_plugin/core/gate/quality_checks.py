"""Is the candidate still as good as the float model?"""

from collections.abc import Iterator

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.gate.budgets import budget_checks, main_metric_of
from airflow_plugin.core.gate.limits import NO_EVALUATION, Figure, check_drop, check_limits
from airflow_plugin.core.gate.output_checks import collapse_checks, output_limit_checks
from airflow_plugin.core.gate.side_checks import side_checks
from airflow_plugin.core.gate.slice_checks import overall_budget, slice_checks
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.tasks.chance import describe_chance, is_near_chance
from airflow_plugin.core.tasks.table import task_of

_NO_LIMIT = "The data has no labels, and no limit is set on the errors; set min_agreement or min_sqnr_db, for example."


def quality_checks(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[Check]:
    on_errors = [*output_limit_checks(spec, evaluation), *_own_metric_checks(spec, evaluation)]
    on_metrics = list(budget_checks(spec, evaluation, has_other_limits=bool(on_errors)))
    yield from _sanity_checks(spec, evaluation)
    yield from on_metrics
    yield from slice_checks(spec, evaluation, overall_budget(on_metrics, main_metric_of(evaluation)))
    yield from on_errors
    if evaluation:
        yield from side_checks(spec, evaluation)
        yield from collapse_checks(spec, evaluation)
    if evaluation and not on_metrics and not on_errors:  # A model that nothing judges must not pass.
        yield Check.of_condition("quality_limit", "A limit on quality is set", _NO_LIMIT)


def why_no_drop_could_show(spec: GateSpec, baseline: Evaluation) -> str | None:
    """Say what is wrong with the promoted model on tonight's data, if it would flatter any candidate."""
    if any(errors.non_finite_references for errors in baseline.outputs.values()):
        return "that model gives NaN or infinite outputs on tonight's data"
    checks = [*_chance_checks(spec, baseline), *task_of(baseline).sanity_checks(baseline, spec)]
    failed = {check.name for check in checks if check.status == "fail"}
    if failed & {"reference_near_chance", "min_reference_accuracy"} and not spec.ignores("reference_near_chance"):
        return "that model is no better than chance on tonight's data, which may mean something else to it"
    return None


def _sanity_checks(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[Check]:
    """Check what must hold for a small drop to mean anything."""
    if evaluation and evaluation.different_samples and not spec.ignores("different_data"):
        problem = f"The two models were recorded on different data: {evaluation.different_samples:,} samples differ."
        yield Check.of_condition("different_data", "Both models were recorded on the same samples", problem)
    if evaluation:
        non_finite = sum(errors.non_finite + errors.non_finite_references for errors in evaluation.outputs.values())
        yield Check.of_limit("finite_outputs", "The number of NaN and infinite outputs", non_finite, 0, "count")
    main = main_metric_of(evaluation)
    accuracy = main.reference if main.higher_is_better else None  # An error is no accuracy.
    yield from check_limits(
        spec, [Figure("min_reference_accuracy", f"The reference's {main.title}", accuracy, main.unit)]
    )
    if evaluation:
        yield from _chance_checks(spec, evaluation)
        yield from task_of(evaluation).sanity_checks(evaluation, spec)
    if not (evaluation and (evaluation.accuracy or evaluation.class_slices or evaluation.threshold)):
        class_drop = Figure("max_class_drop", "The drop in each class", None, "points")
        yield from check_limits(spec, [class_drop], "it takes classes and labels" if evaluation else NO_EVALUATION)


def _chance_checks(spec: GateSpec, evaluation: Evaluation) -> Iterator[Check]:
    with_chance = [metric for metric in evaluation.metrics if metric.chance is not None]
    if with_chance and spec.min_reference_accuracy is None and not spec.ignores("reference_near_chance"):
        problem = next(
            (f"{describe_chance(metric)} No drop could show." for metric in with_chance if is_near_chance(metric)), None
        )
        yield Check.of_condition("reference_near_chance", "The reference is clearly better than chance", problem)


def _own_metric_checks(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[Check]:
    name, title, budget = "max_metric_drop", "The drop in your metric", spec.max_metric_drop
    if budget is None:
        return
    if evaluation is None or evaluation.metric is None:
        yield Check.of_limit(name, title, None, budget, why_missing="evaluate had no metric")
    elif drops := evaluation.metric.drops(evaluation.count):
        yield check_drop(name, title, drops, budget, "number", spec)
    else:
        why_missing = evaluation.metric.why_missing(evaluation.count)
        yield Check.of_limit(name, title, None, budget, why_missing=why_missing)
