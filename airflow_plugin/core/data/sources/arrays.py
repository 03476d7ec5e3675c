"""Datasets held as whole arrays: .npz, .npy and IDX."""

import contextlib
import errno
import math
import shutil
import struct
import tempfile
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from airflow_plugin.core.base.errors import InputError, first_line, quoted
from airflow_plugin.core.data.blocks import (
    BLOCK_BYTES,
    Array,
    Arrays,
    Block,
    check_expansion,
    check_record_size,
    rows_per_block,
    slice_arrays,
    type_name,
)
from airflow_plugin.core.data.class_numbers import class_numbers, number_named_labels
from airflow_plugin.core.data.compression import first_bytes, looks_compressed, open_stream
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.source import SequentialSource
from airflow_plugin.core.documents.dataset import TASKS_WITH_TEXT_LABELS, Description
from airflow_plugin.core.documents.tensor import Tensor

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
"""IDX is the format of MNIST. Its third byte names the type."""
_Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
# What zipfile and NumPy's header parser raise on damaged bytes.
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError, struct.error,
    SyntaxError, tokenize.TokenError, TypeError, OverflowError,
)  # fmt: skip
ID_ARRAY = "sample_id"
WINDOW_ARRAY = "window_of"
"""The column of an .npz that names the file from which each sample was cut."""
_PARSING = threading.Lock()
"""NumPy parses a header as Python, which some releases of 3.11 and 3.12 cannot do on two threads at once."""


@contextlib.contextmanager
def _refusing_damage(where: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"{where} is damaged: {first_line(error, 200)}") from None
    except OSError as error:
        if error.errno not in (None, errno.EINVAL):  # A damaged offset makes an invalid seek.
            raise
        raise InputError(f"{where} is damaged: {first_line(error, 200)}") from None


@dataclass(frozen=True)
class ArrayFile:
    """One stored array, of which only the header has been read."""

    where: str
    """Its name in error messages."""
    open: _Opener
    offset: int
    """Where the values start."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool = False

    def __post_init__(self) -> None:
        if self.dtype.hasobject:
            raise InputError(f"{self.where} is an object array, which is never unpickled; save numeric arrays")
        if self.dtype.kind not in "biufcUS":
            raise InputError(f"{self.where} has the type {self.dtype}; save plain numeric arrays")
        if any(size < 0 for size in self.shape):
            raise InputError(f"{self.where} is damaged: its shape is {self.shape}")
        check_record_size(self.where, self.row_bytes)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def rows(self, step: int) -> Iterator[Array]:
        """Yield blocks of `step` rows, in native byte order and C order."""
        with _refusing_damage(self.where), self.open() as file:
            file.read(self.offset)
            read_rows = self._rows_in_fortran_order if self.fortran_order else self._rows_in_c_order
            for block in read_rows(file, step):
                yield np.ascontiguousarray(block, self.dtype.newbyteorder("="))

    def whole(self) -> Array:
        no_rows = np.empty((0, *self.shape[1:]), self.dtype.newbyteorder("="))
        return np.concatenate([no_rows, *self.rows(max(1, BLOCK_BYTES // max(1, self.row_bytes)))])

    def _rows_in_c_order(self, file: IO[bytes], step: int) -> Iterator[Array]:
        for start in range(0, self.shape[0], step):
            count = min(step, self.shape[0] - start)
            data = file.read(count * self.row_bytes)
            if len(data) < count * self.row_bytes:
                raise InputError(f"{self.where} is cut short in row {start + len(data) // self.row_bytes:,}")
            if start + count == self.shape[0] and file.read(1):  # Reading to the end verifies the checksum.
                raise InputError(f"{self.where} is damaged: it holds more data than its shape {self.shape}")
            yield np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:])

    def _rows_in_fortran_order(self, file: IO[bytes], step: int) -> Iterator[Array]:
        """A sample is spread over the whole file, which is mapped afresh for each block to bound memory."""
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            if copy.tell() != self.shape[0] * self.row_bytes:
                raise InputError(f"{self.where} is damaged: its size does not match its shape {self.shape}")
            copy.flush()
            for start in range(0, self.shape[0], step):
                mapped = np.memmap(copy, self.dtype, "r", shape=self.shape, order="F")
                yield np.array(mapped[start : start + step], order="C")


def read_side_by_side(files: dict[str, ArrayFile]) -> Iterator[tuple[slice, Arrays]]:
    """Yield the same rows of each array, a block at a time, with those rows' place."""
    step = rows_per_block(sum(file.row_bytes for file in files.values()))
    streams = [file.rows(step) for file in files.values()]
    for number, blocks in enumerate(zip(*streams, strict=True)):
        start = number * step
        yield slice(start, start + len(blocks[0])), dict(zip(files, blocks, strict=True))


def _read_npy_header(where: str, opener: _Opener, size: int) -> ArrayFile:
    with _refusing_damage(where), opener() as file:
        version = np.lib.format.read_magic(file)
        read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        with _PARSING:
            shape, fortran_order, dtype = read(file)
        array = ArrayFile(where, opener, file.tell(), shape, dtype, fortran_order and len(shape) > 1)
    if (needed := array.offset + math.prod(shape) * dtype.itemsize) != size:
        raise InputError(f"{where} is cut short or damaged: its shape {shape} needs {needed:,} bytes, not {size:,}")
    return array


def open_npy(path: Path) -> ArrayFile:
    return _read_npy_header(str(path), partial(open_stream, path, False), path.stat().st_size)


def open_npz(path: Path, is_wanted: Callable[[str], bool] = lambda name: True) -> dict[str, ArrayFile]:
    @contextlib.contextmanager
    def open_member(info: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(info) as file:
            yield file

    with _refusing_damage(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if not members or not all(info.filename.endswith(".npy") for info in members):
        raise InputError(f"{path} is a zip archive, but not an .npz of arrays; if it holds a dataset, unpack it")
    if any(info.comment for info in members):  # A damaged length there hides the members that follow.
        raise InputError(f"{path} is damaged: its list of arrays is malformed")
    check_expansion(path, sum(info.file_size for info in members))
    arrays = {}
    for info in members:
        if is_wanted(name := info.filename.removesuffix(".npy")):
            arrays[name] = _read_npy_header(f'{path} (array "{name}")', partial(open_member, info), info.file_size)
    return arrays


def is_idx(head: bytes) -> bool:
    """Tell whether a file starts as IDX does: two zeros, the type, and the number of axes."""
    return len(head) >= 8 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and 1 <= head[3] <= 8


def open_idx(path: Path) -> ArrayFile:
    compressed = looks_compressed(first_bytes(path))
    head = first_bytes(path, 36, compressed)
    with _refusing_damage(path):
        shape = struct.unpack_from(f">{head[3]}I", head, 4)
    opener = partial(open_stream, path, compressed)
    array = ArrayFile(str(path), opener, 4 + 4 * len(shape), shape, np.dtype(_IDX_TYPES[head[2]]))
    if compressed:
        check_expansion(path, shape[0] * array.row_bytes)
    return array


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
        self._labels, classes = (None, hints.classes)
        if labels and not (labels.dtype.kind == "U" and hints.task in TASKS_WITH_TEXT_LABELS):
            self._labels, classes = _read_labels(labels, hints)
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
    return Tensor(name=name, dtype=type_name(file.dtype), shape=file.shape[1:])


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
