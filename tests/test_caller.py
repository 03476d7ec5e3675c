"""The load client's own transport, against the gRPC library's server and in comparison with its client."""

import contextlib
import http.server
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from airflow_plugin.core.execution.job import Credentials
from airflow_plugin.core.load_testing.caller import Caller
from airflow_plugin.core.load_testing.calls import Call, framed, request_headers
from airflow_plugin.core.load_testing.dialling import Address
from airflow_plugin.core.serving.protocol import LARGE_MESSAGES
from tests.support.running import refused, wait_for

METHOD = "/test.Service/Call"


@contextlib.contextmanager
def serving(answer=lambda request, context: request, address="127.0.0.1:0", compression=None, **options):
    handler = grpc.method_handlers_generic_handler(
        "test.Service", {"Call": grpc.unary_unary_rpc_method_handler(answer)}
    )
    # By default a server refuses some calls that are within its limit on streams, from any client.
    options["http.overload_protection"] = 0
    settings = dict(LARGE_MESSAGES) | {f"grpc.{name}": value for name, value in options.items()}
    server = grpc.server(ThreadPoolExecutor(16), [handler], options=list(settings.items()), compression=compression)
    port = server.add_insecure_port(address)
    server.start()
    try:
        yield address if address.startswith("unix:") else f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


class Client:
    def __init__(self, target, token=None):
        self.address = Address.parse(target, Credentials(token=token))
        self.caller = Caller(self.address)

    def call(self, messages, at_once=8, seconds=30, method=METHOD):
        """The ended calls, in the order of the messages."""
        headers, ended, sent = request_headers(self.address, method, seconds), [], 0
        while len(ended) < len(messages):
            while sent < min(len(messages), len(ended) + at_once):
                now = time.monotonic()
                self.caller.send(Call(sent, framed(messages[sent]), headers, now, now + seconds))
                sent += 1
            ended += self.caller.wait()
        assert sorted(call.number for call in ended) == list(range(len(messages)))
        return sorted(ended, key=lambda call: call.number)


NARROW = {"http2.bdp_probe": 0, "http2.lookahead_bytes": 1000, "http2.max_frame_size": 16_384}


@pytest.mark.parametrize("options", [{}, NARROW, {"max_concurrent_streams": 2}, {"compression": grpc.Compression.Gzip}])
def test_messages_of_any_size_come_back_whole_within_the_servers_limits(options):
    messages = [
        os.urandom(size // 2) + bytes(size - size // 2) for size in (0, 1, 16_379, 65_530, 65_531, 5_000_000) * 3
    ]
    with serving(**options) as target:
        calls = Client(target).call(messages)
    assert {call.code.name for call in calls} == {"OK"} and [call.answer for call in calls] == messages


@pytest.mark.slow
def test_more_is_received_than_the_largest_window_holds(tmp_path):
    reply = bytes(60 << 20)
    with serving(lambda *_: reply, f"unix:{tmp_path}/s") as target:
        client = Client(target)
        assert [len(client.call([b""])[0].answer) for _ in range(36)] == [len(reply)] * 36


@pytest.mark.parametrize("code", [code for code in grpc.StatusCode if code.name != "OK"])
def test_a_refusal_reads_as_it_does_in_the_library(code):
    with serving(lambda _, context: context.abort(code, "100% très\nmauvais")) as target:
        (call,) = Client(target).call([b"x"])
        with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
            failure = channel.unary_unary(METHOD).future(b"x", 30).exception()
    assert (call.code, call.detail) == (failure.code(), failure.details()) == (code, "100% très\nmauvais")


def test_a_refusal_before_the_request_is_whole_leaves_the_connection_usable():
    calls = [(3_000_000, "/test.Service/Absent"), (3_000_000, METHOD), (10, METHOD)]
    with serving(max_receive_message_length=1000, **NARROW) as target:
        client = Client(target)
        codes = [client.call([bytes(size)], method=method)[0].code.name for size, method in calls]
    assert codes == ["UNIMPLEMENTED", "RESOURCE_EXHAUSTED", "OK"]


def test_the_server_gets_the_deadline_and_a_token_longer_than_a_frame():
    def answer(_, context):
        return (
            f"{round(context.time_remaining(), -1):g} {dict(context.invocation_metadata())['authorization']}".encode()
        )

    with serving(answer, max_metadata_size=1 << 20, **NARROW) as target:
        assert Client(target, "t" * 40_000).call([b""], seconds=100)[0].answer == b"100 Bearer " + b"t" * 40_000


def test_a_late_answer_is_a_timeout_and_is_not_taken_for_the_next():
    with serving(lambda request, _: time.sleep(request == b"slow") or request) as target:
        client = Client(target)
        (late,) = client.call([b"slow"], seconds=0.2)
        time.sleep(1)
        assert (late.code.name, client.call([b"next"])[0].answer) == ("DEADLINE_EXCEEDED", b"next")


def test_no_call_is_lost_or_repeated_when_the_server_retires_connections():
    seen = []

    def answer(request, context):
        seen.append((request, context.peer()))
        time.sleep(0.01)
        return request

    messages = [str(number).encode() for number in range(400)]
    with serving(answer, max_connection_age_ms=100, max_concurrent_streams=6) as target:
        assert [call.answer for call in Client(target).call(messages)] == messages
    assert sorted(request for request, _ in seen) == sorted(messages) and len({peer for _, peer in seen}) > 1


def test_a_server_that_comes_back_is_reached_again(tmp_path):
    client = Client(address := f"unix:{tmp_path}/s")
    for _ in range(2):
        assert {call.code.name for call in client.call([b"x"] * 3)} == {"UNAVAILABLE"}
        with serving(address=address):
            time.sleep(0.2)
            assert client.call([b"x"])[0].answer == b"x"


def test_a_limit_on_streams_does_not_lower_the_concurrency():
    together = threading.Barrier(8, timeout=20)
    with serving(lambda *_: bytes([together.wait()]), max_concurrent_streams=3) as target:
        assert sorted(call.answer[0] for call in Client(target).call([b""] * 8, seconds=1e7)) == list(range(8))


def test_a_slow_handshake_keeps_no_other_answer_waiting(monkeypatch):
    with serving() as target:
        client, answered, dial = Client(target), threading.Event(), Address.dial
        client.caller.connect(1)
        monkeypatch.setattr(Address, "dial", lambda *arguments: answered.wait(60) and dial(*arguments))
        headers, now = request_headers(client.address, METHOD, 30), time.monotonic()
        for lane in (1, 0):
            client.caller.send(Call(lane, framed(b"x"), headers, now, now + 30, lane))
        first = wait_for(client.caller.wait, step=0)
        answered.set()
        second = wait_for(client.caller.wait, step=0)
    assert [(call.lane, call.code.name) for call in first + second] == [(0, "OK"), (1, "OK")]


def test_a_web_server_is_not_taken_for_a_model_server():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        (call,) = Client(f"127.0.0.1:{server.server_port}").call([b"x"])
    assert call.code.name == "UNAVAILABLE" and call.detail.startswith("cannot connect")


def test_targets_are_read_as_the_library_names_them():
    places = {
        "models.example:8500": ("models.example", 8500),
        "dns:///models.example": ("models.example", 443),
        "[::1]:8500": ("::1", 8500),
        "ipv4:127.0.0.1:9": ("127.0.0.1", 9),
        "unix:///run/s": "/run/s",
        "unix:s": "s",
    }
    assert {target: Address.parse(target, Credentials()).place for target in places} == places
    with refused("HOST:PORT"):
        Address.parse("xds:///models", Credentials())
