"""What streams past: ranges, outliers and class counts."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.documents.base import Value

OUTLIER_FACTOR = 8
"""A sample is an outlier if its largest magnitude is this many times that of nine samples in ten."""


class Outlier(Value):
    id: int | str
    peak: float


class ValueRange(Value):
    min: float | None = None
    max: float | None = None
    non_finite: int = 0
    typical_peak: float | None = None
    outlier_count: int = 0
    outliers: list[Outlier] = []  # noqa: RUF012

    def widen(self, array: Array) -> None:
        if not array.size or array.dtype.kind == "c":
            return
        low, high = float(array.min()), float(array.max())
        if not np.isfinite([low, high]).all():
            finite = array[np.isfinite(array)]
            self.non_finite += array.size - finite.size
            self.widen(finite)
        else:
            self.include(low, high)

    def include(self, low: float, high: float) -> None:
        self.min = low if self.min is None else min(self.min, low)
        self.max = high if self.max is None else max(self.max, high)


@dataclass
class Survey:
    find_outliers: bool = False
    count: int = 0
    ranges: dict[str, ValueRange] = field(default_factory=dict)
    labels: Counter[int] = field(default_factory=Counter)
    _peaks: dict[str, list[Array]] = field(default_factory=dict)
    _ids: list[Array] = field(default_factory=list)

    def watch(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            self.add(block)
            yield block
        for name, peaks in self._peaks.items():
            self._mark_outliers(self.ranges[name], np.concatenate(peaks))

    def add(self, block: Block) -> None:
        self.count += len(block)
        if block.labels is not None:
            self.labels.update(block.labels.tolist())
        for name, array in block.arrays.items():
            self.ranges.setdefault(name, ValueRange()).widen(array)
            if self.find_outliers and array.dtype.kind == "f":
                peaks = np.abs(array.reshape(len(array), -1)).max(axis=1, initial=0)
                self._peaks.setdefault(name, []).append(np.nan_to_num(peaks.astype(np.float64), posinf=0))
        if self.find_outliers:
            self._ids.append(block.ids)

    def _mark_outliers(self, found: ValueRange, peaks: Array) -> None:
        found.typical_peak = float(np.quantile(peaks, 0.9, method="lower"))
        rows = np.flatnonzero(peaks > OUTLIER_FACTOR * found.typical_peak) if found.typical_peak else peaks[:0]
        found.outlier_count = len(rows)
        ids = np.concatenate(self._ids)
        worst = sorted(rows.tolist(), key=lambda row: -peaks[row])[:10]
        found.outliers = [Outlier(id=ids[row].item(), peak=peaks[row]) for row in worst]
