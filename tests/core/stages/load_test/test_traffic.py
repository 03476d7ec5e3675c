"""The load test against servers whose behaviour is known. Bounds on time are wide, and follow from the script."""

import random
import threading
import time

import grpc
import numpy as np
import pytest

from tests.support.running import stored
from tests.support.servers import X, scripted

pytestmark = pytest.mark.slow


def load(quantgate, behave, **values):
    with scripted(behave) as (target, _):
        return quantgate.load_test(target=target, name="model", **values)


def test_a_stall_counts_against_every_request_that_was_due(quantgate):
    lock = threading.Lock()

    def stall_once(number, context):
        with lock:
            time.sleep(2 if number == 300 else 0)

    result = load(quantgate, stall_once, rate=100, duration_seconds=10)
    assert result.summary["completed"] == 1000
    assert 1850 < result.summary["latency_ms"]["p99"] < 2600
    series = stored(result, "load_test.json")["series"]
    assert sum(point["completed"] for point in series) == 1000
    assert sum(not point["completed"] for point in series) >= 15


@pytest.mark.parametrize(
    "traffic", [{"concurrency": 8}, {"concurrency": 8, "asynchronous": True}, {"rate": 200, "processes": 2}]
)
def test_errors_are_counted_by_code_and_never_as_throughput(quantgate, traffic):
    def fail_half(number, context):
        if number % 2:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy")
        time.sleep(0.005 + random.random() / 50)  # So replies overtake each other.

    dataset, recording = quantgate.npz(x=X), quantgate.npz("recording", y=X)
    summary = load(
        quantgate, fail_half, requests=300, warmup_requests=0, dataset=dataset, recording=recording, **traffic
    ).summary
    assert (summary["completed"], summary["errors"], summary["answers_checked"], summary["wrong_answers"]) == (
        150,
        {"RESOURCE_EXHAUSTED": 150},
        150,
        0,
    )
    assert summary["samples_per_second"] == pytest.approx(150 / summary["duration_seconds"])
    assert summary["latency_ms"]["min"] >= 5


def test_every_request_is_accounted_for_when_the_server_dies(quantgate):
    with scripted(lambda number, context: number == 150 and server.stop(0)) as (target, server):
        result = quantgate.load_test(target=target, name="model", rate=200, requests=400)
    summary = result.summary
    assert summary["completed"] + summary["failed"] == 400
    assert summary["errors"]["UNAVAILABLE"] > 200
    assert "the server stopped answering during the test" in summary["invalid_reasons"]
    assert quantgate.gate(load_test=result).summary["verdict"] == "fail"


@pytest.mark.parametrize("length", [{"duration_seconds": 1}, {"requests": 10_000}])
def test_a_closed_loop_neither_spins_nor_waits_for_ever_on_a_dead_server(quantgate, length):
    with scripted(lambda number, context: number == 5 and server.stop(0)) as (target, server):
        summary = quantgate.load_test(target=target, name="model", concurrency=2, warmup_requests=0, **length).summary
    assert not summary["valid"]
    assert summary["completed"] + summary["failed"] == summary["sent"]
    assert summary["sent"] == 10_000 if "requests" in length else 2 <= summary["failed"] <= 2 * 13


def test_a_version_that_is_unloaded_midway_makes_the_run_invalid(quantgate):
    def unload(number, context):
        if number > 300:
            context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found for request")

    summary = load(quantgate, unload, requests=600).summary
    assert summary["completed"] > 100
    assert not summary["valid"]
    assert "unloaded" in summary["invalid_reasons"][-1]


def test_warm_up_is_not_in_the_figures(quantgate):
    summary = load(quantgate, lambda number, context: time.sleep(1 if number < 2 else 0), requests=100).summary
    assert summary["completed"] == 100
    assert summary["latency_ms"]["max"] < 900


def test_a_rate_that_the_client_cannot_keep_is_invalid(quantgate):
    with scripted(lambda *_: None) as (target, _):
        done = quantgate.command("load-test", "--target", target, "--name", "model", "--rate", 500_000, "--duration", 1)
    assert done.returncode == 1
    assert "could not keep the rate" in done.stdout


def test_a_timeout_is_counted_and_too_few_requests_are_invalid(quantgate):
    summary = load(
        quantgate, lambda number, _: time.sleep(number == 3), requests=9, timeout_seconds=0.5, warmup_requests=0
    ).summary
    assert summary["errors"] == {"DEADLINE_EXCEEDED": 1}
    assert "99th percentile needs 100" in summary["invalid_reasons"][0]


def test_concurrency_is_shared_among_processes_and_never_exceeded(quantgate):
    inside, most = set(), [0]

    def count(number, context):
        inside.add(number)
        most[0] = max(most[0], len(inside))
        time.sleep(0.03)
        inside.discard(number)

    summary = load(quantgate, count, concurrency=5, processes=2, asynchronous=True, requests=101, batch_size=3).summary
    assert (most[0], summary["completed"]) == (5, 101)
    assert summary["samples_per_second"] == 3 * summary["requests_per_second"]


def test_hundreds_of_synchronous_clients_all_start_at_once(quantgate):
    peers = []
    load(quantgate, lambda _, context: peers.append(context.peer()), concurrency=250, requests=250, warmup_requests=0)
    assert len(set(peers[1:])) == 250  # The first request is the one that tries the inputs.


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_timeout_of_centuries_is_no_timeout(quantgate, asynchronous):
    summary = load(quantgate, lambda *_: None, requests=100, timeout_seconds=1e10, asynchronous=asynchronous).summary
    assert summary["completed"] == 100


def test_poisson_arrivals_have_exponential_gaps(quantgate):
    times = []
    traffic = {"rate": 60, "arrivals": "poisson", "requests": 240, "processes": 3, "warmup_requests": 0}
    load(quantgate, lambda *_: times.append(time.monotonic()), **traffic)
    gaps = np.diff(times[1:])
    assert gaps.mean() == pytest.approx(1 / 60, rel=0.25)
    assert 0.7 < gaps.std() / gaps.mean() < 1.4


def test_a_heavy_model_is_slower_than_its_light_baseline_and_a_sweep_measures_each_load(quantgate, zoo):
    from tests.support.zoo import spec

    light = zoo.tflite("light", lambda x: {"y": x[:, :8] + 1}, spec("x", None, 64))
    result = quantgate.load_test(
        model=zoo.heavy(), baseline_model=light, batch_size=8, requests=121, sweep_concurrency="1,2", sweep_rate="40"
    )
    summary = result.summary
    assert summary["completed"] == 121
    assert summary["baseline"]["latency_ratio"] > 1 > summary["baseline"]["throughput_ratio"]
    assert [(point["concurrency"], point["rate"]) for point in summary["sweep"]] == [(1, None), (2, None), (None, 40)]
    assert summary["resources"]["server_cpu_cores"] > 0
    assert summary["synthetic"]
    assert [quantgate.gate(load_test=result, max_latency_ratio=r).summary["verdict"] for r in (1, 1000)] == [
        "fail",
        "pass",
    ]
