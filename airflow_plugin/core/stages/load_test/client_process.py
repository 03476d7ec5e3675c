"""A load client's process. It reads its setup and then orders from stdin, and answers each order on stdout.

`experiments.py` is the stage's end. The client is a process, so that its CPU time can be told from the stage's.
"""

import asyncio
import gc
import itertools
import json
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import uvloop

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.endpoint import Credentials, Endpoint
from airflow_plugin.core.serving.client import CHANNEL_OPTIONS, call_metadata, tls_credentials
from airflow_plugin.core.serving.protocols.table import protocol_named
from airflow_plugin.core.stages.load_test.timings import Timings
from airflow_plugin.core.stages.load_test.window import RECONNECT_SECONDS, AnswerChecker, Traffic, Window, Workload

MAX_CONNECTIONS = 256
CONNECT_TIMEOUT_SECONDS = 5
_MAX_TIMEOUT_SECONDS = 1e8
"""Three years. A deadline centuries away overflows gRPC's clock, and counts as passed."""
_OPTIONS = [
    *CHANNEL_OPTIONS,
    # Despite its name, this is how long one try to connect may take.
    ("grpc.min_reconnect_backoff_ms", 1000 * CONNECT_TIMEOUT_SECONDS),
    # Requests beyond a server's limit on streams go on further connections. Queued, they would lower the load.
    ("grpc.service_config", json.dumps({"connectionScaling": {"maxConnectionsPerSubchannel": MAX_CONNECTIONS}})),
    ("grpc.max_connections_per_subchannel_cap", MAX_CONNECTIONS),
    # A retry policy from DNS would hide failures. With none, gRPC sends again only what the server never read.
    ("grpc.service_config_disable_resolution", 1),
]
_REFUSED_STREAM = "RST_STREAM with error code 7"
"""How gRPC words HTTP/2's REFUSED_STREAM, by which a server says that it has not read the request."""
_STILL_CONNECTING = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)
_GIVE_UP_LAG_SECONDS = 2.0
_MAX_BYTES_IN_FLIGHT = 256 << 20


def _was_never_read(error: grpc.RpcError) -> bool:
    """gRPC itself sends a refused request again only once, and a server near its limit can refuse it twice."""
    return _REFUSED_STREAM in (error.details() or "")


