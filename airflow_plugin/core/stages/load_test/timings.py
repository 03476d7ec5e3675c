"""What came of one window of traffic, in a form that can be added up over processes and windows."""

import math
from collections import Counter
from collections.abc import Sequence

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.load_test import Distribution

_BUCKETS_PER_FACTOR_OF_E = 500
"""Buckets are even on a logarithmic scale. Each is 0.2% wide, so a percentile is within 0.1% of the exact one."""


class Histogram(Value):
    buckets: dict[int, int] = {}
    total: float = 0.0
    lowest: float | None = None
    highest: float | None = None

    @property
    def count(self) -> int:
        return sum(self.buckets.values())

    def extend(self, values: list[float]) -> None:
        if values:
            buckets = Counter(math.floor(math.log(max(value, 1e-6)) * _BUCKETS_PER_FACTOR_OF_E) for value in values)
            self.merge(Histogram(buckets=buckets, total=sum(values), lowest=min(values), highest=max(values)))

    def merge(self, other: "Histogram") -> None:
        if other.lowest is None or other.highest is None:
            return
        for bucket, count in other.buckets.items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + count
        self.total += other.total
        self.lowest = other.lowest if self.lowest is None else min(self.lowest, other.lowest)
        self.highest = other.highest if self.highest is None else max(self.highest, other.highest)

    def percentile(self, percent: float) -> float | None:
        """Return the nearest rank: the smallest value that at least this share of the values does not exceed."""
        if self.lowest is None or self.highest is None:
            return None
        rank, passed = math.ceil(round(percent / 100 * self.count, 6)), 0
        for bucket in sorted(self.buckets):
            passed += self.buckets[bucket]
            if passed >= rank:
                break
        middle_of_bucket = math.exp((bucket + 0.5) / _BUCKETS_PER_FACTOR_OF_E)
        return min(self.highest, max(self.lowest, middle_of_bucket))

    def distribution(self) -> Distribution:
        return Distribution(
            mean=self.total / self.count if self.buckets else None,
            min=self.lowest,
            p50=self.percentile(50),
            p90=self.percentile(90),
            p95=self.percentile(95),
            p99=self.percentile(99),
            max=self.highest,
        )


class IntervalCounts(Value):
    """The requests that ended within one interval of the time series."""

    completed: int = 0
    failed: int = 0
    total_ms: float = 0.0
    highest_ms: float = 0.0

    def add(self, other: "IntervalCounts") -> None:
        self.completed += other.completed
        self.failed += other.failed
        self.total_ms += other.total_ms
        self.highest_ms = max(self.highest_ms, other.highest_ms)


class Timings(Value):
    latency_ms: Histogram = Histogram()
    """The latencies of the requests that succeeded."""
    lag_ms: Histogram = Histogram()
    """How late an open loop's requests were sent."""
    sent: int = 0
    unsent: int = 0
    """Requests of an open loop that the client gave up on, having fallen too far behind."""
    errors: dict[str, int] = {}
    first_error: str | None = None
    answers_checked: int = 0
    wrong_answers: int = 0
    first_wrong_answer: str | None = None
    series: dict[int, IntervalCounts] = {}
    """By the interval's number."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    server_cpu_seconds: float | None = None
    server_memory_bytes: int | None = None
    other_cpu_share: float | None = None
    """These three are known only for a server that Quantgate started."""

    def count_errors(self, code: str, count: int) -> None:
        self.errors[code] = self.errors.get(code, 0) + count

    def add_to_series(self, interval: int, counts: IntervalCounts) -> None:
        self.series.setdefault(interval, IntervalCounts()).add(counts)

    @staticmethod
    def of_processes(parts: Sequence["Timings"]) -> "Timings":
        """Combine the measurements of clients that ran at the same time."""
        whole = Timings(
            seconds=max(part.seconds for part in parts), memory_bytes=sum(part.memory_bytes for part in parts)
        )
        for part in parts:
            whole._add_counts(part, first_interval=0)
        return whole

    @staticmethod
    def of_windows(parts: Sequence["Timings"]) -> "Timings":
        """Combine the measurements of windows that followed one another."""
        whole = Timings(
            seconds=sum(part.seconds for part in parts), memory_bytes=max(part.memory_bytes for part in parts)
        )
        for part in parts:
            whole._add_counts(part, first_interval=max(whole.series, default=-1) + 1)
        server_seconds = [part.server_cpu_seconds for part in parts if part.server_cpu_seconds is not None]
        if len(server_seconds) == len(parts):
            whole.server_cpu_seconds = sum(server_seconds)
            whole.other_cpu_share = sum(part.other_cpu_share or 0 for part in parts) / len(parts)
        whole.server_memory_bytes = parts[-1].server_memory_bytes
        return whole

    def _add_counts(self, part: "Timings", first_interval: int) -> None:
        self.latency_ms.merge(part.latency_ms)
        self.lag_ms.merge(part.lag_ms)
        self.sent += part.sent
        self.unsent += part.unsent
        self.answers_checked += part.answers_checked
        self.wrong_answers += part.wrong_answers
        self.cpu_seconds += part.cpu_seconds
        self.first_error = self.first_error or part.first_error
        self.first_wrong_answer = self.first_wrong_answer or part.first_wrong_answer
        for code, count in part.errors.items():
            self.count_errors(code, count)
        for interval, counts in part.series.items():
            self.add_to_series(first_interval + interval, counts)
