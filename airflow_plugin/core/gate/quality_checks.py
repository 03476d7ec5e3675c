"""Is the candidate still as good as the float model, and as the promoted one?"""

from collections.abc import Iterator

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.metric import MetricLabel
from airflow_plugin.core.gate.limits import NO_EVALUATION, Figure, check_drop, check_limits
from airflow_plugin.core.gate.output_checks import collapse_checks, output_limit_checks
from airflow_plugin.core.specs.judging import DEFAULT_MAX_ACCURACY_DROP, GateSpec
from airflow_plugin.core.tasks.table import task_of

_NO_LIMIT = "The data has no labels, and no limit is set on the errors; set min_agreement or min_sqnr_db, for example."


def quality_checks(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[Check]:
    on_errors = [*output_limit_checks(spec, evaluation), *_own_metric_checks(spec, evaluation)]
    on_main_metric = list(_main_metric_checks(spec, evaluation, has_other_limits=bool(on_errors)))
    yield from _sanity_checks(spec, evaluation)
    yield from on_main_metric
    yield from on_errors
    if evaluation:
        yield from collapse_checks(spec, evaluation)
    if evaluation and not on_main_metric and not on_errors:  # A model that nothing judges must not pass.
        yield Check.of_condition("quality_limit", "A limit on quality is set", _NO_LIMIT)


def baseline_checks(spec: GateSpec, baseline: Evaluation | None, is_expected: bool) -> Iterator[Check]:
    """Check the drop from the promoted model. No comparison is expected where there is no other such model yet."""
    if spec.max_baseline_drop is not None and (baseline or is_expected):
        title = f"The {_main_label(baseline).title} drop from the promoted model"
        budget = spec.max_baseline_drop
        yield _check_main_drop("max_baseline_drop", title, baseline, budget, spec, "the two were not compared")


def _main_label(evaluation: Evaluation | None) -> MetricLabel:
    """Return the name of the main metric, whether or not it could be measured."""
    return task_of(evaluation).metrics[0].label


def _reference_value(evaluation: Evaluation | None) -> float | None:
    return evaluation.main_metric.reference if evaluation and evaluation.main_metric else None


def _sanity_checks(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[Check]:
    """Check what must hold for a small drop to mean anything."""
    if evaluation and evaluation.different_samples and not spec.ignores("different_data"):
        problem = f"The two models were recorded on different data: {evaluation.different_samples:,} samples differ."
        yield Check.of_condition("different_data", "Both models were recorded on the same samples", problem)
    if evaluation:
        non_finite = sum(errors.non_finite + errors.non_finite_references for errors in evaluation.outputs.values())
        yield Check.of_limit("finite_outputs", "The number of NaN and infinite outputs", non_finite, 0, "count")
    label = _main_label(evaluation)
    accuracy = _reference_value(evaluation) if label.higher_is_better else None  # An error is no accuracy.
    yield from check_limits(
        spec, [Figure("min_reference_accuracy", f"The reference's {label.title}", accuracy, label.unit)]
    )
    if evaluation:
        yield from task_of(evaluation).sanity_checks(evaluation, spec)
    if not (evaluation and evaluation.accuracy):
        class_drop = Figure("max_class_drop", "The drop in each class's recall", None, "points")
        yield from check_limits(spec, [class_drop], "it takes a classifier and labels" if evaluation else NO_EVALUATION)


def _main_metric_checks(spec: GateSpec, evaluation: Evaluation | None, has_other_limits: bool) -> Iterator[Check]:
    subject = f"The {_main_label(evaluation).title} drop"
    budget, share_to_keep = spec.max_accuracy_drop, spec.min_relative_accuracy
    if budget is None and share_to_keep is None and _needs_default_budget(evaluation, has_other_limits):
        budget = DEFAULT_MAX_ACCURACY_DROP
    if budget is not None:
        yield _check_main_drop("max_accuracy_drop", subject, evaluation, budget, spec, NO_EVALUATION)
    if share_to_keep is not None:
        reference = _reference_value(evaluation)
        budget = (1 - share_to_keep) * (1 if reference is None else reference)
        title = f"{subject}, to keep {100 * share_to_keep:g}% of the reference,"
        yield _check_main_drop("min_relative_accuracy", title, evaluation, budget, spec, NO_EVALUATION)


def _needs_default_budget(evaluation: Evaluation | None, has_other_limits: bool) -> bool:
    """Labels call for a budget. Without a metric it fails, which is right unless other limits judge the model."""
    if evaluation is None or not evaluation.labelled:
        return False
    return evaluation.main_metric is not None or not has_other_limits


def _check_main_drop(
    name: str, title: str, evaluation: Evaluation | None, budget: float, spec: GateSpec, why_no_evaluation: str
) -> Check:
    unit = _main_label(evaluation).drop_unit
    if evaluation is None:
        why_missing = why_no_evaluation
    elif (metric := evaluation.main_metric) is None:
        why_missing = "set scores_output in evaluate" if evaluation.labelled else "the data has no labels"
    elif metric.drops is None:
        why_missing = "there are too few samples, or some gave NaN"
    else:
        return check_drop(name, title, metric.drops, budget, unit, spec)
    return Check.of_limit(name, title, None, budget, unit, why_missing)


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
