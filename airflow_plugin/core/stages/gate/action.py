"""Run the gate as one night of a pipeline: show it the history, and add its verdict to that history."""

import datetime
from collections.abc import Sequence

from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.history import Night, StageUse
from airflow_plugin.core.documents.repair import Repair
from airflow_plugin.core.documents.verdict import VerdictSummary
from airflow_plugin.core.execution.invocation import AirflowRun, Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.nights import History, refuse_future_date
from airflow_plugin.core.history.origins import Ancestry
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.job import JobContext
from airflow_plugin.core.stages.gate.limits_file import read_limits, with_limits
from airflow_plugin.core.stages.gate.rules.cost import limits_speed
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.store.store import Store


def perform(given: GateSpec, invocation: Invocation) -> Result:
    store, airflow_run = invocation.store, invocation.airflow_run
    pipeline, date = given.pipeline or airflow_run.dag_id, airflow_run.night(given.date)
    refuse_future_date("date", str(date))
    given = given.model_copy(update={"pipeline": pipeline, "date": date})
    ancestry = Ancestry(store, invocation.earlier_stages or _stages_of_the_run(invocation))
    results = [uri for uri in (given.evaluation, given.load_test, given.compilation) if uri]
    repair = ancestry.repair(results[0])
    in_the_file = read_limits(given.limits, store)
    # A repair that finds nothing hands over its closest trial, which must not pass with operators in float.
    if given.evaluation and repair and repair.spec.get("integer_only"):
        in_the_file = {"max_float_operators": 0} | in_the_file
    task = _task_of(given.evaluation, store) if given.limits else None
    spec = with_limits(given, in_the_file, task)
    context = JobContext(
        origins=ancestry.origins(results[0]),
        libraries=ancestry.libraries(results),
        repair=Repair.model_validate(repair.summary) if repair else None,
        measuring_from_the_run=ancestry.measuring_parameters(
            [uri for uri in results if uri != spec.load_test or limits_speed(spec)]
        ),
        limits_from_the_run=[name for name in spec.limit_names() if name in invocation.untrusted],
        keeps_samples=store.settings.show_samples != "nowhere",
        is_in_python=invocation.is_in_python,
    )
    if context.limits_from_the_run and invocation.authors_values.keys() >= set(context.limits_from_the_run):
        authors_own = {name: invocation.authors_values[name] for name in context.limits_from_the_run}
        as_the_author_wrote = GateSpec.build(given.model_dump(exclude_unset=True) | authors_own)
        context.authors_limits = with_limits(as_the_author_wrote, in_the_file, task).to_json()
    if pipeline is None:  # With no history to look at or add to, the same verdict need not be drawn again.
        return run_stage(spec, invocation, context, circumstances=context.to_json())

    _add_the_past(context, Ledger(store, pipeline), date, airflow_run)
    result = run_stage(spec, invocation, context)
    History(store, pipeline).add(_night_of(result, pipeline, airflow_run))
    if airflow_run.dag_id:
        DagResults(store, airflow_run.dag_id).add_pipeline(pipeline)
    return result


def _stages_of_the_run(invocation: Invocation) -> Sequence[StageUse]:
    run = invocation.airflow_run
    return DagResults(invocation.store, run.dag_id).run(run.run_id) if run.dag_id and run.run_id else []


def _task_of(evaluation: str | None, store: Store) -> str | None:
    if evaluation is None:
        return None
    location = store.locate(evaluation)
    content = (location / Evaluation.FILE_NAME).read() or location.read()
    return Evaluation.parse(content, location).task if content else None


def _add_the_past(context: JobContext, ledger: Ledger, date: datetime.date, airflow_run: AirflowRun) -> None:
    up_to = airflow_run.last_visible_date(date)
    context.promoted, context.withdrawn = ledger.latest(up_to), sorted(ledger.withdrawn(ledger.latest(up_to)))
    context.own_night = ledger.own_night(context.promoted)
    context.last_good = context.last_good_before = ledger.last_good(up_to)
    if context.last_good and context.last_good.date == str(date):
        context.last_good_before = ledger.last_good(str(date - datetime.timedelta(days=1)))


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
        task=(airflow_run.task_id, airflow_run.map_index) if airflow_run.task_id else None,
    )
