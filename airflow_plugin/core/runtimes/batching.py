"""Running samples in batches, with the same outputs as if each had run alone from a clean state."""

from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays, join_arrays, row_count
from airflow_plugin.core.runtimes.runtime import ModelError, Runtime


@dataclass(frozen=True)
class Batching:
    """How samples are put into a model's calls."""

    has_batch_axis: dict[str, bool]
    """For each input, whether samples stack along its first axis. Otherwise one sample is the whole tensor."""
    rows: int = 1
    """Rows in each call."""
    samples: int = 1
    """Distinct samples in each call. Copies of the last one fill the other rows, as a fixed batch size needs."""

    def of_size(self, size: int) -> "Batching":
        return replace(self, rows=size, samples=size)

    def call_inputs(self, inputs: Arrays, start: int) -> Arrays:
        """Return the inputs of the one call that begins with sample `start`."""
        call = {}
        for name, array in inputs.items():
            if not self.has_batch_axis[name]:
                call[name] = np.asarray(array[start])
                continue
            rows = array[start : start + self.samples]
            if len(rows) < self.rows:
                rows = np.concatenate([rows, rows[-1:].repeat(self.rows - len(rows), axis=0)])
            call[name] = rows
        return call

    def run(self, runtime: Runtime, inputs: Arrays) -> list[Arrays]:
        """Return the samples' outputs in order, in one group for each stretch of equal shapes."""
        count = row_count(inputs)
        calls = []
        for start in range(0, count, self.samples):
            if runtime.stateful:
                runtime.reset()
            outputs = runtime.run(self.call_inputs(inputs, start))
            real_rows = min(self.samples, count - start)
            calls.append({name: self._by_sample(runtime, name, array, real_rows) for name, array in outputs.items()})
        return [join_arrays(list(stretch)) for _, stretch in groupby(calls, _sample_shapes)]

    def _by_sample(self, runtime: Runtime, name: str, output: Array, real_rows: int) -> Array:
        """Return the output with one row for each real sample, and none for the padding."""
        if output.shape[:1] == (self.rows,) and name not in runtime.outputs_without_batch_axis:
            return output[:real_rows] if self.rows > 1 else output
        if self.samples == 1:  # The output has no batch axis, so all of it belongs to this sample.
            return output[np.newaxis]
        raise ModelError(f'the output "{name}" has no row for each sample')


def _sample_shapes(outputs: Arrays) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in outputs.values()]


def one_at_a_time(runtime: Runtime, has_batch_axis: dict[str, bool]) -> Batching:
    """Return the batching that runs one sample in each call, padded to the model's fixed batch size."""
    return Batching(has_batch_axis, runtime.fixed_batch if all(has_batch_axis.values()) else 1)
