"""Turning a converted model into an artifact, after proving that it runs the way a server runs it."""

import os

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.protobuf import tensor_proto
from airflow_plugin.core.data.protobuf.builder import message
from airflow_plugin.core.data.record_framing import frame
from airflow_plugin.core.data.synthetic import SyntheticSource, samples_of
from airflow_plugin.core.documents.tensor import Tensor, pair_tensors
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.batching import one_at_a_time
from airflow_plugin.core.runtimes.facts import MODEL_FACTS, ModelFacts, describe_model, stored_facts
from airflow_plugin.core.runtimes.feeding import Feed
from airflow_plugin.core.runtimes.model_files import ModelFile
from airflow_plugin.core.runtimes.opening import open_runtime
from airflow_plugin.core.runtimes.runtime import ModelError, Options, Runtime, choose_signature
from airflow_plugin.core.serving.protocol import StatusError, predict_request
from airflow_plugin.core.serving.servable import Servable
from airflow_plugin.core.wording.errors import InputError


def example_inputs(runtime: Runtime, job: Job) -> Arrays | None:
    """One call's inputs: from the stage's dataset, or made up. None if their size or content is unknown."""
    if "dataset" in job.inputs:
        source = open_dataset(job.inputs["dataset"], job.note, runtime.inputs)
    elif all(t.shape is not None and -1 not in t.shape[1:] and t.dtype != "object" for t in runtime.inputs):
        source = SyntheticSource(samples_of(runtime.inputs), 1, value_range=(0, 1))
    else:
        return None
    feed = Feed(runtime.inputs, source.description.tensors)
    return one_at_a_time(runtime, feed.batched).call_inputs(feed.convert(source.head(1)[0].arrays), 0)


def package(model: ModelFile, source: ModelFile, signature: str | None, job: Job, **known: object) -> ModelFacts:
    """Write version 1 of the model with its warm-up request, and its facts. `source` is what it was made from."""
    partial = job.output / "partial"
    model = model.copy_to(partial)
    runtime = open_runtime(model, Options(signature))
    if inputs := example_inputs(runtime, job):
        _prove(model, runtime, inputs, signature)
    else:
        _try_a_likely_size(runtime, job)
    earlier = stored_facts(job.inputs.get("model"))
    facts = describe_model(model, runtime)
    carried = (
        earlier.model_dump(include={"settings", "calibration"}) if earlier and earlier.digest == facts.digest else {}
    )
    origin = earlier.source_digest if earlier else source.digest()
    facts = ModelFacts.model_validate(dict(facts) | carried | known | {"source_digest": origin})
    os.rename(partial, job.output / "1")
    (job.output / MODEL_FACTS).write_bytes(facts.to_bytes())
    return facts


def _prove(model: ModelFile, runtime: Runtime, inputs: Arrays, signature: str | None) -> None:
    runtime.run(inputs)
    if model.format == "pt2" or (model.format == "tflite" and signature not in (None, "serving_default")):
        return  # TensorFlow Serving reaches neither.
    servable = Servable(model, runtime)
    name = choose_signature(signature, [name for name in servable.signatures if not name.startswith("__")])
    served = pair_tensors(runtime.inputs, tensor_proto.described(servable.signatures[name].inputs), lambda *_: False)
    request = predict_request("", None, {served[key].name: array for key, array in inputs.items()}, name)
    try:
        servable.predict(request).response()
    except StatusError as error:
        raise InputError(f"the model runs, but a server would refuse its requests: {error}") from None
    finally:
        servable.close()
    log = message("PredictionLog")()
    log.predict_log.request.CopyFrom(request)
    extras = (model.path if model.path.is_dir() else model.path.parent) / "assets.extra"
    extras.mkdir(exist_ok=True)
    if not (path := extras / "tf_serving_warmup_requests").exists():
        path.write_bytes(frame(log.SerializeToString(deterministic=True)))


def _try_a_likely_size(runtime: Runtime, job: Job) -> None:
    """Missing variables show at any size, so they are worth a guess."""
    job.note("the inputs have no fixed size, so there is no warm-up request; give a dataset to get one")
    if all(tensor.shape is not None and tensor.dtype != "object" for tensor in runtime.inputs):
        guess = [
            Tensor(name=t.name, dtype=t.dtype, shape=tuple(64 if size < 0 else size for size in (t.shape or ())[1:]))
            for t in runtime.inputs
        ]
        arrays = SyntheticSource(guess, runtime.fixed_batch, value_range=(0, 1)).head(runtime.fixed_batch)[0].arrays
        try:
            runtime.run(arrays)
        except ModelError as error:
            if "lacks its variables" in str(error):
                raise
            job.note("the model was not run, since no input size is known that suits it")
