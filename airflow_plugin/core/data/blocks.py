"""Samples in memory, and the limits on how much a file may claim."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.documents.dataset import TEXT

Array = NDArray[Any]
Arrays = dict[str, Array]
MAX_RECORD_BYTES = 256 << 20
MAX_IMAGE_PIXELS = 150_000_000
MIN_EXPANSION_LIMIT_BYTES = 2 << 30
MAX_EXPANSION = 200
MAX_COLUMN_CHARACTERS = 100
"""A table's column of longer texts is a model's input or a comment, and is not kept to slice by."""
BLOCK_BYTES = 4 << 20
"""About how much is read at a time."""


@dataclass(frozen=True)
class Block:
    arrays: Arrays
    """The samples by array name, along axis 0."""
    ids: Array
    labels: Array | None = None
    """A class number for each sample."""
    fingerprints: Array | None = None
    """A hash of each sample as its source held it, where that differs from `arrays` or is known already."""
    targets: Array | None = None
    """Labels that are more than a class number: values, a mask, boxes or a text. They can be as large as a sample."""
    columns: Arrays = field(default_factory=dict)
    """A text for each sample, by column, to slice or group by. No model is fed these."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | Array) -> "Block":
        return Block(
            slice_arrays(self.arrays, rows),
            self.ids[rows],
            None if self.labels is None else self.labels[rows],
            None if self.fingerprints is None else self.fingerprints[rows],
            None if self.targets is None else self.targets[rows],
            slice_arrays(self.columns, rows),
        )

    @property
    def layout(self) -> dict[str, tuple[object, ...]]:
        """Each array's type and sample shape. Blocks of one layout can be joined."""
        return {name: (array.dtype, array.shape[1:]) for name, array in self._large_arrays().items()}

    @property
    def row_bytes(self) -> int:
        return sum(array[:1].nbytes for array in self._large_arrays().values())

    def _large_arrays(self) -> Arrays:
        return self.arrays if self.targets is None or is_text(self.targets) else self.arrays_and_labels()

    def arrays_and_labels(self) -> Arrays:
        labels = self.labels if self.targets is None else self.targets
        return self.arrays if labels is None else {**self.arrays, "label": labels}

    def source_fingerprints(self) -> Array:
        return fingerprint(self.arrays) if self.fingerprints is None else self.fingerprints


def is_text(array: Array) -> bool:
    return array.dtype.kind in "UO"


def type_name(dtype: np.dtype[Any]) -> str:
    return TEXT if dtype.kind in "UO" else dtype.name


def row_count(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def single_samples(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        for row in range(len(block)):
            yield block[row : row + 1]


def slice_arrays(arrays: Arrays, rows: int | slice | Array) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def join_arrays(pieces: Sequence[Arrays]) -> Arrays:
    """Concatenate each name's arrays along axis 0."""
    joined = {}
    for name in pieces[0]:
        joined[name] = np.concatenate([piece[name] for piece in pieces])
    return joined


def join_blocks(blocks: Sequence[Block]) -> Block:
    first = blocks[0]
    if len(blocks) == 1:
        return first

    def optional_column(name: str) -> Array | None:
        if getattr(first, name) is None:
            return None
        return np.concatenate([getattr(block, name) for block in blocks])

    arrays = join_arrays([block.arrays for block in blocks])
    ids = np.concatenate([block.ids for block in blocks])
    labels, fingerprints, targets = map(optional_column, ("labels", "fingerprints", "targets"))
    return Block(arrays, ids, labels, fingerprints, targets, join_arrays([block.columns for block in blocks]))


def regroup(blocks: Iterable[Block], rows_for: Callable[[Block], int]) -> Iterator[Block]:
    """Yield the same samples in blocks of the size that `rows_for` gives for their layout.

    A block ends early only at the end, or where the layout changes.
    """
    waiting: list[Block] = []
    rows_waiting = 0
    for block in blocks:
        if waiting and block.layout != waiting[0].layout:
            yield join_blocks(waiting)
            waiting, rows_waiting = [], 0
        block_rows = rows_for(block)
        while len(block):
            waiting.append(block[: block_rows - rows_waiting])
            block = block[block_rows - rows_waiting :]
            rows_waiting += len(waiting[-1])
            if rows_waiting == block_rows:
                full_block = join_blocks(waiting)
                waiting, rows_waiting = [], 0  # Let go of the pieces before the consumer works on the whole.
                yield full_block
    if waiting:
        yield join_blocks(waiting)


def fingerprint(arrays: Arrays) -> Array:
    """Return a 64-bit hash of each sample's values, the same on any machine and under any array names.

    Floats are hashed as float32, so a sample that was saved again as float64 is still recognised.
    """
    total = np.zeros(row_count(arrays), np.uint64)
    for array in arrays.values():
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(array, "<f4" if array.dtype.kind == "f" else None)
        total += hash_rows(values)
    return total


def hash_rows(array: Array) -> Array:
    """Return a 64-bit hash of each row's bytes. A text's does not depend on the longest one beside it."""
    if is_text(array):
        texts = array.reshape(len(array), -1).tolist()
        return np.array([xxh3_64_intdigest("\0".join(row).encode()) for row in texts], np.uint64)
    rows: Any = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(rows))


def fingerprints_as_text(fingerprints: Array) -> str:
    """Write fingerprints as a document holds them: 16 hex digits each."""
    return fingerprints.astype(">u8").tobytes().hex()


def fingerprints_from_text(text: str) -> Array:
    return np.frombuffer(bytes.fromhex(text), ">u8").astype(np.uint64)


def check_expansion(path: Path, size: int) -> None:
    """Refuse a compressed file that expands to `size` bytes, if that is both huge and far beyond its own size."""
    if size > MIN_EXPANSION_LIMIT_BYTES and size > MAX_EXPANSION * path.stat().st_size:
        raise InputError(
            f"{path} expands to more than {MIN_EXPANSION_LIMIT_BYTES >> 20:,} MiB and {MAX_EXPANSION} times "
            "its size; if that is right, save it uncompressed"
        )


def check_record_size(where: object, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise InputError(f"{where} claims {size:,} bytes for one sample; the limit is {MAX_RECORD_BYTES:,}")


def rows_per_block(row_bytes: int) -> int:
    """Return how many samples of this size to read at a time."""
    return max(1, min(8192, BLOCK_BYTES // max(1, row_bytes)))


def earlier_equals(values: Array) -> Array:
    """Count, for each value, how many equal values come before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
