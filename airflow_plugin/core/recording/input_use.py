"""Measuring what a model is fed: which samples, each input's range, and how many values quantising it clips."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from airflow_plugin.core.data.blocks import Array, Block, Checksum
from airflow_plugin.core.data.survey import range_of
from airflow_plugin.core.documents.recording import InputUse
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.runtimes.feeding import Feed
from airflow_plugin.core.runtimes.quantization import dequantize
from airflow_plugin.core.runtimes.runtime import Runtime


class InputWatcher:
    def __init__(self, runtime: Runtime, feed: Feed) -> None:
        self._inputs, self._feed = runtime.inputs, feed
        self._limits = runtime.structure().input_limits
        self.uses = {tensor.name: InputUse() for tensor in runtime.inputs}
        self.checksum = Checksum()

    def watch(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Pass the dataset's blocks through with their fingerprints, adding each to `uses` and `checksum`."""
        for block in blocks:
            for tensor in self._inputs:
                self.uses[tensor.name].merge(self._measure(tensor, block.arrays[self._feed.array_names[tensor.name]]))
            yield replace(block, fingerprints=self.checksum.add(block))

    def _measure(self, tensor: Tensor, array: Array) -> InputUse:
        use = InputUse(range=range_of(array), values=array.size)
        lowest, highest = use.range.min, use.range.max
        if lowest is None or highest is None:
            return use
        if array.dtype.kind != "f":  # Raw integers are reported as the real values that they stand for.
            use.range.min, use.range.max = dequantize(
                np.array([lowest, highest]), tensor.scale, tensor.zero_point
            ).tolist()
        elif tensor.name in self._limits:
            low, high = self._limits[tensor.name]
            half_step = (high - low) / (2 * (65535 if tensor.dtype == "int16" else 255))  # So much is only rounding.
            if lowest < low - half_step or highest > high + half_step:
                use.clipped = int(np.count_nonzero((array < low - half_step) | (array > high + half_step)))
        return use
