"""Load a server over gRPC, and measure latency and throughput."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.load_testing.dialling import Address
from airflow_plugin.core.load_testing.experiments import alternate, search
from airflow_plugin.core.load_testing.fleet import Fleet
from airflow_plugin.core.load_testing.payloads import Payloads, build_payloads
from airflow_plugin.core.load_testing.results import FEWEST_FOR_P99, LOAD_TEST, Figures, LoadTest, figures_of, series_of
from airflow_plugin.core.load_testing.sender import Setup
from airflow_plugin.core.load_testing.window import Measurement, Traffic
from airflow_plugin.core.recording.reading import Recording, open_recording
from airflow_plugin.core.serving.client import Client, ServedRuntime, connect
from airflow_plugin.core.serving.launch import temporary_server
from airflow_plugin.core.specs.serving import Endpoint, LoadTestSpec
from airflow_plugin.core.wording.errors import InputError, QuantgateError


@dataclass(frozen=True)
class _Subject:
    runtime: ServedRuntime
    payloads: Payloads
    fleet: Fleet


def run(spec: LoadTestSpec, job: Job) -> Json:
    duration = None if spec.requests else spec.duration_seconds or 10.0
    traffic = Traffic(
        concurrency=None if spec.rate else spec.concurrency or 1,
        asynchronous=spec.asynchronous,
        rate=spec.rate,
        poisson=spec.arrivals == "poisson",
        requests=spec.requests,
        duration_seconds=duration,
        timeout_seconds=spec.timeout_seconds,
        seed=spec.seed,
        interval_seconds=max(0.1, duration / 100) if duration else 0.05,
    )
    recording = open_recording(job.inputs["recording"]) if spec.recording else None
    model = recording.model if recording else None
    with contextlib.ExitStack() as stack:
        endpoint = _endpoint(spec, job, stack)
        subject = _prepare(spec, job, stack, endpoint, recording, job.scratch / "requests")
        comparison = None
        if spec.baseline_model:
            if endpoint.server == "standing":
                raise InputError(
                    "baseline_model is served here, so its ratio to a standing server would mislead; give model"
                )
            options = spec.model_copy(update={"server": endpoint.server})
            other = stack.enter_context(temporary_server(options, job.inputs["baseline_model"], job))
            baseline = _prepare(spec, job, stack, other, None, job.scratch / "baseline")
            found, comparison = alternate(subject.fleet, baseline.fleet, traffic, spec.batch_size)
        else:
            found = subject.fleet.measure(traffic)
        figures = figures_of(found, traffic, spec.batch_size)
        resources = _resources(found, subject.fleet)
        if comparison:
            figures.invalid_reasons += [f"for the baseline, {reason}" for reason in comparison.figures.invalid_reasons]
            if comparison.figures.failed:
                figures.invalid_reasons.append(f"{comparison.figures.failed:,} of the baseline's requests failed")
        if figures.failed and not _still_answers(endpoint, job):
            figures.invalid_reasons.append("the server stopped answering during the test")
        if figures.errors.get("NOT_FOUND"):
            figures.invalid_reasons.append(f"the server unloaded version {subject.runtime.version} during the test")
        figures.valid = not figures.invalid_reasons
        sweep, best = _sweep_and_search(spec, job, subject.fleet, traffic, figures)
    proven = model.digest if model and figures.answers_checked and not figures.wrong_answers else None
    result = LoadTest(
        server=endpoint.server,
        name=endpoint.name,
        version=subject.runtime.version,
        model_digest=endpoint.model_digest or proven,
        simulated_int8=endpoint.simulated_int8,
        synthetic=subject.payloads.synthetic,
        batch_size=spec.batch_size,
        processes=spec.processes,
        request_bytes=subject.payloads.request_bytes,
        figures=figures,
        resources=resources,
        percentiles=[(p, found.latency_ms.percentile(p)) for p in (1, 10, 25, 50, 75, 90, 95, 98, 99, 99.5, 99.9)],
        series=series_of(found, traffic.interval_seconds),
        sweep=sweep,
        search=best,
        baseline=comparison,
    )
    if endpoint.simulated_int8:
        job.note("this model's INT8 is simulated in float, so its latency is not a device's")
    (job.output / LOAD_TEST).write_bytes(result.to_bytes())
    return result.summary()


def _endpoint(spec: LoadTestSpec, job: Job, stack: contextlib.ExitStack) -> Endpoint:
    if spec.model:
        return stack.enter_context(temporary_server(spec, job.inputs.get("model"), job))
    target = spec.target or job.credentials.target
    return spec.endpoint or Endpoint(target=str(target), name=str(spec.name), version=spec.version)


def _prepare(
    spec: LoadTestSpec,
    job: Job,
    stack: contextlib.ExitStack,
    endpoint: Endpoint,
    recording: Recording | None,
    folder: Path,
) -> _Subject:
    """Build the requests, start the clients and warm the server up."""
    runtime = stack.enter_context(connect(endpoint, job.credentials))
    payloads = build_payloads(spec, job, runtime, recording, folder)
    model = recording.model if recording else None
    fleet = stack.enter_context(Fleet(endpoint.pid))
    fleet.start(
        Setup(
            address=Address.parse(endpoint.target, job.credentials),
            payloads=folder,
            tolerance=spec.answer_tolerance,
            quantized=model is None or model.structure.quantized,
            index=0,
            count=spec.processes,
        )
    )
    if spec.warmup_requests:
        clients = max(spec.concurrency or 1, spec.processes)
        fleet.measure(
            Traffic(concurrency=clients, requests=spec.warmup_requests * clients, timeout_seconds=spec.timeout_seconds)
        )
    return _Subject(runtime, payloads, fleet)


def _still_answers(endpoint: Endpoint, job: Job) -> bool:
    try:
        with Client(endpoint.target, job.credentials) as client:
            ServedRuntime(client, endpoint)
    except QuantgateError as error:
        job.note(str(error))
        return False
    return True


def _resources(found: Measurement, fleet: Fleet) -> dict[str, float | None]:
    seconds = found.seconds or float("inf")
    return {
        "client_cpu_cores": found.cpu_seconds / seconds,
        "client_cpu_ms_per_request": 1000 * found.cpu_seconds / max(1, found.sent),
        "client_memory_mb": found.memory_bytes / 1e6,
        "server_cpu_cores": fleet.server_cpu_seconds and fleet.server_cpu_seconds / seconds,
        "server_memory_mb": fleet.server_memory_bytes and fleet.server_memory_bytes / 1e6,
    }


def _sweep_and_search(
    spec: LoadTestSpec, job: Job, fleet: Fleet, traffic: Traffic, main: Figures
) -> tuple[list[Figures], Json | None]:
    def measure(concurrency: int | None, rate: float | None) -> Figures:
        point = traffic.model_copy(update={"concurrency": concurrency, "rate": rate})
        if rate and point.duration_seconds:
            point.duration_seconds = max(point.duration_seconds, 1.3 * FEWEST_FOR_P99 / rate)
        return figures_of(fleet.measure(point), point, spec.batch_size)

    points: list[tuple[int | None, float | None]] = [(count, None) for count in spec.sweep_concurrency or []]
    points += [(None, rate) for rate in spec.sweep_rate or []]
    sweep = []
    for point in points:
        sweep.append(measure(*point))
        job.progress(len(sweep), len(points), "steps")
    if not spec.search_p99_ms:
        return sweep, None
    return sweep, search(lambda rate: measure(None, rate), main.requests_per_second / 2, spec.search_p99_ms)
