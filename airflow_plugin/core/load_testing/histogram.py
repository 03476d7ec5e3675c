"""Latencies in constant memory."""

import math
from collections.abc import Iterable

from airflow_plugin.core.documents.base import Json, Value

_BUCKETS_PER_E = 500
"""A bucket is 0.2% wide, so a percentile is within 0.1% of the exact one."""


class Histogram(Value):
    buckets: dict[int, int] = {}  # noqa: RUF012
    total: float = 0.0
    lowest: float | None = None
    highest: float | None = None

    @property
    def count(self) -> int:
        return sum(self.buckets.values())

    def extend(self, values: list[float]) -> None:
        if values:
            buckets = self.buckets
            for value in values:
                bucket = math.floor(math.log(max(value, 1e-6)) * _BUCKETS_PER_E)
                buckets[bucket] = buckets.get(bucket, 0) + 1
            self._include(sum(values), min(values), max(values))

    def _include(self, total: float, lowest: float, highest: float) -> None:
        self.total += total
        self.lowest = lowest if self.lowest is None else min(self.lowest, lowest)
        self.highest = highest if self.highest is None else max(self.highest, highest)

    @classmethod
    def merged(cls, parts: Iterable["Histogram"]) -> "Histogram":
        whole = cls()
        for part in parts:
            for bucket, count in part.buckets.items():
                whole.buckets[bucket] = whole.buckets.get(bucket, 0) + count
            if part.lowest is not None and part.highest is not None:
                whole._include(part.total, part.lowest, part.highest)
        return whole

    def percentile(self, percent: float) -> float | None:
        """By nearest rank: the smallest value that at least this share of the values does not exceed."""
        if self.lowest is None or self.highest is None:
            return None
        rank = math.ceil(round(percent / 100 * self.count, 6))
        for bucket in sorted(self.buckets):
            if (rank := rank - self.buckets[bucket]) <= 0:
                break
        return min(self.highest, max(self.lowest, math.exp((bucket + 0.5) / _BUCKETS_PER_E)))

    def summary(self) -> Json:
        percentiles = {f"p{percent}": self.percentile(percent) for percent in (50, 90, 95, 99)}
        return {
            "mean": self.total / self.count if self.buckets else None,
            "min": self.lowest,
            **percentiles,
            "max": self.highest,
        }