class AsynchronousChannel:
    """For many requests in flight at once. It belongs to the event loop in which it is made."""

    def __init__(self, target: str, method: str, credentials: Credentials) -> None:
        if credentials.tls:
            self._channel = grpc.aio.secure_channel(target, tls_credentials(credentials), _OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(target, _OPTIONS)
        self._call: Any = self._channel.unary_unary(method)
        self._metadata = call_metadata(credentials)

    @property
    def is_connected(self) -> bool:
        return self._channel.get_state() is grpc.ChannelConnectivity.READY

    async def connect(self) -> None:
        """Make one try to connect, so that a measurement does not start with that wait. Requests report a failure."""
        while (state := self._channel.get_state(try_to_connect=True)) in _STILL_CONNECTING:
            await self._channel.wait_for_state_change(state)

    async def send(self, request: bytes, timeout_seconds: float) -> bytes:
        """Return the reply, or raise grpc.RpcError. A request that the server has read is never sent again."""
        timeout_seconds = min(timeout_seconds, _MAX_TIMEOUT_SECONDS)
        deadline = time.monotonic() + timeout_seconds
        while True:
            try:
                reply: bytes = await self._call(request, timeout=timeout_seconds, metadata=self._metadata)
                return reply
            except grpc.RpcError as error:
                if not _was_never_read(error):
                    raise
            timeout_seconds = deadline - time.monotonic()


class EventLoopClients:
    """Sends any kind of traffic. It keeps its connections between windows, so a warm-up warms them too."""

    def __init__(self, target: str, method: str, credentials: Credentials) -> None:
        self._destination = target, method, credentials
        self._channels: list[AsynchronousChannel] = []
        self._loop = asyncio.Runner(loop_factory=uvloop.new_event_loop)

    def connect(self, traffic: Traffic) -> None:
        self._loop.run(self._connect(traffic))

    def send(self, window: Window) -> None:
        rate = window.traffic.rate
        self._loop.run(self._open_loop(window, rate) if rate else self._closed_loop(window))

    def _channels_for(self, traffic: Traffic) -> list[AsynchronousChannel]:
        """Return a channel for each synchronous client, or else one for all. It must be called within the loop."""
        count = 1 if traffic.asynchronous else min(traffic.concurrency or 1, MAX_CONNECTIONS)
        while len(self._channels) < count:
            self._channels.append(AsynchronousChannel(*self._destination))
        return self._channels[:count]

    async def _connect(self, traffic: Traffic) -> None:
        await asyncio.gather(*(channel.connect() for channel in self._channels_for(traffic)))

    async def _closed_loop(self, window: Window) -> None:
        channels = itertools.cycle(self._channels_for(window.traffic))
        await _sleep_until(window.start)
        clients = [_send_one_after_another(window, next(channels)) for _ in range(window.traffic.concurrency or 1)]
        await asyncio.gather(*clients)

    async def _open_loop(self, window: Window, rate: float) -> None:
        """Send each request when it is due, whether or not the earlier ones have ended."""
        (channel,) = self._channels_for(window.traffic)
        largest = max(map(len, window.workload.requests))
        room = asyncio.Semaphore(max(64, min(10_000, _MAX_BYTES_IN_FLIGHT // max(1, largest))))
        async with asyncio.TaskGroup() as in_flight:
            for due in itertools.takewhile(window.has_more, _schedule(window, rate)):
                await room.acquire()
                await _sleep_until(due)
                lag_seconds = time.monotonic() - due
                window.count_lag(lag_seconds)
                if lag_seconds > _GIVE_UP_LAG_SECONDS:
                    window.give_up_rate(rate)
                    break
                number = window.take_request(due)
                assert number is not None
                # It is timed from when it was due, so that a stall counts against the requests behind it too.
                call = in_flight.create_task(_send_one(window, channel, number, due))
                call.add_done_callback(lambda _: room.release())


async def _send_one(window: Window, channel: AsynchronousChannel, number: int, timed_from: float) -> grpc.StatusCode:
    try:
        reply = await channel.send(window.workload.requests[number], window.traffic.timeout_seconds)
    except grpc.RpcError as error:
        window.count_failure(error)
        return error.code()
    window.count_success(number, reply, timed_from)
    return grpc.StatusCode.OK


async def _send_one_after_another(window: Window, channel: AsynchronousChannel) -> None:
    while (number := window.take_request(now := time.monotonic())) is not None:
        status = await _send_one(window, channel, number, now)
        if status is not grpc.StatusCode.OK:
            # A server with a full queue answers UNAVAILABLE too, so the connection must tell which it is.
            is_connected = status is not grpc.StatusCode.UNAVAILABLE or channel.is_connected
            window.note_connection(is_connected)
            if not is_connected:
                await asyncio.sleep(RECONNECT_SECONDS)


def _schedule(window: Window, rate: float) -> Iterator[float]:
    """Yield when each of this process's requests is due. The processes take turns on one schedule."""
    index, count = window.workload.process_index, window.workload.process_count
    if not window.traffic.poisson:
        return (window.start + (number + index / count) / rate for number in itertools.count())
    gaps = random.Random(window.traffic.seed)
    offsets = itertools.accumulate(gaps.expovariate(rate * count) for _ in itertools.count())
    return (window.start + offset for offset in itertools.islice(offsets, index, None, count))


async def _sleep_until(moment: float) -> None:
    """Sleep on a thread, since the loop's own timers round to whole milliseconds, which would count as latency."""
    if moment > time.monotonic():
        await asyncio.get_running_loop().run_in_executor(None, lambda: time.sleep(max(0, moment - time.monotonic())))
    else:
        await asyncio.sleep(0)  # Even a late sender must let answers in.


class ClientSetup(Value):
    endpoint: Endpoint
    credentials: Credentials
    payloads: Path
    """A folder with NUMBER.request for each request, and NUMBER.npz for its answer if answers are checked."""
    tolerance: float | None = None
    quantized: bool = True
    process_index: int = 0
    process_count: int = 1


class ClientOrder(Value):
    traffic: Traffic
    start: float | None = None
    """When to start, on the monotonic clock. Without it, the client only connects."""


class LoadClient:
    def __init__(self, setup: ClientSetup) -> None:
        protocol = protocol_named(setup.endpoint.protocol)
        requests = [path.read_bytes() for path in sorted(setup.payloads.glob("*.request"))]
        answers = [dict(np.load(path)) for path in sorted(setup.payloads.glob("*.npz"))]
        checker = AnswerChecker(answers, protocol, setup.tolerance, setup.quantized) if answers else None
        self._workload = Workload(requests, checker, setup.process_index, setup.process_count)
        self._sender = EventLoopClients(setup.endpoint.target, protocol.predict_method, setup.credentials)

    def carry_out(self, order: ClientOrder) -> Timings:
        if order.start is None:
            self._sender.connect(order.traffic)
            return Timings()
        window = Window(self._workload, order.traffic, order.start)
        self._sender.send(window)
        return window.result()


def main() -> None:
    client = LoadClient(ClientSetup.model_validate_json(sys.stdin.readline()))
    gc.freeze()  # A collection over all that was imported would show as latency.
    for line in sys.stdin:
        measured = client.carry_out(ClientOrder.model_validate_json(line))
        print(measured.model_dump_json(), flush=True)


if __name__ == "__main__":
    main()
