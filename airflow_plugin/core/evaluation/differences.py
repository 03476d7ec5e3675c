"""How far one output of the candidate lies from the reference's, accumulated over the samples."""

import heapq
import math

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.base import Value

MAX_SQNR_DB = 200.0
"""Stands for no noise at all, since JSON has no infinity."""
_MOST_CHANNELS = 65_536
_LISTED = 5


class ChannelError(Value):
    channel: int
    sqnr_db: float
    max_absolute_error: float


class SampleError(Value):
    id: int | str
    max_absolute_error: float


class OutputErrors(Value):
    """Errors are reference minus candidate. A figure is None where no finite pair of values gives it."""

    max_error: float | None
    max_absolute_error: float | None
    max_percentage_error: float | None
    mean_absolute_error: float | None
    rmse: float | None
    cosine: float | None
    sqnr_db: float | None
    values: int
    zero_references: int
    non_finite: int
    """NaN and infinite values of the candidate."""
    non_finite_references: int
    saturated: float | None
    """The share of values that the reference has beyond the candidate's range."""
    constant: bool
    """The candidate gives every sample the same values, and the reference does not."""
    channels: int
    collapsed_channels: list[int]
    worst_channels: list[ChannelError]
    worst_samples: list[SampleError]


def sqnr_db(signal: float, noise: float) -> float:
    if noise == 0 or signal == 0:
        return MAX_SQNR_DB if noise == 0 else -MAX_SQNR_DB
    return max(-MAX_SQNR_DB, min(MAX_SQNR_DB, 10 * (math.log10(signal) - math.log10(noise))))


