"""Export a model, unless it is an export in that very format already, which would only be copied."""

from pathlib import Path

from airflow_plugin.core.backends.format import FileClues
from airflow_plugin.core.backends.hub.format import HUB
from airflow_plugin.core.backends.table import format_named
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.store.hub_models import names_a_repository
from airflow_plugin.core.store.inputs import stored_model


def perform(spec: ExportSpec, invocation: Invocation) -> Result:
    changing = (spec.dataset, spec.batch_size, spec.command, spec.signature, spec.tokenizer)
    changes_nothing = not (any(changing) or invocation.output)
    if changes_nothing and (model := stored_model(spec.model, invocation.store)) and model.manifest.command == "export":
        own = format_named(model.manifest.summary["format"])
        is_as_asked = not spec.task or model.read_document(ModelFacts).is_a_language_model
        if is_as_asked and own.export_target(spec.format) == own.name and invocation.store.holds(model):
            invocation.store.mark_used(model)
            return Result(model.manifest.summary, model, reused=True)
    is_from_the_hub = names_a_repository(spec.model) or HUB.recognises(FileClues(Path(spec.model).expanduser()))
    # Such a model's own files say what it is, so that every caller shares one export.
    return run_stage(spec.model_copy(update={"task": None}) if is_from_the_hub else spec, invocation)
