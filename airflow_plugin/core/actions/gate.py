"""Run the gate as one night of a pipeline: show it the history, and add its verdict to that history."""

import datetime

from airflow_plugin.core.actions.limits_file import read_limits, with_limits
from airflow_plugin.core.documents.night import Night
from airflow_plugin.core.documents.repair import Repair
from airflow_plugin.core.documents.verdict import VerdictSummary
from airflow_plugin.core.execution.invocation import AirflowRun, Invocation, Result
from airflow_plugin.core.execution.job import JobContext
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.dates import refuse_future_date
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.history.origins import find_libraries, find_origins, find_repair
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.specs.judging import GateSpec


def perform(spec: GateSpec, invocation: Invocation) -> Result:
    store, airflow_run = invocation.store, invocation.airflow_run
    in_the_file = read_limits(spec.limits, store)
    spec = with_limits(spec, in_the_file)
    pipeline = spec.pipeline or airflow_run.dag_id
    date = airflow_run.night(spec.date)
    spec = spec.model_copy(update={"pipeline": pipeline, "date": date})
    refuse_future_date("date", str(date))
    results = [uri for uri in (spec.evaluation, spec.load_test, spec.compilation) if uri]
    repair = find_repair(store, results[0])
    # A repair that finds nothing hands over its closest trial, which must not pass with operators in float.
    if spec.evaluation and spec.max_float_operators is None and repair and repair.spec.get("integer_only"):
        spec = spec.model_copy(update={"max_float_operators": 0})
    from_the_run = [name for name in spec.limit_names() if name in invocation.untrusted]
    authors_values = {name: value for name, value in invocation.authors_values.items() if name in from_the_run}
    context = JobContext(
        origins=find_origins(store, results[0]),
        libraries=find_libraries(store, results),
        repair=Repair.model_validate(repair.summary) if repair else None,
        limits_from_the_run=from_the_run,
        authors_limits={
            name: in_the_file.get(name) if value in (None, "") else value for name, value in authors_values.items()
        },
    )
    if pipeline is None:  # With no history to look at or add to, the same verdict need not be drawn again.
        return run_stage(spec, invocation, context, circumstances=context.to_json())

    history, up_to = History(store, pipeline), airflow_run.last_visible_date(date)
    context.last_good, context.promoted = history.last_good(up_to), Ledger(store, pipeline).latest(up_to)
    context.last_good_before = context.last_good
    if context.last_good and context.last_good.date == str(date):
        context.last_good_before = history.last_good(str(date - datetime.timedelta(days=1)))
    result = run_stage(spec, invocation, context)
    history.add(_night_of(result, pipeline, airflow_run))
    if airflow_run.dag_id:
        DagResults(store, airflow_run.dag_id).add_pipeline(pipeline)
    return result


def _night_of(result: Result, pipeline: str, airflow_run: AirflowRun) -> Night:
    assert result.artifact and result.artifact.path_in_store
    verdict = VerdictSummary.model_validate(result.summary)
    return Night(
        pipeline=pipeline,
        date=verdict.date,
        verdict=verdict.verdict,
        accepted=verdict.accepted,
        reason=verdict.reason,
        warnings=[warning.code for warning in verdict.warnings],
        figures=verdict.figures,
        provenance=verdict.provenance,
        changes=verdict.changes,
        artifact=result.artifact.path_in_store,
        dag_id=airflow_run.dag_id,
        run_id=airflow_run.run_id,
    )
