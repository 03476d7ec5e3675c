"""Decide whether the candidate may ship, and write the report."""

from dataclasses import replace
from xml.etree import ElementTree

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.host import Host, describe_host
from airflow_plugin.core.base.wording import option, spelt_for_python, switch
from airflow_plugin.core.documents.base import DocumentType
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.history import KeyFigures, Night, Provenance
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.documents.measurements import Metric
from airflow_plugin.core.documents.speed import Speed
from airflow_plugin.core.documents.verdict import (
    JUNIT_FILE,
    MARKDOWN_FILE,
    REPORT_FILE,
    WITHOUT_SAMPLES,
    Verdict,
    VerdictSummary,
)
from airflow_plugin.core.execution.invocation import today_in_utc
from airflow_plugin.core.history.changes import what_changed
from airflow_plugin.core.job import Job, JobContext
from airflow_plugin.core.metrics.intervals import drop_interval, has_interval
from airflow_plugin.core.report.text import printable, summary_rows, verdict_markdown
from airflow_plugin.core.stages.evaluate.run import summarise_evaluation
from airflow_plugin.core.stages.gate.page import VerdictPage
from airflow_plugin.core.stages.gate.provenance import describe_provenance
from airflow_plugin.core.stages.gate.rules.case import Case
from airflow_plugin.core.stages.gate.rules.table import as_served, judge, looser_gate_warning, why_not_promotable
from airflow_plugin.core.stages.gate.spec import GateSpec

_ROLLED_BACK = Finding(
    code="rolled_back",
    title="This model is withdrawn, so it is not promoted",
    evidence="A version made from its float model was rolled back.",
    next_step=f"To ship it all the same, promote with {switch('reinstate')}.",
)


def key_figures(case: Case, checks: list[Check]) -> KeyFigures:
    figures = KeyFigures()
    if evaluation := case.evaluation:
        figures.samples, figures.agreement = evaluation.count, evaluation.agreement
        figures.sqnr_db = evaluation.lowest_sqnr_db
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
    figures.p50_ms, figures.p99_ms, figures.samples_per_second = case.latency[:3]
    figures.latency_ratio = case.latency.ratio
    return figures


def _main_metric(evaluation: Evaluation | None) -> Metric | None:
    return evaluation.main_metric if evaluation else None


def verdict_junit(summary: VerdictSummary) -> bytes:
    """An inconclusive check is a failure, since the model may not ship, or is skipped where the user allows it."""
    name = f"quantgate.{summary.pipeline}" if summary.pipeline else "quantgate"
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name=name, errors="0")
    for check in summary.checks:
        # XML cannot hold control characters at all, so they are spelt out.
        title, detail = printable(check.title.rstrip(",")), printable(check.in_full)
        case = ElementTree.SubElement(suite, "testcase", classname=f"{name}.{printable(check.name)}", name=title)
        if check.status == "pass":
            ElementTree.SubElement(case, "system-out").text = detail
        elif summary.accepted or not check.holds_back:
            ElementTree.SubElement(case, "skipped", message=detail)
        else:
            ElementTree.SubElement(case, "failure", message=detail, type=check.status).text = detail
    for count, path in {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped"}.items():
        suite.set(count, str(len(suite.findall(path))))
    rows = summary_rows("gate", summary.without_samples().to_json())
    ElementTree.SubElement(suite, "system-out").text = "\n".join(f"{label}: {text}" for label, text in rows)
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True))


