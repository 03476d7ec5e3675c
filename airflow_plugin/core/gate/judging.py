"""From a candidate's results and the user's limits to a decision."""

from collections.abc import Iterator
from dataclasses import dataclass

from airflow_plugin.core.documents.check import Check, Status
from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.documents.promotion import Promotion
from airflow_plugin.core.gate.budgets import baseline_checks
from airflow_plugin.core.gate.npu_checks import npu_checks
from airflow_plugin.core.gate.quality_checks import quality_checks, why_no_drop_could_show
from airflow_plugin.core.gate.serving_checks import serving_checks
from airflow_plugin.core.gate.size_checks import size_checks
from airflow_plugin.core.gate.warnings import find_warnings
from airflow_plugin.core.specs.judging import GateSpec


@dataclass(frozen=True)
class CandidateResults:
    """What the earlier stages found out about one model. The gate judges whichever of them it is given."""

    evaluation: Evaluation | None = None
    baseline_evaluation: Evaluation | None = None
    """The candidate against the promoted model, where `evaluation` is against the float one."""
    load_test: LoadTest | None = None
    compilation: Compilation | None = None

    @property
    def candidate_digest(self) -> str | None:
        return self.evaluation.candidate.digest if self.evaluation and self.evaluation.candidate else None


@dataclass(frozen=True)
class Decision:
    status: Status
    accepted: bool
    reason: str
    checks: list[Check]
    warnings: list[Finding]


def judge(spec: GateSpec, results: CandidateResults, promoted: Promotion | None = None) -> Decision:
    """Run every check. Any failure fails, and otherwise any inconclusive check makes the verdict inconclusive."""
    challenges_promoted_model = promoted is not None and promoted.model_digest != results.candidate_digest
    # Outside a pipeline, nothing could tell that there is no model to compare with yet.
    expects_baseline = challenges_promoted_model or not spec.pipeline
    baseline = results.baseline_evaluation
    why_void = why_no_drop_could_show(spec, baseline) if baseline else None
    checks = [
        *quality_checks(spec, results.evaluation),
        *baseline_checks(spec, baseline, expects_baseline, why_void),
        *size_checks(spec, results.evaluation),
        *serving_checks(spec, results.load_test, results.evaluation),
        *npu_checks(spec, results.compilation, results.evaluation),
    ]
    warnings = find_warnings(spec, results.evaluation, results.load_test, checks)
    checks += _fail_on_checks(spec, [*warnings, *(results.evaluation.findings if results.evaluation else [])])
    failed_names = {check.name for check in checks if check.status == "fail"}
    warnings = [warning for warning in warnings if warning.code not in failed_names]  # Each is said once.
    status, reason = _outcome(checks)
    accepted = status == "pass" or (status == "inconclusive" and spec.allow_inconclusive)
    return Decision(status, accepted, " ".join([reason, *_caveats(spec, results.evaluation)]), checks, warnings)


def _fail_on_checks(spec: GateSpec, raised: list[Finding]) -> list[Check]:
    checks = []
    for code in spec.fail_on or ():
        problem = next((f"{finding.title}. {finding.evidence}" for finding in raised if finding.code == code), None)
        checks.append(Check.of_condition(code, f"There is no finding or warning {code}", problem))
    return checks


def _outcome(checks: list[Check]) -> tuple[Status, str]:
    if failed := [check for check in checks if check.status == "fail"]:
        # Where the whole model has failed, its worst class or slice is a detail.
        return "fail", _first_reason(
            sorted(failed, key=lambda check: check.name in ("max_class_drop", "max_slice_drop"))
        )
    if undecided := [check for check in checks if check.status == "inconclusive"]:
        return "inconclusive", _first_reason(undecided)
    main_detail = next((check.detail for check in checks if check.interval or check.name == "min_agreement"), "")
    return "pass", f"{main_detail} All {len(checks)} checks pass.".strip()


def _first_reason(checks: list[Check]) -> str:
    others = "One other check" if len(checks) == 2 else f"{len(checks) - 1} other checks"
    more = f" {others} did not pass either." if len(checks) > 1 else ""
    return checks[0].detail + more


def _caveats(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[str]:
    if evaluation is None:
        yield "Only speed was checked."
    elif evaluation.copies:
        total = evaluation.count_with_copies
        yield f"Of the {total:,} samples, {evaluation.count:,} are distinct, and only those count."
    if spec.ignore:
        yield f"Turned off: {', '.join(spec.ignore)}."
