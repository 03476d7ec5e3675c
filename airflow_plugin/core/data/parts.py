"""How the store holds samples, of datasets and recordings alike: as numbered, uncompressed .npz parts.

A part holds its samples as the arrays tensor_0, tensor_1 and so on. Texts are padded for that, and are read without
their padding. Other samples of several shapes lie end to end in values_0, and shapes_0 gives the shape of each stretch.
docs/reference/store.md lists its other members.
"""

import functools
import itertools
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Arrays, Block, join_blocks, regroup, rows_per_block, slice_arrays
from airflow_plugin.core.data.source import Rows, Source, describe_arrays, keep_rows, rows_within
from airflow_plugin.core.data.sources.arrays import open_npz, read_side_by_side
from airflow_plugin.core.data.text.tokens import lengths_vary, without_padding
from airflow_plugin.core.documents.dataset import Description, PartsIndex
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.store.shards import part_name, parts_of_shard

CATALOG_FILE = "catalog.npz"
"""Where parts are many and small, this file repeats all of their members but the tensors and the targets."""
_PART_BYTES = 32 << 20
_KEPT_BYTES = 64 << 20


class Part(NamedTuple):
    path: Path
    size: int
    """Its number of samples."""


def list_parts(folder: Path, index: PartsIndex) -> list[Part]:
    return [Part(folder / part_name(number), size) for number, size in enumerate(index.parts)]


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write arrays under any names, where `np.savez` would take some, such as "file", for its own arguments."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def write_npz_member(archive: zipfile.ZipFile, name: str, rows: int, blocks: Iterable[Array]) -> None:
    """Add an array to an .npz a block of rows at a time, where `np.savez` would need all of it in memory."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        for number, block in enumerate(blocks):
            if number == 0:
                header = {"descr": block.dtype.str, "fortran_order": False, "shape": (rows, *block.shape[1:])}
                np.lib.format.write_array_header_1_0(member, header)
            member.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)


def write_part(path: Path, block: Block, names: Sequence[str], others: Sequence[Block] = ()) -> None:
    """Write the samples, with the named arrays as their tensors. The file appears whole or not at all.

    `others` follow them, and have other shapes.
    """
    members: dict[str, Array | None] = {}
    for number, name in enumerate(names):
        stretches = [each.arrays[name] for each in (block, *others)]
        if others:
            members[f"values_{number}"] = np.concatenate([stretch.ravel() for stretch in stretches])
            members[f"shapes_{number}"] = np.array([stretch.shape for stretch in stretches], np.int64)
        else:
            members[f"tensor_{number}"] = stretches[0]
    block = join_blocks([replace(each, arrays={}) for each in (block, *others)])
    members |= {"id": block.ids, "label": block.labels, "fingerprint": block.fingerprints, "target": block.targets}
    members |= {f"column_{number}": block.columns[name] for number, name in enumerate(sorted(block.columns))}
    unfinished = path.with_name(f".{path.name}.partial")
    with zipfile.ZipFile(unfinished, "w") as archive:
        for name, array in members.items():
            if array is not None:
                write_npz_member(archive, name, len(array), [array.astype(str) if array.dtype == object else array])
    os.replace(unfinished, path)


_TARGET_PART_COUNT = 64
"""Enough to share among shards and to resume from, and few enough for an object store."""
_MIN_PART_ROWS = 128
_PART_ROWS_IF_COUNT_IS_UNKNOWN = 8192


class PartWriter:
    """Cuts samples into parts. Where it cuts depends only on the data, so equal data gives equal files."""

    def __init__(self, folder: Path, expected_count: int | None) -> None:
        self._folder = folder
        self.max_rows = _PART_ROWS_IF_COUNT_IS_UNKNOWN
        if expected_count:
            self.max_rows = max(_MIN_PART_ROWS, math.ceil(expected_count / _TARGET_PART_COUNT))
        self.part_sizes: list[int] = []
        self.tensors: list[Tensor] = []

    def write(self, blocks: Iterable[Block]) -> None:
        for first, *others in self._in_parts(regroup(blocks, self._rows_per_part)):
            write_part(self._next_path(), first, [tensor.name for tensor in self.tensors] or list(first.arrays), others)
            self._count_part([first, *others])

    def _in_parts(self, stretches: Iterable[Block]) -> Iterator[list[Block]]:
        """Where the shape changes with every sample, as a sound's does, a part for each would be too many files."""
        part: list[Block] = []
        rows = size = 0
        for block in stretches:
            if len(block) == self._rows_per_part(block):  # It is written at once, so that a retry can start from it.
                yield from filter(None, (part, [block]))
                part, rows, size = [], 0, 0
                continue
            rows, size = rows + len(block), size + len(block) * block.row_bytes
            if part and (rows > self.max_rows or size > _PART_BYTES or _kind_of(block) != _kind_of(part[0])):
                yield part
                part, rows, size = [], len(block), len(block) * block.row_bytes
            part.append(block)
        if part:
            yield part

    def resume(self, names: list[str]) -> int:
        """Take over the whole parts that an earlier attempt left, and return how many samples they hold."""
        while (path := self._next_path()).is_file():
            try:
                blocks = list(_read_samples(path, _read_catalog(path), names))
            except (InputError, KeyError):
                break
            self._count_part(blocks)
        return sum(self.part_sizes)

    def _rows_per_part(self, block: Block) -> int:
        return max(1, min(self.max_rows, _PART_BYTES // max(1, block.row_bytes)))

    def _next_path(self) -> Path:
        return self._folder / part_name(len(self.part_sizes))

    def _count_part(self, blocks: list[Block]) -> None:
        self.part_sizes.append(sum(map(len, blocks)))
        for tensors in map(describe_arrays, blocks):
            self.tensors = merge_shapes(self.tensors or tensors, tensors)


def _kind_of(block: Block) -> object:
    """Return what the samples of one part must agree on."""
    return {name: (array.dtype, array.ndim) for name, array in block.arrays.items()}, replace(block, arrays={}).layout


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


def _read_catalog(path: Path, column_names: Sequence[str] = ()) -> Block:
    members = open_npz(path, lambda name: not _is_large(name))
    labels, fingerprints = (members[name].whole() if name in members else None for name in ("label", "fingerprint"))
    columns = {name: members[f"column_{number}"].whole() for number, name in enumerate(sorted(column_names))}
    return Block({}, members["id"].whole(), labels, fingerprints, columns=columns)


def _read_samples(path: Path, catalog: Block, names: Sequence[str]) -> Iterator[Block]:
    """Yield a part's samples, with their tensors under these names."""
    members = open_npz(path, _is_large)
    if "shapes_0" in members:
        yield from _read_stretches({name: member.whole() for name, member in members.items()}, catalog, names)
        return
    for rows, values in read_side_by_side(members):
        arrays = {name: values[f"tensor_{number}"] for number, name in enumerate(names)}
        yield replace(catalog[rows], arrays=arrays, targets=values.get("target"))


def _read_stretches(members: Arrays, catalog: Block, names: Sequence[str]) -> Iterator[Block]:
    by_name = {}
    for number, name in enumerate(names):
        shapes = members[f"shapes_{number}"]
        pieces = np.split(members[f"values_{number}"], shapes.prod(axis=1).cumsum()[:-1])
        by_name[name] = list(map(np.reshape, pieces, shapes))
    samples, sizes = replace(catalog, targets=members.get("target")), members["shapes_0"][:, 0]
    for place, end in enumerate(sizes.cumsum()):
        yield replace(samples[end - sizes[place] : end], arrays={name: by_name[name][place] for name in names})


def _is_large(member: str) -> bool:
    return member.startswith(("tensor_", "values_", "shapes_", "target"))


class PartsSource(Source):
    """A prepared dataset or a recording. Only the parts that hold wanted rows are opened."""

    def __init__(self, description: Description, parts: list[Part]) -> None:
        self.description = description
        self.parts = parts
        self.first_rows = [0, *itertools.accumulate(part.size for part in parts)]
        """Each part's first row, and then the number of rows."""
        self.count = self.first_rows[-1]

    @classmethod
    def in_folder(cls, folder: Path, index: PartsIndex) -> Self:
        return cls(index.description, list_parts(folder, index))

    def read(self, rows: Rows = None) -> Iterator[Block]:
        for number, part in enumerate(self.parts):
            start = self.first_rows[number]
            if len(np.arange(part.size)[rows_within(rows, start, part.size)]):
                yield from keep_rows(self.read_part(number), rows, start)

    def read_part(self, number: int) -> Iterator[Block]:
        names = [tensor.name for tensor in self.description.tensors]
        blocks = _read_samples(self.parts[number].path, self.catalog_of_part(number), names)
        return without_padding(blocks) if self.description.text and lengths_vary(self.description.tensors) else blocks

    def catalog_of_part(self, number: int) -> Block:
        if self._catalog:
            return self._catalog[self.first_rows[number] : self.first_rows[number + 1]]
        return _read_catalog(self.parts[number].path, self.description.columns)

    def catalog(self) -> Iterator[Block]:
        """Whoever needs all of it holds it in memory anyway, and asks again."""
        self._catalog = self._catalog or join_blocks(list(map(self.catalog_of_part, range(len(self.parts)))))
        yield self._catalog

    @functools.cached_property
    def _catalog(self) -> Block | None:
        path = self.parts[0].path.with_name(CATALOG_FILE)
        return _read_catalog(path, self.description.columns) if path.is_file() else None

    def read_targets(self) -> Iterator[Array]:
        for part in self.parts:
            target = open_npz(part.path, lambda name: name == "target")["target"]
            yield from target.rows(rows_per_block(target.row_bytes))

    def ids(self) -> Array:
        return self.whole_catalog().ids

    def whole_parts_of(self, rows: range | None) -> range | None:
        """Return the numbers of the parts that hold just these rows, or None if the rows cut through one."""
        start, stop = (rows.start, rows.stop) if rows else (0, self.first_rows[-1])
        if start in self.first_rows and stop in self.first_rows:
            return range(self.first_rows.index(start), self.first_rows.index(stop))
        return None

    def shard(self, index: int, count: int) -> range:
        """Return the rows of a shard, which lie in the parts that were fetched for it."""
        if len(self.parts) < count:
            return super().shard(index, count)
        own_parts = parts_of_shard(len(self.parts), index, count)
        return range(self.first_rows[own_parts.start], self.first_rows[own_parts.stop])


class StoredRows:
    """A part is always read whole, since that verifies its checksum. The latest few are kept in memory."""

    def __init__(self, source: PartsSource) -> None:
        self._source, self._first_rows = source, np.array(source.first_rows)
        largest_bytes = max(part.path.stat().st_size for part in source.parts[:64])
        self._blocks_of_part = functools.lru_cache(max(2, _KEPT_BYTES // largest_bytes))(self._read)

    def take(self, rows: Array) -> Iterator[Arrays]:
        """Yield the arrays of these rows in their order, in one piece for each stretch of one shape in one part."""
        part_numbers = self._first_rows.searchsorted(rows, side="right") - 1
        for stretch in stretches_of(part_numbers):
            number = int(part_numbers[stretch.start])
            places = rows[stretch] - self._first_rows[number]
            blocks, starts = self._blocks_of_part(number)
            block_numbers = starts.searchsorted(places, side="right") - 1
            for within in stretches_of(block_numbers):
                own = places[within] - starts[block_numbers[within.start]]
                without_a_copy = slice(own[0], own[0] + 1)
                yield slice_arrays(blocks[block_numbers[within.start]].arrays, without_a_copy if len(own) == 1 else own)

    def _read(self, number: int) -> tuple[list[Block], Array]:
        """Return a block for each stretch of one shape, and each one's first row."""
        blocks = list(regroup(self._source.read_part(number), lambda _: self._source.parts[number].size))
        return blocks, np.cumsum([0, *map(len, blocks)])


def stretches_of(values: Array) -> Iterator[slice]:
    """Yield the place of each stretch of equal values."""
    starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    return map(slice, starts, [*starts[1:], len(values)])
