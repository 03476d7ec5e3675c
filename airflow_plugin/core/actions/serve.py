"""Start a server. For a standing one, put the model into its repository first, and have the stage wait for it."""

from airflow_plugin.core.artifacts.inputs import InputFetcher
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.job import JobContext
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.formats.finding import find_model
from airflow_plugin.core.serving.staging import stage_version, standing_model_folder, unstage_version
from airflow_plugin.core.specs.serving import ServeSpec


def perform(spec: ServeSpec, invocation: Invocation) -> Result:
    if not (spec.conn_id and spec.model):
        return run_stage(spec, invocation)
    model_folder = standing_model_folder(invocation.store, invocation.credentials, spec.name)
    with InputFetcher(invocation.store, invocation.untrusted) as fetcher:
        version = stage_version(find_model(fetcher.fetch("model", spec.model)), model_folder, spec.lease_seconds)
    try:
        return run_stage(spec, invocation, JobContext(staged_version=version))
    except BaseException:
        unstage_version(model_folder, version)
        raise
