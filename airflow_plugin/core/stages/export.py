"""Export a model in TensorFlow Serving's layout, and prove that it runs."""

from airflow_plugin.core.documents.model import ModelFacts, ModelSummary
from airflow_plugin.core.environment.tools import run_program
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.formats.finding import find_or_build_model, identify_model
from airflow_plugin.core.formats.model_format import ModelFile, ModelFormat
from airflow_plugin.core.formats.table import format_named, published_files
from airflow_plugin.core.serving.packaging import package_model
from airflow_plugin.core.specs.models import ExportSpec
from airflow_plugin.core.wording.errors import InputError


def run(spec: ExportSpec, job: Job) -> ModelSummary:
    target = format_named(spec.format)
    if spec.command:
        source = exported = _export_by_command(spec.command, target, spec, job)
        signature = spec.signature
    else:
        source = find_or_build_model(spec.model, job, "dataset", spec.batch_size)
        source.format.check_export(target)
        exported = source.format.export(source, target, spec, job)
        signature = None if spec.batch_size else spec.signature  # Fixing the batch leaves one signature.
    facts = package_model(exported, source, signature, job)
    _check_batch_size(spec.batch_size, facts)
    facts.write_into(job.output)
    return ModelSummary.of(facts)


def _export_by_command(command: list[str], target: ModelFormat, spec: ExportSpec, job: Job) -> ModelFile:
    """Run the author's own exporter, and return the model that it wrote."""
    folder = job.scratch / "exported"
    folder.mkdir()
    source = job.inputs["model"].path if "model" in job.inputs else spec.model
    for placeholder, value in {"{model}": source, "{output}": folder, "{batch_size}": spec.batch_size or ""}.items():
        command = [word.replace(placeholder, str(value)) for word in command]
    run_program("export the model", command, job.scratch)
    written = list(folder.iterdir())
    is_one_model = len(written) == 1 and written[0].name not in published_files()
    model = identify_model(written[0] if is_one_model else folder, "what the command wrote")
    if model.format is not target:
        raise InputError(f"format is {target}, but the command wrote a {model.format}")
    return model


def _check_batch_size(batch_size: int | None, facts: ModelFacts) -> None:
    if batch_size and batch_size not in {tensor.shape[0] for tensor in facts.inputs if tensor.shape}:
        raise InputError(
            f"batch_size is {batch_size}, but this {facts.model_format} is not fixed at it; export from its source"
        )
