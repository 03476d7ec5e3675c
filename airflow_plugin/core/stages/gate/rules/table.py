"""The one table of rules, by which every verdict and every trial of a repair is judged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from airflow_plugin.core.base.errors import quoted
from airflow_plugin.core.base.wording import option, show
from airflow_plugin.core.documents.check import Check, Status
from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.job import JobContext
from airflow_plugin.core.stages.gate.rules import budgets, cost, outputs, promoted, scopes, soundness
from airflow_plugin.core.stages.gate.rules.case import Case, Rule
from airflow_plugin.core.stages.gate.spec import GateSpec

OF_THE_COMPARISON: list[Rule] = [
    soundness.same_samples,
    soundness.two_models,
    soundness.right_sides,
    soundness.same_text,
    soundness.real_samples,
    soundness.unseen_samples,
]
OF_QUALITY: list[Rule] = [
    outputs.finite_outputs,
    soundness.labels_fit,
    soundness.reference_quality,
    soundness.unlabelled_samples,
    soundness.something_is_judged,
    budgets.metrics,
    budgets.own_metric,
    scopes.threshold,
    scopes.classes,
    scopes.slices,
    outputs.agreement,
    outputs.errors,
    outputs.collapse,
    outputs.noise,
    soundness.enough_samples,
    soundness.doubts_of_the_task,
    budgets.loose_budgets,
]
OF_SIZE: list[Rule] = [cost.size, cost.arena, cost.quantized]
RULES: list[Rule] = [
    *OF_THE_COMPARISON,
    *OF_QUALITY,
    promoted.promoted_model,
    *OF_SIZE,
    cost.real_kernels,
    cost.serving,
    cost.speed,
    cost.npu,
]
"""A verdict's reason is the first failure in this order, so a cause stands before its symptoms."""
_DETAILS_OF_A_FAILURE = {"class_drop", "false_answers", "missing_classes", "slice_drop", "threshold_moved"}
"""A model that has failed is damaged in many ways, and these warnings would only list more of them."""
_CAUSES = {"calibration_outlier", "calibration_range", "clipped_inputs", "layer", "target_kernels"}
_SYMPTOMS = {"collapsed_output", "confidence_shift", "noisy_output", "saturated_output", "top5_drop", "worst_sample"}
"""Where a model has failed for one of those causes, these follow from it, and their own advice would mislead."""


@dataclass(frozen=True)
class Decision:
    status: Status
    accepted: bool
    reason: str
    checks: list[Check]
    warnings: list[Finding]
    symptoms: list[Finding]


def judge(case: Case, rules: Sequence[Rule] = RULES) -> Decision:
    """Apply the rules. Any failure fails, and otherwise any inconclusive check makes the verdict inconclusive."""
    limits = case.limits
    outcomes = [outcome for rule in rules for outcome in rule(case)]
    checks = [found for found in outcomes if isinstance(found, Check) and not limits.ignores(found.name)]
    warnings = [found for found in outcomes if isinstance(found, Finding) and not limits.ignores(found.code)]
    findings, symptoms = case.evaluation.findings if case.evaluation else [], []
    checks += _fail_on_checks(limits, checks, [*warnings, *findings])
    if failed := {check.name for check in checks if check.status == "fail"}:
        warnings = [warning for warning in warnings if warning.code not in failed | _DETAILS_OF_A_FAILURE]
        if findings and findings[0].code in _CAUSES:
            raised = [*findings, *(warning for warning in warnings if warning not in findings)]
            symptoms = [each for each in raised if each.code in _SYMPTOMS]
            warnings = [warning for warning in warnings if warning not in symptoms]
    status, reason = _outcome(checks)
    accepted = status == "pass" or (status == "inconclusive" and limits.allow_inconclusive)
    return Decision(status, accepted, " ".join([reason, *_caveats(case, checks)]), checks, warnings, symptoms)


def as_served(case: Case, rules: Sequence[Rule] = RULES) -> Case:
    """Where the candidate was recorded both one sample at a time and in batches, return the case of the worse."""
    if case.evaluation is None or (in_batches := case.evaluation.in_batches) is None:
        return case
    alone = case.evaluation.model_copy(update={"in_batches": None, "batches": "one sample at a time"})
    promoted = case.baseline_evaluation
    cases = [
        replace(case, evaluation=alone),
        replace(case, evaluation=in_batches, baseline_evaluation=promoted and (promoted.in_batches or promoted)),
    ]

    def badness(each: Case) -> tuple[int, float]:
        drops = budgets.main_metric(each.evaluation).drops
        return ("pass", "inconclusive", "fail").index(judge(each, rules).status), drops.mean if drops else 0

    other, worse = sorted(cases, key=badness)
    assert other.evaluation
    metric = budgets.main_metric(other.evaluation)
    figure = f", with {show(metric.candidate, metric.unit)}" if metric.candidate is not None else ""
    return replace(worse, other_batches=f"{other.evaluation.batches}: {judge(other, rules).status}{figure}")


