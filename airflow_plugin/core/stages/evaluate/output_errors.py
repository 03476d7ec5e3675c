"""How far one output of the candidate lies from the reference's, summed over the samples as they stream past."""

import heapq
import math

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.evaluation import (
    ChannelError,
    ErrorAgainstVariation,
    OutputErrors,
    SampleCosine,
    SampleError,
)
from airflow_plugin.core.metrics.definitions import finite_or_none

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
_MAX_CHANNELS = 65_536
_FAINT_PROBABILITY_ERROR = 0.02
_MIN_VARIATION = 1e-8
"""As a share of the signal. Below it lies the rounding of float32."""
_INT8_STEPS = 255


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


class FiniteCheck:
    """Takes the place of `ErrorSums` for class numbers and lists of boxes, which only a task can compare."""

    worst_cosine = None

    def __init__(self) -> None:
        self._errors = ErrorSums(None).result(are_probabilities=False)

    def add(self, ids: Array, reference: Array, candidate: Array) -> None:
        self._errors.values += reference.size
        if candidate.dtype.kind == "f" or reference.dtype.kind == "f":
            self._errors.non_finite += int(np.count_nonzero(~np.isfinite(candidate)))
            self._errors.non_finite_references += int(np.count_nonzero(~np.isfinite(reference)))

    def result(self, are_probabilities: bool) -> OutputErrors:
        return self._errors


