"""Getting a served model ready to be measured: its server, its requests, its clients and its warm-up."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from airflow_plugin.core.backends.feeding import Feed
from airflow_plugin.core.backends.runtime import ModelError
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Arrays, Block, join_arrays, single_samples
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.parts import write_npz
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.sources.synthetic import SyntheticSource, sample_tensors
from airflow_plugin.core.data.tensor_matching import match_tensors
from airflow_plugin.core.documents.endpoint import Endpoint
from airflow_plugin.core.documents.tensor import Tensor, shapes_fit
from airflow_plugin.core.job import Job
from airflow_plugin.core.serving.served_runtime import ServedRuntime, connect, example_from, with_facts_of_file
from airflow_plugin.core.stages.load_test.client_process import ClientSetup
from airflow_plugin.core.stages.load_test.experiments import LoadClients
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.load_test.window import Traffic
from airflow_plugin.core.stages.record.reading import Recording
from airflow_plugin.core.stages.serve.run import temporary_server

_MAX_DISTINCT_REQUESTS = 256
_MAX_BYTES_OF_ALL_REQUESTS = 32 << 20
_SYNTHETIC_REQUESTS = 16


@dataclass(frozen=True)
class Payloads:
    folder: Path
    """This folder holds NUMBER.request for each request, and NUMBER.npz for its answer if there is a recording."""
    synthetic: bool
    request_bytes: int


def build_payloads(
    spec: LoadTestSpec, job: Job, runtime: ServedRuntime, recording: Recording | None, folder: Path
) -> Payloads:
    """Write the requests into the folder. The first is also sent, so that inputs that do not fit are refused now."""
    inputs = runtime.inputs
    if recording and recording.model:
        inputs = with_facts_of_file(inputs, recording.model.inputs)
    source, feed = _open_samples(spec, job, inputs)
    estimated_request_bytes = max(1, source.first_sample().row_bytes * spec.batch_size)
    max_requests = max(1, min(_MAX_DISTINCT_REQUESTS, _MAX_BYTES_OF_ALL_REQUESTS // estimated_request_bytes))
    samples = list(single_samples(source.head(max_requests * spec.batch_size)))
    answers = None
    if recording and recording.index and not recording.index.holds_single_answers:
        why = "are a target's" if recording.index.target else "are pooled or depend on their batches"
        job.note(f"the server's answers are not checked, since the recording's {why}")
    elif recording:
        answers = _recorded_answers(recording, runtime.outputs, samples, source.description.has_ids)
    folder.mkdir()
    for number, first_row in enumerate(range(0, len(samples), spec.batch_size)):
        # The last batch is filled up from the first samples.
        rows = [row % len(samples) for row in range(first_row, first_row + spec.batch_size)]
        batch = _stack([samples[row].arrays for row in rows])
        request_inputs = _as_model_inputs(batch, feed, spec.transfer_uint8)
        request = runtime.build_request(request_inputs)
        (folder / f"{number:04d}.request").write_bytes(request)
        if answers:
            write_npz(folder / f"{number:04d}.npz", _stack([answers[row] for row in rows]))
        if number == 0:
            _try_request(runtime, request_inputs, spec.batch_size)
    return Payloads(folder, source.description.synthetic, request_bytes=len(request))


def _open_samples(spec: LoadTestSpec, job: Job, inputs: list[Tensor]) -> tuple[Source, Feed]:
    for tensor in inputs:
        if spec.transfer_uint8 and tensor.dtype != "uint8":
            raise InputError(f'transfer_uint8 is set, but the model takes "{tensor.name}" as {tensor.dtype}')
    if "dataset" in job.inputs:
        source = open_dataset(job.inputs["dataset"], job.note, inputs)
    else:
        source = SyntheticSource(sample_tensors(inputs), _SYNTHETIC_REQUESTS * spec.batch_size, spec.seed)
    dataset_tensors = source.description.tensors
    if spec.transfer_uint8:
        dataset_tensors = [tensor.model_copy(update={"dtype": "uint8"}) for tensor in dataset_tensors]
    feed = Feed(inputs, dataset_tensors, spec.input_map)
    if spec.batch_size > 1 and not all(feed.has_batch_axis.values()):
        raise InputError(f"batch_size is {spec.batch_size}, but the model has an input with no batch axis")
    return source, feed


def _stack(samples: list[Arrays]) -> Arrays:
    for name, first_array in samples[0].items():
        if any(sample[name].shape != first_array.shape for sample in samples):
            raise InputError("the samples differ in shape, so they cannot share a request; use batch size 1")
    return join_arrays(samples)


def _as_model_inputs(arrays: Arrays, feed: Feed, as_uint8: bool) -> Arrays:
    inputs = feed.convert(_as_uint8(arrays) if as_uint8 else arrays)
    return {name: array if feed.has_batch_axis[name] else array[0, ...] for name, array in inputs.items()}


def _as_uint8(arrays: Arrays) -> Arrays:
    pixels = {name: np.clip(np.nan_to_num(array), 0, 255).astype(np.uint8) for name, array in arrays.items()}
    if changed := [name for name, array in arrays.items() if not np.array_equal(array, pixels[name])]:
        raise InputError(f"transfer_uint8 needs whole values from 0 to 255, and {quoted(changed)} has others")
    return pixels


def _try_request(runtime: ServedRuntime, inputs: Arrays, batch_size: int) -> None:
    try:
        runtime.run(inputs)
    except ModelError as error:
        message = f"a request of batch size {batch_size} is refused before the test: {error}"
        if runtime.fixed_batch > batch_size:
            message += (
                f". The model's first axis is fixed: set batch_size to {runtime.fixed_batch}, "
                "or if that axis is no batch, give dataset"
            )
        raise InputError(message) from None


def _recorded_answers(recording: Recording, served: list[Tensor], samples: list[Block], has_ids: bool) -> list[Arrays]:
    """Return each sample's recorded outputs, under the names that the server gives them."""
    recorded = recording.source.description.tensors
    recorded_by_served_name = match_tensors(
        served, recorded, lambda output, recorded_output: shapes_fit(output.sample_shape, recorded_output.shape)
    )
    if len(recorded_by_served_name) < len(recorded):
        raise InputError(
            f"recording has the outputs {quoted(tensor.name for tensor in recorded)}, but the server gives "
            f"{quoted(tensor.name for tensor in served)}; it is not of the served model"
        )
    recorded_samples = list(single_samples(recording.source.head(len(samples))))
    both_have_ids = has_ids and recording.source.description.has_ids
    ids_differ = [sample.ids[0] for sample in recorded_samples] != [sample.ids[0] for sample in samples]
    if len(recorded_samples) < len(samples) or (both_have_ids and ids_differ):
        raise InputError("recording does not hold the samples of dataset; give the dataset that it was made from")
    answers = []
    for sample in recorded_samples:
        answers.append({name: sample.arrays[tensor.name] for name, tensor in recorded_by_served_name.items()})
    return answers


