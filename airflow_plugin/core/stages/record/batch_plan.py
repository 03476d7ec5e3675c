"""Choosing a batch size, and checking on a few samples that it gives the outputs of one sample at a time.

Throughout, `unbatched` is the way to run one sample at a time, which pads it if the model has a fixed batch.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from airflow_plugin.core.backends.feeding import Batching
from airflow_plugin.core.backends.runtime import ModelError, Runtime
from airflow_plugin.core.data.blocks import Array, Arrays, row_count, slice_arrays
from airflow_plugin.core.data.saving import range_of
from airflow_plugin.core.data.text.tokens import MASK

FLOAT_TOLERANCE = 1e-5
"""How far a batch's float outputs may lie from single rows', as a share of the output's largest value."""
_WORTH_TUNING_SECONDS = 2.0
"""A recording that is shorter than this runs one sample at a time, with no search for a faster batch size."""
_MAX_BYTES_PER_CALL = 8 << 20
_MAX_SECONDS_PER_CALL, _MAX_SHARE_OF_THE_WORK_PER_CALL = 0.02, 0.002
"""Trying a size takes a few calls, so it is tried only if one call is within either of these."""
_SIZES_TO_TRY = (4, 16, 64)
_DOES_NOT_RUN = "the model does not run at it"
_MIN_GAIN = 0.03
"""A larger batch must be this much faster to be chosen, since so few calls are timed."""
_SECONDS_PER_CALL_AND_WORKER = 2e-3
"""Workers wait for the interpreter lock between calls, so the more there are, the longer a call must be.

Timing a few calls does not show that. In a virtual machine, a core that waits can take a millisecond to come back.
"""
_MAX_LOSS_FOR_A_LONGER_CALL = 0.25
_MAX_TIMED_CALLS, _TIMING_SECONDS = 12, 0.02


@dataclass(frozen=True)
class BatchPlan:
    batching: Batching
    reason: str
    seconds_per_sample: float
    changes_answers: bool = False
    """Whether a sample's outputs depend on its batch, so that all batches must be made from the first sample on."""


def plan_batches(
    runtime: Runtime,
    unbatched: Batching,
    first_samples: Arrays,
    stated_size: int | None,
    sample_count: int | None,
    workers: int,
    note: Callable[[str], None],
) -> BatchPlan:
    """Return the batch size to record at. A model that turns out to keep state is marked as stateful on the way.

    A size that the user stated is that of production, and is kept wherever the model runs at it.
    """
    first_sample = slice_arrays(first_samples, slice(1))
    _mark_if_stateful(runtime, unbatched, first_samples, note)
    seconds_per_sample = _time_call(runtime, unbatched, first_sample)
    reason = _why_unbatchable(runtime, unbatched)
    if stated_size and not reason:
        stated = replace(unbatched.of_size(stated_size), fills_the_last=unbatched.rows > 1 or stated_size == 1)
        fault = _why_size_is_unusable(runtime, unbatched, stated, first_samples, exact=True)
        if fault != _DOES_NOT_RUN:
            changes_answers = stated_size > 1 and (bool(fault) or runtime.takes_ranges_from_the_batch)
            return BatchPlan(stated, "batch size as set", seconds_per_sample, changes_answers)
        note(f"batch size {stated_size} is not used, since {fault}; falling back to its own batch of {unbatched.rows}")
    elif stated_size and stated_size > 1:
        note(f"batch size {stated_size} is not used: {reason}")
    if reason := reason or _why_no_size_is_safe(runtime, unbatched):
        return BatchPlan(unbatched, reason, seconds_per_sample)
    size, how_chosen = _choose_size(runtime, unbatched, first_sample, seconds_per_sample, sample_count, workers)
    if fault := _why_size_is_unusable(
        runtime, unbatched, unbatched.of_size(size), first_samples, runtime.exact_batches
    ):
        rejection = f"batch size {size} is not used, since {fault}"
        if size == unbatched.rows:  # A size that was merely tried is not worth a note.
            note(f"{rejection}; each call gets copies of one sample")
        return BatchPlan(unbatched, rejection, seconds_per_sample)
    return BatchPlan(unbatched.of_size(size), how_chosen, seconds_per_sample)


def is_the_same_in_any_place(runtime: Runtime, batching: Batching, first_samples: Arrays) -> bool:
    """Tell whether a sample gives the very same bits each time, whichever samples come before it or share its batch."""
    rows = np.arange(max(2, batching.samples)) % row_count(first_samples)

    def outputs_of(order: Array) -> list[Arrays]:
        groups = batching.run(runtime, slice_arrays(first_samples, order))
        return [slice_arrays(group, slice(row, row + 1)) for group in groups for row in range(row_count(group))]

    return _same_outputs(outputs_of(rows), outputs_of(rows[::-1])[::-1], exact=True)


def _why_unbatchable(runtime: Runtime, unbatched: Batching) -> str | None:
    if runtime.stateful:
        return "the model keeps state"
    if not all(unbatched.has_batch_axis.values()):
        return "an input has no batch axis"
    if runtime.outputs_without_batch_axis:
        return "an output has no batch axis"
    return None


def _why_no_size_is_safe(runtime: Runtime, unbatched: Batching) -> str | None:
    if unbatched.rows == 1 and not runtime.exact_batches and runtime.structure().quantized:
        # INT8 that is simulated in float can round differently in a batch, too rarely for a few samples to show it.
        return "batches could round simulated integers differently"
    return "the model takes its ranges from all rows of a batch" if runtime.takes_ranges_from_the_batch else None


