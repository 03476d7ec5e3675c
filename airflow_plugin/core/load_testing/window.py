"""A stretch of traffic: what to send, and what came of it."""

from collections import Counter
from collections.abc import Sequence

from airflow_plugin.core.artifacts.shards import share
from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.load_testing.histogram import Histogram


class Traffic(Value):
    concurrency: int | None = None
    asynchronous: bool = False
    rate: float | None = None
    poisson: bool = False
    requests: int | None = None
    duration_seconds: float | None = None
    timeout_seconds: float
    seed: int = 0
    interval_seconds: float = 0.25
    """Of the time series."""

    def share(self, index: int, count: int) -> "Traffic":
        """One process's part. Each gets requests in proportion to its pace, so that none goes on alone."""
        requests = self.requests
        if self.rate:
            own = requests and len(range(index, requests, count))
            return self.model_copy(update={"rate": self.rate / count, "requests": own})
        total = self.concurrency or 1
        clients = share(total, index, count)
        own = requests and requests * clients.stop // total - requests * clients.start // total
        return self.model_copy(update={"concurrency": len(clients), "requests": own})


class Measurement(Value):
    latency_ms: Histogram = Histogram()
    """Of the successes."""
    lag_ms: Histogram = Histogram()
    """How late an open loop's requests were sent."""
    sent: int = 0
    unsent: int = 0
    errors: dict[str, int] = {}  # noqa: RUF012
    first_error: str | None = None
    checked: int = 0
    wrong: int = 0
    first_wrong: str | None = None
    series: dict[int, tuple[int, int, float, float]] = {}  # noqa: RUF012
    """For each interval: successes, failures, and the successes' total and highest latency."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    memory_bytes: int = 0

    def add_to_series(self, slot: int, entry: tuple[int, int, float, float]) -> None:
        old = self.series.get(slot, (0, 0, 0.0, 0.0))
        self.series[slot] = (old[0] + entry[0], old[1] + entry[1], old[2] + entry[2], max(old[3], entry[3]))

    @classmethod
    def combined(cls, parts: Sequence["Measurement"], *, at_once: bool) -> "Measurement":
        """Of clients that ran at once, or of windows that followed one another."""
        sums = {
            name: sum(getattr(part, name) for part in parts)
            for name in ("sent", "unsent", "checked", "wrong", "cpu_seconds")
        }
        seconds, memory = [part.seconds for part in parts], [part.memory_bytes for part in parts]
        whole = cls(
            latency_ms=Histogram.merged(part.latency_ms for part in parts),
            lag_ms=Histogram.merged(part.lag_ms for part in parts),
            errors=dict(sum((Counter(part.errors) for part in parts), Counter())),
            first_error=next((part.first_error for part in parts if part.first_error), None),
            first_wrong=next((part.first_wrong for part in parts if part.first_wrong), None),
            seconds=max(seconds) if at_once else sum(seconds),
            memory_bytes=sum(memory) if at_once else max(memory),
            **sums,
        )
        for part in parts:
            start = 0 if at_once else max(whole.series, default=-1) + 1
            for slot, entry in part.series.items():
                whole.add_to_series(start + slot, entry)
        return whole