@dataclass(frozen=True)
class Subject:
    endpoint: Endpoint
    version: int | None
    payloads: Payloads
    clients: LoadClients


def prepare_model(spec: LoadTestSpec, recording: Recording | None, job: Job, cleanup: contextlib.ExitStack) -> Subject:
    """Prepare the model under test. All that this starts ends when `cleanup` closes."""
    if spec.model:
        endpoint = cleanup.enter_context(temporary_server(spec, job.inputs.get("model"), job))
    elif spec.endpoint:
        endpoint = spec.endpoint
    else:
        endpoint = Endpoint(
            target=str(spec.target or job.credentials.target),
            name=str(spec.name),
            version=spec.version,
            protocol=spec.protocol or job.credentials.protocol,
        )
    return _prepare(endpoint, recording, job.scratch / "requests", spec, job, cleanup)


def prepare_baseline(spec: LoadTestSpec, model: Subject, job: Job, cleanup: contextlib.ExitStack) -> Subject:
    """Serve `baseline_model` with the same kind of server as the model, so that their ratio is fair."""
    if model.endpoint.server == "standing":
        raise InputError("baseline_model is served here, so its ratio to a standing server would mislead; give model")
    options = spec.model_copy(update={"server": model.endpoint.server, "protocol": model.endpoint.protocol})
    endpoint = cleanup.enter_context(temporary_server(options, job.inputs["baseline_model"], job))
    return _prepare(endpoint, None, job.scratch / "baseline", spec, job, cleanup)


def _prepare(
    endpoint: Endpoint,
    recording: Recording | None,
    folder: Path,
    spec: LoadTestSpec,
    job: Job,
    cleanup: contextlib.ExitStack,
) -> Subject:
    runtime = cleanup.enter_context(connect(endpoint, job.credentials, example_from(job, spec.input_map)))
    payloads = build_payloads(spec, job, runtime, recording, folder)
    setup = ClientSetup(
        endpoint=endpoint,
        credentials=job.credentials,
        payloads=payloads.folder,
        tolerance=spec.answer_tolerance,
        quantized=recording.model.structure.quantized if recording and recording.model else True,
        process_count=spec.processes,
    )
    clients = LoadClients(setup, cleanup)
    if spec.warmup_requests:
        concurrency = max(spec.concurrency or 1, spec.processes)
        requests = spec.warmup_requests * concurrency
        warmup = Traffic(
            concurrency=concurrency,
            asynchronous=spec.asynchronous or spec.rate is not None,  # It then warms the connection that is measured.
            requests=requests,
            timeout_seconds=spec.timeout_seconds,
        )
        clients.measure(warmup)
    return Subject(endpoint, runtime.served_model.version, payloads, clients)
