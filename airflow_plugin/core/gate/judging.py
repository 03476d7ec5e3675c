"""From a candidate's results and the user's limits to a decision."""

from dataclasses import dataclass

from airflow_plugin.core.documents.check import Check, Status
from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.documents.promotion import Promotion
from airflow_plugin.core.gate.npu_checks import npu_checks
from airflow_plugin.core.gate.quality_checks import baseline_checks, quality_checks
from airflow_plugin.core.gate.serving_checks import serving_checks
from airflow_plugin.core.gate.size_checks import size_checks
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


def judge(spec: GateSpec, results: CandidateResults, promoted: Promotion | None = None) -> Decision:
    """Run every check. Any failure fails, and otherwise any inconclusive check makes the verdict inconclusive."""
    challenges_promoted_model = promoted is not None and promoted.model_digest != results.candidate_digest
    # Outside a pipeline, nothing could tell that there is no model to compare with yet.
    expects_baseline = challenges_promoted_model or not spec.pipeline
    checks = [
        *quality_checks(spec, results.evaluation),
        *baseline_checks(spec, results.baseline_evaluation, expects_baseline),
        *size_checks(spec, results.evaluation),
        *serving_checks(spec, results.load_test, results.evaluation),
        *npu_checks(spec, results.compilation, results.evaluation),
    ]
    if failed := [check for check in checks if check.status == "fail"]:
        return Decision("fail", False, _first_reason(failed), checks)
    if undecided := [check for check in checks if check.status == "inconclusive"]:
        return Decision("inconclusive", spec.allow_inconclusive, _first_reason(undecided), checks)
    main_detail = next((check.detail for check in checks if check.interval), "")
    return Decision("pass", True, f"{main_detail} All {len(checks)} checks pass.".strip(), checks)


def _first_reason(checks: list[Check]) -> str:
    more = f" {len(checks) - 1} more of the checks did not pass." if len(checks) > 1 else ""
    return checks[0].detail + more
