"""A CSV or Parquet table as a dataset, with a sample in each row."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from airflow_plugin.core.data.arrays import ID_ARRAY, checked_ids
from airflow_plugin.core.data.blocks import Array, Arrays, Block, join_arrays, row_count
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.labels import labels_from_text
from airflow_plugin.core.data.limits import MAX_COLUMN_CHARACTERS, rows_per_block
from airflow_plugin.core.data.source import SequentialSource, describe_block
from airflow_plugin.core.data.table_files import read_table
from airflow_plugin.core.wording.errors import InputError, quoted

_USUAL_LABEL_NAMES = ("label", "labels")


class Table:
    """The cells of some files with one heading, and the ids, labels and columns among them."""

    def __init__(self, paths: list[Path], hints: Hints) -> None:
        self.where, self._hints = paths[0], hints
        if hints.labels or hints.metadata:
            raise InputError("a table carries its own labels and columns: set label_feature, not labels or metadata")
        usual = {spelling for name in _USUAL_LABEL_NAMES for spelling in (name, name.title(), name.upper())}
        files = [read_table(path, {ID_ARRAY, *hints.columns, *(hints.label_names or usual)}) for path in paths]
        for path, file in zip(paths, files, strict=True):
            if {name: cells.dtype == object for name, cells in file.items()} != {
                name: cells.dtype == object for name, cells in files[0].items()
            }:
                raise InputError(f"{path} holds other columns than {paths[0]}; give one dataset's files")
        self.cells = join_arrays(files)
        if missing := [
            name for name in (*hints.label_names, *hints.columns, *hints.features) if name not in self.cells
        ]:
            raise InputError(f"{self.where} has no column {quoted(missing)}; it has {quoted(self.cells, 20)}")
        found = [name for name in self.cells if name in usual and not hints.outputs]
        self._label_names = hints.label_names or found[:1]
        self.classes = hints.classes

    @property
    def unclaimed(self) -> Arrays:
        """The cells that are not the id, the label or what `columns` names."""
        claimed = {ID_ARRAY, *self._label_names, *self._hints.columns}
        return {name: cells for name, cells in self.cells.items() if name not in claimed}

    def rows(self, with_whole_numbers: bool = False) -> Block:
        """Return every row's id, label and columns, with no arrays. Short texts are columns without being named."""
        ids = np.arange(row_count(self.cells))
        if ID_ARRAY in self.cells:
            ids = checked_ids(f'{self.where}: "{ID_ARRAY}"', self.cells[ID_ARRAY].astype(str))
        names = [name for name, cells in self.unclaimed.items() if _is_short_text(cells)]
        if with_whole_numbers:
            names += [name for name, cells in self.unclaimed.items() if cells.ndim == 1 and cells.dtype.kind in "biu"]
        rows = Block({}, ids, columns={name: self.cells[name].astype(str) for name in (*self._hints.columns, *names)})
        if not self._label_names:
            return rows
        cells = np.column_stack([self.cells[name].reshape(len(ids), -1).astype(str) for name in self._label_names])
        if (empty := np.flatnonzero((cells == "").any(axis=1))).size:
            raise InputError(f"{self.where}: row {empty[0] + 1:,} of the data has no label")
        are_names = bool(self._hints.label_offset)
        numbers, values, self.classes = labels_from_text(self.where, cells, self.classes, are_names)
        if values is not None and len(self._label_names) == 1:
            values = values.reshape(self.cells[self._label_names[0]].shape)
        return replace(rows, labels=numbers, targets=values)


def _is_short_text(cells: Array) -> bool:
    return cells.dtype == object and all(isinstance(cell, str) and len(cell) <= MAX_COLUMN_CHARACTERS for cell in cells)


class TableSource(SequentialSource):
    """The numbers of a row are one float32 vector, and a Parquet column of lists is an array of its own."""

    def __init__(self, paths: list[Path], hints: Hints) -> None:
        table = Table(paths, hints)
        numeric = {name: cells for name, cells in table.unclaimed.items() if cells.dtype != object}
        if texts := [name for name in hints.features if name not in numeric]:
            raise InputError(f"features names {quoted(texts)}, which is a label, a column or text")
        chosen = {name: numeric[name] for name in hints.features or numeric}
        if not chosen:
            raise InputError(f"{table.where} has no column of numbers; to read text or files, set preprocess")
        arrays = {name: cells for name, cells in chosen.items() if cells.ndim > 1}
        if scalars := [name for name in chosen if name not in arrays]:
            arrays["input"] = np.column_stack([chosen[name] for name in scalars]).astype(np.float32)
            hints.note(f"the input is made of {quoted(scalars, 12)}, in that order")
        rows = table.rows(with_whole_numbers=bool(hints.features))
        self._samples, self.count = replace(rows, arrays=arrays), len(rows)
        self.description = describe_block(self._samples, has_ids=ID_ARRAY in table.cells, classes=table.classes)
        self.description.features = list(chosen)

    def stream(self) -> Iterator[Block]:
        step = rows_per_block(self._samples.row_bytes)
        return (self._samples[start : start + step] for start in range(0, len(self._samples), step))
