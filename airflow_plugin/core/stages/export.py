"""Export a model in TensorFlow Serving's layout, and prove that it runs."""

from typing import TYPE_CHECKING, cast

from airflow_plugin.core.converters.factories import load_model
from airflow_plugin.core.converters.packaging import example_inputs, package
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.environment.tools import run_program
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.model_files import ModelFile, identify
from airflow_plugin.core.runtimes.opening import open_runtime
from airflow_plugin.core.specs.models import ExportSpec
from airflow_plugin.core.wording.errors import InputError

if TYPE_CHECKING:
    from airflow_plugin.core.runtimes.pytorch import TorchRuntime


def run(spec: ExportSpec, job: Job) -> Json:
    if spec.command:
        source = model = _by_command(spec, job)
    else:
        source = load_model(spec.model, job, "dataset", spec.batch_size)
        model = _convert(source, spec, job)
    signature = None if spec.batch_size and not spec.command else spec.signature
    facts = package(model, source, signature, job)
    rows = {tensor.shape[0] for tensor in facts.inputs if tensor.shape}
    if spec.batch_size and spec.batch_size not in rows:
        raise InputError(
            f"batch_size is {spec.batch_size}, but this {model.format} is not fixed at it; export from its source"
        )
    return facts.summary()


def _convert(source: ModelFile, spec: ExportSpec, job: Job) -> ModelFile:
    if source.format == "pt2" and spec.format != "saved_model":
        return _from_pytorch(source, spec, job)
    if source.format == spec.format and (source.format == "tflite" or not spec.batch_size):
        return source
    if source.format not in ("keras", "h5", "saved_model") or spec.format == "pt2":
        raise InputError(f"format is {spec.format}, which a {source.format} model cannot be converted to")
    from airflow_plugin.core.converters.tensorflow import to_saved_model, to_tflite

    model = to_saved_model(source, job.scratch / "saved", spec.batch_size, spec.signature)
    if spec.format == "saved_model":
        return model
    path = job.scratch / "model.tflite"
    path.write_bytes(to_tflite(model, None if spec.batch_size else spec.signature))
    return ModelFile("tflite", path)


def _from_pytorch(source: ModelFile, spec: ExportSpec, job: Job) -> ModelFile:
    if spec.format == "pt2" and not (spec.batch_size and "model" in job.inputs):
        return source
    runtime = cast("TorchRuntime", open_runtime(source))
    from airflow_plugin.core.converters.isolated_torch import convert_with_tool
    from airflow_plugin.core.converters.pytorch import export_again

    if (example := example_inputs(runtime, job)) is None:
        raise InputError("the model's inputs have no fixed size, so a dataset is needed to trace it")
    if spec.format == "tflite":
        return convert_with_tool("tflite", runtime, [example], spec.batch_size, job)
    export_again(runtime, example, spec.batch_size, job.scratch / "model.pt2")
    return ModelFile("pt2", job.scratch / "model.pt2")


def _by_command(spec: ExportSpec, job: Job) -> ModelFile:
    assert spec.command
    folder = job.scratch / "exported"
    folder.mkdir()
    source = job.inputs["model"].path if "model" in job.inputs else spec.model
    values = {"{model}": source, "{output}": folder, "{batch_size}": spec.batch_size or ""}
    command = list(spec.command)
    for mark, value in values.items():
        command = [word.replace(mark, str(value)) for word in command]
    run_program("export the model", command, job.scratch)
    written = list(folder.iterdir())
    model = identify(
        written[0] if len(written) == 1 and written[0].name != "saved_model.pb" else folder, "what the command wrote"
    )
    if model.format != spec.format:
        raise InputError(f"format is {spec.format}, but the command wrote a {model.format}")
    return model
