"""Reading a list of class names: one on each line, all on one line, or each beside its number."""

import re
from pathlib import Path

from airflow_plugin.core.data.class_literals import read_class_literal
from airflow_plugin.core.data.labels import whole_number
from airflow_plugin.core.data.text_tables import NAME_HEADINGS, TextRow, heading_word, possible_tables, read_text
from airflow_plugin.core.wording.errors import InputError

_NUMBER_HEADINGS = {"id", "index", "idx", "number", "no", "classid", "labelid", "classindex", "categoryid"}
_HEADINGS = NAME_HEADINGS | _NUMBER_HEADINGS


def read_classes(path: Path) -> list[str]:
    """Return the names in the model's order, by the first delimiter with which the file makes sense."""
    if names := read_class_literal(path, read_text(path)):
        return names
    for delimiter, table in possible_tables(path, "\t;,|: "):
        rows = _without_heading(path, table, delimiter)
        if not rows:
            break
        # A space or a colon is as likely to be part of a name as to part it from its number.
        if names := _numbered_names(path, rows, is_split_by_words=delimiter in ("", " ", ":")):
            return names
        if len(rows) == 1 and delimiter not in (" ", ":"):
            return rows[0]
        if all(len(row) == 1 for row in rows) or delimiter in ("\t", ";", "|"):
            names = [", ".join(row) for row in rows]
            if any("\n" in name for name in names):
                raise InputError(f"{path} has a quotation mark that is never closed")
            return names
    raise InputError(f"{path} names no classes")


def _without_heading(path: Path, table: list[TextRow], delimiter: str) -> list[list[str]]:
    """Return the filled cells of each row, less any heading, the title above it, and the columns of notes."""
    rows = [list(filter(None, row.cells)) for row in table]
    for place, cells in enumerate(rows[:5]):
        # Further down, one such word alone is more likely a class, such as "number" or "target".
        if _is_heading(cells) and (place == 0 or len(cells) > 1):
            if delimiter in (" ", ":"):
                return rows[place + 1 :]
            return _cells_under_known_headings(path, table[place].cells, table[place + 1 :])
    return rows


def _is_heading(cells: list[str]) -> bool:
    words = set(map(heading_word, cells)) - {""}
    if words <= {"y", "no"} or any(re.search(r"\d", cell) for cell in cells):  # Such cells may well be classes.
        return False
    return words <= _HEADINGS or bool(words & NAME_HEADINGS and words & _NUMBER_HEADINGS)


def _cells_under_known_headings(path: Path, heading: list[str], table: list[TextRow]) -> list[list[str]]:
    columns = [column for column, cell in enumerate(heading) if heading_word(cell) in _HEADINGS]
    rows = []
    for row in table:
        cells = [row.cell(column) for column in columns]
        if "" in cells:
            raise InputError(f'{path}, line {row.line}: there is nothing under "{heading[columns[cells.index("")]]}"')
        rows.append(cells)
    return rows


def _numbered_names(path: Path, rows: list[list[str]], is_split_by_words: bool) -> list[str] | None:
    """Return the names in the order of their numbers, or None if the rows are not numbered."""
    for number_column in (0,) if is_split_by_words else (0, -1):  # "Type 1" is a name, but "Type,1" is numbered.
        numbers = [whole_number(row[number_column].rstrip(".:")) if len(row) > 1 else None for row in rows]
        has_unknown_heading = numbers[0] is None and len(rows) > 2 and None not in numbers[1:]
        if has_unknown_heading and not is_split_by_words:
            rows, numbers = rows[1:], numbers[1:]
        if None in numbers:
            continue
        joiner = " " if is_split_by_words else ", "
        name_cells = slice(1, None) if number_column == 0 else slice(None, -1)
        names = {number: joiner.join(row[name_cells]) for number, row in zip(numbers, rows, strict=True)}
        first = 0 if 0 in names else 1
        expected = range(first, first + len(rows))
        if set(names) == set(expected):
            return [names[number] for number in expected]
        if not is_split_by_words:
            raise InputError(f"{path} must number its {len(rows)} classes from 0 or 1, each number once")
    return None