class _Channels:
    """Sums for each channel: the shorter of a sample's first and last axes, as in NHWC, NCHW and detectors."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        sizes = [size for size in shape if size != 1] or [1]
        self._first = sizes[0] < sizes[-1] and len(sizes) > 1 and not (len(sizes) == 3 and sizes[0] == sizes[1])
        self.count = sizes[0] if self._first else sizes[-1]
        self.rows = 0
        self.total, self.signal, self.noise, self.peak = np.zeros((4, self.count))

    def add(self, reference: Array, error: Array, magnitude: Array) -> None:
        shape = (len(reference), self.count, -1) if self._first else (-1, self.count, 1)
        reference, error, magnitude = (array.reshape(shape) for array in (reference, error, magnitude))
        self.rows += reference.size // self.count
        self.total += np.einsum("ncp->c", reference)
        self.signal += np.einsum("ncp,ncp->c", reference, reference)
        self.noise += np.einsum("ncp,ncp->c", error, error)
        np.maximum(self.peak, magnitude.max(axis=(0, 2)), out=self.peak)


class Differences:
    def __init__(self, limits: tuple[float, float] | None) -> None:
        self._limits = limits
        self._values = self._pairs = self._zeros = self._saturated = 0
        self._non_finite = [0, 0]
        self._largest, self._peak, self._ratio = -math.inf, 0.0, -math.inf
        self._absolute = self._noise = self._signal = self._product = self._power = 0.0
        self._worst: list[tuple[float, int, int | str]] = []
        self._rows = 0
        self._channels: _Channels | None = None
        self._first: list[Array] = []
        self._varies = [False, False]

    def add(self, ids: Array, reference: Array, candidate: Array) -> None:
        if not self._first:
            self._first = [reference[:1], candidate[:1]]
            self._channels = _Channels(reference.shape[1:]) if min(reference.shape[1:], default=1) > 0 else None
        if reference.shape[1:] != self._first[0].shape[1:] or (
            self._channels and self._channels.count > _MOST_CHANNELS
        ):
            self._channels, self._varies = None, [True, True]
        for side, array in enumerate((reference, candidate)):
            self._varies[side] = self._varies[side] or bool((array != self._first[side]).any())
        if not reference.size:
            return
        ours, theirs = (array.reshape(len(ids), -1).astype(np.float64) for array in (reference, candidate))
        self._values += ours.size
        skipped = 0
        with np.errstate(invalid="ignore", over="ignore"):
            if not math.isfinite(np.vdot(ours, theirs)):
                bad = [~np.isfinite(array) for array in (ours, theirs)]
                self._non_finite = [count + int(mask.sum()) for count, mask in zip(self._non_finite, bad, strict=True)]
                either = bad[0] | bad[1]
                skipped = int(either.sum())
                self._largest = max(self._largest, (ours - theirs)[~either].max(initial=-math.inf))
                ours[either] = theirs[either] = 0
        self._pairs += ours.size - skipped
        self._add_finite(ids, ours, theirs, skipped)

    def _add_finite(self, ids: Array, ours: Array, theirs: Array, skipped: int) -> None:
        self._signal += np.vdot(ours, ours)
        self._product += np.vdot(ours, theirs)
        self._power += np.vdot(theirs, theirs)
        error = np.subtract(ours, theirs, out=theirs)
        self._noise += np.vdot(error, error)
        if not skipped:
            self._largest = max(self._largest, error.max())
        magnitude = np.abs(error)
        self._absolute += magnitude.sum()
        peaks = magnitude.max(axis=1)
        self._peak = max(self._peak, peaks.max())
        rows = np.argsort(-peaks, kind="stable")[:_LISTED].tolist()
        found = [(float(peaks[row]), -(self._rows + row), ids[row].item()) for row in rows]
        self._worst, self._rows = heapq.nlargest(_LISTED, self._worst + found), self._rows + len(ids)
        if self._channels:
            self._channels.add(ours, error, magnitude)
        if self._limits:
            low, high = self._limits
            step = (high - low) / 255  # A softmax's 1.0 lies one step above its highest value, and is no fault.
            self._saturated += int(np.count_nonzero((ours < low - 1.01 * step) | (ours > high + 1.01 * step)))
        sizes = np.abs(ours, out=ours)
        if sizes.min() == 0:
            zeros = sizes == 0
            self._zeros += int(np.count_nonzero(zeros)) - skipped
            magnitude, sizes = magnitude[~zeros], sizes[~zeros]
        with np.errstate(over="ignore"):
            self._ratio = max(self._ratio, np.divide(magnitude, sizes, out=sizes).max(initial=-math.inf))

    def result(self, probabilities: bool = False) -> OutputErrors:
        pairs = self._pairs
        norms = math.sqrt(self._signal) * math.sqrt(self._power)
        figures: dict[str, float | None] = {
            "max_error": self._largest,
            "max_absolute_error": self._peak,
            "max_percentage_error": 100 * self._ratio if self._ratio >= 0 else None if self._peak else 0.0,
            "mean_absolute_error": self._absolute / max(1, pairs),
            "rmse": math.sqrt(self._noise / max(1, pairs)),
            "cosine": max(-1.0, min(1.0, self._product / norms)) if norms else float(self._noise == 0),
            "sqnr_db": sqnr_db(self._signal, self._noise),
        }
        worst, collapsed = self._judge_channels()
        return OutputErrors(
            **{
                name: value if pairs and value is not None and math.isfinite(value) else None
                for name, value in figures.items()
            },
            values=self._values,
            zero_references=self._zeros,
            non_finite=self._non_finite[1],
            non_finite_references=self._non_finite[0],
            saturated=self._saturated / max(1, pairs) if self._limits else None,
            constant=self._varies == [True, False],
            channels=self._channels.count if self._channels else 0,
            # A class that never wins has a probability below one step, and that is no collapse.
            collapsed_channels=[] if probabilities else collapsed,
            worst_channels=worst,
            worst_samples=[SampleError(id=name, max_absolute_error=peak) for peak, _, name in self._worst if peak],
        )

    def _judge_channels(self) -> tuple[list[ChannelError], list[int]]:
        if not (channels := self._channels) or channels.count < 2:
            return [], []
        ratios = np.array([sqnr_db(*pair) for pair in zip(channels.signal, channels.noise, strict=True)])
        variation = channels.signal - channels.total**2 / max(1, channels.rows)
        lost = (ratios < 6) & (variation > 0) & (channels.noise > 0.5 * variation) & (channels.rows >= 8)
        worst = [
            ChannelError(channel=number, sqnr_db=ratios[number], max_absolute_error=channels.peak[number])
            for number in np.argsort(ratios, kind="stable")[:_LISTED].tolist()
            if channels.noise[number]
        ]
        return worst, np.flatnonzero(lost).tolist()
