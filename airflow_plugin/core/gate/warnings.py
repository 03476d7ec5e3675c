"""Reasons to doubt a pass. None of them shows that the model is broken, so none fails a verdict unless asked to."""

from collections.abc import Iterator

from airflow_plugin.core.documents import codes
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.gate.limits import MIN_SAMPLES_FOR_A_MEAN
from airflow_plugin.core.gate.output_checks import describe_agreement_interval
from airflow_plugin.core.gate.output_warnings import output_warnings
from airflow_plugin.core.gate.serving_checks import limits_speed
from airflow_plugin.core.gate.side_checks import side_warnings
from airflow_plugin.core.gate.slice_checks import slice_warnings
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.tasks.intervals import drop_interval, has_interval, share_interval
from airflow_plugin.core.tasks.table import task_of
from airflow_plugin.core.wording.numbers import show
from airflow_plugin.core.wording.options import option

_LOOSE_BUDGET = 0.2
_SUSPICIOUS_GAIN = 0.01
_HIGHEST_AGREEMENT_TO_SHOW = 0.99
"""No number of samples shows an agreement of 100%, so a stricter limit is held to this one."""
_REPEATED_BELOW_DISTINCT_SHARE = 0.5

_SPEED_ONLY = Finding(
    code="speed_only",
    title="The model's answers were not judged",
    evidence="The gate was given no evaluation, so a model with random weights would pass too.",
    next_step=f"Give it {option('evaluation', 'EVALUATION')}, where EVALUATION is the result of evaluate.",
)


def find_warnings(
    spec: GateSpec, evaluation: Evaluation | None, load_test: LoadTest | None, checks: list[Check]
) -> list[Finding]:
    warnings = [_SPEED_ONLY] if evaluation is None else list(_about(evaluation, spec, checks))
    warnings += [*_loose_budgets(spec, checks), *_loose_error_budgets(spec, evaluation), *_busy_host(spec, load_test)]
    return [warning for warning in warnings if not spec.ignores(warning.code)]


def _busy_host(spec: GateSpec, test: LoadTest | None) -> Iterator[Finding]:
    if test and test.resources.was_disturbed and limits_speed(spec):
        yield Finding(
            code="busy_host",
            title="The load test shared its machine",
            evidence=f"Other work kept {test.resources.other_cpu_share:.0%} of the processors busy meanwhile.",
            next_step="Run it at a quiet hour, or on a worker of its own.",
        )


def _about(evaluation: Evaluation, spec: GateSpec, checks: list[Check]) -> Iterator[Finding]:
    yield from _same_recording(evaluation)
    yield from _swapped_models(evaluation, spec.confidence)
    yield from (finding for finding in evaluation.findings if finding.code in codes.WARNINGS)
    own = task_of(evaluation).warnings(evaluation, spec)
    yield from own
    if not any(check.status == "fail" for check in checks):  # A model that has failed is damaged in many ways.
        yield from (
            found for found in side_warnings(spec, evaluation) if found.code not in {other.code for other in own}
        )
    yield from slice_warnings(spec, evaluation, checks)
    yield from _unused_labels(evaluation, spec)
    yield from _few_samples(evaluation, spec)
    yield from _repeated_outputs(evaluation)
    yield from output_warnings(evaluation, spec)


def _unused_labels(evaluation: Evaluation, spec: GateSpec) -> Iterator[Finding]:
    if evaluation.labelled and not evaluation.metrics and spec.max_metric_drop is None:
        yield Finding(
            code="labels_unused",
            title="The data has labels, but no metric judged the model by them",
            evidence="Its outputs are not a classifier's, and small errors in them can still cost much.",
            next_step=f"Name the kind of model, with {option('task', 'TASK')} in evaluate.",
        )


def _same_recording(evaluation: Evaluation) -> Iterator[Finding]:
    reference, candidate = evaluation.reference, evaluation.candidate
    if reference and candidate:
        is_same, evidence = reference.digest == candidate.digest, "Both sides were recorded from one model file."
    else:
        is_same = all(errors.max_absolute_error == errors.non_finite == 0 for errors in evaluation.outputs.values())
        evidence = "Every output is the same on both sides, to the last bit."
    if is_same:
        yield Finding(
            code="same_recording",
            title="The candidate is compared with itself",
            evidence=evidence,
            next_step="Give the float model's recording as reference, and the quantised model's as candidate.",
        )


def _swapped_models(evaluation: Evaluation, confidence: float) -> Iterator[Finding]:
    if evidence := _sign_of_a_swap(evaluation, confidence):
        yield Finding(
            code="swapped_models",
            title="The reference and the candidate may be swapped",
            evidence=evidence,
            next_step="Give the float model's recording as reference, and the quantised model's as candidate. "
            "If they are, check that the reference is the model that was quantised.",
        )


