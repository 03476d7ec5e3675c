"""Export a model, unless it is an export in that very format already, which would only be copied."""

from airflow_plugin.core.backends.table import format_named
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.store.inputs import stored_model


def perform(spec: ExportSpec, invocation: Invocation) -> Result:
    changes_nothing = not (spec.dataset or spec.batch_size or spec.command or spec.signature or invocation.output)
    if changes_nothing and (model := stored_model(spec.model, invocation.store)) and model.manifest.command == "export":
        own = format_named(model.manifest.summary["format"])
        if own.export_target(spec.format) == own.name and invocation.store.holds(model):
            invocation.store.mark_used(model)
            return Result(model.manifest.summary, model, reused=True)
    return run_stage(spec, invocation)
