"""How the store holds samples, of datasets and recordings alike: as numbered, uncompressed .npz parts.

A part holds samples of one shape, as the arrays tensor_0, tensor_1 and so on. docs/datasets.md lists its other members.
"""

import itertools
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.artifacts.shards import part_name, parts_of_shard
from airflow_plugin.core.data.array_files import open_npz, read_side_by_side
from airflow_plugin.core.data.blocks import Array, Block, regroup
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.data.source import Rows, Source, describe_arrays, keep_rows, rows_within
from airflow_plugin.core.documents.dataset import Description, PartsIndex
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError

_PART_BYTES = 32 << 20


class Part(NamedTuple):
    path: Path
    size: int
    """Its number of samples."""


def list_parts(folder: Path, index: PartsIndex) -> list[Part]:
    return [Part(folder / part_name(number), size) for number, size in enumerate(index.parts)]


def write_npz_member(archive: zipfile.ZipFile, name: str, rows: int, blocks: Iterable[Array]) -> None:
    """Add an array to an .npz a block of rows at a time, where `np.savez` would need all of it in memory."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        for number, block in enumerate(blocks):
            if number == 0:
                header = {"descr": block.dtype.str, "fortran_order": False, "shape": (rows, *block.shape[1:])}
                np.lib.format.write_array_header_1_0(member, header)
            member.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)


_TARGET_PART_COUNT = 64
"""Enough to share among shards and to resume from, and few enough for an object store."""
_MIN_PART_ROWS = 128
_PART_ROWS_IF_COUNT_IS_UNKNOWN = 8192


class PartWriter:
    """Cuts samples into parts. Where it cuts depends only on the data, so equal data gives equal files."""

    def __init__(self, folder: Path, expected_count: int | None) -> None:
        self._folder = folder
        self._max_rows = _PART_ROWS_IF_COUNT_IS_UNKNOWN
        if expected_count:
            self._max_rows = max(_MIN_PART_ROWS, math.ceil(expected_count / _TARGET_PART_COUNT))
        self.part_sizes: list[int] = []
        self.tensors: list[Tensor] = []

    def write(self, blocks: Iterable[Block]) -> None:
        for block in regroup(blocks, self._rows_per_part):
            self._write_part(block)
            self._count_part(describe_arrays(block), len(block))

    def resume(self, names: list[str]) -> int:
        """Take over the whole parts that an earlier attempt left, and return how many samples they hold."""
        while (path := self._next_path()).is_file():
            try:
                blocks = list(_read_part(path, names))
            except (InputError, KeyError):
                break
            self._count_part(describe_arrays(blocks[0]), sum(map(len, blocks)))
        return sum(self.part_sizes)

    def _rows_per_part(self, block: Block) -> int:
        return max(1, min(self._max_rows, _PART_BYTES // max(1, block.row_bytes)))

    def _next_path(self) -> Path:
        return self._folder / part_name(len(self.part_sizes))

    def _write_part(self, block: Block) -> None:
        names = [tensor.name for tensor in self.tensors] or list(block.arrays)
        columns: dict[str, Array | None] = {f"tensor_{number}": block.arrays[name] for number, name in enumerate(names)}
        columns |= {"id": block.ids, "label": block.labels, "fingerprint": block.fingerprints, "target": block.targets}
        columns |= {f"column_{number}": block.columns[name] for number, name in enumerate(sorted(block.columns))}
        unfinished = self._folder / ".partial"
        with zipfile.ZipFile(unfinished, "w") as archive:
            for name, array in columns.items():
                if array is not None:
                    write_npz_member(archive, name, len(array), [array])
        os.replace(unfinished, self._next_path())

    def _count_part(self, tensors: list[Tensor], size: int) -> None:
        self.part_sizes.append(size)
        self.tensors = merge_shapes(self.tensors or tensors, tensors)


def merge_shapes(tensors: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    """Return the tensors, with -1 wherever their namesakes among the others differ in size."""
    other_shapes = {tensor.name: tensor.shape for tensor in others}
    merged = []
    for tensor in tensors:
        shape, other_shape, common = tensor.shape, other_shapes[tensor.name], None
        if shape is not None and other_shape is not None and len(shape) == len(other_shape):
            common = tuple(size if size == other else -1 for size, other in zip(shape, other_shape, strict=True))
        merged.append(tensor.model_copy(update={"shape": common}))
    return merged


def _read_part(path: Path, names: Sequence[str], column_names: Sequence[str] = ()) -> Iterator[Block]:
    """Yield a part's samples with their tensors under these names, or with no names only their catalog."""
    members = open_npz(path)
    labels, fingerprints = (members[name].whole() if name in members else None for name in ("label", "fingerprint"))
    columns = {name: members[f"column_{number}"].whole() for number, name in enumerate(sorted(column_names))}
    catalog = Block({}, members["id"].whole(), labels, fingerprints, columns=columns)
    if not names:
        yield catalog
        return
    large = {name: member for name, member in members.items() if name.startswith(("tensor_", "target"))}
    for rows, values in read_side_by_side(large):
        arrays = {name: values[f"tensor_{number}"] for number, name in enumerate(names)}
        yield replace(catalog[rows], arrays=arrays, targets=values.get("target"))


class PartsSource(Source):
    """A prepared dataset or a recording. Only the parts that hold wanted rows are opened."""

    def __init__(self, description: Description, parts: list[Part]) -> None:
        self.description = description
        self._parts = parts
        self.count = sum(part.size for part in parts)

    def read(self, rows: Rows = None) -> Iterator[Block]:
        names = [tensor.name for tensor in self.description.tensors]
        start = 0
        for part in self._parts:
            wanted_here = np.arange(part.size)[rows_within(rows, start, part.size)]
            if len(wanted_here):
                yield from keep_rows(_read_part(part.path, names, self.description.columns), rows, start)
            start += part.size

    def catalog(self) -> Iterator[Block]:
        for part in self._parts:
            yield from _read_part(part.path, [], self.description.columns)

    def read_targets(self) -> Iterator[Array]:
        for part in self._parts:
            target = open_npz(part.path)["target"]
            yield from target.rows(rows_per_block(target.row_bytes))

    def ids(self) -> Array:
        return np.concatenate([block.ids for block in self.catalog()])

    def shard(self, index: int, count: int) -> range:
        """Return the rows of a shard, which lie in the parts that were fetched for it."""
        if len(self._parts) < count:
            return super().shard(index, count)
        own_parts = parts_of_shard(len(self._parts), index, count)
        first_rows = [0, *itertools.accumulate(part.size for part in self._parts)]
        return range(first_rows[own_parts.start], first_rows[own_parts.stop])
