"""Inference on worker threads, while the calling thread reads and writes.

The runtimes release the GIL, so threads scale as processes would, without copies of the data.
"""

import queue
import sys
from collections.abc import Callable, Iterable, Iterator

from airflow_plugin.core.data.blocks import Block, join
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.environment.threads import map_in_order
from airflow_plugin.core.recording.planning import Plan
from airflow_plugin.core.runtimes.feeding import Feed
from airflow_plugin.core.runtimes.runtime import Runtime

_TASK_SECONDS = 0.05


def infer(
    runtime: Runtime, feed: Feed, plan: Plan, workers: int, blocks: Iterable[Block], samples: int | None
) -> Iterator[Block]:
    """Each sample's outputs, in order."""
    idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()
    for number in range(workers):
        idle.put(runtime.for_thread() if number else runtime)

    def work(block: Block) -> list[Block]:
        inputs, own = feed.convert(block.arrays), idle.get()
        try:
            groups = plan.batching.run(own, inputs)
        finally:
            idle.put(own)
        results, start = [], 0
        for outputs in groups:
            rows = block[start : start + len(next(iter(outputs.values())))]
            results.append(Block(outputs, rows.ids, rows.labels))
            start += len(rows)
        return results

    def task_rows(block: Block) -> int:
        limits = [_TASK_SECONDS / plan.seconds_per_sample, rows_per_block(block.row_bytes)]
        return int(min(*limits, samples / workers if samples else limits[0]))

    # A worker needs the GIL for a moment between calls, and by default would wait 5 ms for it.
    sys.setswitchinterval(0.0002)
    for results in map_in_order(work, whole_batches(blocks, plan.batching.samples, task_rows), workers):
        yield from results


def whole_batches(blocks: Iterable[Block], batch: int, rows: Callable[[Block], int]) -> Iterator[Block]:
    """The same samples, in whole batches of about `rows` together. Only a batch that spans blocks is copied.

    A batch ends early only at the end or where the shape changes.
    """
    rest: Block | None = None
    for block in blocks:
        if rest and block.layout == rest.layout:
            rest, block = join([rest, block[: batch - len(rest)]]), block[batch - len(rest) :]
            if len(rest) < batch:
                continue
        if rest:
            yield rest
        whole = len(block) // batch * batch
        if whole:
            step = max(1, rows(block) // batch) * batch
            yield from (block[start : min(whole, start + step)] for start in range(0, whole, step))
        rest = block[whole:]
    if rest:
        yield rest
