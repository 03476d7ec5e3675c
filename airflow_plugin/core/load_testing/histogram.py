"""Percentiles of any number of latencies, in constant memory."""

import math
from collections import Counter

from airflow_plugin.core.documents.base import Value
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