def _choose_size(
    runtime: Runtime,
    unbatched: Batching,
    sample: Arrays,
    seconds_per_sample: float,
    sample_count: int | None,
    workers: int,
) -> tuple[int, str]:
    """Return the batch size to try, and how it was chosen."""
    if unbatched.rows > 1:
        return unbatched.rows, "the model's own batch size"
    sample_bytes = sum(array.nbytes for array in sample.values())
    largest = max(1, min(sample_count or _SIZES_TO_TRY[-1], _MAX_BYTES_PER_CALL // max(1, sample_bytes)))
    if not runtime.exact_batches:
        # Rounding then depends on the batch size, so a size chosen by timing would make recordings irreproducible.
        power_of_two = 2 ** int(math.log2(min(_SIZES_TO_TRY[-1], largest)))
        return power_of_two, "batch size by the size of a sample"
    if sample_count is not None and seconds_per_sample * sample_count < _WORTH_TUNING_SECONDS:
        return 1, "too little work to gain from batches"
    # Workers share the processor's cache, so a batch can gain or lose more beside another worker than alone.
    runtimes = [runtime, runtime.for_thread()] if workers > 1 else [runtime]
    best_size, best_seconds = 1, _time_side_by_side(runtimes, unbatched, sample)
    longest_call = max(_MAX_SECONDS_PER_CALL, _MAX_SHARE_OF_THE_WORK_PER_CALL * best_seconds * (sample_count or 0))
    for size in _SIZES_TO_TRY:
        if size > largest or size * best_seconds > longest_call:
            break
        try:
            seconds_each = _time_side_by_side(runtimes, unbatched.of_size(size), sample) / size
        except ModelError:
            break
        workers_would_queue = best_size * best_seconds < workers * _SECONDS_PER_CALL_AND_WORKER
        if seconds_each < best_seconds * (1 + _MAX_LOSS_FOR_A_LONGER_CALL if workers_would_queue else 1 - _MIN_GAIN):
            best_size, best_seconds = size, seconds_each
    return best_size, "batch size measured"


def _time_side_by_side(runtimes: list[Runtime], batching: Batching, inputs: Arrays) -> float:
    with ThreadPoolExecutor(len(runtimes)) as pool:
        return sum(pool.map(lambda runtime: _time_call(runtime, batching, inputs), runtimes)) / len(runtimes)


def _time_call(runtime: Runtime, batching: Batching, inputs: Arrays) -> float:
    """Return the seconds of the quickest of a few calls, since other work on the machine can only slow one down."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MAX_TIMED_CALLS and sum(times) < _TIMING_SECONDS):
        start = runtime.clock()
        batching.run(runtime, inputs)
        times.append(runtime.clock() - start)
    return min(times)


def _mark_if_stateful(
    runtime: Runtime, unbatched: Batching, first_samples: Arrays, note: Callable[[str], None]
) -> None:
    """Mark the runtime as stateful if a sample's output depends on what ran before. Not every format declares that."""

    def first_sample_repeats() -> bool:
        before = unbatched.run(runtime, slice_arrays(first_samples, slice(1)))
        unbatched.run(runtime, slice_arrays(first_samples, slice(-1, None)))
        after = unbatched.run(runtime, slice_arrays(first_samples, slice(1)))
        return _same_outputs(before, after, exact=runtime.exact_batches)

    if not first_sample_repeats():
        runtime.stateful = True  # From now on it is reset before each sample, so the test is worth repeating.
        if not first_sample_repeats():
            note("the model gives different outputs for the same sample, so this recording cannot be reproduced")


def _why_size_is_unusable(
    runtime: Runtime, unbatched: Batching, batching: Batching, first_samples: Arrays, exact: bool
) -> str | None:
    if batching == unbatched:
        return None
    random = np.random.default_rng(0)
    inputs = {name: _half_random(array, batching.samples, random) for name, array in first_samples.items()}
    if MASK in inputs:  # A row with no token at all has no answer.
        inputs[MASK][:, :1] = 1
    try:
        is_same = _same_outputs(unbatched.run(runtime, inputs), batching.run(runtime, inputs), exact)
    except ModelError:
        return _DOES_NOT_RUN
    return None if is_same else "it changes the outputs"


def _half_random(samples: Array, size: int, random: np.random.Generator) -> Array:
    """Return real samples followed by random values in their range. Equal rows would hide a model that mixes rows."""
    real = samples[: (size + 1) // 2]
    finite = range_of(samples.real)
    low, high = min(finite.min or 0, 0), max(finite.max or 1, 1)
    noise_rows = max(2, size) - len(real)  # Mixing takes two rows to show.
    noise = random.uniform(low, high, (noise_rows, *samples.shape[1:]))
    if not np.issubdtype(samples.dtype, np.inexact):
        noise = np.rint(noise)
    return np.concatenate([real, noise.astype(samples.dtype)])


def _same_outputs(expected: list[Arrays], actual: list[Arrays], exact: bool) -> bool:
    if len(expected) != len(actual):
        return False
    for expected_group, actual_group in zip(expected, actual, strict=True):
        if not all(_same_values(array, actual_group[name], exact) for name, array in expected_group.items()):
            return False
    return True


def _same_values(expected: Array, actual: Array, exact: bool) -> bool:
    is_float = expected.dtype.kind == "f"
    if exact or not is_float or expected.shape != actual.shape:
        return np.array_equal(expected, actual, equal_nan=is_float)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(expected, actual, rtol=0, atol=FLOAT_TOLERANCE * largest, equal_nan=True)
