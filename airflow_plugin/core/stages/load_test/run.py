"""Load a server over gRPC, and measure latency and throughput."""

import contextlib

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.documents.endpoint import DEFAULT_PROTOCOL, Endpoint
from airflow_plugin.core.documents.load_test import LoadFigures, LoadTest, LoadTestSummary, RateSearch
from airflow_plugin.core.job import Job
from airflow_plugin.core.serving.client import Client
from airflow_plugin.core.serving.served_runtime import ServedRuntime, example_from
from airflow_plugin.core.stages.load_test.experiments import (
    alternate,
    load_figures,
    measure_at,
    resources_used,
    search_highest_rate,
    time_series,
)
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.load_test.subject import Subject, prepare_baseline, prepare_model
from airflow_plugin.core.stages.load_test.timings import Timings
from airflow_plugin.core.stages.load_test.window import Traffic
from airflow_plugin.core.stages.record.reading import Recording, open_recording

_PERCENTILES = (1, 10, 25, 50, 75, 90, 95, 98, 99, 99.5, 99.9)
_BATCHES_AS_A_CAUSE = (
    "the answers may also depend on the other samples of a batch, as those of an .onnx in mode dynamic do; "
    "to tell, test without batch_size and max_batch_size"
)


def run(spec: LoadTestSpec, job: Job) -> LoadTestSummary:
    traffic = Traffic.of(spec)
    recording = open_recording(job.inputs["recording"]) if spec.recording else None
    with contextlib.ExitStack() as cleanup:
        subject = prepare_model(spec, recording, job, cleanup)
        if spec.baseline_model:
            baseline = prepare_baseline(spec, subject, job, cleanup)
            measured, comparison = alternate(subject.clients, baseline.clients, traffic, spec.batch_size)
        else:
            measured, comparison = subject.clients.measure(traffic), None
        test = _describe(subject, measured, traffic, recording, spec)
        test.baseline = comparison
        _check_both_servers(test, subject, spec, job)
        if test.figures.wrong_answers and max(spec.batch_size, subject.endpoint.max_batch_size or 1) > 1:
            test.figures.invalidate(_BATCHES_AS_A_CAUSE)
        test.sweep = _sweep(subject, traffic, spec, job)
        test.search = _search(subject, traffic, test.figures, spec)
    if test.simulated_int8:
        job.note("this model's INT8 is simulated in float, so its latency is not a device's")
    if test.resources.was_disturbed:
        job.note(
            f"other work kept {test.resources.other_cpu_share:.0%} of this machine busy, which adds to the latency"
        )
    test.write_into(job.output)
    return LoadTestSummary.of(test)


def _describe(
    subject: Subject, measured: Timings, traffic: Traffic, recording: Recording | None, spec: LoadTestSpec
) -> LoadTest:
    digest = subject.endpoint.model_digest
    if not digest and recording and recording.model and measured.answers_checked and not measured.wrong_answers:
        digest = recording.model.digest  # The answers prove which model the server runs.
    return LoadTest(
        server=subject.endpoint.server,
        name=subject.endpoint.name,
        version=subject.version or 0,
        protocol=None if subject.endpoint.protocol == DEFAULT_PROTOCOL else subject.endpoint.protocol,
        model_digest=digest,
        simulated_int8=subject.endpoint.simulated_int8,
        synthetic=subject.payloads.synthetic,
        batch_size=spec.batch_size,
        processes=spec.processes,
        request_bytes=subject.payloads.request_bytes,
        figures=load_figures(measured, traffic, spec.batch_size),
        resources=resources_used(measured),
        percentiles=[(percent, measured.latency_ms.percentile(percent)) for percent in _PERCENTILES],
        series=time_series(measured, traffic.interval_seconds),
    )


def _check_both_servers(test: LoadTest, subject: Subject, spec: LoadTestSpec, job: Job) -> None:
    """Make the test invalid if the baseline's run was faulty, or if the model's server went away."""
    figures = test.figures
    if test.baseline:
        for reason in test.baseline.figures.invalid_reasons:
            figures.invalidate(f"for the baseline, {reason}")
        if test.baseline.figures.failed:
            figures.invalidate(f"{test.baseline.figures.failed:,} of the baseline's requests failed")
    if figures.failed and not _still_answers(subject.endpoint, spec, job):
        figures.invalidate("the server stopped answering during the test")
    if figures.errors.get("NOT_FOUND"):
        figures.invalidate(f"the server unloaded version {subject.version} during the test")


def _still_answers(endpoint: Endpoint, spec: LoadTestSpec, job: Job) -> bool:
    try:
        with Client(endpoint, job.credentials) as client:
            ServedRuntime(client, example_from(job, spec.input_map))  # It asks the server about the model.
    except QuantgateError as error:
        job.note(str(error))
        return False
    return True


def _sweep(subject: Subject, traffic: Traffic, spec: LoadTestSpec, job: Job) -> list[LoadFigures]:
    loads: list[tuple[int | None, float | None]] = [(concurrency, None) for concurrency in spec.sweep_concurrency or []]
    loads += [(None, rate) for rate in spec.sweep_rate or []]
    points = []
    for concurrency, rate in loads:
        points.append(measure_at(subject.clients, traffic, spec.batch_size, concurrency=concurrency, rate=rate))
        job.progress(len(points), len(loads), "steps")
    return points


def _search(subject: Subject, traffic: Traffic, main: LoadFigures, spec: LoadTestSpec) -> RateSearch | None:
    if not spec.search_p99_ms:
        return None

    def at_rate(rate: float) -> LoadFigures:
        return measure_at(subject.clients, traffic, spec.batch_size, rate=rate)

    return search_highest_rate(at_rate, main.requests_per_second / 2, spec.search_p99_ms)