def _fail_on_checks(limits: GateSpec, checks: list[Check], raised: list[Finding]) -> list[Check]:
    failed_already = {check.name for check in checks if check.status == "fail"}
    problems = {finding.code: f"{finding.title}. {finding.evidence}" for finding in reversed(raised)}
    return [
        Check.of_condition(code, f"There is no finding or warning {code}", problems.get(code))
        for code in limits.fail_on or ()
        if code not in failed_already
    ]


def _outcome(checks: list[Check]) -> tuple[Status, str]:
    statuses: tuple[Status, ...] = ("fail", "inconclusive")
    for status in statuses:
        if found := [check for check in checks if check.status == status]:
            others = "One other check" if len(found) == 2 else f"{len(found) - 1} other checks"
            return status, found[0].in_full + (f" {others} did not pass either." if len(found) > 1 else "")
    main_detail = next((check.detail for check in checks if check.interval or check.name == "min_agreement"), "")
    passed = sum(check.status == "pass" for check in checks)
    counts = f"Of the {len(checks)} checks, {passed} pass and {len(checks) - passed} could not tell."
    return "pass", f"{main_detail} {f'All {passed} checks pass.' if passed == len(checks) else counts}".strip()


def _caveats(case: Case, checks: list[Check]) -> Iterator[str]:
    evaluation = case.evaluation
    if evaluation is None:
        yield "Only speed was checked."
    elif evaluation.count < evaluation.total:
        counted = " and ".join(
            ["are distinct"] * bool(evaluation.copies)
            + ["have a label"] * bool(evaluation.unlabelled)
            + ["were not calibrated on"] * bool(evaluation.calibration_left_out)
        )
        yield f"Of the {evaluation.total:,} samples, {evaluation.count:,} {counted}, and only those count."
    if evaluation:
        yield from budgets.answers_to_questions(case.limits, evaluation)
    if evaluation and (unlabelled := evaluation.unlabelled_data):
        if unlabelled.why_unused:
            yield f"The {unlabelled.samples:,} unlabelled samples do not count, since {unlabelled.why_unused}."
        elif not evaluation.labelled:
            yield "No labelled dataset shows how good the float model is."
    if evaluation and evaluation.batches and case.other_batches:
        yield (
            f"Its answers depend on the batch, so the worse of two runs decides, which is {evaluation.batches} "
            f"({case.other_batches}). To judge it as it is served, state its batch, as in {option('batch_size', 1)}."
        )
    elif evaluation and evaluation.batches:
        yield f"It was judged {evaluation.batches}."
    if case.limits.max_baseline_drop is not None:  # Whoever allows a loss should be told how large it is.
        allowed = (check for check in checks if check.name == "max_baseline_drop" and check.status == "pass")
        yield from (check.detail for check in allowed if check.interval and check.interval.lower > 0)
    if case.limits.ignore:
        yield f"Turned off: {', '.join(case.limits.ignore)}."


def why_not_promotable(case: Case, context: JobContext) -> str | None:
    """There is no reason if the author chose what was measured, and the author's limits accept the model as well."""
    if context.measuring_from_the_run:
        return f"the run's parameters set {quoted(context.measuring_from_the_run)}, and so chose what was measured"
    if not context.limits_from_the_run:
        return None
    cause = f"the run's parameters set {quoted(context.limits_from_the_run)}"
    if context.authors_limits is None:
        return f"{cause}, and the author's own value is not known"
    decision = judge(as_served(replace(case, limits=GateSpec.build(context.authors_limits))))
    if decision.accepted:
        return None
    return f"{cause}, and under the author's limits the verdict is {decision.status}: {decision.reason.rstrip('.')}"


def looser_gate_warning(why: str) -> Finding:
    return Finding(
        code="looser_gate",
        title="The model passes only on this run's own terms, so it is not promoted",
        evidence=f"{why[0].upper()}{why[1:]}.",
        next_step="To ship it, the author changes the DAG's defaults, or sets allow_looser_gate on the promotion.",
    )
