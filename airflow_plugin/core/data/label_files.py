"""Class lists and label tables, as editors and spreadsheets save them."""

import codecs
import csv
import io
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from airflow_plugin.core.data.labels import normal, whole_number
from airflow_plugin.core.wording.errors import InputError, quoted

_NAME_HEADINGS = {
    "label", "labels", "class", "classes", "name", "names", "classname", "classnames", "labelname",
    "displayname", "category", "categories", "target", "synset", "wnid", "y",
}  # fmt: skip
_NUMBER_HEADINGS = {"id", "index", "idx", "number", "no", "classid", "labelid", "classindex", "categoryid"}
_Row = tuple[int, list[str]]


def _heading(cell: str) -> str:
    return re.sub(r"[^a-z]", "", cell.lower())


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} must be one text file")
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as CSV or plain text, in UTF-8")
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").rstrip("\x1a"))


def _split(path: Path, text: str, delimiter: str) -> list[_Row]:
    """The rows that hold something, with their line numbers. Comments are left out."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [normal(cell) for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    return [(line, row) for line, row in rows if any(row) and not re.match(r"#+ \S|sep=|```", row[0])]


def _tables(path: Path, delimiters: str) -> list[tuple[str, list[_Row]]]:
    """The file split by each delimiter that occurs in most of its lines."""
    text = _read_text(path)
    tables = [(delimiter, _split(path, text, delimiter)) for delimiter in delimiters if delimiter in text]
    tables = [(mark, rows) for mark, rows in tables if sum(len(row) > 1 for _, row in rows) * 2 > len(rows)]
    return [*tables, ("", _split(path, text, "\0"))]


def read_classes(path: Path) -> list[str]:
    """Names in the model's order: one on each line, all on one line, or beside their numbers."""
    for delimiter, table in _tables(path, "\t;,|: "):
        rows = [cells for _, row in table if (cells := [cell for cell in row if cell])]
        # Further down, one such word alone is more likely a class, such as "number" or "target".
        headed = [n for n, row in enumerate(rows[:5]) if _is_heading(row) and (n == 0 or len(row) > 1)]
        if headed and delimiter not in (" ", ":"):
            rows = _named_columns(path, table[headed[0]][1], table[headed[0] + 1 :])
        elif headed:
            rows = rows[headed[0] + 1 :]
        if not rows:
            break
        if names := _numbered(path, rows, " " if delimiter in " :" else ", "):
            return names
        if len(rows) == 1 and delimiter in "\t;,|":
            return rows[0]
        if all(len(row) == 1 for row in rows):
            return _checked(path, [row[0] for row in rows])
        if delimiter in "\t;|":
            return _checked(path, [", ".join(row) for row in rows])
    raise InputError(f"{path} names no classes")


def _named_columns(path: Path, heading: list[str], table: list[_Row]) -> list[list[str]]:
    """The cells under the headings of numbers and of names. Other columns are notes."""
    wanted = [n for n, cell in enumerate(heading) if _heading(cell) in _NAME_HEADINGS | _NUMBER_HEADINGS]
    for line, row in table:
        if empty := [heading[n] for n in wanted if n >= len(row) or not row[n]]:
            raise InputError(f'{path}, line {line}: there is nothing under "{empty[0]}"')
    return [[row[n] for n in wanted] for _, row in table]


def _is_heading(row: list[str]) -> bool:
    words = {_heading(cell) for cell in row} - {""}
    known = words <= _NAME_HEADINGS | _NUMBER_HEADINGS or (words & _NAME_HEADINGS and words & _NUMBER_HEADINGS)
    return bool(words - {"y", "no"} and known) and not any(re.search(r"\d", cell) for cell in row)