def _sign_of_a_swap(evaluation: Evaluation, confidence: float) -> str | None:
    reference, candidate, metric = evaluation.reference, evaluation.candidate, evaluation.main_metric
    by_models = reference and candidate and reference.structure.quantized and not candidate.structure.quantized
    if by_models or evaluation.only_reference_is_quantized:
        return "The reference is quantised, and the candidate is not."
    if metric and metric.drops and has_interval(metric.drops) and metric.unit == "share":
        gain = -drop_interval(metric.drops, confidence).upper
        if gain > _SUSPICIOUS_GAIN:
            return f"The candidate's {metric.title} is better than the reference's, by at least {show(gain, 'points')}."
    return None


def _loose_error_budgets(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[Finding]:
    """`max_drop` reads 2% as 0.02 in the metric's own unit, which can be many times a small error."""
    for metric in evaluation.metrics if evaluation else ():
        budget = (spec.max_drop or {}).get(metric.name, 0)
        if metric.unit != "share" and metric.reference and _LOOSE_BUDGET * metric.reference <= budget < 1:
            meant = option("max_relative_drop", f"{metric.name}={100 * budget:g}%")
            yield Finding(
                code="loose_budget",
                title=f"The {metric.title} may rise by {budget / metric.reference:.0%}",
                evidence=f"max_drop gives it {budget:g} in its own unit, and the reference has {metric.reference:.3g}.",
                next_step=f"If {100 * budget:g}% of the reference's was meant, write {meant}.",
            )


def _loose_budgets(spec: GateSpec, checks: list[Check]) -> Iterator[Finding]:
    budgets = {"max_accuracy_drop": spec.max_accuracy_drop, "max_baseline_drop": spec.max_baseline_drop}
    floors = {"min_relative_accuracy": spec.min_relative_accuracy, "min_agreement": spec.min_agreement}
    for name, budget in budgets.items():
        if budget is not None and budget >= _LOOSE_BUDGET:
            yield Finding(
                code="loose_budget",
                title=f"A drop of {100 * budget:g} points is allowed",
                evidence=f"{name} is {budget:g}, and is a share, where 1 allows everything.",
                next_step=f"If {budget:g}% was meant, write {option(name, round(budget / 100, 12))}.",
            )
    for check in checks:
        named = getattr(spec, check.name) if check.name in ("max_drop", "max_relative_drop") else {}
        is_a_share = check.name == "max_relative_drop" or check.unit == "points"
        if is_a_share and (share := named.get(check.metric, 0)) >= _LOOSE_BUDGET:
            yield Finding(
                code="loose_budget",
                title=f"A drop of {100 * share:g}% is allowed in {check.metric}",
                evidence=f"{check.name} gives it {share:g}, which is a share.",
                next_step=f"If {share:g}% was meant, write {option(check.name, f'{check.metric}={share:g}%')}.",
            )
    for name, floor in floors.items():
        if floor is not None and floor <= 1 - _LOOSE_BUDGET:
            yield Finding(
                code="loose_budget",
                title=f"A loss of {100 * (1 - floor):g}% is allowed",
                evidence=f"{name} is {floor:g}, and is the share that must be kept.",
                next_step=f"A usual limit is {option(name, 0.99)}.",
            )


def _few_samples(evaluation: Evaluation, spec: GateSpec) -> Iterator[Finding]:
    """Warn where a limit that is held to a figure, and not to its interval, was met on too little evidence."""
    count, agreement, floor = evaluation.independent_count, evaluation.agreement, spec.min_agreement
    if agreement is not None and floor is not None and agreement >= floor:
        if share_interval(agreement, count, spec.confidence).lower < min(floor, _HIGHEST_AGREEMENT_TO_SHOW):
            yield Finding(
                code="few_samples",
                title=f"The samples are too few to show an agreement of {100 * floor:g}%",
                evidence=describe_agreement_interval(agreement, count, spec.confidence),
                next_step="Evaluate on more samples.",
            )
    elif count < MIN_SAMPLES_FOR_A_MEAN:
        yield Finding(
            code="few_samples",
            title=f"The verdict rests on only {count:,} of the inputs that the model may meet",
            evidence="Damage to one input in ten could easily be missed.",
            next_step="Evaluate on more samples.",
        )


def _repeated_outputs(evaluation: Evaluation) -> Iterator[Finding]:
    distinct = evaluation.distinct_outputs
    if distinct is not None and distinct < _REPEATED_BELOW_DISTINCT_SHARE * evaluation.count:
        yield Finding(
            code="repeated_outputs",
            title="Many samples may be copies of others",
            evidence=f"The {evaluation.count:,} samples have only {distinct:,} distinct outputs. "
            "If they are copies, the figures are less certain than they look.",
            next_step=f"Evaluate with {option('dataset', 'DATASET')}, where DATASET is what both models ran on.",
        )
