"""Running batches on several workers, and choosing how many."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from airflow_plugin.core.backends.feeding import Feed
from airflow_plugin.core.backends.runtime import Runtime, RuntimePool
from airflow_plugin.core.base.host import map_in_order, usable_cores
from airflow_plugin.core.data.blocks import Block, join_blocks, row_count, rows_per_block
from airflow_plugin.core.stages.record.batch_plan import BatchPlan
from airflow_plugin.core.stages.record.padding import Padding, without_answers_to_padding

_SECONDS_PER_CHUNK = 0.05
"""How much work a thread takes at a time: enough to hide the hand-over, and little enough to share evenly."""


def infer(
    runtime: Runtime,
    feed: Feed,
    plan: BatchPlan,
    workers: int,
    blocks: Iterable[Block],
    sample_count: int | None,
    padding: Padding | None = None,
) -> Iterator[Block]:
    """Yield each sample's outputs, in order, with its id, its label and its input's fingerprint."""
    workers *= runtime.requests_in_flight
    pool = RuntimePool(runtime, workers)

    def run_chunk(chunk: Block) -> list[Block]:
        inputs = feed.convert(chunk.arrays)
        with pool.borrow() as own_runtime:
            output_groups = plan.batching.run(own_runtime, inputs)
        results, start = [], 0
        for outputs in output_groups:  # There are several only where the outputs' shapes differ between samples.
            samples = chunk[start : start + row_count(outputs)]
            answers = Block(outputs, samples.ids, samples.labels, samples.fingerprints)
            results += without_answers_to_padding(answers, samples, runtime.outputs) if padding else [answers]
            start += len(samples)
        return results

    def rows_per_chunk(block: Block) -> int:
        rows = min(_SECONDS_PER_CHUNK / plan.seconds_per_sample, rows_per_block(block.row_bytes))
        return int(min(rows, sample_count / workers) if sample_count else rows)

    # A worker needs the GIL for a moment between calls, and by default would wait 5 ms for it.
    # The setting holds for the whole process, which is the stage's own.
    sys.setswitchinterval(0.0002)
    blocks = padding.apply(blocks) if padding else blocks
    for results in map_in_order(run_chunk, whole_batches(blocks, plan.batching.samples, rows_per_chunk), workers):
        yield from results


def whole_batches(blocks: Iterable[Block], batch_size: int, rows_for: Callable[[Block], int]) -> Iterator[Block]:
    """Cut the samples into chunks of whole batches, each of about `rows_for` rows.

    Only a batch that spans two blocks is copied. A batch ends early only at the end, or where the shape changes.
    """
    unfinished: Block | None = None
    for block in blocks:
        if unfinished and block.layout == unfinished.layout:
            missing = batch_size - len(unfinished)
            unfinished, block = join_blocks([unfinished, block[:missing]]), block[missing:]
            if len(unfinished) < batch_size:
                continue
        if unfinished:
            yield unfinished
        end = len(block) // batch_size * batch_size
        if end:
            step = max(1, rows_for(block) // batch_size) * batch_size
            yield from (block[start : min(end, start + step)] for start in range(0, end, step))
        unfinished = block[end:]
    if unfinished:
        yield unfinished


class CorePlan(NamedTuple):
    workers: int
    threads: int
    reason: str
    """How the two were chosen, for the summary."""


def plan_cores(workers: int | None, threads: int | None, sample_count: int | None) -> CorePlan:
    """Choose whichever of the two the user did not set. More workers scale better than more threads."""
    if workers and threads:
        return CorePlan(workers, threads, "workers and threads as set")
    cores, limited_by = usable_cores()
    available = f"{cores} cores ({limited_by})"
    if workers:
        return CorePlan(workers, max(1, cores // workers), f"workers as set, on {available}")
    threads_per_worker = threads or 1
    workers = max(1, cores // threads_per_worker)
    if sample_count:
        workers = min(workers, sample_count)
    reason = (
        f"one worker for each {threads} of {available}"
        if threads_per_worker > 1
        else f"one worker for each of {available}"
    )
    return CorePlan(workers, threads_per_worker, reason)
