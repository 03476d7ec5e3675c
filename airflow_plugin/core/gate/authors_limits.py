"""Holding a verdict to the DAG author's own limits too, so that whoever may trigger a run cannot ship anything."""

from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.execution.job import JobContext
from airflow_plugin.core.gate.judging import CandidateResults, judge
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.wording.errors import quoted


def why_not_promotable(spec: GateSpec, results: CandidateResults, context: JobContext) -> str | None:
    """Say why an accepted verdict may not promote, unless the author's limits accept the model as well."""
    if not context.limits_from_the_run:
        return None
    cause = f"the run's parameters set {quoted(context.limits_from_the_run)}"
    if unknown := sorted(set(context.limits_from_the_run) - set(context.authors_limits)):
        return f"{cause}, and the author's own value of {quoted(unknown)} is not known"
    authors_spec = GateSpec.build(spec.to_json() | context.authors_limits)
    decision = judge(authors_spec, results, context.promoted)
    if decision.accepted:
        return None
    return f"{cause}, and under the author's limits the verdict is {decision.status}: {decision.reason.rstrip('.')}"


def looser_gate_warning(why: str) -> Finding:
    return Finding(
        code="looser_gate",
        title="The model passes only this run's own limits, so it is not promoted",
        evidence=f"{why[0].upper()}{why[1:]}.",
        next_step="To ship it, the author changes the limits in the DAG, or sets allow_looser_gate on the promotion.",
    )
