"""A dataset that the author's function makes: from each file of a folder, or each row of a table, to named arrays."""

import itertools
import multiprocessing
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.host import map_in_order
from airflow_plugin.core.base.user_code import load_function
from airflow_plugin.core.data.blocks import Array, Arrays, Block
from airflow_plugin.core.data.class_numbers import composed
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.labels.folders import CLASS_LIST, FolderLabels
from airflow_plugin.core.data.labels.tables import read_column_table
from airflow_plugin.core.data.sounds import (
    AS_THEY_ARE,
    SET_A_RATE,
    features_of,
    has_sound_suffix,
    is_sound,
    read_sound,
    refuse_sound_that_is_easily_misread,
)
from airflow_plugin.core.data.source import SequentialSource, describe_block
from airflow_plugin.core.data.sources.tables import Table
from airflow_plugin.core.data.splits import check_one_whole_split
from airflow_plugin.core.data.text.table_files import file_in_cell, is_table
from airflow_plugin.core.data.text.transcripts import TRANSCRIPT_HEADINGS, read_transcripts, transcripts_of_files
from airflow_plugin.core.documents.dataset import SPEECH, SoundForm
from airflow_plugin.core.store.listing import list_files

_DOCUMENT = re.compile(r"(readme|licen[cs]e|notice)(\.\w+)?|.*\.md", re.IGNORECASE)
_SHARD = re.compile(r"-\d{3,}-of-\d{3,}[.-]|^(.*=.*/)?part[-.]\d")
"""As Hugging Face names the parts of one table, or Spark and Dask."""
_SHARD_EXAMPLE = "test-00000-of-00002.csv"
_MAX_ITEMS_AT_ONCE = 16
_WINDOW_COLUMN = "origin"
_load_once = cache(load_function)


class OwnPreprocessing(SequentialSource):
    def __init__(self, function: str, path: Path, hints: Hints, workers: int) -> None:
        self._function, self._workers, self.count = function, workers, None
        tables = _tables_of_rows(path)
        self._origins, self._item, classes = _rows_of(tables, hints) if tables else _files_in(path, hints)
        self._call = partial(_call, function, hints.sound)
        first = self._call([(self._name(0), self._item(0))])[0]
        self._has_windows = isinstance(first, list)
        self._array_names: list[str] = []
        self.count = None if self._has_windows else len(self._origins)
        first_sample = next(self._samples(0, first))
        self.description = describe_block(first_sample, has_ids=True, classes=classes)
        self.description.window_column = _WINDOW_COLUMN if self._has_windows else None
        self.description.sound = hints.sound
        if hints.task == SPEECH:  # Only the first has been seen.
            for tensor in self.description.tensors:
                tensor.shape = (-1,) if len(tensor.shape or ()) == 1 else tensor.shape
        if self._has_windows and self.description.has_text_labels:
            raise InputError("preprocess gives several windows for one sound, but a transcript is of the whole")

    def _name(self, row: int) -> str:
        return str(self._origins.ids[row])

    def stream(self) -> Iterator[Block]:
        """Call the function in other processes, since Python's threads would take turns."""
        total = len(self._origins)
        step = max(1, min(_MAX_ITEMS_AT_ONCE, total // (4 * self._workers)))
        chunks = (
            [(self._name(row), self._item(row)) for row in range(start, min(total, start + step))]
            for start in range(0, total, step)
        )
        call = self._call
        pool = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))
        if self._function == AS_THEY_ARE:  # Its libraries let other threads run, and take seconds to import.
            results = map_in_order(call, chunks, self._workers)
        else:
            results = map(call, chunks) if self._workers == 1 else map_in_order(call, chunks, self._workers, pool)
        try:
            for row, result in enumerate(itertools.chain.from_iterable(results)):
                yield from self._samples(row, result)
        except BrokenProcessPool:
            raise QuantgateError(f'a process that ran "{self._function}" died; it may have run out of memory') from None

    def _samples(self, row: int, result: Arrays | list[Arrays]) -> Iterator[Block]:
        origin, where = self._origins[row : row + 1], f'"{self._function}" gave "{self._name(row)}"'
        if isinstance(result, list) != self._has_windows or not result:
            raise InputError(f"{where} no sample, or it gives a list of windows for only some of the items")
        for number, window in enumerate(result if isinstance(result, list) else [result]):
            self._array_names = self._array_names or list(window)
            if set(window) != set(self._array_names):
                raise InputError(f"{where} the arrays {list(window)}, but the first one {self._array_names}")
            arrays = {name: window[name][np.newaxis] for name in self._array_names}
            sample = _with_own_label(origin, arrays.pop("label")) if "label" in arrays else origin
            texts = {name: arrays.pop(name) for name in list(arrays) if arrays[name].dtype.kind == "U"}
            sample = replace(sample, arrays=arrays, columns=sample.columns | texts)
            if self._has_windows:
                columns = sample.columns | {_WINDOW_COLUMN: origin.ids.astype(str)}
                sample = replace(sample, ids=np.array([f"{self._name(row)}#{number}"]), columns=columns)
            yield sample


def _with_own_label(sample: Block, label: Array) -> Block:
    if label.dtype.kind == "U":
        raise InputError(f'preprocess gave the label "{label.flat[0]}", but a number or an array is needed')
    if label.ndim == 1 and label.dtype.kind in "biu":
        return replace(sample, labels=label.astype(np.int64), targets=None)
    return replace(sample, labels=None, targets=label)


