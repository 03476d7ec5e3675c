"""Run a repair as one night of a pipeline, which starts from the recipe of its last good night."""

from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.job import JobContext
from airflow_plugin.core.stages.gate.limits_file import read_limits, with_limits
from airflow_plugin.core.stages.repair.spec import RepairSpec


def perform(spec: RepairSpec, invocation: Invocation) -> Result:
    spec = with_limits(spec, read_limits(spec.limits, invocation.store), spec.task)
    airflow_run, last_good = invocation.airflow_run, None
    if pipeline := spec.pipeline or airflow_run.dag_id:
        up_to = airflow_run.last_visible_date(airflow_run.night(spec.date))
        last_good = Ledger(invocation.store, pipeline).last_good(up_to)
    return run_stage(spec, invocation, JobContext(last_recipe=last_good.provenance.recipe if last_good else None))
