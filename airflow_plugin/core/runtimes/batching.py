"""Running samples in batches, with the outputs of one at a time from a clean state."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.runtimes.runtime import ModelError, Runtime


@dataclass(frozen=True)
class Batching:
    stacked: dict[str, bool]
    """For each input, whether samples stack along its first axis."""
    rows: int = 1
    """Rows in each call."""
    samples: int = 1
    """Distinct samples in each call. Copies of the last one fill the other rows."""

    def call_inputs(self, inputs: Arrays, start: int) -> Arrays:
        call = {}
        for name, array in inputs.items():
            if not self.stacked[name]:
                call[name] = np.asarray(array[start])
                continue
            rows = array[start : start + self.samples]
            if len(rows) < self.rows:
                rows = np.concatenate([rows, rows[-1:].repeat(self.rows - len(rows), axis=0)])
            call[name] = rows
        return call

    def run(self, runtime: Runtime, inputs: Arrays) -> list[Arrays]:
        """The samples' outputs in order, in one group for each stretch of equal shapes."""
        count = len(next(iter(inputs.values())))
        calls = []
        for start in range(0, count, self.samples):
            if runtime.stateful:
                runtime.reset()
            outputs = runtime.run(self.call_inputs(inputs, start))
            for name, array in outputs.items():
                if array.shape[:1] == (self.rows,):
                    outputs[name] = array[: min(self.samples, count - start)] if self.rows > 1 else array
                elif self.samples == 1:  # The output has no batch axis, so all of it belongs to this sample.
                    outputs[name] = array[np.newaxis]
                else:
                    raise ModelError(f'the output "{name}" has no row for each sample')
            calls.append(outputs)
        return list(_merge(calls))


def _merge(calls: list[Arrays]) -> Iterator[Arrays]:
    shapes = [[array.shape[1:] for array in call.values()] for call in calls]
    edges = [0, *(n for n in range(1, len(calls)) if shapes[n] != shapes[n - 1]), len(calls)]
    for start, stop in pairwise(edges):
        yield {name: np.concatenate([call[name] for call in calls[start:stop]]) for name in calls[start]}


def one_at_a_time(runtime: Runtime, stacked: dict[str, bool]) -> Batching:
    return Batching(stacked, runtime.fixed_batch if all(stacked.values()) else 1)