def run(spec: GateSpec, job: Job) -> VerdictSummary:
    context = job.context
    case = _with_checked_baseline(_read_case(spec, job), job)
    _refuse_tuning_samples(case)
    provenance = describe_provenance(case, _measuring_host(job), context, _load_data(job))
    both_ways, case = case, as_served(case)
    decision = judge(case)
    not_promotable = why_not_promotable(both_ways, context) if decision.accepted else None
    holds = [looser_gate_warning(not_promotable)] if not_promotable else []
    if decision.accepted and _is_withdrawn(case, context):
        holds.append(_ROLLED_BACK)
    last_good = _night_to_compare_with(provenance, context)
    verdict = Verdict(
        verdict=decision.status,
        accepted=decision.accepted,
        reason=decision.reason,
        pipeline=spec.pipeline,
        date=str(spec.date or today_in_utc()),
        confidence=spec.confidence,
        checks=decision.checks,
        warnings=[*holds, *decision.warnings],
        symptoms=decision.symptoms,
        not_promotable=not_promotable,
        figures=key_figures(case, decision.checks),
        provenance=provenance,
        last_good=last_good,
        changes=what_changed(last_good.provenance, provenance) if last_good else [],
        promoted=case.promoted,
        own_night=case.own_night,
        evaluation=case.evaluation,
        baseline_evaluation=case.baseline_evaluation,
        load_test=case.load_test,
        speed=case.speed,
        compilation=case.compilation,
        inputs={name: item.origin.uri for name, item in job.inputs.items()},
        origins=context.origins,
        repair=context.repair,
    )
    if context.is_in_python:
        verdict = Verdict.model_validate(spelt_for_python(verdict.model_dump()))
    shared = verdict.without_samples()
    verdict = verdict if context.keeps_samples else shared
    page = VerdictPage(verdict, spec, context.is_in_python)
    for form, folder in ((verdict, job.output), (shared, job.output / WITHOUT_SAMPLES)):
        folder.mkdir(exist_ok=True)
        form.write_into(folder)
        (folder / REPORT_FILE).write_text(page.of(form), encoding="utf-8")
    summary = VerdictSummary.of(verdict)
    if verdict.evaluation:
        evaluated = summarise_evaluation(verdict.evaluation)
        summary.metrics, summary.size = evaluated.metrics, evaluated.size
        summary.to_label, summary.labelled = evaluated.to_label, evaluated.labelled
    (job.output / MARKDOWN_FILE).write_text(verdict_markdown(summary), encoding="utf-8")
    (job.output / JUNIT_FILE).write_bytes(verdict_junit(summary))
    return summary


def _read_case(spec: GateSpec, job: Job) -> Case:
    def read(argument: str, kind: type[DocumentType]) -> DocumentType | None:
        return job.inputs[argument].read_document(kind) if argument in job.inputs else None

    return Case(
        limits=spec,
        evaluation=read("evaluation", Evaluation),
        baseline_evaluation=read("baseline_evaluation", Evaluation),
        load_test=read("load_test", LoadTest),
        speed=read("speed", Speed),
        compilation=read("compilation", Compilation),
        promoted=job.context.promoted,
        own_night=job.context.own_night,
    )


def _refuse_tuning_samples(case: Case) -> None:
    for argument in ("evaluation", "baseline_evaluation"):
        evaluation = getattr(case, argument)
        if evaluation and evaluation.tuning_overlap:
            raise InputError(
                f"{argument}: at least {evaluation.tuning_overlap:,} of its {evaluation.total:,} samples are tuning "
                "data on which a repair chose this model, so they would flatter it. Evaluate on other samples, or "
                f"prepare the dataset once with {option('split', 'tuning')} and once with "
                f"{option('split', 'evaluation')}"
            )


def _with_checked_baseline(case: Case, job: Job) -> Case:
    """Refuse a baseline evaluation of another candidate, and leave out one against a model no longer promoted."""
    baseline, promoted = case.baseline_evaluation, case.promoted
    if baseline is None:
        return case
    if baseline.candidate and baseline.candidate.digest != case.candidate_digest:
        raise InputError("baseline_evaluation is about another candidate than evaluation")
    if case.evaluation and baseline.task != case.evaluation.task:
        raise InputError(f"baseline_evaluation is of the task {baseline.task}; give it the task of evaluation")
    if (
        promoted
        and baseline.reference
        and promoted.model_digest not in (case.candidate_digest, baseline.reference.digest)
    ):
        job.note(f"baseline_evaluation is not against the promoted version {promoted.version}, so it is left out")
        return replace(case, baseline_evaluation=None)
    return case


def _is_withdrawn(case: Case, context: JobContext) -> bool:
    if case.evaluation is None or case.promoted is None or case.promoted.model_digest == case.candidate_digest:
        return False
    return not {case.candidate_digest, *case.evaluation.float_digests}.isdisjoint(context.withdrawn)


def _night_to_compare_with(provenance: Provenance, context: JobContext) -> Night | None:
    """Return the last good run, unless it is only an earlier try of this very night, which would hide its changes."""
    is_repeat = context.last_good and not what_changed(context.last_good.provenance, provenance)
    return (context.last_good_before if is_repeat else None) or context.last_good


def _load_data(job: Job) -> str | None:
    load_test = job.inputs.get("load_test")
    dataset = load_test.manifest.inputs.get("dataset") if load_test and load_test.manifest else None
    return dataset.digest if dataset else None


def _measuring_host(job: Job) -> Host:
    """Return the host of the load test if there is one, since latency belongs to the machine that measured it."""
    load_test = job.inputs.get("load_test")
    return load_test.manifest.host if load_test and load_test.manifest else describe_host()
