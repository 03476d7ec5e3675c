"""Start a server. For a standing one, put the model into its repository first, and have the stage wait for it."""

from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.job import JobContext
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.formats.publishing import facts_of, ready_to_publish
from airflow_plugin.core.serving.staging import (
    refuse_a_folder_in_use,
    stage_version,
    standing_model_folder,
    unstage_version,
)
from airflow_plugin.core.specs.serving import ServeSpec


def perform(spec: ServeSpec, invocation: Invocation) -> Result:
    if not (spec.conn_id and spec.model):
        return run_stage(spec, invocation)
    model_folder = standing_model_folder(invocation.store, invocation.credentials, spec.name)
    if "name" not in spec.model_fields_set:
        refuse_a_folder_in_use(model_folder)
    with ready_to_publish(spec.model, invocation) as model:
        facts = facts_of(spec.model, invocation) if model.format.triton_backend else None
        version = stage_version(model, model_folder, spec.lease_seconds, facts)
    try:
        return run_stage(spec, invocation, JobContext(staged_version=version))
    except BaseException:
        unstage_version(model_folder, version)
        raise
