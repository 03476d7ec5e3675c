"""Any number of requests in flight from one event loop: a fixed number of them, or at a fixed rate."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Iterator

import grpc
import uvloop

from airflow_plugin.core.load_testing.channels import MAX_CONNECTIONS, AsynchronousChannel
from airflow_plugin.core.load_testing.traffic import Traffic
from airflow_plugin.core.load_testing.window import RECONNECT_SECONDS, Window

_GIVE_UP_LAG_SECONDS = 2.0
_MAX_BYTES_IN_FLIGHT = 256 << 20


class EventLoopClients:
    """Sends any kind of traffic. It keeps its connections between windows, so a warm-up warms them too."""

    def __init__(self, new_channel: Callable[[], AsynchronousChannel]) -> None:
        self._new_channel = new_channel
        self._channels: list[AsynchronousChannel] = []
        self._loop = asyncio.Runner(loop_factory=uvloop.new_event_loop)

    def connect(self, traffic: Traffic) -> None:
        self._loop.run(self._connect(traffic))

    def send(self, window: Window) -> None:
        rate = window.traffic.rate
        self._loop.run(self._open_loop(window, rate) if rate else self._closed_loop(window))

    def _channels_for(self, traffic: Traffic) -> list[AsynchronousChannel]:
        """Return a channel for each synchronous client, or else one for all. It must be called within the loop."""
        count = min(traffic.synchronous_clients or 1, MAX_CONNECTIONS)
        while len(self._channels) < count:
            self._channels.append(self._new_channel())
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
