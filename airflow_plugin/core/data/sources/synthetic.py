"""Seeded random samples, for measuring speed where no data is at hand."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Block, check_record_size, rows_per_block
from airflow_plugin.core.data.source import SequentialSource
from airflow_plugin.core.data.tensor_matching import refuse_text_inputs
from airflow_plugin.core.documents.dataset import Description
from airflow_plugin.core.documents.tensor import Tensor


def sample_tensors(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Describe one sample of each of a model's inputs, or refuse if an input's size or content is open."""
    refuse_text_inputs(inputs)
    tensors = []
    for tensor in inputs:
        if tensor.shape is None or -1 in tensor.shape[1:]:
            raise InputError(f"cannot make up samples for the input {tensor}; give a dataset or a shape")
        tensors.append(Tensor(name=tensor.name, dtype=tensor.dtype, shape=tensor.shape[1:]))
    return tensors


class SyntheticSource(SequentialSource):
    def __init__(
        self,
        tensors: list[Tensor],
        count: int,
        seed: int = 0,
        distribution: str = "truncated_normal",
        value_range: Sequence[float] | None = None,
    ) -> None:
        self.count = self._count = count
        self._seed, self._distribution, self._range = seed, distribution, value_range
        self.description = Description(tensors=tensors, synthetic=True)
        self._row_bytes = sum(4 * math.prod(tensor.shape or ()) for tensor in tensors)
        check_record_size("shape", self._row_bytes)

    def stream(self) -> Iterator[Block]:
        random = np.random.default_rng(self._seed)
        step = rows_per_block(2 * self._row_bytes)
        for start in range(0, self._count, step):
            ids = np.arange(start, min(self._count, start + step))
            arrays = {tensor.name: self._draw(random, tensor, len(ids)) for tensor in self.description.tensors}
            yield Block(arrays, ids)

    def _bounds(self, dtype: np.dtype[Any]) -> Sequence[float]:
        if self._range:
            return self._range
        if dtype.kind in "fc":
            return 0, 255
        if dtype.kind == "b" or dtype.itemsize > 2:  # Wide integers are indices or masks, and 0 and 1 are safe.
            return 0, 1
        return np.iinfo(dtype).min, np.iinfo(dtype).max

    def _draw(self, random: np.random.Generator, tensor: Tensor, count: int) -> Array:
        dtype, shape = np.dtype(tensor.dtype), (count, *(tensor.shape or ()))
        low, high = self._bounds(dtype)
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max:
            raise InputError(f"value_range is {low:g} to {high:g}, which {dtype} cannot hold")
        if self._distribution == "uniform":
            if dtype.kind not in "fc":
                return random.integers(math.ceil(low), math.floor(high), shape, endpoint=True).astype(dtype)
            fractions = random.random(shape)
        else:
            fractions = _truncated_normal(random, shape)
        values = low + (high - low) * fractions
        return np.asarray(values if dtype.kind in "fc" else np.rint(values), dtype)


def _truncated_normal(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw values from 0 to 1 that, scaled to 255, have a mean of 127 and a deviation of 60, cut at two deviations."""
    values = random.standard_normal(shape)
    while (outside := np.abs(values) > 2).any():
        values[outside] = random.standard_normal(int(outside.sum()))
    return (127 + 60 * values) / 255
