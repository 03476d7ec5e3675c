"""Choosing workers, threads and batch size, and proving that the batch size changes no output."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.environment.host import usable_cores
from airflow_plugin.core.runtimes.batching import Batching, one_at_a_time
from airflow_plugin.core.runtimes.runtime import ModelError, Runtime

FLOAT_TOLERANCE = 1e-5
"""How far a batch's float outputs may lie from single rows', as a share of the output's largest value."""
_WORTH_TUNING_SECONDS = 2.0
_CALL_BYTES = 8 << 20


@dataclass(frozen=True)
class Plan:
    batching: Batching
    reason: str
    seconds_per_sample: float


def split_cores(workers: int | None, threads: int | None, samples: int | None) -> tuple[int, int, str]:
    """Workers, threads and the reason. Interpreters side by side scale better than threads within one."""
    cores, limit = usable_cores()
    if workers and threads:
        return workers, threads, "workers and threads as set"
    if workers:
        return workers, max(1, cores // workers), f"workers as set, on {cores} cores ({limit})"
    workers = min(max(1, cores // (threads or 1)), samples or cores)
    return (workers, threads or 1, f"one worker for each {f'{threads} ' if threads else ''}of {cores} cores ({limit})")


def plan_batches(
    runtime: Runtime,
    stacked: dict[str, bool],
    probe: Arrays,
    wanted: int | None,
    samples: int | None,
    note: Callable[[str], None],
) -> Plan:
    """`probe` holds the dataset's first samples."""
    single = one_at_a_time(runtime, stacked)
    first = {name: array[:1] for name, array in probe.items()}
    _find_state(runtime, single, probe, note)
    seconds = _time(runtime, single, first)
    if reason := _unbatchable(runtime, single):
        if wanted and wanted > 1:
            note(f"batch size {wanted} is not used: {reason}")
        return Plan(single, reason, seconds)
    if wanted:
        sizes, reason = [wanted, single.rows], "batch size as set"
    else:
        sizes, reason = _candidates(runtime, single, first, seconds, samples)
    for size in dict.fromkeys(sizes):
        batching = replace(single, rows=size, samples=size)
        exact = runtime.exact_batches and not wanted
        fault = None if batching == single else _fault(runtime, single, batching, _varied(probe, size), exact)
        if fault is None:
            return Plan(batching, reason, seconds)
        reason = f"batch size {size} is not used, since {fault}"
        if size == wanted or size == single.rows:
            note(f"{reason}; falling back to the model's own batch of {single.rows}")
    return Plan(single, reason, seconds)


def _unbatchable(runtime: Runtime, single: Batching) -> str:
    if runtime.stateful:
        return "the model keeps state"
    if not all(single.stacked.values()):
        return "an input has no batch axis"
    if single.rows == 1 and not runtime.exact_batches and runtime.structure().quantized:
        return "batches could round simulated integers differently"  # Too rarely for a probe to show.
    return ""


def _candidates(
    runtime: Runtime, single: Batching, first: Arrays, seconds: float, samples: int | None
) -> tuple[list[int], str]:
    if single.rows > 1:
        return [single.rows], "the model's own batch size"
    largest = max(1, min(samples or 64, _CALL_BYTES // max(1, sum(array.nbytes for array in first.values()))))
    if not runtime.exact_batches:  # The last bits follow the batch size here, so the clock must not choose it.
        return [1 << min(64, largest).bit_length() - 1], "batch size by the size of a sample"
    if samples is not None and seconds * samples < _WORTH_TUNING_SECONDS:
        return [1], "too little work to gain from batches"
    best, best_seconds = 1, seconds
    for size in (4, 16, 64):
        if size > largest or size * best_seconds > 0.02:
            break
        try:
            timed = _time(runtime, replace(single, rows=size, samples=size), first) / size
        except ModelError:
            break
        if timed < 0.97 * best_seconds:  # A larger batch also crowds the cache that the workers share.
            best, best_seconds = size, timed
    return [best], "batch size measured"


def _time(runtime: Runtime, batching: Batching, inputs: Arrays) -> float:
    """The quickest of a few calls, since noise only adds."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 12 and sum(times) < 0.02):
        start = time.perf_counter()
        batching.run(runtime, inputs)
        times.append(time.perf_counter() - start)
    return min(times)


def _find_state(runtime: Runtime, single: Batching, probe: Arrays, note: Callable[[str], None]) -> None:
    """Not every format declares its state, so see whether a sample's output depends on what ran before."""

    def repeats() -> bool:
        first, last = ({name: array[rows] for name, array in probe.items()} for rows in (slice(1), slice(-1, None)))
        before, _, after = (single.run(runtime, inputs) for inputs in (first, last, first))
        return _same(before, after, exact=runtime.exact_batches)

    if not repeats():
        runtime.stateful = True
        if not repeats():
            note("the model gives different outputs for the same sample, so this recording cannot be reproduced")


def _varied(probe: Arrays, size: int) -> Arrays:
    """Real samples, then random values in their range: equal rows would hide a model that mixes them."""
    random = np.random.default_rng(0)

    def vary(array: Array) -> Array:
        real = array[: (size + 1) // 2]
        shape = (max(2, size) - len(real), *array.shape[1:])
        finite = array[np.isfinite(array)].real.astype(float)
        low, high = finite.min(initial=0), finite.max(initial=1)
        noise = random.uniform(low, high, shape)
        return np.concatenate([real, (noise if array.dtype.kind in "fc" else np.rint(noise)).astype(array.dtype)])

    return {name: vary(array) for name, array in probe.items()}


def _fault(runtime: Runtime, single: Batching, batching: Batching, inputs: Arrays, exact: bool) -> str | None:
    try:
        same = _same(single.run(runtime, inputs), batching.run(runtime, inputs), exact)
    except ModelError:
        return "the model does not run at it"
    return None if same else "it changes the outputs"


def _same(expected: list[Arrays], found: list[Arrays], exact: bool) -> bool:
    def close(ours: Array, theirs: Array) -> bool:
        if ours.shape != theirs.shape or exact or ours.dtype.kind != "f":
            return np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f")
        scale = np.abs(ours[np.isfinite(ours)]).max(initial=0)
        return np.allclose(ours, theirs, rtol=0, atol=FLOAT_TOLERANCE * scale, equal_nan=True)

    pairs = zip(expected, found, strict=False)
    return len(expected) == len(found) and all(close(a[name], b[name]) for a, b in pairs for name in a)
