"""Seeded random samples, for measuring speed where no data is at hand."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.data.limits import check_record_size, rows_per_block
from airflow_plugin.core.data.source import Description, Stream
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError


def samples_of(inputs: Sequence[Tensor]) -> list[Tensor]:
    """What one sample of each of a model's inputs looks like."""
    tensors = []
    for tensor in inputs:
        if tensor.shape is None or -1 in tensor.shape[1:] or tensor.dtype == "object":
            raise InputError(f"cannot make up samples for the input {tensor}; give a dataset or a shape")
        tensors.append(Tensor(name=tensor.name, dtype=tensor.dtype, shape=tensor.shape[1:]))
    return tensors


class SyntheticSource(Stream):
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
            yield Block({t.name: self._draw(random, t, len(ids)) for t in self.description.tensors}, ids)

    def _draw(self, random: np.random.Generator, tensor: Tensor, count: int) -> Array:
        dtype, shape = np.dtype(tensor.dtype), (count, *(tensor.shape or ()))
        if dtype.kind in "fc":
            low, high = self._range or (0, 255)
        elif dtype.kind == "b" or dtype.itemsize > 2:  # Wide integers are indices or masks, and 0 and 1 are safe.
            low, high = self._range or (0, 1)
        else:
            low, high = self._range or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max:
            raise InputError(f"value_range is {low:g} to {high:g}, which {dtype} cannot hold")
        if self._distribution == "uniform":
            if dtype.kind not in "fc":
                return random.integers(math.ceil(low), math.floor(high), shape, endpoint=True).astype(dtype)
            unit = random.random(shape)
        else:  # On 0 to 255 this is a mean of 127 and a deviation of 60, cut at two deviations.
            unit = random.standard_normal(shape)
            while (outside := np.abs(unit) > 2).any():
                unit[outside] = random.standard_normal(int(outside.sum()))
            unit = (127 + 60 * unit) / 255
        values = low + (high - low) * unit
        return np.asarray(values if dtype.kind in "fc" else np.rint(values), dtype)
