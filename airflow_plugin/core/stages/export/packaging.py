"""Turning a converted model into an artifact that a server can load, after proving that it would answer."""

import contextlib
from typing import Any

from airflow_plugin.core.backends.examples import (
    answers_made_up_inputs,
    example_inputs,
    lacks_variables,
    with_likely_sizes,
)
from airflow_plugin.core.backends.facts import describe_model, stored_facts
from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import (
    ModelError,
    Runtime,
    RuntimeOptions,
    callable_signatures,
    choose_signature,
)
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.protobuf.tensor_proto import signature_tensors
from airflow_plugin.core.data.sources.synthetic import SyntheticSource, sample_tensors
from airflow_plugin.core.data.tensor_matching import match_tensors
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.job import Job
from airflow_plugin.core.serving.embedded.servable import Servable, write_warmup_request
from airflow_plugin.core.serving.embedded.status import StatusError
from airflow_plugin.core.serving.protocols.tensorflow_serving import model_spec, predict_request
from airflow_plugin.core.serving.tensorflow_model_server import can_load


def package_model(model: ModelFile, source: ModelFile, signature: str | None, job: Job) -> ModelFacts:
    """Write the model as version 1, with a warm-up request, and return its facts. `source` is what it was made from."""
    model = model.copy_to(job.output / "1")
    runtime = model.open(RuntimeOptions(signature))
    if inputs := example_inputs(runtime, job):
        if _answers(runtime, inputs, job) and can_load(model.format, signature):
            write_warmup_request(_request_that_is_served(model, runtime, inputs, signature), model.extra_assets)
    else:
        job.note("the inputs have no fixed size, so there is no warm-up request; give a dataset to get one")
        _try_a_likely_size(runtime, job)

    facts, earlier = describe_model(model, runtime), stored_facts(job.inputs.get("model"))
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
        if lacks_variables(error):
            raise
        job.note("the model was not run, since no input size is known that suits it")
