"""One output's errors channel by channel, since a pooled figure hides the loss of a small channel."""

import math

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.evaluation import ChannelError

MAX_SQNR_DB = 200.0
"""Stands for no noise at all, since JSON has no infinity."""
_WORST_LISTED = 5
_MIN_VALUES_TO_JUDGE_A_CHANNEL = 8
_COLLAPSED_BELOW_DB = 6
_COLLAPSED_NOISE_OVER_VARIATION = 0.5
_MIN_TELLING_VARIATION = 1e-4
"""As a share of a channel's signal. One that varies less, by under 1% of its size, may just as well be constant."""
_MAX_CLASSES_IN_A_MAP = 256
_MIN_PIXELS_OF_A_CLASS = 100
_VANISHED_BELOW_SHARE = 0.2


def sqnr_db(signal: float, noise: float) -> float:
    """Return the signal to quantisation noise ratio, from the sums of squares of the reference and of the error."""
    if noise == 0:
        return MAX_SQNR_DB
    if signal == 0:
        return -MAX_SQNR_DB
    return max(-MAX_SQNR_DB, min(MAX_SQNR_DB, 10 * (math.log10(signal) - math.log10(noise))))


class ChannelSums:
    """Sums for each channel: the shorter of a sample's first and last axes, as in NHWC, NCHW and detectors."""

    def __init__(self, sample_shape: tuple[int, ...]) -> None:
        sizes = [size for size in sample_shape if size != 1] or [1]
        is_square_feature_map = len(sizes) == 3 and sizes[0] == sizes[1]
        self._channels_first = sizes[0] < sizes[-1] and not is_square_feature_map
        self.count = sizes[0] if self._channels_first else sizes[-1]
        self._may_hold_classes = len(sizes) == 3 and self.count <= _MAX_CLASSES_IN_A_MAP
        self._values_per_channel = 0
        self._total, self._signal, self._noise, self._largest_error = np.zeros((4, self.count))
        self._reference_wins, self._candidate_wins = np.zeros((2, self.count), int)

    def _by_channel(self, array: Array) -> Array:
        return array.reshape((len(array), self.count, -1) if self._channels_first else (-1, self.count, 1))

    def count_wins(self, reference: Array, candidate: Array) -> None:
        """Count the pixels in which each channel is the highest, if the output could be a segmenter's."""
        if self._may_hold_classes:
            for wins, values in ((self._reference_wins, reference), (self._candidate_wins, candidate)):
                wins += np.bincount(self._by_channel(values).argmax(axis=1).ravel(), minlength=self.count)

    def add(self, reference: Array, error: Array, error_size: Array) -> None:
        reference, error, error_size = map(self._by_channel, (reference, error, error_size))
        self._values_per_channel += reference.size // self.count
        self._total += np.einsum("ncp->c", reference)
        self._signal += np.einsum("ncp,ncp->c", reference, reference)
        self._noise += np.einsum("ncp,ncp->c", error, error)
        np.maximum(self._largest_error, error_size.max(axis=(0, 2)), out=self._largest_error)

    def _ratios_db(self) -> Array:
        return np.array(list(map(sqnr_db, self._signal, self._noise)))

    def worst(self) -> list[ChannelError]:
        ratios = self._ratios_db()
        return [
            ChannelError(channel=channel, sqnr_db=ratios[channel], max_absolute_error=self._largest_error[channel])
            for channel in np.argsort(ratios, kind="stable")[:_WORST_LISTED].tolist()
            if self._noise[channel]
        ]

    def variation(self) -> Array:
        """Return each channel's sum of squares around its mean, or zeros if there are too few values to tell."""
        if self._values_per_channel < _MIN_VALUES_TO_JUDGE_A_CHANNEL:
            return np.zeros(self.count)
        variation: Array = self._signal - self._total**2 / self._values_per_channel
        return variation

    def collapsed(self) -> list[int]:
        """Return the channels whose error is about as large as what varies in them."""
        variation = self.variation()
        is_noisy = self._ratios_db() < _COLLAPSED_BELOW_DB
        noise_hides_variation = (variation > 0) & (self._noise > _COLLAPSED_NOISE_OVER_VARIATION * variation)
        # A large mean keeps the SQNR high, even where the candidate does no better than to give that mean every time.
        is_no_better_than_the_mean = (variation > _MIN_TELLING_VARIATION * self._signal) & (self._noise >= variation)
        return np.flatnonzero((is_noisy & noise_hides_variation) | is_no_better_than_the_mean).tolist()

    def vanished(self) -> list[int]:
        was_present = self._reference_wins >= _MIN_PIXELS_OF_A_CLASS
        is_all_but_gone = self._candidate_wins < _VANISHED_BELOW_SHARE * self._reference_wins
        return np.flatnonzero(was_present & is_all_but_gone).tolist()

    def largest_error_in(self, channels: list[int]) -> float:
        return float(self._largest_error[channels].max())
