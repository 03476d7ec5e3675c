"""Reading a table that gives each image its label. Its columns can be in any order, with or without a heading."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from airflow_plugin.core.data.labels import composed
from airflow_plugin.core.data.text_tables import NAME_HEADINGS, TextRow, heading_word, possible_tables
from airflow_plugin.core.wording.errors import InputError, quoted

_IMAGE_NAME = re.compile(r"\.(jpe?g|png|bmp|gif|webp|tiff?)$", re.IGNORECASE)
_LABEL_HEADINGS_BY_PREFERENCE = ({"label"}, NAME_HEADINGS - {"name", "names"}, {"classid", "labelid", "classindex"})


class _FileFinder:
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


def read_label_table(path: Path, files: Sequence[str]) -> list[str]:
    """Return the label of each of the files. The table must cover them exactly."""
    finder = _FileFinder(files)
    table, file_column = _find_file_column(path, finder)
    if not table:
        raise InputError(f'{path} has no column of file names, such as "{files[0]}", beside a column of labels')
    start = next(place for place, row in enumerate(table) if finder.place_of(row.cell(file_column)) is not None)
    heading = next((row.cells for row in reversed(table[:start]) if sum(map(bool, row.cells)) > 1), None)
    label_column = _find_label_column(path, heading, table[start:], file_column)

    labels: dict[int, str] = {}
    for place, row in enumerate(table):
        name, label = row.cell(file_column), row.cell(label_column)
        file = finder.place_of(name)
        if file is None:
            is_data = place >= start and label and row.cells != heading  # Not a title, a note or a repeated heading.
            if is_data or _IMAGE_NAME.search(name):
                raise InputError(f'{path}, line {row.line}: there is no image "{name}"')
        elif not label:
            raise InputError(f'{path}, line {row.line}: "{name}" has no label')
        elif labels.setdefault(file, label) != label:
            raise InputError(f'{path}, line {row.line}: "{name}" is labelled both "{labels[file]}" and "{label}"')
    if missing := [name for file, name in enumerate(files) if file not in labels]:
        raise InputError(f"{path} has no label for {quoted(missing, 3)}")
    return [labels[file] for file in range(len(files))]


def _find_file_column(path: Path, finder: _FileFinder) -> tuple[list[TextRow], int]:
    """Return the way to split the file, and the column in it, that names the most distinct files.

    Distinct ones, because the labels 0 and 1 also name the files 0.png and 1.png.
    """
    best_table: list[TextRow] = []
    best_column = most_files = 0
    for _, table in possible_tables(path, "\t;,| "):
        for column in _columns_that_name_a_file(table, finder):
            files = {finder.place_of(row.cell(column)) for row in table} - {None}
            if len(files) > most_files:
                best_table, best_column, most_files = table, column, len(files)
    return best_table, best_column


def _columns_that_name_a_file(table: list[TextRow], finder: _FileFinder) -> list[int]:
    columns = []
    for row in table:
        if len(row.cells) > 1:
            columns += [column for column, cell in enumerate(row.cells) if finder.place_of(cell) is not None]
    return list(dict.fromkeys(columns))


def _find_label_column(path: Path, heading: list[str] | None, rows: list[TextRow], file_column: int) -> int:
    filled: set[int] = set()
    for row in rows:
        filled.update(column for column, cell in enumerate(row.cells) if cell)
    columns = sorted(filled - {file_column})
    if len(columns) > 1 and heading:
        words = {column: heading_word(heading[column]) for column in columns if column < len(heading)}
        for preferred in _LABEL_HEADINGS_BY_PREFERENCE:
            matching = [column for column, word in words.items() if word in preferred]
            if len(matching) == 1:
                return matching[0]
        columns = [column for column in columns if words.get(column)]  # pandas writes its index under no heading.
    if len(columns) != 1:
        raise InputError(f'{path} has {len(columns)} columns that could be the label; head one of them "label"')
    return columns[0]
