"""The load test against servers whose behaviour is known. Bounds on time are wide, and follow from the script."""

import random
import threading
import time

import grpc
import numpy as np
import pytest

from airflow_plugin.core.load_testing.experiments import search_highest_rate
from airflow_plugin.core.load_testing.figures import load_figures
from airflow_plugin.core.load_testing.histogram import Histogram
from airflow_plugin.core.load_testing.measurement import Measurement
from airflow_plugin.core.load_testing.traffic import Traffic
from tests.support.running import stored
from tests.support.servers import X, scripted

pytestmark = pytest.mark.slow


def load(qg, behave, **values):
    with scripted(behave) as (target, _):
        return qg.load_test(target=target, name="model", **values)


def test_s4_a_stall_counts_against_every_request_that_was_due(qg):
    lock = threading.Lock()

    def stall_once(number, context):
        with lock:
            time.sleep(2 if number == 300 else 0)

    result = load(qg, stall_once, rate=100, duration_seconds=10)
    assert result.summary["completed"] == 1000 and 1850 < result.summary["latency_ms"]["p99"] < 2600
    series = stored(result, "load_test.json")["series"]
    assert sum(point["completed"] for point in series) == 1000 and sum(not point["completed"] for point in series) >= 15


@pytest.mark.parametrize(
    "traffic", [{"concurrency": 8}, {"concurrency": 8, "asynchronous": True}, {"rate": 200, "processes": 2}]
)
def test_s5_errors_are_counted_by_code_and_never_as_throughput(qg, traffic):
    def fail_half(number, context):
        if number % 2:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy")
        time.sleep(0.005 + random.random() / 50)  # So replies overtake each other.

    dataset, recording = qg.npz(x=X), qg.npz("recording", y=X)
    summary = load(
        qg, fail_half, requests=300, warmup_requests=0, dataset=dataset, recording=recording, **traffic
    ).summary
    assert (summary["completed"], summary["errors"], summary["answers_checked"], summary["wrong_answers"]) == (
        150,
        {"RESOURCE_EXHAUSTED": 150},
        150,
        0,
    )
    assert (
        summary["samples_per_second"] == pytest.approx(150 / summary["duration_seconds"])
        and summary["latency_ms"]["min"] >= 5
    )


def test_s5_every_request_is_accounted_for_when_the_server_dies(qg):
    with scripted(lambda number, context: number == 150 and server.stop(0)) as (target, server):
        result = qg.load_test(target=target, name="model", rate=200, requests=400)
    summary = result.summary
    assert summary["completed"] + summary["failed"] == 400 and summary["errors"]["UNAVAILABLE"] > 200
    assert "the server stopped answering during the test" in summary["invalid_reasons"]
    assert qg.gate(load_test=result).summary["verdict"] == "fail"


@pytest.mark.parametrize("length", [{"duration_seconds": 1}, {"requests": 10_000}])
def test_a_closed_loop_neither_spins_nor_waits_for_ever_on_a_dead_server(qg, length):
    with scripted(lambda number, context: number == 5 and server.stop(0)) as (target, server):
        summary = qg.load_test(target=target, name="model", concurrency=2, warmup_requests=0, **length).summary
    assert not summary["valid"] and summary["completed"] + summary["failed"] == summary["sent"]
    assert summary["sent"] == 10_000 if "requests" in length else 2 <= summary["failed"] <= 2 * 13


def test_a_version_that_is_unloaded_midway_makes_the_run_invalid(qg):
    def unload(number, context):
        if number > 300:
            context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found for request")

    summary = load(qg, unload, requests=600).summary
    assert summary["completed"] > 100 and not summary["valid"] and "unloaded" in summary["invalid_reasons"][-1]


def test_each_process_gets_requests_in_proportion_to_its_clients():
    shares = [Traffic(concurrency=3, requests=240, timeout_seconds=1).share(index, 2) for index in (0, 1)]
    assert [(share.concurrency, share.requests) for share in shares] == [(1, 80), (2, 160)]