_Items = tuple[Block, Callable[[int], Any], list[str] | None]
"""Each item's id, label and columns; a function from an item's row to the argument of the call; and the classes."""


def _tables_of_rows(path: Path) -> list[Path]:
    """Return the one table, or its shards. Other tables in a folder are each a sample, such as a sensor's logs."""
    base, names = list_files(path)
    tables = [base / name for name in names if (path.is_file() or _SHARD.search(name)) and is_table(base / name)]
    check_one_whole_split(path, tables)
    return tables


def _rows_of(paths: list[Path], hints: Hints) -> _Items:
    table = Table(paths, hints)
    sounds = [name for name, cells in table.cells.items() if hints.sound and is_sound(file_in_cell(cells[0]) or b"")]
    if hints.sound and len(sounds) != 1:
        raise InputError(
            f"sample_rate is set, but {len(sounds)} columns of {paths[0]} hold sound; "
            "give a table with one such column, or a folder of sound files"
        )
    if sounds:
        return (
            table.rows(with_whole_numbers=True),
            lambda row: file_in_cell(table.cells[sounds[0]][row]) or b"",
            table.classes,
        )

    def row_as_dict(row: int) -> dict[str, Any]:
        cells = {name: column[row] for name, column in table.cells.items()}
        return {name: cell.item() if isinstance(cell, np.generic) else cell for name, cell in cells.items()}

    return table.rows(with_whole_numbers=True), row_as_dict, table.classes


def _files_in(path: Path, hints: Hints) -> _Items:
    base, names = list_files(path)
    names = [
        name for name in names if not _DOCUMENT.fullmatch(name) and base / name not in (hints.labels, hints.metadata)
    ]
    tables = [name for name in names if "/" not in name and is_table(base / name)]
    # Tables that are most of the folder are its samples, such as a sensor's logs.
    side_files = [CLASS_LIST] * (CLASS_LIST in names) + (tables if 2 * len(tables) < len(names) else [])
    files = sorted(set(names) - set(side_files), key=composed)
    if hints.sound:
        files, side_files = list(filter(has_sound_suffix, files)), [name for name in names if "/" not in name]
    else:
        refuse_sound_that_is_easily_misread([base / name for name in files])
    if not files:
        raise InputError(f"{path} holds no {'sound file, but sample_rate is set' if hints.sound else 'file to read'}")
    if files == tables:
        hints.note(f"preprocess gets each table as a file; to get rows, give one, or name them as {_SHARD_EXAMPLE}")
    if hints.task == SPEECH:
        return _transcribed(path, files, hints), lambda row: base / files[row], hints.classes
    labels = FolderLabels(base, files, side_files, hints)
    if labels.drawn:
        raise InputError('boxes and masks cannot follow what preprocess does to an image; let it return "label"')
    origins = Block({}, np.array(list(map(composed, files))), labels.numbers, None, labels.values, labels.columns)
    return origins, lambda row: base / files[row], labels.classes


def _transcribed(folder: Path, files: list[str], hints: Hints) -> Block:
    ids, where = list(map(composed, files)), hints.labels or folder
    can_have_some = hints.labels or (
        folder.is_dir() and not hints.without_labels and not _is_beside(hints.metadata, folder)
    )
    found = read_transcripts(where, hints.note, hints.label_names or TRANSCRIPT_HEADINGS) if can_have_some else None
    rows = transcripts_of_files(found, ids, where) if found else Block({}, np.array(ids))
    return replace(rows, columns=rows.columns | (read_column_table(hints.metadata, files) if hints.metadata else {}))


def _is_beside(metadata: Path | None, folder: Path) -> bool:
    """A table in the folder that is given as metadata is not the labels."""
    return metadata is not None and metadata.parent == folder


def _call(function: str, sound: SoundForm | None, items: list[tuple[str, Any]]) -> list[Arrays | list[Arrays]]:
    results: list[Arrays | list[Arrays]] = []
    for name, item in items:
        item = read_sound(item, sound, name) if sound else item
        if sound and sound.feature_extractor and function == AS_THEY_ARE:
            results.append(features_of(item, sound, name))
            continue
        try:
            result = _load_once(function)(item)
            is_windows = isinstance(result, list | Iterator)
            results.append([_as_arrays(window) for window in result] if is_windows else _as_arrays(result))
        except Exception as error:  # A generator raises only here, outside the loaded function's own guard.
            is_unread_sound = isinstance(item, Path) and has_sound_suffix(item.name)
            advice = f". It got the file's path; to get samples, set {SET_A_RATE}" if is_unread_sound else ""
            raise InputError(f'preprocess failed on "{name}": {error}{advice}') from None
    return results


def _as_arrays(sample: object) -> Arrays:
    named = sample if isinstance(sample, Mapping) else {"input": sample} if isinstance(sample, np.ndarray) else {}
    arrays = {str(name): np.asarray(values) for name, values in named.items()}
    numeric = [name for name, array in arrays.items() if array.dtype.kind in "biuf"]
    is_column = {name: array.dtype.kind == "U" and not array.ndim for name, array in arrays.items()}
    if not set(numeric) - {"label"} or not all(name in numeric or is_column[name] for name in arrays):
        raise InputError(f"it returned {sample!r:.60}, but a dict of numeric arrays is needed, or a list of such dicts")
    return arrays
