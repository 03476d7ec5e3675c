"""Datasets held as whole arrays: .npz, .npy and IDX."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.data.array_files import ArrayFile
from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.data.labels import class_numbers, name_labels
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.data.source import Description, Stream
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError, quoted

ID_ARRAY = "sample_id"


class ArraySource(Stream):
    def __init__(
        self, where: object, arrays: dict[str, ArrayFile], labels: ArrayFile | None, classes: list[str] | None
    ) -> None:
        ids = arrays.get(ID_ARRAY)
        self._arrays = {name: array for name, array in arrays.items() if array is not ids}
        if not self._arrays:
            raise InputError(f"{where} holds labels or ids, but no array of samples")
        columns = list(filter(None, [*self._arrays.values(), labels, ids]))
        for column in columns:
            if not column.shape:
                raise InputError(f"{column.where} is a single value; samples must lie along axis 0")
            if column.shape[0] != columns[0].shape[0]:
                raise InputError(
                    f"{column.where} has {column.shape[0]:,} rows, but {columns[0].where} has "
                    f"{columns[0].shape[0]:,}; every array needs one row for each sample"
                )
            if 0 in column.shape:
                raise InputError(f"{column.where} holds no samples: its shape is {column.shape}")
        if texts := [name for name, array in self._arrays.items() if array.dtype.kind in "US"]:
            raise InputError(f"{where} holds text in {quoted(texts)}; if those are labels, set label_feature")
        self.count = columns[0].shape[0]
        self._ids = None if ids is None else _read_ids(ids)
        self._labels = None
        if labels:
            self._labels, classes = read_labels(labels, classes)
        self.description = Description(
            tensors=[Tensor(name=name, dtype=a.dtype.name, shape=a.shape[1:]) for name, a in self._arrays.items()],
            labelled=labels is not None,
            has_ids=ids is not None,
            classes=classes,
        )

    def ids(self) -> Array:
        return super().ids() if self._ids is None else self._ids

    def stream(self) -> Iterator[Block]:
        step = rows_per_block(sum(array.row_bytes for array in self._arrays.values()))
        for number, values in enumerate(zip(*(a.rows(step) for a in self._arrays.values()), strict=True)):
            rows = slice(number * step, number * step + len(values[0]))
            yield Block(
                dict(zip(self._arrays, values, strict=True)),
                np.arange(rows.start, rows.stop) if self._ids is None else self._ids[rows],
                None if self._labels is None else self._labels[rows],
            )


def read_labels(file: ArrayFile, classes: list[str] | None) -> tuple[Array, list[str] | None]:
    if file.dtype.kind in "US":
        return name_labels(file.where, [_text(name) for name in file.whole().reshape(-1).tolist()], classes)
    blocks = file.rows(rows_per_block(file.row_bytes))
    return np.concatenate([class_numbers(file.where, block) for block in blocks]), classes


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _read_ids(file: ArrayFile) -> Array:
    if len(file.shape) != 1 or file.dtype.kind not in "iuUS":
        raise InputError(f"{file.where} must be one whole number or one text for each sample")
    ids = file.whole()
    ids = ids.astype(np.int64) if ids.dtype.kind in "iu" else np.array([_text(item) for item in ids.tolist()])
    distinct, counts = np.unique(ids, return_counts=True)
    if len(distinct) < len(ids):
        raise InputError(f"{file.where} repeats {quoted(distinct[counts > 1][:3])}; ids must be unique")
    return ids
