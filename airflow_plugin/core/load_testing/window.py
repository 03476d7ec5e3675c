"""One window of traffic in one process: which request goes next, when to stop, and what came back.

A window is one uninterrupted stretch of load, such as the warm-up, the test itself or one point of a sweep.
"""

import math
import threading
import time
from dataclasses import dataclass

import grpc
import psutil

from airflow_plugin.core.load_testing.answers import AnswerChecker
from airflow_plugin.core.load_testing.counting import RequestCounter
from airflow_plugin.core.load_testing.measurement import Timings
from airflow_plugin.core.load_testing.traffic import Traffic

RECONNECT_SECONDS = 0.1
"""The pause after a server could not be reached. Requests to it fail at once, and would keep a core busy."""
_GIVE_UP_OUTAGE_SECONDS = 5.0


@dataclass(frozen=True)
class Workload:
    """What a client process sends, and its place among the processes that share the load."""

    requests: list[bytes]
    checker: AnswerChecker | None = None
    process_index: int = 0
    process_count: int = 1


class Window:
    """The clients of a process share it, each on a thread or all in one event loop."""

    def __init__(self, workload: Workload, traffic: Traffic, start: float) -> None:
        """`start` is a time on the monotonic clock, which the processes of one machine share."""
        self.workload, self.traffic, self.start = workload, traffic, start
        self._end = start + (traffic.duration_seconds or math.inf)
        self._counter = RequestCounter(start, traffic.interval_seconds, workload.checker)
        self._lock = threading.Lock()
        self._sent = self._unsent = 0
        self._unreachable_since: float | None = None
        self._cpu_at_start = time.process_time()

    def has_more(self, now: float) -> bool:
        return now < self._end and (self.traffic.requests is None or self._sent < self.traffic.requests)

    def take_request(self, now: float) -> int | None:
        """Count a request as sent and return its place in the workload, or return None if the window is over.

        The processes take the prebuilt requests in turn, over and over.
        """
        workload = self.workload
        with self._lock:
            if not self.has_more(now):
                return None
            turn = self._sent * workload.process_count + workload.process_index
            self._sent += 1
        return turn % len(workload.requests)

    def count_success(self, request_number: int, reply: bytes, timed_from: float) -> None:
        with self._lock:
            self._counter.count_success(request_number, reply, timed_from)
            self._unreachable_since = None

    def count_failure(self, error: grpc.RpcError) -> None:
        with self._lock:
            self._counter.count_failure(error)

    def note_connection(self, is_connected: bool) -> None:
        """Follow an outage after a failure. If it lasts, the rest of a fixed number of requests count as failed."""
        now, requests = time.monotonic(), self.traffic.requests
        with self._lock:
            self._unreachable_since = None if is_connected else self._unreachable_since or now
            if requests and self._unreachable_since and now - self._unreachable_since > _GIVE_UP_OUTAGE_SECONDS:
                self._counter.count_failures(grpc.StatusCode.UNAVAILABLE, requests - self._sent)
                self._sent = requests

    def count_lag(self, seconds: float) -> None:
        self._counter.count_lag(seconds)

    def give_up_rate(self, rate: float) -> None:
        """Count the rest of an open loop's requests as never sent."""
        planned = self.traffic.requests or round(rate * (self.traffic.duration_seconds or 0))
        self._unsent = max(1, planned - self._sent)

    def result(self) -> Timings:
        end = self._counter.last_end
        if self.traffic.rate:  # An open loop lasts at least until the last request's turn is over.
            end = max(end, min(self._end, self.start + self._sent / self.traffic.rate))
        measured = self._counter.result()
        measured.sent, measured.unsent = self._sent, self._unsent
        measured.seconds = end - self.start
        measured.cpu_seconds = time.process_time() - self._cpu_at_start
        measured.memory_bytes = psutil.Process().memory_info().rss
        return measured
