"""The interface of everything that holds samples."""

import abc
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from airflow_plugin.core.artifacts.shards import share
from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError

Rows = range | Array | None
"""Ascending row numbers, or None for all."""


class Preprocessing(Value):
    """See `SourceSpec` for each setting."""

    preset: Literal["tensorflow", "torchvision"] | None = None
    image_size: int | None = None
    resize: int | None = None
    channels: int | None = None
    divide_by: float | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    layout: Literal["NHWC", "NCHW"] | None = None
    dtype: str | None = None
    shape: list[int] | None = None


class Description(Value):
    """What is known of a set of samples besides the samples."""

    tensors: list[Tensor] = []  # noqa: RUF012
    labelled: bool = False
    has_ids: bool = False
    """False where a sample's id is only its row number."""
    classes: list[str] | None = None
    synthetic: bool = False
    preprocessing: Preprocessing | None = None


class Source(abc.ABC):
    description: Description
    count: int | None
    """None where counting takes a pass over the data."""

    @abc.abstractmethod
    def read(self, rows: Rows = None) -> Iterator[Block]: ...

    def catalog(self) -> Iterator[Block]:
        """Ids, labels and fingerprints of every row, with no arrays, and with nothing decoded."""
        for block in self.read():
            yield replace(block, arrays={}, fingerprints=block.source_fingerprints())

    def ids(self) -> Array:
        if not self.description.has_ids:
            return np.arange(self.total())
        return np.concatenate([block.ids for block in self.catalog()])

    def total(self) -> int:
        if self.count is None:
            self.count = sum(map(len, self.read()))
        return self.count

    def shard(self, index: int, count: int) -> range:
        return share(self.total(), index, count)

    def head(self, count: int, rows: Rows = None) -> list[Block]:
        """Up to `count` samples from the start, without reading on to the end."""
        blocks = []
        for block in self.read(rows):
            blocks.append(block[:count])
            if (count := count - len(block)) <= 0:
                break
        return blocks


class Stream(Source):
    """A source that is read from start to end, which is also what verifies its checksums."""

    @abc.abstractmethod
    def stream(self) -> Iterator[Block]: ...

    def read(self, rows: Rows = None) -> Iterator[Block]:
        start = 0
        for block in self.stream():
            if len(chosen := block[select(rows, start, len(block))]):
                yield chosen
            start += len(block)

    def describe_by_first_sample(self, name: object, has_ids: bool = False) -> None:
        first = next(self.stream(), None)
        if first is None:
            raise InputError(f"{name} holds no samples")
        self.description = Description(
            tensors=describe_arrays(first), labelled=first.labels is not None, has_ids=has_ids
        )


class Chain(Stream):
    """Several files of one dataset, one after another."""

    def __init__(self, parts: dict[str, Source]) -> None:
        self._parts = list(parts.values())
        self.description = self._parts[0].description
        for name, part in parts.items():
            if _kinds(part.description) != _kinds(self.description):
                raise InputError(f"{name} holds other arrays than {next(iter(parts))}; give one dataset's files")
        counts = [part.count for part in self._parts]
        self.count = None if None in counts else sum(filter(None, counts))

    def stream(self) -> Iterator[Block]:
        blocks = (block for part in self._parts for block in part.read())
        return blocks if self.description.has_ids else numbered(blocks)


def numbered(blocks: Iterable[Block]) -> Iterator[Block]:
    start = 0
    for block in blocks:
        yield replace(block, ids=np.arange(start, start + len(block)))
        start += len(block)


def select(rows: Rows, start: int, count: int) -> slice | Array:
    """Index of the wanted rows in a block that holds `count` rows from `start`."""
    if rows is None:
        return slice(None)
    if isinstance(rows, range):
        return slice(max(0, rows.start - start), max(0, rows.stop - start))
    low, high = np.searchsorted(rows, [start, start + count])
    return rows[low:high] - start


def describe_arrays(block: Block) -> list[Tensor]:
    return [Tensor(name=name, dtype=a.dtype.name, shape=a.shape[1:]) for name, a in block.arrays.items()]


def _kinds(description: Description) -> object:
    return ({tensor.name: tensor.dtype for tensor in description.tensors}, description.labelled, description.has_ids)
