"""Sending one window of traffic from one process, and counting what comes back."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import grpc
import psutil

from airflow_plugin.core.load_testing.answers import AnswerChecker
from airflow_plugin.core.load_testing.channel import LoadChannel
from airflow_plugin.core.load_testing.counting import RequestCounter
from airflow_plugin.core.load_testing.measurement import Measurement
from airflow_plugin.core.load_testing.traffic import Traffic

_RECONNECT_SECONDS = 0.1
_GIVE_UP_OUTAGE_SECONDS = 5.0
_GIVE_UP_LAG_SECONDS = 2.0
_MOST_BYTES_IN_FLIGHT = 256 << 20


@dataclass(frozen=True)
class Workload:
    """What a client process sends, and its place among the processes that share the load."""

    requests: list[bytes]
    checker: AnswerChecker | None = None
    process_index: int = 0
    process_count: int = 1


class Sender:
    def __init__(self, workload: Workload, channels: list[LoadChannel], traffic: Traffic, start: float) -> None:
        """`start` is a time on the monotonic clock, which the processes of one machine share."""
        self._workload, self._channels, self._traffic, self._start = workload, channels, traffic, start
        self._end = start + (traffic.duration_seconds or math.inf)
        self._counter = RequestCounter(start, traffic.interval_seconds, workload.checker)
        self._sent = self._unsent = 0
        self._unreachable_since: float | None = None

    async def measure(self) -> Measurement:
        await _sleep_until(self._start)
        cpu_at_start, traffic = time.process_time(), self._traffic
        if traffic.rate:
            await self._open_loop(traffic.rate)
            end_of_schedule = min(self._end, self._start + self._sent / traffic.rate)  # With the last request's turn.
        else:
            channels = islice(itertools.cycle(self._channels), traffic.concurrency or 1)
            await asyncio.gather(*map(self._closed_loop_client, channels))
            end_of_schedule = self._start
        measured = self._counter.result()
        measured.sent, measured.unsent = self._sent, self._unsent
        measured.seconds = max(self._counter.last_end, end_of_schedule) - self._start
        measured.cpu_seconds = time.process_time() - cpu_at_start
        measured.memory_bytes = psutil.Process().memory_info().rss
        return measured

    def _has_more(self, now: float) -> bool:
        return now < self._end and (self._traffic.requests is None or self._sent < self._traffic.requests)

    def _next_request_number(self) -> int:
        """Count a request as sent. The processes take the prebuilt requests in turn, over and over."""
        workload = self._workload
        number = (self._sent * workload.process_count + workload.process_index) % len(workload.requests)
        self._sent += 1
        return number

    async def _send(self, channel: LoadChannel, number: int, timed_from: float) -> bool:
        """Send a request and count its outcome. Returns False if the server could not be reached."""
        try:
            reply = await channel.send(self._workload.requests[number], self._traffic.timeout_seconds)
        except grpc.aio.AioRpcError as error:
            self._counter.count_failure(error)
            return error.code() is not grpc.StatusCode.UNAVAILABLE or channel.is_connected
        self._counter.count_success(number, reply, timed_from)
        return True

    async def _closed_loop_client(self, channel: LoadChannel) -> None:
        """Send each request as soon as the one before has ended."""
        while self._has_more(now := time.monotonic()):
            if await self._send(channel, self._next_request_number(), now):
                self._unreachable_since = None
            else:
                await self._wait_out_outage()

    async def _wait_out_outage(self) -> None:
        """Pause, since requests to a server that is away fail at once, and would keep a core busy."""
        self._unreachable_since = self._unreachable_since or time.monotonic()
        requests = self._traffic.requests
        if requests and time.monotonic() - self._unreachable_since > _GIVE_UP_OUTAGE_SECONDS:
            self._counter.count_failures(grpc.StatusCode.UNAVAILABLE, requests - self._sent)
            self._sent = requests
        await asyncio.sleep(_RECONNECT_SECONDS)

    async def _open_loop(self, rate: float) -> None:
        """Send each request when it is due, whether or not the earlier ones have ended."""
        largest = max(map(len, self._workload.requests))
        room = asyncio.Semaphore(max(64, min(10_000, _MOST_BYTES_IN_FLIGHT // max(1, largest))))
        async with asyncio.TaskGroup() as in_flight:
            for due in itertools.takewhile(self._has_more, self._schedule(rate)):
                await room.acquire()
                await _sleep_until(due)
                lag_seconds = time.monotonic() - due
                self._counter.count_lag(lag_seconds)
                if lag_seconds > _GIVE_UP_LAG_SECONDS:
                    planned = self._traffic.requests or round(rate * (self._traffic.duration_seconds or 0))
                    self._unsent = max(1, planned - self._sent)
                    break
                # It is timed from when it was due, so that a stall counts against the requests behind it too.
                call = in_flight.create_task(self._send(self._channels[0], self._next_request_number(), due))
                call.add_done_callback(lambda _: room.release())

    def _schedule(self, rate: float) -> Iterator[float]:
        """Yield when each of this process's requests is due. The processes take turns on one schedule."""
        index, count = self._workload.process_index, self._workload.process_count
        if not self._traffic.poisson:
            return (self._start + (number + index / count) / rate for number in itertools.count())
        gaps = random.Random(self._traffic.seed)
        offsets = itertools.accumulate(gaps.expovariate(rate * count) for _ in itertools.count())
        return (self._start + offset for offset in islice(offsets, index, None, count))


async def _sleep_until(moment: float) -> None:
    """Sleep on a thread, since the loop's own timers round to whole milliseconds, which would count as latency."""
    if moment > time.monotonic():
        await asyncio.get_running_loop().run_in_executor(None, lambda: time.sleep(max(0, moment - time.monotonic())))
    else:
        await asyncio.sleep(0)  # Even a late sender must let answers in.