def _numbered(path: Path, rows: list[list[str]], joiner: str) -> list[str] | None:
    for column in (0, -1):
        numbers = [whole_number(row[column].rstrip(".:")) if len(row) > 1 else None for row in rows]
        if numbers[0] is None and len(rows) > 2 and None not in numbers[1:] and joiner != " ":
            rows, numbers = rows[1:], numbers[1:]  # A heading in other words.
        if None in numbers or (column == -1 and joiner == " "):  # "Type 1" is a name.
            continue
        names = {n: joiner.join(row[1:] if column == 0 else row[:-1]) for n, row in zip(numbers, rows, strict=True)}
        first = 0 if 0 in names else 1
        if len(names) < len(rows) or set(names) != set(range(first, first + len(rows))):
            if joiner == " ":
                return None
            raise InputError(f"{path} must number its {len(rows)} classes from 0 or 1, each number once")
        return [names[number] for number in range(first, first + len(rows))]
    return None


def _checked(path: Path, names: list[str]) -> list[str]:
    if any("\n" in name for name in names):
        raise InputError(f"{path} has a quotation mark that is never closed")
    return names


def read_label_table(path: Path, files: Sequence[str]) -> list[str]:
    """The label of each file, from a table with a column of file names and a column of labels."""
    places = _file_places(files)

    def place(cell: str) -> int | None:
        name = posixpath.normpath(cell.replace("\\", "/"))
        return next((places[key] for key in (name, posixpath.basename(name)) if key in places), None)

    best, table, column = 0, [], 0
    for _, rows in _tables(path, "\t;,| "):
        hits = Counter(n for _, row in rows if len(row) > 1 for n, c in enumerate(row) if place(c) is not None)
        for number, count in hits.items():  # Labels 0 and 1 also match the files 0.png and 1.png, but repeat.
            count = len({place(row[number]) for _, row in rows if len(row) > number} - {None})
            if count > best:
                best, table, column = count, rows, number
    if not best:
        raise InputError(f'{path} has no column of file names, such as "{files[0]}", beside a column of labels')
    start = next(n for n, (_, row) in enumerate(table) if len(row) > column and place(row[column]) is not None)
    heading = next((row for _, row in reversed(table[:start]) if sum(map(bool, row)) > 1), None)
    wanted = _label_column(path, heading, table[start:], column)
    labels: dict[int, str] = {}
    for number, (line, row) in enumerate(table):
        name, label = (row[n] if n < len(row) else "" for n in (column, wanted))
        if (file := place(name)) is None:
            is_file_name = re.search(r"\.(jpe?g|png|bmp|gif|webp|tiff?)$", name, re.IGNORECASE)
            if is_file_name or (number >= start and label and row != heading):
                raise InputError(f'{path}, line {line}: there is no image "{name}"')
        elif not label:
            raise InputError(f'{path}, line {line}: "{name}" has no label')
        elif labels.setdefault(file, label) != label:
            raise InputError(f'{path}, line {line}: "{name}" is labelled both "{labels[file]}" and "{label}"')
    if missing := [name for number, name in enumerate(files) if number not in labels]:
        raise InputError(f"{path} has no label for {quoted(missing, 3)}")
    return [labels[number] for number in range(len(files))]


def _file_places(files: Sequence[str]) -> dict[str, int]:
    """Each file by its path, and by its name or stem where no other file has the same."""
    places: dict[str, int] = {}
    for key in (lambda name: posixpath.splitext(posixpath.basename(name))[0], posixpath.basename, str):
        keys = [key(normal(name)) for name in files]
        counts = Counter(keys)
        places |= {name: number for number, name in enumerate(keys) if counts[name] == 1}
    return places


def _label_column(path: Path, heading: list[str] | None, rows: list[_Row], file_column: int) -> int:
    columns = sorted({n for _, row in rows for n, cell in enumerate(row) if cell} - {file_column})
    if len(columns) > 1 and heading:
        words = {n: _heading(heading[n]) for n in columns if n < len(heading)}
        for names in ({"label"}, _NAME_HEADINGS - {"name", "names"}, {"classid", "labelid", "classindex"}):
            if len(found := [n for n, word in words.items() if word in names]) == 1:
                return found[0]
        columns = [n for n in columns if words.get(n)]  # pandas writes its index under an empty heading.
    if len(columns) != 1:
        raise InputError(f'{path} has {len(columns)} columns that could be the label; head one of them "label"')
    return columns[0]
