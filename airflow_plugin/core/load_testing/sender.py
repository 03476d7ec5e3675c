"""A client process: it takes orders on stdin, sends prebuilt requests, and reports on stdout."""

import gc
import itertools
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.load_testing.answers import difference
from airflow_plugin.core.load_testing.caller import MOST_CONNECTIONS, Caller
from airflow_plugin.core.load_testing.calls import Call, Code, framed, request_headers
from airflow_plugin.core.load_testing.dialling import Address
from airflow_plugin.core.load_testing.window import Measurement, Traffic
from airflow_plugin.core.serving.protocol import PREDICT

_GIVE_UP_LAG_SECONDS = 2.0
_GIVE_UP_OUTAGE_SECONDS = 5.0
_IN_FLIGHT_BYTES = 256 << 20


class Setup(Value):
    address: Address
    payloads: Path
    tolerance: float | None
    quantized: bool
    index: int
    count: int
    """Of client processes."""


class Order(Value):
    traffic: Traffic
    start: float | None = None
    """On the monotonic clock, which the processes of one machine share. Without it, the client only connects."""


def _lanes(traffic: Traffic) -> int:
    return 1 if traffic.rate or traffic.asynchronous else min(traffic.concurrency or 1, MOST_CONNECTIONS)


class Target:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.caller = Caller(setup.address)
        self.requests = [framed(path.read_bytes()) for path in sorted(setup.payloads.glob("*.request"))]
        self.expected = [dict(np.load(path)) for path in sorted(setup.payloads.glob("*.npz"))]
        self._seen: dict[int, tuple[bytes, str | None]] = {}

    def fault(self, number: int, answer: bytes) -> str | None:
        """An answer is parsed only if its bytes differ from the last answer to the same request."""
        seen = self._seen.get(number)
        if seen is None or seen[0] != answer:
            fault = difference(answer, self.expected[number], self.setup.tolerance, self.setup.quantized)
            seen = self._seen[number] = answer, fault
        return seen[1]


class Run:
    def __init__(self, target: Target, traffic: Traffic, start: float) -> None:
        self._target, self._traffic, self._start = target, traffic, start
        self._end = start + (traffic.duration_seconds or float("inf"))
        self._headers = request_headers(target.setup.address, PREDICT, traffic.timeout_seconds)
        self._result = Measurement()
        self._latencies: list[float] = []
        self._sent, self._in_flight, self._slot, self._last = 0, 0, 0, start

    def measure(self) -> Measurement:
        traffic, result = self._traffic, self._result
        time.sleep(max(0, self._start - time.monotonic()))
        cpu = time.process_time()
        if traffic.rate:
            self._open_loop(traffic.rate)
        else:
            self._closed_loop(_lanes(traffic))
        self._flush()
        result.sent, result.checked = self._sent, result.latency_ms.count if self._target.expected else 0
        if traffic.rate:  # The last request's share of the schedule is part of the window.
            self._last = max(self._last, min(self._end, self._start + result.sent / traffic.rate))
        result.seconds, result.cpu_seconds = self._last - self._start, time.process_time() - cpu
        result.memory_bytes = psutil.Process().memory_info().rss
        return result

    def _has_more(self, now: float) -> bool:
        return now < self._end and (self._traffic.requests is None or self._sent < self._traffic.requests)

    def _send(self, since: float, lane: int = 0) -> None:
        target = self._target
        number = (self._sent * target.setup.count + target.setup.index) % len(target.requests)
        self._sent, self._in_flight = self._sent + 1, self._in_flight + 1
        deadline = time.monotonic() + self._traffic.timeout_seconds
        target.caller.send(Call(number, target.requests[number], self._headers, since, deadline, lane))

    def _closed_loop(self, lanes: int) -> None:
        requests = self._traffic.requests
        free = [number % lanes for number in range(self._traffic.concurrency or 1)]
        while True:
            for lane in free:
                if self._has_more(now := time.monotonic()):
                    self._send(now, lane)
            if not self._in_flight:
                return
            free = self._collect()
            # A client fails once for each try to connect, so a count of requests could take hours to use up.
            since = self._target.caller.unreachable_since
            if since and requests and self._sent < requests and self._last - since > _GIVE_UP_OUTAGE_SECONDS:
                self._count_failures(Code.UNAVAILABLE, requests - self._sent)
                self._sent = requests

    def _schedule(self, rate: float) -> Iterator[float]:
        setup = self._target.setup
        if not self._traffic.poisson:
            return (self._start + (n + setup.index / setup.count) / rate for n in itertools.count())
        # The processes take turns on one schedule, so that they also end together.
        generator = random.Random(self._traffic.seed)
        times = itertools.accumulate(generator.expovariate(rate * setup.count) for _ in itertools.count())
        return (self._start + offset for offset in itertools.islice(times, setup.index, None, setup.count))

    def _open_loop(self, rate: float) -> None:
        room = max(64, min(10_000, _IN_FLIGHT_BYTES // max(map(len, self._target.requests))))
        lags: list[float] = []
        for due in itertools.takewhile(self._has_more, self._schedule(rate)):
            self._collect(due)  # Also when late, or answers would wait unread behind a burst.
            while self._in_flight >= room:
                self._collect()
            while (now := time.monotonic()) < due:
                self._collect(due)
            lags.append((now - due) * 1000)
            if now - due > _GIVE_UP_LAG_SECONDS:
                planned = self._traffic.requests or round(rate * (self._traffic.duration_seconds or 0))
                self._result.unsent = max(1, planned - self._sent)
                break
            self._send(due)  # Timed from when it was due, so that a stall delays the requests behind it too.
            if len(lags) == 512:
                self._result.lag_ms.extend(lags)
                lags.clear()
        self._result.lag_ms.extend(lags)
        while self._in_flight:
            self._collect()

    def _collect(self, until: float | None = None) -> list[int]:
        """Count the calls that have ended, and return their lanes."""
        result, ended = self._result, self._target.caller.wait(until)
        self._in_flight -= len(ended)
        for call in ended:
            self._advance(call.ended)
            if call.code is not Code.OK:
                self._count_failures(call.code)
                result.first_error = result.first_error or f"{call.code.name}: {call.detail}"[:300]
                continue
            self._latencies.append((call.ended - call.since) * 1000)
            if self._target.expected and (fault := self._target.fault(call.number, call.answer)):
                result.wrong += 1
                result.first_wrong = result.first_wrong or fault
        return [call.lane for call in ended]

    def _count_failures(self, code: Code, count: int = 1) -> None:
        self._result.errors[code.name] = self._result.errors.get(code.name, 0) + count
        self._result.add_to_series(self._slot, (0, count, 0.0, 0.0))

    def _advance(self, now: float) -> None:
        self._last = max(self._last, now)
        slot = int((self._last - self._start) / self._traffic.interval_seconds)
        if slot != self._slot or len(self._latencies) >= 512:
            self._flush()
            self._slot = slot

    def _flush(self) -> None:
        if values := self._latencies:
            self._result.latency_ms.extend(values)
            self._result.add_to_series(self._slot, (len(values), 0, sum(values), max(values)))
            values.clear()


def main() -> None:
    target = Target(Setup.model_validate_json(sys.stdin.readline()))
    gc.freeze()  # A collection over all that was imported would show as latency.
    for line in sys.stdin:
        order = Order.model_validate_json(line)
        if order.start is None:
            target.caller.connect(_lanes(order.traffic))
        found = Measurement() if order.start is None else Run(target, order.traffic, order.start).measure()
        print(found.model_dump_json(), flush=True)


if __name__ == "__main__":
    main()
