"""Each way of sending load, against the gRPC library's own server with limits that real servers have."""

import http.server
import os
import threading
import time

import grpc
import pytest

from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.stages.load_test.client_process import EventLoopClients
from airflow_plugin.core.stages.load_test.window import Traffic, Window, Workload
from tests.support.sockets import serving_bytes

NARROW_WINDOWS = {"http2.bdp_probe": 0, "http2.lookahead_bytes": 1000, "http2.max_frame_size": 16_384}


def echo(request, context):
    return request


def serving(answer=echo, **options):
    return serving_bytes("test.Service", {"Call": answer}, **options)


class EchoChecker:
    def __init__(self, requests):
        self._requests = requests

    def fault_in(self, number, reply):
        return None if reply == self._requests[number] else "another request's answer"


class LoadSource:
    def __init__(self, kind, target, token=None):
        self._asynchronous = kind == "asynchronous"
        self._clients = EventLoopClients(target, "/test.Service/Call", Credentials(token=token))

    def send(self, requests, concurrency=1, timeout_seconds=30):
        """Send each request once, expecting it back, and return the measurement."""
        traffic = Traffic(
            concurrency=concurrency,
            asynchronous=self._asynchronous,
            requests=len(requests),
            timeout_seconds=timeout_seconds,
        )
        window = Window(Workload(requests, EchoChecker(requests)), traffic, time.monotonic())
        self._clients.send(window)
        return window.result()


def outcome(measured):
    return measured.latency_ms.count, measured.wrong_answers, measured.errors


def numbered(count):
    return [str(number).encode() for number in range(count)]


@pytest.fixture(params=["synchronous", "asynchronous"])
def kind(request):
    return request.param


def test_requests_beyond_a_servers_limit_on_streams_are_not_counted_as_failed(kind):
    def answer(request, context):
        time.sleep(0.02)
        return request

    with serving(answer, threads=128, max_concurrent_streams=100) as target:
        assert outcome(LoadSource(kind, target).send(numbered(1500), concurrency=128)) == (1500, 0, {})


def test_a_limit_on_streams_does_not_lower_the_concurrency(kind):
    all_have_arrived = threading.Barrier(8, timeout=20)

    def answer(request, context):
        all_have_arrived.wait()
        return request

    with serving(answer, max_concurrent_streams=3) as target:
        assert outcome(LoadSource(kind, target).send(numbered(8), concurrency=8)) == (8, 0, {})


def test_synchronous_clients_have_a_connection_each_and_asynchronous_requests_share_one(kind):
    all_have_arrived, peers = threading.Barrier(4, timeout=20), set()

    def answer(request, context):
        peers.add(context.peer())
        all_have_arrived.wait()
        return request

    with serving(answer) as target:
        LoadSource(kind, target).send(numbered(8), concurrency=4)
    assert len(peers) == (1 if kind == "asynchronous" else 4)


@pytest.mark.parametrize("options", [NARROW_WINDOWS, {"compression": grpc.Compression.Gzip}], ids=["narrow", "gzip"])
def test_messages_of_any_size_come_back_whole(kind, options):
    messages = [os.urandom(size) for size in (0, 1, 16_379, 65_531, 5_000_000)]
    with serving(**options) as target:
        assert outcome(LoadSource(kind, target).send(messages, concurrency=3)) == (5, 0, {})


def test_each_refusal_is_counted_by_its_code_and_never_sent_again(kind):
    names, seen = [code.name for code in grpc.StatusCode if code.name != "OK"], []

    def refuse(request, context):
        seen.append(request.decode())
        context.abort(grpc.StatusCode[request.decode()], "100% très mauvais")

    with serving(refuse) as target:
        measured = LoadSource(kind, target).send([name.encode() for name in names])
    assert (measured.errors, seen) == (dict.fromkeys(names, 1), names)
    assert measured.first_error == f"{names[0]}: 100% très mauvais"


def test_the_server_gets_the_deadline_and_the_token(kind):
    seen = []

    def answer(request, context):
        seen.append((round(context.time_remaining(), -1), dict(context.invocation_metadata())["authorization"]))
        return request

    with serving(answer) as target:
        LoadSource(kind, target, token="s3cret").send([b""], timeout_seconds=100)
    assert seen == [(100, "Bearer s3cret")]


def test_a_late_answer_is_a_timeout_and_is_not_taken_for_the_next(kind):
    may_answer = threading.Event()

    def answer(request, context):
        may_answer.wait(30)
        return request

    with serving(answer) as target:
        source = LoadSource(kind, target)
        assert outcome(source.send([b"slow"], timeout_seconds=0.3)) == (0, 0, {"DEADLINE_EXCEEDED": 1})
        may_answer.set()
        assert outcome(source.send([b"next"])) == (1, 0, {})


def test_no_request_is_lost_or_repeated_when_the_server_retires_connections(kind):
    seen = []

    def answer(request, context):
        seen.append((request, context.peer()))
        time.sleep(0.01)
        return request

    with serving(answer, max_connection_age_ms=100, max_concurrent_streams=6) as target:
        assert outcome(LoadSource(kind, target).send(numbered(400), concurrency=8)) == (400, 0, {})
    assert sorted(request for request, _ in seen) == sorted(numbered(400))
    assert len({peer for _, peer in seen}) > 8


def test_a_server_that_comes_back_is_reached_again(kind, tmp_path):
    address = f"unix:{tmp_path}/s"
    source = LoadSource(kind, address)
    for _ in range(2):
        assert source.send(numbered(3)).errors == {"UNAVAILABLE": 3}
        with serving(address=address):
            assert source.send(numbered(30)).latency_ms.count >= 20


def test_a_web_server_is_not_taken_for_a_model_server(kind):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        measured = LoadSource(kind, f"127.0.0.1:{server.server_port}").send([b"x"])
    assert outcome(measured) == (0, 0, {"UNAVAILABLE": 1})


def test_a_proxy_in_the_environment_is_not_used(kind, monkeypatch):
    with serving() as target, serving() as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://{proxy}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert outcome(LoadSource(kind, target).send([b"x"])) == (1, 0, {})