def test_s6_warm_up_is_not_in_the_figures(qg):
    summary = load(qg, lambda number, context: time.sleep(1 if number < 2 else 0), requests=100).summary
    assert summary["completed"] == 100 and summary["latency_ms"]["max"] < 900


def test_s7_a_rate_that_the_client_cannot_keep_is_invalid(qg):
    with scripted(lambda *_: None) as (target, _):
        done = qg.command("load-test", "--target", target, "--name", "model", "--rate", 500_000, "--duration", 1)
    assert done.returncode == 1 and "could not keep the rate" in done.stdout


def test_timeouts_and_too_few_requests(qg):
    summary = load(
        qg, lambda number, _: time.sleep(number == 3), requests=9, timeout_seconds=0.5, warmup_requests=0
    ).summary
    assert (
        summary["errors"] == {"DEADLINE_EXCEEDED": 1} and "99th percentile needs 100" in summary["invalid_reasons"][0]
    )


def test_concurrency_is_shared_among_processes_and_never_exceeded(qg):
    inside, most = set(), [0]

    def count(number, context):
        inside.add(number)
        most[0] = max(most[0], len(inside))
        time.sleep(0.03)
        inside.discard(number)

    summary = load(qg, count, concurrency=5, processes=2, asynchronous=True, requests=101, batch_size=3).summary
    assert (most[0], summary["completed"]) == (5, 101) and summary["samples_per_second"] == 3 * summary[
        "requests_per_second"
    ]


def test_poisson_arrivals_have_exponential_gaps(qg):
    times = []
    traffic = {"rate": 60, "arrivals": "poisson", "requests": 240, "processes": 3, "warmup_requests": 0}
    load(qg, lambda *_: times.append(time.monotonic()), **traffic)
    gaps = np.diff(times[1:])
    assert gaps.mean() == pytest.approx(1 / 60, rel=0.25) and 0.7 < gaps.std() / gaps.mean() < 1.4


def test_percentiles_over_several_clients_match_numpy():
    values, merged = np.random.default_rng(0).lognormal(size=30_001), Histogram()
    for share in np.array_split(np.sort(values), 3):
        part = Histogram()
        part.extend(share.tolist())
        merged.merge(part)
    for percent in (50, 90, 95, 99):
        exact = np.percentile(values, percent, method="inverted_cdf")
        assert getattr(merged.distribution(), f"p{percent}") == pytest.approx(exact, rel=0.001)
    distribution = merged.distribution()
    assert (distribution.min, distribution.max) == (values.min(), values.max())
    assert distribution.mean == pytest.approx(values.mean())


@pytest.mark.parametrize("start", [50, 1500])
def test_the_search_finds_the_rate_of_a_known_queue(start):
    """A queue that serves 1,000 a second has a p99 of ln(100) / (1000 − rate), which is 20 ms at 770."""

    def at_rate(rate):
        found = Measurement(seconds=1)
        found.latency_ms.extend([1000 * np.log(100) / max(1, 1000 - rate)] * 100)
        return load_figures(found, Traffic(rate=rate, timeout_seconds=1), 1)

    found = search_highest_rate(at_rate, start, 20)
    assert 770 / 1.1 <= found.highest_rate <= 770 and found.limited_by == "latency"


def test_two_models_in_alternating_windows_and_a_sweep(qg, zoo):
    from tests.support.zoo import spec

    light = zoo.tflite("light", lambda x: {"y": x[:, :8] + 1}, spec("x", None, 64))
    result = qg.load_test(
        model=zoo.heavy(), baseline_model=light, batch_size=8, requests=121, sweep_concurrency="1,2", sweep_rate="40"
    )
    summary = result.summary
    assert (
        summary["completed"] == 121
        and summary["baseline"]["latency_ratio"] > 1 > summary["baseline"]["throughput_ratio"]
    )
    assert [(point["concurrency"], point["rate"]) for point in summary["sweep"]] == [(1, None), (2, None), (None, 40)]
    assert summary["resources"]["server_cpu_cores"] > 0 and summary["synthetic"]
    assert [qg.gate(load_test=result, max_latency_ratio=r).summary["verdict"] for r in (1, 1000)] == ["fail", "pass"]
