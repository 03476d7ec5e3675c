"""Choosing workers, threads and batch size, and proving that the batch size changes no output."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays, slice_arrays
from airflow_plugin.core.environment.host import usable_cores
from airflow_plugin.core.runtimes.batching import Batching
from airflow_plugin.core.runtimes.runtime import ModelError, Runtime

FLOAT_TOLERANCE = 1e-5
"""How far a batch's float outputs may lie from single rows', as a share of the output's largest value."""
_WORTH_TUNING_SECONDS = 2.0
_MOST_BYTES_PER_CALL = 8 << 20


class CorePlan(NamedTuple):
    workers: int
    threads: int
    reason: str


@dataclass(frozen=True)
class BatchPlan:
    batching: Batching
    reason: str
    seconds_per_sample: float


def plan_cores(workers: int | None, threads: int | None, sample_count: int | None) -> CorePlan:
    """Fill in what the user left open. Interpreters side by side scale better than threads within one."""
    if workers and threads:
        return CorePlan(workers, threads, "workers and threads as set")
    cores, limited_by = usable_cores()
    available = f"{cores} cores ({limited_by})"
    if workers:
        return CorePlan(workers, max(1, cores // workers), f"workers as set, on {available}")
    workers = min(max(1, cores // (threads or 1)), sample_count or cores)
    each = f"each {threads}" if threads else "each"
    return CorePlan(workers, threads or 1, f"one worker for {each} of {available}")


def plan_batches(
    runtime: Runtime,
    single: Batching,
    probe: Arrays,
    wanted_size: int | None,
    sample_count: int | None,
    note: Callable[[str], None],
) -> BatchPlan:
    """Choose a batch size that gives the outputs of `single`, by trying it on `probe`, the dataset's first samples."""
    first_sample = slice_arrays(probe, slice(1))
    _detect_state(runtime, single, probe, note)
    seconds = _time_call(runtime, single, first_sample)
    if reason := _why_unbatchable(runtime, single):
        if wanted_size and wanted_size > 1:
            note(f"batch size {wanted_size} is not used: {reason}")
        return BatchPlan(single, reason, seconds)
    if wanted_size:
        sizes, reason = [wanted_size, single.rows], "batch size as set"
    else:
        size, reason = _choose_size(runtime, single, first_sample, seconds, sample_count)
        sizes = [size]
    must_be_exact = runtime.exact_batches and not wanted_size
    for size in dict.fromkeys(sizes):
        fault = _fault_at_size(runtime, single, size, probe, must_be_exact)
        if fault is None:
            return BatchPlan(single.of_size(size), reason, seconds)
        reason = f"batch size {size} is not used, since {fault}"
        if size in (wanted_size, single.rows):
            note(f"{reason}; falling back to the model's own batch of {single.rows}")
    return BatchPlan(single, reason, seconds)


def _why_unbatchable(runtime: Runtime, single: Batching) -> str | None:
    if runtime.stateful:
        return "the model keeps state"
    if not all(single.has_batch_axis.values()):
        return "an input has no batch axis"
    if single.rows == 1 and not runtime.exact_batches and runtime.structure().quantized:
        return "batches could round simulated integers differently"  # Too rarely for a probe to show.
    return None


def _choose_size(
    runtime: Runtime, single: Batching, sample: Arrays, seconds_alone: float, sample_count: int | None
) -> tuple[int, str]:
    """Return the batch size to try, and how it was chosen."""
    if single.rows > 1:
        return single.rows, "the model's own batch size"
    sample_bytes = sum(array.nbytes for array in sample.values())
    largest = max(1, min(sample_count or 64, _MOST_BYTES_PER_CALL // max(1, sample_bytes)))
    if not runtime.exact_batches:  # The last bits follow the batch size here, so the clock must not choose it.
        power_of_two = 2 ** int(math.log2(min(64, largest)))
        return power_of_two, "batch size by the size of a sample"
    if sample_count is not None and seconds_alone * sample_count < _WORTH_TUNING_SECONDS:
        return 1, "too little work to gain from batches"
    best_size, best_seconds = 1, seconds_alone
    for size in (4, 16, 64):
        if size > largest or size * best_seconds > 0.02:
            break
        try:
            seconds_each = _time_call(runtime, single.of_size(size), sample) / size
        except ModelError:
            break
        if seconds_each < 0.97 * best_seconds:  # A larger batch also crowds the cache that the workers share.
            best_size, best_seconds = size, seconds_each
    return best_size, "batch size measured"


def _time_call(runtime: Runtime, batching: Batching, inputs: Arrays) -> float:
    """Return the seconds of the quickest of a few calls, since noise only adds."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 12 and sum(times) < 0.02):
        start = time.perf_counter()
        batching.run(runtime, inputs)
        times.append(time.perf_counter() - start)
    return min(times)


def _detect_state(runtime: Runtime, single: Batching, probe: Arrays, note: Callable[[str], None]) -> None:
    """Mark the runtime as stateful if a sample's output depends on what ran before. Not every format declares that."""

    def first_sample_repeats() -> bool:
        before = single.run(runtime, slice_arrays(probe, slice(1)))
        single.run(runtime, slice_arrays(probe, slice(-1, None)))
        after = single.run(runtime, slice_arrays(probe, slice(1)))
        return _same_outputs(before, after, exact=runtime.exact_batches)

    if not first_sample_repeats():
        runtime.stateful = True
        if not first_sample_repeats():
            note("the model gives different outputs for the same sample, so this recording cannot be reproduced")


def _fault_at_size(runtime: Runtime, single: Batching, size: int, probe: Arrays, exact: bool) -> str | None:
    batching = single.of_size(size)
    if batching == single:
        return None
    random = np.random.default_rng(0)
    inputs = {name: _half_random(array, size, random) for name, array in probe.items()}
    try:
        is_same = _same_outputs(single.run(runtime, inputs), batching.run(runtime, inputs), exact)
    except ModelError:
        return "the model does not run at it"
    return None if is_same else "it changes the outputs"


def _half_random(samples: Array, size: int, random: np.random.Generator) -> Array:
    """Return real samples followed by random values in their range. Equal rows would hide a model that mixes rows."""
    real = samples[: (size + 1) // 2]
    finite = samples[np.isfinite(samples)].real.astype(float)
    noise = random.uniform(finite.min(initial=0), finite.max(initial=1), (max(2, size) - len(real), *samples.shape[1:]))
    return np.concatenate([real, (noise if samples.dtype.kind in "fc" else np.rint(noise)).astype(samples.dtype)])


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
