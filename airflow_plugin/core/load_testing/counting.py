"""Counting requests as they end. It runs for every request, so values are buffered, and added up in bulk."""

import time

import grpc

from airflow_plugin.core.load_testing.answers import AnswerChecker
from airflow_plugin.core.load_testing.measurement import IntervalCounts, Timings
from airflow_plugin.core.serving.client import describe_failure, status_of

_BUFFERED_VALUES = 512


class RequestCounter:
    def __init__(self, start: float, interval_seconds: float, checker: AnswerChecker | None) -> None:
        self._start, self._interval_seconds, self._checker = start, interval_seconds, checker
        self._measured = Timings()
        self._latencies_ms: list[float] = []
        self._lags_ms: list[float] = []
        self._interval = 0
        """The interval of the time series that the buffered latencies belong to."""
        self.last_end = start

    def count_success(self, request_number: int, reply: bytes, timed_from: float) -> None:
        self._mark_end()
        self._latencies_ms.append((self.last_end - timed_from) * 1000)
        fault = self._checker.fault_in(request_number, reply) if self._checker else None
        if fault:
            self._measured.wrong_answers += 1
            self._measured.first_wrong_answer = self._measured.first_wrong_answer or fault

    def count_failure(self, error: grpc.RpcError) -> None:
        self._mark_end()
        self.count_failures(status_of(error), 1)
        self._measured.first_error = self._measured.first_error or describe_failure(error)[:300]

    def count_failures(self, code: grpc.StatusCode, count: int) -> None:
        self._measured.count_errors(code.name, count)
        self._measured.add_to_series(self._interval, IntervalCounts(failed=count))

    def count_lag(self, seconds: float) -> None:
        self._lags_ms.append(seconds * 1000)

    def result(self) -> Timings:
        self._empty_buffers()
        self._measured.answers_checked = self._measured.latency_ms.count if self._checker else 0
        return self._measured

    def _mark_end(self) -> None:
        self.last_end = time.monotonic()
        interval = int((self.last_end - self._start) / self._interval_seconds)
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
