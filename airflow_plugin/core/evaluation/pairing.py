"""Lining two sets of samples up by id. Nothing is cut, and nothing is paired by position."""

import os
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.wording.errors import InputError, quoted


def row_order(reference: Source, other: Source, name: str) -> Array | None:
    """The row of `other` for each row of `reference`, or None if they are in step already."""
    ours, theirs = reference.ids(), other.ids()
    with_ids = reference.description.has_ids, other.description.has_ids
    if not all(with_ids) and len(ours) == len(theirs):
        # A file without ids has its row numbers, which say nothing against ids of another kind.
        given = ours if with_ids[0] else theirs
        rows = np.arange(len(given))
        if given.dtype.kind == "i" and np.array_equal(np.sort(given), rows) and not np.array_equal(given, rows):
            raise InputError(
                f"of reference and {name}, one has shuffled row numbers as ids and the other has no ids, so their "
                "order is unclear; give recordings by URI, or add a sample_id array"
            )
        return None
    if ours.dtype.kind != theirs.dtype.kind:
        ours, theirs = ours.astype(str), theirs.astype(str)
    if np.array_equal(ours, theirs):
        return None
    lacking, extra = np.setdiff1d(ours, theirs), np.setdiff1d(theirs, ours)
    if len(lacking) or len(extra) or len(ours) != len(theirs):
        detail = f"it lacks the samples {quoted(lacking, 4)}" if len(lacking) else f"it adds {quoted(extra, 4)}"
        raise InputError(
            f"{name} has {len(theirs):,} samples and reference has {len(ours):,}, and {detail}; "
            "both must come from the same dataset"
        )
    by_id = np.argsort(theirs)
    return by_id[np.searchsorted(theirs, ours, sorter=by_id)]


def read_in_order(source: Source, order: Array | None) -> Iterator[Block]:
    """The rows in the given order, by way of a temporary file. The blocks' ids are then row numbers."""
    if order is None:
        yield from source.read()
        return
    with tempfile.TemporaryFile() as file:
        record = None
        for block in source.read():
            fields = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in block.arrays.items()])
            if record not in (None, fields):
                raise InputError("the samples differ in both order and shape; store them in the same order")
            record, rows = fields, np.empty(len(block), fields)
            for name, array in block.arrays.items():
                rows[name] = array
            file.write(rows.tobytes())
        file.flush()
        assert record and record.names
        size, step = record.itemsize, rows_per_block(record.itemsize)
        for start in range(0, len(order), step):
            wanted = order[start : start + step]
            rows = np.frombuffer(b"".join(os.pread(file.fileno(), size, row * size) for row in wanted.tolist()), record)
            yield Block({name: rows[name] for name in record.names}, wanted)


def in_step(streams: Iterable[Iterable[Block]], most_values: int) -> Iterator[list[Block]]:
    """Blocks of equal length from each stream. Every stream is read to its end, which verifies it."""
    iterators = [iter(stream) for stream in streams]
    held = [next(iterator, None) for iterator in iterators]
    while blocks := [block for block in held if block is not None]:
        if len(blocks) < len(held):
            raise InputError("the recordings and the dataset differ in their number of usable samples")
        values = sum(array[:1].size for array in blocks[0].arrays.values())
        rows = min(*map(len, blocks), max(1, most_values // max(1, values)))
        yield [block[:rows] for block in blocks]
        held = [b[rows:] if len(b) > rows else next(it, None) for b, it in zip(blocks, iterators, strict=True)]
