"""One window of traffic in one process: which request goes next, when to stop, and what came back.

A window is one uninterrupted stretch of load, such as the warm-up, the test itself or one point of a sweep.
"""

import math
import time
from dataclasses import dataclass

import grpc
import numpy as np
import psutil

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.serving.client import describe_failure, status_of
from airflow_plugin.core.serving.protocols.wire_protocol import WireProtocol
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.load_test.timings import IntervalCounts, Timings
from airflow_plugin.core.store.shards import even_share

_BUFFERED_VALUES = 512
RECONNECT_SECONDS = 0.1
"""The pause after a server could not be reached. Requests to it fail at once, and would keep a core busy."""
_GIVE_UP_OUTAGE_SECONDS = 5.0


class Traffic(Value):
    """A closed loop keeps `concurrency` requests in flight. An open loop sends at `rate`, however slow the answers are.

    It ends after `requests`, or after `duration_seconds`.
    """

    concurrency: int | None = None
    asynchronous: bool = False
    """Whether a closed loop's requests share one connection."""
    rate: float | None = None
    poisson: bool = False
    requests: int | None = None
    duration_seconds: float | None = None
    timeout_seconds: float
    seed: int = 0
    interval_seconds: float = 0.25
    """The resolution of the time series."""

    @staticmethod
    def of(spec: LoadTestSpec) -> "Traffic":
        duration_seconds = None if spec.requests else spec.duration_seconds or 10.0
        return Traffic(
            concurrency=None if spec.rate else spec.concurrency or 1,
            asynchronous=spec.asynchronous,
            rate=spec.rate,
            poisson=spec.arrivals == "poisson",
            requests=spec.requests,
            duration_seconds=duration_seconds,
            timeout_seconds=spec.timeout_seconds,
            seed=spec.seed,
            interval_seconds=max(0.1, duration_seconds / 100) if duration_seconds else 0.05,
        )

    def share(self, index: int, count: int) -> "Traffic":
        """Return the traffic of process `index` among `count`, with the load divided so that all end together."""
        share = self.model_copy()
        if self.rate:
            share.rate = self.rate / count
            if self.requests:
                share.requests = len(range(index, self.requests, count))
        else:
            all_clients = self.concurrency or 1
            clients = even_share(all_clients, index, count)
            share.concurrency = len(clients)
            if self.requests:
                share.requests = (
                    self.requests * clients.stop // all_clients - self.requests * clients.start // all_clients
                )
        return share


class AnswerChecker:
    def __init__(
        self, expected: list[Arrays], protocol: WireProtocol, tolerance: float | None, quantized: bool
    ) -> None:
        """`expected` has the recorded outputs for each request, and `tolerance` is the user's, if any."""
        self._expected, self._protocol, self._tolerance = expected, protocol, tolerance
        # This is far below one quantisation step, which is about all that tells a float model from its INT8 twin.
        self._relative_tolerance = 1e-5 if quantized else 1e-4
        self._last_checked: dict[int, tuple[bytes, str | None]] = {}

    def fault_in(self, request_number: int, reply: bytes) -> str | None:
        """Return what is wrong with the reply. It is parsed only if it differs from the last reply to that request."""
        last_reply, fault = self._last_checked.get(request_number, (None, None))
        if reply != last_reply:
            fault = self._compare(reply, self._expected[request_number])
            self._last_checked[request_number] = reply, fault
        return fault

    def _compare(self, reply: bytes, expected: Arrays) -> str | None:
        try:
            outputs = self._protocol.read_reply(reply)
        except ValueError as error:
            return str(error)
        for name, recorded in expected.items():
            served = outputs.get(name)
            if served is None or served.dtype != recorded.dtype or served.size != recorded.size:
                what = "missing" if served is None else f"{served.dtype} {list(served.shape)}"
                return f'"{name}" is {what}, where the recording has {recorded.dtype} {list(recorded.shape)}'
            allowed = self._allowed_difference(recorded)
            served, recorded = served.reshape(-1).astype(np.float64), recorded.reshape(-1).astype(np.float64)
            if not np.allclose(served, recorded, rtol=0, atol=allowed, equal_nan=True):
                return f'"{name}" differs from the recording by {np.abs(served - recorded).max():.3g}'
        return None

    def _allowed_difference(self, recorded: Array) -> float:
        if self._tolerance is not None:
            return self._tolerance
        if recorded.dtype.kind != "f":
            return 0
        return self._relative_tolerance * float(np.abs(recorded[np.isfinite(recorded)]).max(initial=0))


