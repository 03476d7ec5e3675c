"""Why a model that passed may still not be promoted: whoever may trigger a run must not be able to ship anything."""

from dataclasses import replace

from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.execution.job import JobContext
from airflow_plugin.core.gate.case import Case
from airflow_plugin.core.gate.rules import judge
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.wording.errors import quoted


def why_not_promotable(case: Case, context: JobContext) -> str | None:
    """There is no reason if the author chose what was measured, and the author's limits accept the model as well."""
    if context.measuring_from_the_run:
        return f"the run's parameters set {quoted(context.measuring_from_the_run)}, and so chose what was measured"
    if not context.limits_from_the_run:
        return None
    cause = f"the run's parameters set {quoted(context.limits_from_the_run)}"
    if context.authors_limits is None:
        return f"{cause}, and the author's own value is not known"
    decision = judge(replace(case, limits=GateSpec.build(context.authors_limits)))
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
