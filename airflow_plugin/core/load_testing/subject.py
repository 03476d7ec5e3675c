"""Getting a served model ready to be measured: its server, its requests, its clients and its warm-up."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from airflow_plugin.core.documents.endpoint import Endpoint
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.load_testing.client_process import ClientSetup
from airflow_plugin.core.load_testing.clients import LoadClients
from airflow_plugin.core.load_testing.payloads import Payloads, build_payloads
from airflow_plugin.core.load_testing.traffic import Traffic
from airflow_plugin.core.recording.reading import Recording
from airflow_plugin.core.serving.launch import temporary_server
from airflow_plugin.core.serving.served_runtime import connect, example_from
from airflow_plugin.core.specs.serving import LoadTestSpec
from airflow_plugin.core.wording.errors import InputError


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
