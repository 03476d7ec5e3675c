"""The interface of everything that holds samples: a user's files, a prepared dataset or a recording."""

import abc
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array, Block, join_blocks, rows_per_block, type_name
from airflow_plugin.core.data.tensor_matching import may_be_a_column
from airflow_plugin.core.documents.dataset import BACKGROUND, Description
from airflow_plugin.core.documents.evaluation import CLASS_NAMES
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.store.shards import even_share

Rows = range | Array | None
"""Ascending row numbers, or None for all."""


class Source(abc.ABC):
    description: Description
    count: int | None
    """The number of samples, or None while counting them would take a pass over the data."""

    @abc.abstractmethod
    def read(self, rows: Rows = None) -> Iterator[Block]: ...

    def catalog(self) -> Iterator[Block]:
        """Yield what is small of every row, which is all but its arrays and its target. No image is decoded."""
        for block in self.read():
            yield replace(block, arrays={}, fingerprints=block.source_fingerprints(), targets=None)

    def read_targets(self) -> Iterator[Array]:
        return (block.targets for block in self.read() if block.targets is not None)

    def whole_catalog(self) -> Block:
        return join_blocks(list(self.catalog()))

    def ids(self) -> Array:
        if not self.description.has_ids:
            return np.arange(self.total())
        return np.concatenate([block.ids for block in self.catalog()])

    def total(self) -> int:
        """Return the number of samples, counting them if need be."""
        if self.count is None:
            self.count = sum(map(len, self.read()))
        return self.count

    def shard(self, index: int, count: int) -> range:
        """Return the rows of one of `count` shards."""
        return even_share(self.total(), index, count)

    def head(self, count: int, rows: Rows = None) -> list[Block]:
        """Return up to `count` samples from the start, without reading on to the end."""
        blocks = []
        for block in self.read(rows):
            blocks.append(block[:count])
            count -= len(block)
            if count <= 0:
                break
        return blocks

    def first_sample(self) -> Block:
        return self.head(1)[0]


class SequentialSource(Source):
    """A source that can only be read from start to end, which is also what verifies its checksums."""

    @abc.abstractmethod
    def stream(self) -> Iterator[Block]:
        """Yield every sample."""

    def read(self, rows: Rows = None) -> Iterator[Block]:
        return keep_rows(self.stream(), rows)


class ChainedSource(SequentialSource):
    """Several files of one dataset, one after another."""

    def __init__(self, sources_by_file: dict[str, Source]) -> None:
        self._sources = list(sources_by_file.values())
        self.description = self._sources[0].description
        for file, source in sources_by_file.items():
            if _schema(source.description) != _schema(self.description):
                first_file = next(iter(sources_by_file))
                raise InputError(f"{file} holds other arrays than {first_file}; give one dataset's files")
        known_counts = [source.count for source in self._sources if source.count is not None]
        self.count = sum(known_counts) if len(known_counts) == len(self._sources) else None

    def stream(self) -> Iterator[Block]:
        start = 0
        for source in self._sources:
            for block in source.read():
                # Each file numbers its own rows from 0.
                yield block if self.description.has_ids else replace(block, ids=np.arange(start, start + len(block)))
                start += len(block)


class InMemory(SequentialSource):
    def __init__(self, samples: Block, has_ids: bool, classes: list[str] | None = None) -> None:
        self._samples, self.count = samples, len(samples)
        self.description = describe_block(samples, has_ids, classes)

    def stream(self) -> Iterator[Block]:
        step = rows_per_block(self._samples.row_bytes)
        return (self._samples[start : start + step] for start in range(0, len(self._samples), step))


class SomeRows(SequentialSource):
    """The given rows of another source, under the ids that they have there."""

    def __init__(self, source: Source, rows: Array) -> None:
        self._source, self._rows = source, rows
        self.description, self.count = source.description, len(rows)

    def stream(self) -> Iterator[Block]:
        return self._source.read(self._rows)

    def ids(self) -> Array:
        ids: Array = self._source.ids()[self._rows]
        return ids


class TargetsOf(SequentialSource):
    """Another source's targets, as its one array `label`."""

    def __init__(self, source: Source) -> None:
        self._source, self.description, self.count = source, source.description, source.count

    def stream(self) -> Iterator[Block]:
        return (Block({"label": targets}, np.arange(len(targets))) for targets in self._source.read_targets())


def keep_rows(blocks: Iterable[Block], rows: Rows, start: int = 0) -> Iterator[Block]:
    """Yield only the wanted rows of consecutive blocks, whose first sample is row `start`."""
    for block in blocks:
        kept = block[rows_within(rows, start, len(block))]
        if len(kept):
            yield kept
        start += len(block)


def rows_within(rows: Rows, start: int, count: int) -> slice | Array:
    """Return the index of the wanted rows in a block that holds `count` rows from `start`."""
    if rows is None:
        return slice(None)
    if isinstance(rows, range):
        return slice(max(0, rows.start - start), max(0, rows.stop - start))
    low, high = np.searchsorted(rows, [start, start + count])
    return rows[low:high] - start


def describe_arrays(block: Block) -> list[Tensor]:
    return [
        Tensor(name=name, dtype=type_name(array.dtype), shape=array.shape[1:]) for name, array in block.arrays.items()
    ]


def describe_block(block: Block, has_ids: bool = False, classes: list[str] | None = None) -> Description:
    """Describe a source by some of its samples."""
    targets = block.targets
    return Description(
        tensors=describe_arrays(block),
        labelled=block.labels is not None,
        has_ids=has_ids,
        classes=classes,
        target=None
        if targets is None
        else Tensor(name="label", dtype=type_name(targets.dtype), shape=targets.shape[1:]),
        columns=list(block.columns),
    )


def _schema(description: Description) -> object:
    """Return what the files of one dataset must agree on. Their samples' shapes may differ."""
    types = {tensor.name: tensor.dtype for tensor in description.tensors}
    return types, description.labelled, description.target is None, set(description.columns), description.has_ids


def column_names(source: Source) -> list[str]:
    description = source.description
    return [*description.columns, *(tensor.name for tensor in description.tensors if may_be_a_column(tensor))]


def read_cells(source: Source, catalog: Block, name: str, argument: str) -> Array:
    if name in source.description.columns:
        return catalog.columns[name]
    if name in (known := column_names(source)):
        return np.concatenate([block.arrays[name] for block in source.read()])
    has = f"only the columns {quoted(known, 12)}" if known else "no columns"
    raise InputError(
        f'{argument} is "{name}", but the dataset has {has}. '
        "A column is one text or whole number for each sample; in a table, name one of numbers in columns"
    )


def group_names(source: Source, catalog: Block, group_by: str | None) -> list[str] | None:
    """Return each sample's group: by `group_by`, or else the recording that it is a window of."""
    if not (column := group_by or source.description.window_column):
        return None
    is_the_class = column in CLASS_NAMES and column not in column_names(source) and catalog.labels is not None
    cells = catalog.labels if is_the_class else read_cells(source, catalog, column, "group_by")
    refuse_empty_groups(column, names := list(map(str, np.asarray(cells).tolist())))
    return names


def is_background(description: Description, catalog: Block) -> Array:
    """Mark the samples that are only searched."""
    column = description.background_column
    return np.asarray(catalog.columns[column] == BACKGROUND) if column else np.zeros(len(catalog), bool)


def refuse_empty_groups(name: str, values: Collection[str]) -> None:
    if "" in values:
        raise InputError(f'group_by is "{name}", but some samples have nothing in that column')
