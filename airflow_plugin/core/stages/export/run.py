"""Export a model in a layout that a server can load, and prove that it answers as its source does."""

import contextlib
from typing import Any

from airflow_plugin.core.backends.examples import (
    SAMPLES_COMPARED,
    CannotCompareError,
    answers_made_up_inputs,
    example_inputs,
    example_samples,
    find_difference,
    with_likely_sizes,
)
from airflow_plugin.core.backends.facts import deflating, describe_model, stored_facts
from airflow_plugin.core.backends.format import ModelFile, ModelFormat
from airflow_plugin.core.backends.hub.format import HUB
from airflow_plugin.core.backends.runtime import (
    MissingVariablesError,
    ModelError,
    Runtime,
    RuntimeOptions,
    callable_signatures,
    choose_signature,
)
from airflow_plugin.core.backends.table import (
    find_model,
    find_or_build_model,
    format_named,
    identify_model,
    published_files,
)
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.tools import run_program
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.protobuf.tensor_proto import signature_tensors
from airflow_plugin.core.data.sources.synthetic import SyntheticSource, sample_tensors
from airflow_plugin.core.data.tensor_matching import match_tensors
from airflow_plugin.core.documents.model import ModelFacts, ModelSummary
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.packaging import export_language_model, is_language_model
from airflow_plugin.core.serving.embedded.servable import Servable, write_warmup_request
from airflow_plugin.core.serving.embedded.workers import StatusError
from airflow_plugin.core.serving.protocols.tensorflow_serving import model_spec, predict_request
from airflow_plugin.core.serving.tensorflow_model_server import can_load
from airflow_plugin.core.stages.export.spec import ExportSpec


def package_model(model: ModelFile, source: ModelFile, signature: str | None, job: Job) -> ModelFacts:
    """Write the model as version 1, with a warm-up request, and return its facts. `source` is what it was made from."""
    is_compared = model.original is not None  # Such an export is run against its library.
    model = model.copy_to(job.output / "1")
    compressed_bytes, runtime = deflating(model), model.open(RuntimeOptions(signature, for_a_few_calls=True))
    if inputs := example_inputs(runtime, job):
        if _answers(runtime, inputs, job) and can_load(model.format, signature):
            write_warmup_request(_request_that_is_served(model, runtime, inputs, signature), model.extra_assets)
    else:
        if can_load(model.format, signature):
            job.note("the inputs have no fixed size, so there is no warm-up request; give a dataset to get one")
        if not (is_compared or (runtime.card and runtime.card.sound)):
            _try_a_likely_size(runtime, job)

    facts, earlier = describe_model(model, runtime, compressed_bytes), stored_facts(job.inputs.get("model"))
    facts.source_digest = earlier.source_digest if earlier else source.digest()
    if earlier and earlier.digest == facts.digest:  # It passed through unchanged, so how it was quantised still holds.
        facts.settings, facts.calibration = earlier.settings, earlier.calibration
        facts.possible_modes, facts.recipe = earlier.possible_modes, earlier.recipe
    if earlier and earlier.tuning_fingerprints:  # The file itself holds only a few of them.
        facts.tuning_fingerprints = earlier.tuning_fingerprints
    return facts


def _answers(runtime: Runtime, inputs: Arrays, job: Job) -> bool:
    if "dataset" not in job.inputs:
        return answers_made_up_inputs(runtime, inputs, job.note)
    runtime.run(inputs)
    return True


def _request_that_is_served(model: ModelFile, runtime: Runtime, inputs: Arrays, signature: str | None) -> Any:
    """Return a Predict request for these inputs, once the embedded server's own code has answered it."""
    with contextlib.closing(Servable(model.format, runtime)) as servable:
        chosen = choose_signature(signature, callable_signatures(servable.signatures))
        served = match_tensors(runtime.inputs, signature_tensors(servable.signatures[chosen].inputs))
        request = predict_request(
            model_spec("", None, chosen), {served[name].name: array for name, array in inputs.items()}
        )
        try:
            servable.predict(request).response()
        except StatusError as error:
            raise InputError(f"the model runs, but a server would refuse its requests: {error}") from None
    return request


def _try_a_likely_size(runtime: Runtime, job: Job) -> None:
    """Run the model with a guess for each open size. That will do, since missing variables show at any size."""
    if any(tensor.sample_shape is None or tensor.dtype == "object" for tensor in runtime.inputs):
        return
    guesses, rows = sample_tensors(with_likely_sizes(runtime.inputs)), runtime.fixed_batch
    try:
        runtime.run(SyntheticSource(guesses, rows, value_range=(0, 1)).head(rows)[0].arrays)
    except ModelError as error:
        if isinstance(error, MissingVariablesError):
            raise
        job.note("the model was not run, since no input size is known that suits it")


def run(spec: ExportSpec, job: Job) -> ModelSummary:
    if not spec.command and (spec.task or is_language_model(job.inputs.get("model"))):
        return _export_language_model(spec, job)
    if spec.command:
        source = exported = _export_by_command(spec.command, format_named(spec.format), spec, job)
        runnable, signature = None, spec.signature
    else:
        source = find_or_build_model(spec.model, job, "dataset", spec.batch_size)
        target = format_named(source.format.export_target(spec.format, spec.headed_for))
        source.format.refuse_unless_among(source.format.exports_to, target)
        loop_batch_size = spec.batch_size or (1 if target is TFLITE else None)
        runnable = source.format.runnable(source, job, target, loop_batch_size)
        exported = runnable.format.export(runnable, target, spec.signature, spec.batch_size, job)
        signature = None if spec.batch_size else spec.signature  # Fixing the batch leaves one signature.
    facts = package_model(exported, source, signature, job)
    _check_batch_size(spec.batch_size, facts)
    if "different_answers" not in (spec.ignore or ()):
        _check_answers(runnable, exported, signature, spec, job)
    facts.write_into(job.output)
    return ModelSummary.of(facts)


def _export_language_model(spec: ExportSpec, job: Job) -> ModelSummary:
    is_from_the_hub = find_model(job.inputs.get("model")).format is HUB
    name = spec.format if spec.format not in ("native", "auto") else spec.headed_for if is_from_the_hub else None
    facts = export_language_model(
        format_named(name) if name else None, "different_answers" not in (spec.ignore or ()), job
    )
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
        expected = source.original or source.open(RuntimeOptions(spec.signature, for_a_few_calls=True))
        actual = exported.open(RuntimeOptions(signature, for_a_few_calls=True))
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
