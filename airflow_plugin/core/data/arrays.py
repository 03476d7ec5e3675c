"""Datasets held as whole arrays: .npz, .npy and IDX."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.data.array_files import ArrayFile, read_side_by_side
from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.data.labels import class_numbers, number_named_labels
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.data.source import SequentialSource
from airflow_plugin.core.documents.dataset import Description
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError, quoted

ID_ARRAY = "sample_id"


class ArraySource(SequentialSource):
    """Arrays with one row for each sample. The labels and the ids are small, and are held in memory."""

    def __init__(
        self, where: object, arrays: dict[str, ArrayFile], labels: ArrayFile | None, classes: list[str] | None
    ) -> None:
        ids = arrays.get(ID_ARRAY)
        self._arrays = {name: array for name, array in arrays.items() if name != ID_ARRAY}
        if not self._arrays:
            raise InputError(f"{where} holds labels or ids, but no array of samples")
        self.count = _common_length([column for column in (*self._arrays.values(), labels, ids) if column])
        if texts := [name for name, array in self._arrays.items() if array.dtype.kind in "US"]:
            raise InputError(f"{where} holds text in {quoted(texts)}; if those are labels, set label_feature")
        self._ids = _read_ids(ids) if ids else None
        self._labels = None
        if labels:
            self._labels, classes = _read_labels(labels, classes)
        tensors = [
            Tensor(name=name, dtype=file.dtype.name, shape=file.shape[1:]) for name, file in self._arrays.items()
        ]
        self.description = Description(
            tensors=tensors, labelled=labels is not None, has_ids=ids is not None, classes=classes
        )

    def ids(self) -> Array:
        return super().ids() if self._ids is None else self._ids

    def stream(self) -> Iterator[Block]:
        for rows, arrays in read_side_by_side(self._arrays):
            ids = np.arange(rows.start, rows.stop) if self._ids is None else self._ids[rows]
            yield Block(arrays, ids, None if self._labels is None else self._labels[rows])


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


def _read_labels(file: ArrayFile, classes: list[str] | None) -> tuple[Array, list[str] | None]:
    """Return each sample's class number, and the class list, which labels that are text can supply."""
    if file.dtype.kind in "US":
        return number_named_labels(file.where, _read_texts(file), classes)
    blocks = file.rows(rows_per_block(file.row_bytes))
    return np.concatenate([class_numbers(file.where, block) for block in blocks]), classes


def _read_texts(file: ArrayFile) -> list[str]:
    values = file.whole().reshape(-1).tolist()
    return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]


def _read_ids(file: ArrayFile) -> Array:
    if len(file.shape) != 1 or file.dtype.kind not in "iuUS":
        raise InputError(f"{file.where} must be one whole number or one text for each sample")
    ids = file.whole().astype(np.int64) if file.dtype.kind in "iu" else np.array(_read_texts(file))
    distinct, counts = np.unique(ids, return_counts=True)
    if len(distinct) < len(ids):
        raise InputError(f"{file.where} repeats {quoted(distinct[counts > 1][:3])}; ids must be unique")
    return ids
