"""The stored form of datasets and recordings: an index, and uncompressed .npz parts of one shape each."""

import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from airflow_plugin.core.artifacts.shards import part_name, parts_of_shard
from airflow_plugin.core.data.array_files import open_npz
from airflow_plugin.core.data.blocks import Array, Block, regroup
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.data.source import Description, Rows, Source, describe_arrays, select
from airflow_plugin.core.documents.base import Document
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError

DATASET_INDEX = "dataset.json"
_PART_BYTES = 32 << 20


class Index(Document):
    description: Description
    parts: list[int]
    """The number of samples in each part."""


class DatasetIndex(Index):
    FORMAT = "quantgate.dataset"


def write_member(archive: zipfile.ZipFile, name: str, rows: int, blocks: Iterable[Array]) -> None:
    """Add an array to an .npz, a block of rows at a time."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        for number, block in enumerate(blocks):
            if number == 0:
                header = {"descr": block.dtype.str, "fortran_order": False, "shape": (rows, *block.shape[1:])}
                np.lib.format.write_array_header_1_0(member, header)
            member.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)


class PartWriter:
    """Cuts samples into parts. Where it cuts depends only on the data, so equal data gives equal files."""

    def __init__(self, folder: Path, expected: int | None) -> None:
        self._folder = folder
        # Enough parts to share among shards and to resume from, and few enough for an object store.
        self._rows = max(128, math.ceil(expected / 64)) if expected else 8192
        self.parts: list[int] = []
        self.tensors: list[Tensor] = []

    def write(self, blocks: Iterable[Block]) -> None:
        for block in regroup(blocks, lambda b: max(1, min(self._rows, _PART_BYTES // max(1, b.row_bytes)))):
            names = [tensor.name for tensor in self.tensors] or list(block.arrays)
            columns: dict[str, Array | None] = {
                f"tensor_{number}": block.arrays[name] for number, name in enumerate(names)
            }
            columns |= {"id": block.ids, "label": block.labels, "fingerprint": block.fingerprints}
            partial = self._folder / ".partial"
            with zipfile.ZipFile(partial, "w") as archive:
                for name, array in columns.items():
                    if array is not None:
                        write_member(archive, name, len(array), [array])
            os.replace(partial, self._folder / part_name(len(self.parts)))
            self._count(describe_arrays(block), len(block))

    def resume(self, names: list[str]) -> int:
        """Take over the whole parts that an earlier attempt left, and return how many samples they hold."""
        while (path := self._folder / part_name(len(self.parts))).is_file():
            try:
                blocks = list(read_part(path, names))
            except (InputError, KeyError):
                break
            self._count(describe_arrays(blocks[0]), sum(map(len, blocks)))
        return sum(self.parts)

    def _count(self, tensors: list[Tensor], rows: int) -> None:
        self.parts.append(rows)
        self.tensors = merge_shapes(self.tensors or tensors, tensors)


def merge_shapes(tensors: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    """The tensors, with -1 wherever the two lists differ in size."""
    shapes = {tensor.name: tensor.shape for tensor in others}
    merged = []
    for tensor in tensors:
        ours, theirs, shape = tensor.shape, shapes[tensor.name], None
        if ours is not None and theirs is not None and len(ours) == len(theirs):
            shape = tuple(a if a == b else -1 for a, b in zip(ours, theirs, strict=True))
        merged.append(tensor.model_copy(update={"shape": shape}))
    return merged


def read_part(path: Path, names: Sequence[str]) -> Iterator[Block]:
    members = open_npz(path)
    wanted = {name: members[f"tensor_{number}"] for number, name in enumerate(names)}
    columns = [members[name].whole() if name in members else None for name in ("label", "fingerprint")]
    whole = Block({}, members["id"].whole(), *columns)
    if not wanted:
        yield whole
    step = rows_per_block(sum(member.row_bytes for member in wanted.values()))
    for number, values in enumerate(zip(*(member.rows(step) for member in wanted.values()), strict=True)):
        block = whole[number * step : (number + 1) * step]
        block.arrays.update(zip(wanted, values, strict=True))
        yield block


class StoredSource(Source):
    def __init__(self, description: Description, parts: list[tuple[Path, int]]) -> None:
        self.description = description
        self._parts = parts
        self.count = sum(count for _, count in parts)

    @classmethod
    def of(cls, folder: Path, index: Index) -> "StoredSource":
        return cls(index.description, part_paths(folder, index))

    def read(self, rows: Rows = None) -> Iterator[Block]:
        start = 0
        for path, count in self._parts:
            if len(np.empty(count, bool)[select(rows, start, count)]):
                position = start
                for block in read_part(path, [tensor.name for tensor in self.description.tensors]):
                    if len(chosen := block[select(rows, position, len(block))]):
                        yield chosen
                    position += len(block)
            start += count

    def catalog(self) -> Iterator[Block]:
        return (block for path, _ in self._parts for block in read_part(path, []))

    def ids(self) -> Array:
        return np.concatenate([block.ids for block in self.catalog()])

    def shard(self, index: int, count: int) -> range:
        """The rows of a shard, which lie in the parts that were fetched for it."""
        if len(self._parts) < count:
            return super().shard(index, count)
        parts = parts_of_shard(len(self._parts), index, count)
        return range(*(sum(rows for _, rows in self._parts[:end]) for end in (parts.start, parts.stop)))


def part_paths(folder: Path, index: Index) -> list[tuple[Path, int]]:
    return [(folder / part_name(number), count) for number, count in enumerate(index.parts)]