class ErrorSums:
    """Running sums for one output, from which `result` computes its figures. Errors are reference minus candidate."""

    def __init__(self, candidate_limits: tuple[float, float] | None) -> None:
        self._limits = candidate_limits
        self._samples = self._values = self._finite_pairs = self._zero_references = self._saturated = 0
        self._non_finite_references = self._non_finite_candidates = 0
        self._largest_signed_error = self._largest_relative_error = -math.inf
        self._largest_error = self._absolute_error = 0.0
        self._reference_squares = self._candidate_squares = self._error_squares = self._products = 0.0
        self._worst_samples: list[tuple[float, int, int | str]] = []
        """Each one's largest error, minus its row so that the earlier wins a tie, and its id."""
        self._noisiest_sample: tuple[float, int | str] = (0.0, 0)
        """Its sum of squared errors, and its id."""
        self._channels: ChannelSums | None = None
        self._first_samples: tuple[Array, Array] | None = None
        self._reference_varies = self._candidate_varies = False
        self._is_within_0_and_1 = True
        self.worst_cosine: SampleCosine | None = None

    def add(self, ids: Array, reference: Array, candidate: Array) -> None:
        self._watch_shape_and_variation(reference, candidate)
        if not reference.size:
            return
        # These are copies, which the steps below overwrite to save time.
        reference, candidate = (array.reshape(len(ids), -1).astype(np.float64) for array in (reference, candidate))
        left_out = self._zero_non_finite_pairs(reference, candidate)
        self._values += reference.size
        self._finite_pairs += reference.size - left_out
        self._reference_squares += np.vdot(reference, reference)
        self._candidate_squares += np.vdot(candidate, candidate)
        self._products += np.vdot(reference, candidate)
        self._keep_worst_cosine(ids, reference, candidate)
        self._is_within_0_and_1 = self._is_within_0_and_1 and reference.min() >= 0 and reference.max() <= 1.001
        if self._channels:
            self._channels.count_wins(reference, candidate)
        error = np.subtract(reference, candidate, out=candidate)
        error_size = np.abs(error)
        self._error_squares += np.vdot(error, error)
        self._keep_noisiest_sample(ids, _row_products(error, error))
        self._absolute_error += error_size.sum()
        if not left_out:
            self._largest_signed_error = max(self._largest_signed_error, error.max())
        self._keep_worst_samples(ids, error_size.max(axis=1))
        if self._channels:
            self._channels.add(reference, error, error_size)
        self._count_saturated(reference)
        self._add_relative_errors(np.abs(reference, out=reference), error_size, left_out)

    def _watch_shape_and_variation(self, reference: Array, candidate: Array) -> None:
        if self._first_samples is None:
            self._first_samples = reference[:1], candidate[:1]
            self._channels = ChannelSums(reference.shape[1:]) if reference.size else None
        first_reference, first_candidate = self._first_samples
        has_too_many_channels = self._channels is not None and self._channels.count > _MAX_CHANNELS
        if reference.shape[1:] != first_reference.shape[1:] or has_too_many_channels:
            self._channels = None
            self._reference_varies = self._candidate_varies = True
        self._reference_varies = self._reference_varies or bool((reference != first_reference).any())
        self._candidate_varies = self._candidate_varies or bool((candidate != first_candidate).any())

    def _zero_non_finite_pairs(self, reference: Array, candidate: Array) -> int:
        """Count the pairs that hold NaN or infinity, and set them to 0, so that they add nothing to any sum."""
        with np.errstate(invalid="ignore", over="ignore"):
            if math.isfinite(np.vdot(reference, candidate)):  # One pass shows that there are none.
                return 0
            bad_references, bad_candidates = ~np.isfinite(reference), ~np.isfinite(candidate)
            bad = bad_references | bad_candidates
            largest = (reference - candidate)[~bad].max(initial=-math.inf)  # The zeros must not count as the largest.
        self._largest_signed_error = max(self._largest_signed_error, largest)
        self._non_finite_references += int(bad_references.sum())
        self._non_finite_candidates += int(bad_candidates.sum())
        reference[bad] = candidate[bad] = 0
        return int(bad.sum())

    def _keep_worst_samples(self, ids: Array, largest_errors: Array) -> None:
        rows = np.argsort(-largest_errors, kind="stable")[:_WORST_LISTED].tolist()
        contenders = [(float(largest_errors[row]), -(self._samples + row), ids[row].item()) for row in rows]
        self._worst_samples = heapq.nlargest(_WORST_LISTED, self._worst_samples + contenders)
        self._largest_error = max(self._largest_error, largest_errors.max())
        self._samples += len(ids)

    def _keep_noisiest_sample(self, ids: Array, squared_errors: Array) -> None:
        row = squared_errors.argmax()
        if squared_errors[row] > self._noisiest_sample[0]:
            self._noisiest_sample = float(squared_errors[row]), ids[row].item()

    def _keep_worst_cosine(self, ids: Array, reference: Array, candidate: Array) -> None:
        if reference.shape[1] < 2:  # The cosine of two numbers is only their signs.
            return
        reference_norms, candidate_norms = (np.sqrt(_row_products(side, side)) for side in (reference, candidate))
        with np.errstate(all="ignore"):
            cosines = _row_products(reference, candidate) / (reference_norms * candidate_norms)
        cosines = np.where(np.isfinite(cosines), cosines.clip(-1, 1), reference_norms == candidate_norms)
        row = cosines.argmin()
        if self.worst_cosine is None or cosines[row] < self.worst_cosine.cosine:
            self.worst_cosine = SampleCosine(id=ids[row].item(), cosine=cosines[row])

    def _count_saturated(self, reference: Array) -> None:
        if self._limits:
            low, high = self._limits
            # A softmax's 1.0 lies one step above its highest value, and is no fault.
            step = (high - low) / _INT8_STEPS
            slack = 1.01 * step
            self._saturated += int(np.count_nonzero((reference < low - slack) | (reference > high + slack)))

    def _add_relative_errors(self, reference_size: Array, error_size: Array, left_out: int) -> None:
        if reference_size.min() == 0:
            is_zero = reference_size == 0
            self._zero_references += int(np.count_nonzero(is_zero)) - left_out
            error_size, reference_size = error_size[~is_zero], reference_size[~is_zero]
        with np.errstate(over="ignore"):
            largest = np.divide(error_size, reference_size, out=reference_size).max(initial=-math.inf)
        self._largest_relative_error = max(self._largest_relative_error, largest)

    def result(self, are_probabilities: bool) -> OutputErrors:
        pairs = max(1, self._finite_pairs)
        channels = self._channels if self._channels and self._channels.count > 1 else None
        is_constant = self._reference_varies and not self._candidate_varies
        # A class that never wins has a probability below one step, and that is no collapse.
        collapsed = self._channels.collapsed() if self._channels and not are_probabilities else []

        def figure(value: float) -> float | None:
            return finite_or_none(value) if self._finite_pairs else None

        return OutputErrors(
            max_error=figure(self._largest_signed_error),
            max_absolute_error=figure(self._largest_error),
            max_percentage_error=figure(100 * self._largest_relative_error if self._largest_error else 0.0),
            mean_absolute_error=figure(self._absolute_error / pairs),
            rmse=figure(math.sqrt(self._error_squares / pairs)),
            cosine=figure(self._cosine()),
            sqnr_db=figure(sqnr_db(self._reference_squares, self._error_squares)),
            values=self._values,
            zero_references=self._zero_references,
            non_finite=self._non_finite_candidates,
            non_finite_references=self._non_finite_references,
            saturated=self._saturated / pairs if self._limits else None,
            constant=is_constant,
            channels=self._channels.count if self._channels else 0,
            collapsed_channels=collapsed,
            collapse_is_faint=self._is_faint(is_constant, collapsed),
            against_variation=self._against_variation(),
            vanished_channels=channels.vanished() if channels else [],
            worst_channels=channels.worst() if channels else [],
            worst_samples=[
                SampleError(id=name, max_absolute_error=error) for error, _, name in self._worst_samples if error
            ],
        )

    def _against_variation(self) -> ErrorAgainstVariation | None:
        variation = float(self._channels.variation().sum()) if self._channels else 0
        if not (variation > _MIN_VARIATION * self._reference_squares and 0 < self._error_squares < math.inf):
            return None
        squared_error, sample_id = self._noisiest_sample
        return ErrorAgainstVariation(
            overall=math.sqrt(self._error_squares / variation),
            worst_sample=math.sqrt(squared_error * self._samples / variation),
            worst_sample_id=sample_id,
        )

    def _is_faint(self, is_constant: bool, collapsed: list[int]) -> bool:
        """Tell whether what collapsed could be probabilities, and the error in them is too small to matter as such."""
        if is_constant:
            return bool(self._is_within_0_and_1 and self._largest_error < _FAINT_PROBABILITY_ERROR)
        if self._channels and collapsed:
            return bool(
                self._is_within_0_and_1 and self._channels.largest_error_in(collapsed) < _FAINT_PROBABILITY_ERROR
            )
        return False

    def _cosine(self) -> float:
        norms = math.sqrt(self._reference_squares) * math.sqrt(self._candidate_squares)
        if not norms:
            return 1.0 if self._error_squares == 0 else 0.0
        return max(-1.0, min(1.0, self._products / norms))


def _row_products(first: Array, second: Array) -> Array:
    """Return the dot product of each pair of rows. `np.vecdot` is newer than the NumPy that TensorFlow 2.16 takes."""
    return np.asarray((first[:, np.newaxis, :] @ second[:, :, np.newaxis])[:, 0, 0])
