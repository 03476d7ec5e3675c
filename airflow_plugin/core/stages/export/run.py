"""Export a model in TensorFlow Serving's layout, and prove that it answers as its source does."""

from airflow_plugin.core.backends.examples import SAMPLES_COMPARED, CannotCompareError, example_samples, find_difference
from airflow_plugin.core.backends.finding import find_or_build_model, identify_model
from airflow_plugin.core.backends.format import ModelFile, ModelFormat
from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.backends.table import format_named, published_files
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.tools import run_program
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.documents.model import ModelFacts, ModelSummary
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.export.packaging import package_model
from airflow_plugin.core.stages.export.spec import ExportSpec


def run(spec: ExportSpec, job: Job) -> ModelSummary:
    if spec.command:
        source = exported = _export_by_command(spec.command, format_named(spec.format), spec, job)
        runnable, signature = None, spec.signature
    else:
        source = find_or_build_model(spec.model, job, "dataset", spec.batch_size)
        own = source.format
        relative = {"native": [*own.exports_to, own.name][0], "auto": [*own.quantizes_to, own.name][0]}
        target = format_named(relative.get(spec.format, spec.format))
        own.refuse_unless_among(own.exports_to, target)
        loop_batch_size = spec.batch_size or (1 if target is TFLITE else None)
        runnable = source.format.runnable(source, job, loop_batch_size)
        exported = runnable.format.export(runnable, target, spec.signature, spec.batch_size, job)
        signature = None if spec.batch_size else spec.signature  # Fixing the batch leaves one signature.
    facts = package_model(exported, source, signature, job)
    _check_batch_size(spec.batch_size, facts)
    if "different_answers" not in (spec.ignore or ()):
        _check_answers(runnable, exported, signature, spec, job)
    facts.write_into(job.output)
    return ModelSummary.of(facts)


def _check_answers(
    source: ModelFile | None, exported: ModelFile, signature: str | None, spec: ExportSpec, job: Job
) -> None:
    """Refuse an export that answers otherwise than its source. An author's command has no `source` open yet."""
    if source is exported and exported.original is None:  # The file passed through unchanged.
        return
    try:
        if source is None:
            given = find_or_build_model(spec.model, job, "dataset")
            source = given.format.runnable(given, job)
        expected = source.original or source.open(RuntimeOptions(spec.signature))
        actual = exported.open(RuntimeOptions(signature))
        difference = find_difference(expected, actual, example_samples(actual, SAMPLES_COMPARED, job))
    except (InputError, CannotCompareError) as error:
        job.note(f"the export was not compared with its source: {error}")
        return
    # An author's command may change the model on purpose, and one that is quantisation-aware converts to INT8.
    if difference and (spec.command or actual.structure().quantized):
        job.note(f"the export does not answer as its source does: {difference}")
    elif difference:
        raise InputError(
            f"the export does not answer as its source does: {difference}. "
            f"If that is expected of this model, add {option('ignore', 'different_answers')}"
        )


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
