"""Lining two sets of samples up by id. None is dropped to make them fit."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.data.source import Source, TargetsOf, keep_rows
from airflow_plugin.core.wording.errors import InputError, quoted


def row_order(reference: Source, other: Source, other_name: str) -> Array | None:
    """Return the row of `other` for each row of `reference`, or None if they are in step already."""
    reference_ids, other_ids = reference.ids(), other.ids()
    if not (reference.description.has_ids and other.description.has_ids) and len(reference_ids) == len(other_ids):
        # A file without ids has only its row numbers, which say nothing against ids of another kind.
        _refuse_shuffled_row_numbers(reference_ids if reference.description.has_ids else other_ids, other_name)
        return None
    if reference_ids.dtype.kind != other_ids.dtype.kind:
        reference_ids, other_ids = reference_ids.astype(str), other_ids.astype(str)
    if np.array_equal(reference_ids, other_ids):
        return None
    lacking, extra = np.setdiff1d(reference_ids, other_ids), np.setdiff1d(other_ids, reference_ids)
    if len(lacking) or len(extra) or len(reference_ids) != len(other_ids):
        detail = f"it lacks the samples {quoted(lacking, 4)}" if len(lacking) else f"it adds {quoted(extra, 4)}"
        raise InputError(
            f"{other_name} has {len(other_ids):,} samples and reference has {len(reference_ids):,}, and {detail}; "
            "both must come from the same dataset"
        )
    by_id = np.argsort(other_ids)
    return by_id[np.searchsorted(other_ids, reference_ids, sorter=by_id)]


def _refuse_shuffled_row_numbers(ids: Array, other_name: str) -> None:
    rows = np.arange(len(ids))
    if ids.dtype.kind == "i" and np.array_equal(np.sort(ids), rows) and not np.array_equal(ids, rows):
        raise InputError(
            f"of reference and {other_name}, one has shuffled row numbers as ids and the other has no ids, so their "
            "order is unclear; give recordings by URI, or add a sample_id array"
        )


@dataclass(frozen=True)
class AlignedSource:
    """A source, read in the order of the reference's samples."""

    source: Source
    order: Array | None = None
    """Its row for each row of the reference, or None if they are the same."""

    def in_order(self, column: Array) -> Array:
        return column if self.order is None else column[self.order]

    def own_row(self, reference_row: int) -> int:
        return reference_row if self.order is None else int(self.order[reference_row])

    def labels(self) -> Array | None:
        if not self.source.description.labelled:
            return None
        labels = self.catalog.labels
        return None if labels is None else self.in_order(labels)

    def fingerprints(self) -> Array:
        return self.in_order(self.catalog.source_fingerprints())

    def targets(self) -> "AlignedSource | None":
        """Return the labels that are more than class numbers, as a source whose one array is `label`."""
        return AlignedSource(TargetsOf(self.source), self.order) if self.source.description.target else None

    @cached_property
    def catalog(self) -> Block:
        """The catalog, in the source's own order."""
        return self.source.whole_catalog()

    def read(self, reference_rows: Array | None = None) -> Iterator[Block]:
        blocks = self.source.read() if self.order is None else _read_reordered(self.source, self.order)
        return keep_rows(blocks, reference_rows)


def _read_reordered(source: Source, order: Array) -> Iterator[Block]:
    """Yield the rows in the given order, by way of a temporary file. The blocks' ids are then row numbers."""
    with tempfile.TemporaryFile() as file:
        row_type = _write_rows(source, file)
        size, step = row_type.itemsize, rows_per_block(row_type.itemsize)
        for start in range(0, len(order), step):
            row_numbers = order[start : start + step]
            content = b"".join(os.pread(file.fileno(), size, row * size) for row in row_numbers.tolist())
            rows = np.frombuffer(content, row_type)
            yield Block({name: rows[name] for name in row_type.names or ()}, row_numbers)


def _write_rows(source: Source, file: IO[bytes]) -> np.dtype[Any]:
    """Write each sample's arrays as one record of fixed size, and return that record's type."""
    row_type = None
    for block in source.read():
        block_type = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in block.arrays.items()])
        if row_type is not None and row_type != block_type:
            raise InputError("the samples differ in both order and shape; store them in the same order")
        row_type, rows = block_type, np.empty(len(block), block_type)
        for name, array in block.arrays.items():
            rows[name] = array
        file.write(rows.tobytes())
    file.flush()
    assert row_type is not None
    return row_type


def in_step(streams: Sequence[Iterator[Block]], most_values: int) -> Iterator[list[Block]]:
    """Yield one block from each stream at a time, all of equal length. Reading each to its end also verifies it."""
    current = [next(stream, None) for stream in streams]
    while blocks := [block for block in current if block is not None]:
        if len(blocks) < len(streams):
            raise InputError("the recordings and the dataset differ in their number of usable samples")
        values_per_sample = sum(array[:1].size for array in blocks[0].arrays.values())
        rows = min(*map(len, blocks), max(1, most_values // max(1, values_per_sample)))
        yield [block[:rows] for block in blocks]
        current = [
            block[rows:] if len(block) > rows else next(stream, None)
            for block, stream in zip(blocks, streams, strict=True)
        ]