@dataclass(frozen=True)
class Workload:
    """What a client process sends, and its place among the processes that share the load."""

    requests: list[bytes]
    checker: AnswerChecker | None = None
    process_index: int = 0
    process_count: int = 1


class Window:
    """The clients of a process share it, all in one event loop."""

    def __init__(self, workload: Workload, traffic: Traffic, start: float) -> None:
        """`start` is a time on the monotonic clock, which the processes of one machine share."""
        self.workload, self.traffic, self.start = workload, traffic, start
        self._end, self._last_end = start + (traffic.duration_seconds or math.inf), start
        self._measured = Timings()
        self._latencies_ms: list[float] = []
        self._lags_ms: list[float] = []
        self._sent = self._interval = 0
        """The second is the interval of the time series that the buffered latencies belong to."""
        self._unreachable_since: float | None = None
        self._cpu_at_start = time.process_time()

    def has_more(self, now: float) -> bool:
        return now < self._end and (self.traffic.requests is None or self._sent < self.traffic.requests)

    def take_request(self, now: float) -> int | None:
        """Count a request as sent and return its place in the workload, or return None if the window is over.

        The processes take the prebuilt requests in turn, over and over.
        """
        if not self.has_more(now):
            return None
        turn = self._sent * self.workload.process_count + self.workload.process_index
        self._sent += 1
        return turn % len(self.workload.requests)

    def count_success(self, request_number: int, reply: bytes, timed_from: float) -> None:
        self._mark_end()
        self._latencies_ms.append((self._last_end - timed_from) * 1000)
        self._unreachable_since = None
        if self.workload.checker and (fault := self.workload.checker.fault_in(request_number, reply)):
            self._measured.wrong_answers += 1
            self._measured.first_wrong_answer = self._measured.first_wrong_answer or fault

    def count_failure(self, error: grpc.RpcError) -> None:
        self._mark_end()
        self._count_failures(status_of(error), 1)
        self._measured.first_error = self._measured.first_error or describe_failure(error)[:300]

    def note_connection(self, is_connected: bool) -> None:
        """Follow an outage after a failure. If it lasts, the rest of a fixed number of requests count as failed."""
        now, requests = time.monotonic(), self.traffic.requests
        self._unreachable_since = None if is_connected else self._unreachable_since or now
        if requests and self._unreachable_since and now - self._unreachable_since > _GIVE_UP_OUTAGE_SECONDS:
            self._count_failures(grpc.StatusCode.UNAVAILABLE, requests - self._sent)
            self._sent = requests

    def count_lag(self, seconds: float) -> None:
        self._lags_ms.append(seconds * 1000)

    def give_up_rate(self, rate: float) -> None:
        """Count the rest of an open loop's requests as never sent."""
        planned = self.traffic.requests or round(rate * (self.traffic.duration_seconds or 0))
        self._measured.unsent = max(1, planned - self._sent)

    def result(self) -> Timings:
        self._empty_buffers()
        measured, end = self._measured, self._last_end
        if self.traffic.rate:  # An open loop lasts at least until the last request's turn is over.
            end = max(end, min(self._end, self.start + self._sent / self.traffic.rate))
        measured.sent, measured.seconds = self._sent, end - self.start
        measured.answers_checked = measured.latency_ms.count if self.workload.checker else 0
        measured.cpu_seconds = time.process_time() - self._cpu_at_start
        measured.memory_bytes = psutil.Process().memory_info().rss
        return measured

    def _count_failures(self, code: grpc.StatusCode, count: int) -> None:
        self._measured.count_errors(code.name, count)
        self._measured.add_to_series(self._interval, IntervalCounts(failed=count))

    def _mark_end(self) -> None:
        self._last_end = time.monotonic()
        interval = int((self._last_end - self.start) / self.traffic.interval_seconds)
        if interval != self._interval or len(self._latencies_ms) >= _BUFFERED_VALUES:
            self._empty_buffers()
            self._interval = interval

    def _empty_buffers(self) -> None:
        if latencies := self._latencies_ms:
            counts = IntervalCounts(completed=len(latencies), total_ms=sum(latencies), highest_ms=max(latencies))
            self._measured.add_to_series(self._interval, counts)
            self._measured.latency_ms.extend(latencies)
        self._measured.lag_ms.extend(self._lags_ms)
        self._latencies_ms, self._lags_ms = [], []
