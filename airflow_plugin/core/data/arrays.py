"""Datasets held as whole arrays: .npz, .npy and IDX."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.data.array_files import ArrayFile, read_side_by_side
from airflow_plugin.core.data.blocks import Array, Block, slice_arrays
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.labels import class_numbers, number_named_labels
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.data.source import SequentialSource
from airflow_plugin.core.documents.dataset import Description
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError, quoted

ID_ARRAY = "sample_id"

WINDOW_ARRAY = "window_of"
"""The column of an .npz that names the file from which each sample was cut."""


class ArraySource(SequentialSource):
    """Arrays with one row for each sample. Class numbers, ids and columns are small, and are held in memory."""

    def __init__(self, where: object, arrays: dict[str, ArrayFile], labels: ArrayFile | None, hints: Hints) -> None:
        ids = arrays.get(ID_ARRAY)
        others = {name: array for name, array in arrays.items() if name != ID_ARRAY}
        if missing := [name for name in hints.columns if name not in others]:
            raise InputError(f"columns names {quoted(missing)}, but {where} has {quoted(others)}")
        columns = [name for name, array in others.items() if array.dtype.kind in "US" or name in hints.columns]
        self._arrays = {name: array for name, array in others.items() if name not in columns}
        if not self._arrays:
            raise InputError(f"{where} holds labels, ids or text, but no array of samples")
        self.count = _common_length([column for column in (*others.values(), labels, ids) if column])
        self._columns = {name: _read_column(others[name]) for name in columns}
        if labels is None and (texts := [name for name in columns if name not in hints.columns]):
            hints.note(f"{where} holds text in {quoted(texts)}; if those are labels, set label_feature")
        self._ids = _read_ids(ids) if ids else None
        self._labels, classes = _read_labels(labels, hints) if labels else (None, hints.classes)
        self._targets = labels if self._labels is None else None
        self.description = Description(
            tensors=[_describe(name, file) for name, file in self._arrays.items()],
            labelled=self._labels is not None,
            has_ids=ids is not None,
            classes=classes,
            target=_describe("label", self._targets) if self._targets else None,
            columns=columns,
            window_column=WINDOW_ARRAY if WINDOW_ARRAY in columns else None,
        )

    def ids(self) -> Array:
        return super().ids() if self._ids is None else self._ids

    def stream(self) -> Iterator[Block]:
        files = self._arrays | ({ID_ARRAY: self._targets} if self._targets else {})  # No array has that name.
        for rows, arrays in read_side_by_side(files):
            ids = np.arange(rows.start, rows.stop) if self._ids is None else self._ids[rows]
            labels, targets = None if self._labels is None else self._labels[rows], arrays.pop(ID_ARRAY, None)
            yield Block(arrays, ids, labels, None, targets, slice_arrays(self._columns, rows))

    def read_targets(self) -> Iterator[Array]:
        assert self._targets
        return self._targets.rows(rows_per_block(self._targets.row_bytes))


def _describe(name: str, file: ArrayFile) -> Tensor:
    return Tensor(name=name, dtype=file.dtype.name, shape=file.shape[1:])


def _common_length(columns: list[ArrayFile]) -> int:
    first = columns[0]
    for column in columns:
        if not column.shape:
            raise InputError(f"{column.where} is a single value; samples must lie along axis 0")
        if column.shape[0] != first.shape[0]:
            raise InputError(
                f"{column.where} has {column.shape[0]:,} rows, but {first.where} has "
                f"{first.shape[0]:,}; every array needs one row for each sample"
            )
        if 0 in column.shape:
            raise InputError(f"{column.where} holds no samples: its shape is {column.shape}")
    return first.shape[0]


def _read_labels(file: ArrayFile, hints: Hints) -> tuple[Array | None, list[str] | None]:
    """Return each sample's class number, if the labels are such, and the class list, which texts can supply."""
    if file.dtype.kind in "US":
        return number_named_labels(file.where, _read_texts(file), hints.classes)
    blocks = []
    for block in file.rows(rows_per_block(file.row_bytes)):
        if (numbers := class_numbers(block, bool(hints.label_offset))) is None:
            return None, hints.classes
        blocks.append(numbers)
    return np.concatenate(blocks), hints.classes


def _read_texts(file: ArrayFile) -> list[str]:
    values = file.whole().reshape(-1).tolist()
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def _read_column(file: ArrayFile) -> Array:
    if file.row_bytes != file.dtype.itemsize or file.dtype.kind not in "biuUS":
        raise InputError(f"{file.where} must be one whole number or one text for each sample")
    return np.array(_read_texts(file))


def _read_ids(file: ArrayFile) -> Array:
    if len(file.shape) != 1 or file.dtype.kind not in "iuUS":
        raise InputError(f"{file.where} must be one whole number or one text for each sample")
    return checked_ids(file.where, file.whole().astype(np.int64) if file.dtype.kind in "iu" else _read_column(file))


def checked_ids(where: str, ids: Array) -> Array:
    distinct, counts = np.unique(ids, return_counts=True)
    if len(distinct) < len(ids):
        raise InputError(f"{where} repeats {quoted(distinct[counts > 1][:3])}; ids must be unique")
    return ids
