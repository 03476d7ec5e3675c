"""Decide whether the candidate may ship, and write the report."""

from typing import TypeVar

from airflow_plugin import __version__
from airflow_plugin.core.converters.arm import COMPILATION, Compilation
from airflow_plugin.core.documents.base import Document, Json
from airflow_plugin.core.environment.host import describe_host, library_versions
from airflow_plugin.core.evaluation.evaluation import EVALUATION, Evaluation
from airflow_plugin.core.evaluation.intervals import paired_drop
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.gate import checks
from airflow_plugin.core.gate.checks import Check, Status
from airflow_plugin.core.gate.verdict import VERDICT, Verdict
from airflow_plugin.core.history.changes import Provenance, what_changed
from airflow_plugin.core.history.nights import Figures, Night, today
from airflow_plugin.core.history.promotions import Promotion
from airflow_plugin.core.load_testing.results import LOAD_TEST, LoadTest
from airflow_plugin.core.report.pages import REPORT, verdict_page
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.wording.errors import InputError

_D = TypeVar("_D", bound=Document)
_LIBRARIES = (
    "tensorflow",
    "keras",
    "tf-keras",
    "ai-edge-litert",
    "torch",
    "torchao",
    "numpy",
    "pillow",
    "ethos-u-vela",
)


def run(spec: GateSpec, job: Job) -> Json:
    evaluation = _read(job, "evaluation", Evaluation, EVALUATION)
    baseline = _read(job, "baseline_evaluation", Evaluation, EVALUATION)
    load_test = _read(job, "load_test", LoadTest, LOAD_TEST)
    compilation = _read(job, "compilation", Compilation, COMPILATION)
    last_good = Night.model_validate(job.context["last_good"]) if job.context.get("last_good") else None
    promoted = Promotion.model_validate(job.context["promoted"]) if job.context.get("promoted") else None
    provenance = _provenance(spec, job, evaluation, load_test)
    if baseline and baseline.candidate and baseline.candidate.digest != provenance.candidate:
        raise InputError("baseline_evaluation is about another candidate than evaluation")
    challenges = promoted is not None and promoted.model_digest != provenance.candidate
    if (
        challenges
        and promoted
        and baseline
        and baseline.reference
        and baseline.reference.digest != promoted.model_digest
    ):
        job.note(f"baseline_evaluation is not against the promoted version {promoted.version}, so it is left out")
        baseline = None
    found = [
        *checks.quality_checks(spec, evaluation),
        *checks.baseline_checks(spec, baseline, expected=challenges or not spec.pipeline),
        *checks.model_checks(spec, evaluation),
        *checks.load_checks(spec, load_test, evaluation),
        *checks.npu_checks(spec, compilation, evaluation),
    ]
    status, reason = _decide(found)
    verdict = Verdict(
        verdict=status,
        accepted=status == "pass" or (status == "inconclusive" and spec.allow_inconclusive),
        reason=reason,
        pipeline=spec.pipeline,
        date=str(spec.date or today()),
        confidence=spec.confidence,
        checks=found,
        figures=_figures(spec, found, evaluation, baseline, load_test),
        provenance=provenance,
        last_good=last_good,
        changes=what_changed(last_good.provenance, provenance) if last_good else [],
        promoted=promoted,
        evaluation=evaluation,
        baseline_evaluation=baseline,
        load_test=load_test,
        compilation=compilation,
        inputs={name: item.origin.uri for name, item in job.inputs.items()},
    )
    (job.output / VERDICT).write_bytes(verdict.to_bytes())
    (job.output / REPORT).write_text(verdict_page(verdict), encoding="utf-8")
    return verdict.summary()


def _read(job: Job, argument: str, kind: type[_D], name: str) -> _D | None:
    if (item := job.inputs.get(argument)) is None:
        return None
    item.expect(name.removesuffix(".json"))
    path = item.path / name if item.path.is_dir() else item.path
    if not path.is_file():
        raise InputError(f"{argument}: {item.origin.uri} holds no {name}")
    return kind.parse(path.read_bytes(), item.origin.uri)


def _decide(found: list[Check]) -> tuple[Status, str]:
    statuses: tuple[Status, ...] = ("fail", "inconclusive")
    for status in statuses:
        if matching := [check for check in found if check.status == status]:
            more = f" {len(matching) - 1} more of the checks did not pass." if len(matching) > 1 else ""
            return status, matching[0].detail + more
    main = next((check.detail for check in found if check.interval), "")
    return "pass", f"{main} All {len(found)} checks pass.".strip()


def _figures(
    spec: GateSpec,
    found: list[Check],
    evaluation: Evaluation | None,
    baseline: Evaluation | None,
    test: LoadTest | None,
) -> Figures:
    figures = Figures()
    if evaluation:
        figures.samples, figures.agreement = evaluation.count, evaluation.agreement
        ratios = [errors.sqnr_db for errors in evaluation.outputs.values() if errors.sqnr_db is not None]
        figures.sqnr_db = min(ratios, default=None)
        figures.size_bytes = evaluation.candidate.size_bytes if evaluation.candidate else None
    if evaluation and (accuracy := evaluation.accuracy):
        drop = paired_drop(accuracy.lost, accuracy.gained, evaluation.count, spec.confidence)
        figures.reference_top1, figures.candidate_top1 = accuracy.reference.top1, accuracy.candidate.top1
        figures.drop, figures.drop_lower, figures.drop_upper = drop.estimate, drop.lower, drop.upper
        budgets = [check.limit for check in found if check.name in ("max_accuracy_drop", "min_relative_accuracy")]
        figures.budget = min((budget for budget in budgets if budget is not None), default=None)
    if baseline and baseline.accuracy:
        figures.baseline_drop = (baseline.accuracy.lost - baseline.accuracy.gained) / baseline.count
    if test:
        figures.p50_ms, figures.p99_ms = test.figures.latency_ms["p50"], test.figures.latency_ms["p99"]
        figures.samples_per_second = test.figures.samples_per_second
    return figures


def _provenance(spec: GateSpec, job: Job, evaluation: Evaluation | None, test: LoadTest | None) -> Provenance:
    places = {*GateSpec.model_fields} - {*spec.inputs(), "pipeline", "date", "fail_if_rejected"}
    settings: Json = spec.model_dump(mode="json", include=places, exclude_defaults=True)
    # Latency belongs to the host that measured it.
    measured = job.inputs["load_test"].manifest if test else None
    provenance = Provenance(
        settings=settings,
        libraries={"quantgate": __version__} | library_versions(_LIBRARIES),
        host=measured.host if measured else describe_host(),
    )
    if evaluation:
        reference, candidate, calibration = evaluation.reference, evaluation.candidate, evaluation.calibration
        provenance.model = (candidate and candidate.source_digest) or (reference and reference.digest) or None
        provenance.reference = reference and (reference.source_digest or reference.digest)
        provenance.candidate = candidate and candidate.digest
        provenance.data = evaluation.dataset_digest
        provenance.calibration = calibration and calibration.digest
        provenance.settings |= evaluation.settings | (candidate.settings if candidate else {})
        if calibration:
            provenance.calibration_note = f"{calibration.count:,} samples, " + ", ".join(
                f"{found.min:.4g} to {found.max:.4g}" for found in calibration.ranges.values() if found.min is not None
            )
        provenance.data_note = f"{evaluation.count:,} samples"
    if test:
        traffic = {"concurrency": test.figures.concurrency, "rate": test.figures.rate}
        provenance.settings |= {"server": test.server, "request_batch_size": test.batch_size}
        provenance.settings |= {name: value for name, value in traffic.items() if value}
    return provenance
