"""Reading a table that says something of each file. Its columns can be in any order, with or without a heading."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import MAX_COLUMN_CHARACTERS, Array, Arrays
from airflow_plugin.core.data.class_numbers import composed
from airflow_plugin.core.data.text.delimited import NAME_HEADINGS, TextRow, heading_word
from airflow_plugin.core.data.text.table_files import possible_text_rows

_FILE_NAME = re.compile(r"\.(jpe?g|png|bmp|gif|webp|tiff?|wav|flac|ogg|mp3)$", re.IGNORECASE)
_LABEL_HEADINGS_BY_PREFERENCE = ({"label"}, NAME_HEADINGS - {"name", "names"}, {"classid", "labelid", "classindex"})


class FileFinder:
    """Finds the file that a cell names: by its path, or by its name or stem where no other file has the same."""

    def __init__(self, files: Sequence[str]) -> None:
        paths = list(map(composed, files))
        names = list(map(posixpath.basename, paths))
        stems = [posixpath.splitext(name)[0] for name in names]
        self._places: dict[str, int] = {}
        for keys in (stems, names, paths):
            counts = Counter(keys)
            self._places |= {key: place for place, key in enumerate(keys) if counts[key] == 1}

    def place_of(self, cell: str) -> int | None:
        path = posixpath.normpath(cell.replace("\\", "/"))
        return self._places.get(path, self._places.get(posixpath.basename(path)))


class LabelTable(NamedTuple):
    cells: Array
    """Each file's label, as [files, label columns]."""
    columns: Arrays
    place_of: Callable[[int], str]


def read_label_table(
    path: Path, files: Sequence[str], label_names: list[str], note: Callable[[str], None] = lambda text: None
) -> LabelTable:
    table = _FileTable(path, files)
    label_columns = list(map(table.place_of_heading, label_names)) or [table.find_label_column(note)]
    rows = table.row_of_each_file(label_columns)
    return LabelTable(
        np.array([[row.cell(column) for column in label_columns] for row in rows]),
        table.columns(rows, label_columns),
        lambda file: f'{path}, line {rows[file].line}, for "{files[file]}"',
    )


def read_column_table(path: Path, files: Sequence[str]) -> Arrays:
    table = _FileTable(path, files)
    if not table.heading:
        raise InputError(f"{path} needs a heading that names its columns")
    return table.columns(table.row_of_each_file([]), [])


class _FileTable:
    def __init__(self, path: Path, files: Sequence[str]) -> None:
        self._path, self._files, self._finder = path, files, FileFinder(files)
        self._rows, self.file_column = _find_file_column(path, self._finder)
        if not self._rows:
            raise InputError(f'{path} has no column of file names, such as "{files[0]}", beside a column of labels')
        start = next(place for place, row in enumerate(self._rows) if self._file_of(row) is not None)
        self.heading = next((row.cells for row in reversed(self._rows[:start]) if sum(map(bool, row.cells)) > 1), None)
        self.data = self._rows[start:]

    def _file_of(self, row: TextRow) -> int | None:
        return self._finder.place_of(row.cell(self.file_column))

    def place_of_heading(self, name: str) -> int:
        if name not in (self.heading or []):
            raise InputError(f'{self._path} has no column "{name}"; its heading is {quoted(self.heading or [], 20)}')
        return (self.heading or []).index(name)

    def find_label_column(self, note: Callable[[str], None]) -> int:
        """A column that is headed as labels is never passed over, even if it is empty."""
        heading = dict(enumerate(self.heading or []))
        heading.pop(self.file_column, None)
        columns = sorted({column for row in self.data for column, cell in enumerate(row.cells) if cell})
        # pandas writes its index under no heading.
        columns = [column for column in columns if (heading.get(column) if heading else column != self.file_column)]
        for preferred in _LABEL_HEADINGS_BY_PREFERENCE:
            if matching := [column for column, name in heading.items() if heading_word(name) in preferred]:
                columns = matching
                break
        if len(columns) != 1:
            names = f" ({quoted(heading[column] for column in columns)})" if heading and columns else ""
            raise InputError(
                f"{self._path} has {len(columns)} columns that could be the label{names}; "
                'head one of them "label", or name several in label_feature'
            )
        if (name := heading.get(columns[0], "label")).lower() not in ("label", "labels"):
            note(f'{self._path.name}: "{name}" is taken for the label; if it is none, give the table as metadata')
        return columns[0]

    def row_of_each_file(self, label_columns: list[int]) -> list[TextRow]:
        """The table must cover the files exactly."""
        rows: dict[int, TextRow] = {}
        for row in self._rows:
            where, name, file = f"{self._path}, line {row.line}", row.cell(self.file_column), self._file_of(row)
            label = [row.cell(column) for column in label_columns]
            if file is None:
                # It is neither a title, nor a note, nor a repeated heading.
                is_data = row.line >= self.data[0].line and any(label) and row.cells != self.heading
                if is_data or _FILE_NAME.search(name):
                    raise InputError(f'{where}: there is no file "{name}"')
            elif (earlier := list(map(rows.setdefault(file, row).cell, label_columns))) != label:
                raise InputError(f'{where}: "{name}" is labelled both {quoted(earlier)} and {quoted(label)}')
        if missing := [name for file, name in enumerate(self._files) if file not in rows]:
            raise InputError(f"{self._path} has no {'label' if label_columns else 'row'} for {quoted(missing, 3)}")
        return [rows[file] for file in range(len(self._files))]

    def columns(self, rows: list[TextRow], label_columns: list[int]) -> Arrays:
        columns = {}
        for place, name in enumerate(self.heading or []):
            cells = [row.cell(place) for row in rows]
            is_other = place not in (self.file_column, *label_columns)
            if name and is_other and 0 < max(map(len, cells)) <= MAX_COLUMN_CHARACTERS:
                columns[name] = np.array(cells)
        return columns


def _find_file_column(path: Path, finder: FileFinder) -> tuple[list[TextRow], int]:
    """Return the way to split the file, and the column in it, that names the most distinct files.

    Distinct ones, because the labels 0 and 1 also name the files 0.png and 1.png.
    """
    best_table: list[TextRow] = []
    best_column = most_files = 0
    for table in possible_text_rows(path, "\t;,| "):
        for column in _columns_that_name_a_file(table, finder):
            files = {finder.place_of(row.cell(column)) for row in table} - {None}
            if len(files) > most_files:
                best_table, best_column, most_files = table, column, len(files)
    return best_table, best_column


def _columns_that_name_a_file(table: list[TextRow], finder: FileFinder) -> list[int]:
    columns = []
    for row in table:
        if len(row.cells) > 1:
            columns += [column for column, cell in enumerate(row.cells) if finder.place_of(cell) is not None]
    return list(dict.fromkeys(columns))
