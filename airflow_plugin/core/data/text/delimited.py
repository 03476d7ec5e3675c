"""Splitting delimited text into rows and cells with PyArrow, as editors and spreadsheets save it."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from airflow_plugin.core.base.errors import InputError, first_line
from airflow_plugin.core.base.text_files import decode_text
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.compression import first_bytes, open_stream

NAME_HEADINGS = {
    "label", "labels", "class", "classes", "name", "names", "classname", "classnames", "labelname",
    "displayname", "category", "categories", "target", "synset", "wnid", "y",
}  # fmt: skip
NOT_DATA = re.compile(r"#+ \S|sep=|```")
"""The start of a comment, of Excel's line that names the delimiter, or of a Markdown fence."""
_NO_DELIMITER = "\x1f"
_BYTES_AT_ONCE = 64 << 20


class StrayQuoteError(InputError):
    """A cell starts with a quotation mark, and does not end with one."""


class TextRow(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Grid:
    """The rows that are not blank, with short ones padded."""

    cells: Any
    """A PyArrow table of text."""
    lines: Array
    widths: Array

    def __getitem__(self, places: Array) -> "Grid":
        return Grid(self.cells.take(places), self.lines[places], self.widths[places])

    def rows(self, count: int | None = None) -> list[TextRow]:
        cells = zip(*(column.to_pylist() for column in self.cells.slice(0, count).columns), strict=True)
        return [
            TextRow(line, list(row[:width]))
            for row, line, width in zip(cells, self.lines.tolist(), self.widths.tolist(), strict=False)
        ]


def heading_word(cell: str) -> str:
    """Reduce a heading to its letters, so that "Class Name" and "class_name" are the same."""
    return re.sub(r"[^a-z]", "", cell.lower())


def first_named(headings: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """Return, as a list of at most one, the heading that comes first among the wanted ones, in any spelling."""
    by_word = {heading_word(heading): heading for heading in headings}
    return [by_word[word] for word in map(heading_word, wanted) if word in by_word][:1]


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} must be one text file")
    with open_stream(path, compressed=first_bytes(path, 2) == b"\x1f\x8b") as file:
        return decode_text(file.read(), path)


def possible_tables(path: Path, delimiters: str) -> list[tuple[str, list[TextRow]]]:
    """Return the file's rows for each delimiter that splits most of them, and last unsplit, with delimiter ""."""
    text, tables = read_text(path), []
    for delimiter in (*(delimiter for delimiter in delimiters if delimiter in text), ""):
        try:
            rows = [row for row in split_text(path, text, delimiter).rows() if not NOT_DATA.match(row.cells[0])]
        except StrayQuoteError:
            continue
        if not delimiter or 2 * sum(len(row.cells) > 1 for row in rows) > len(rows):
            tables.append((delimiter, rows))
    return tables


def split_text(path: Path, text: str, delimiter: str) -> Grid:
    """Split at the delimiter, or with "" only into lines. Cells are trimmed, and get one Unicode form."""
    import pyarrow
    from pyarrow import compute

    text = unicodedata.normalize("NFC", text)
    if delimiter == " ":
        text = re.sub(r"(?m)^ +|(?<= ) +", "", text)
    text, has_quoting = _tidy_quotes(path, text, delimiter)
    try:
        table, widths = _parse(text + "\n", delimiter or _NO_DELIMITER, has_quoting)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as a table: {first_line(error, 200)}") from None
    heights, is_filled, columns = np.ones(len(widths), int), np.zeros(len(widths), bool), []
    for column in (column.fill_null("") for column in table.columns):
        heights += compute.count_substring(column, "\n").to_numpy()
        columns.append(compute.utf8_trim_whitespace(column))
        is_filled |= compute.binary_length(columns[-1]).to_numpy() > 0
    grid = Grid(pyarrow.table(columns, table.column_names), np.cumsum(heights) - heights + 1, widths)
    return grid[np.flatnonzero(is_filled)]


def _tidy_quotes(path: Path, text: str, delimiter: str) -> tuple[str, bool]:
    """Drop the spaces around quoted cells, and tell whether quotation marks enclose cells at all.

    Many files with tabs, such as GLUE's, hold them as plain text, and one of those would swallow the rows below it.
    """
    mark = re.escape(delimiter or _NO_DELIMITER)
    space = "" if delimiter == " " else " *+"
    cell = re.compile(rf'(?<![^{mark}\n]){space}(?:("(?:[^"]++|"")*+"){space}(?![^{mark}\n])|")')
    doubtful = None

    def place(match: re.Match[str]) -> str:
        return f"{path}, line {len(text[: match.start() + 1].splitlines())}"

    for match in cell.finditer(text) if '"' in text else ():
        if not match[1] and delimiter in ("\t", ""):
            return text, False
        if not match[1]:
            raise StrayQuoteError(f"{place(match)}: a cell starts with a quotation mark, but does not end with it")
        if delimiter == "\t" and "\t" in match[1] and "\n" in match[1]:
            doubtful = doubtful or match
    if doubtful and len({line.count("\t") for line in text.split("\n") if line}) == 1:
        raise InputError(
            f"{place(doubtful)}: quotation marks may join several lines into one cell, or be part of each line's "
            "text; save the table as CSV, Parquet or JSON Lines"
        )
    return cell.sub(r"\1", text) if '"' in text else text, True


def _parse(text: str, delimiter: str, has_quoting: bool) -> tuple[Any, Array]:
    """Return all rows, and each one's number of cells. PyArrow reads one width at a time, and hands back the rest."""
    import pyarrow
    import pyarrow.csv

    others: defaultdict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: Any) -> str:
        others[row.actual_columns][row.number - 1] = row.text
        return "skip"

    def read(content: str, width: int) -> Any:
        names = list(map(str, range(width)))
        return pyarrow.csv.read_csv(
            pyarrow.BufferReader(f"\n{content}".encode()),  # With no row that fits, it would refuse the text as empty.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BYTES_AT_ONCE),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if has_quoting else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
        )[1:]

    usual_width = 1 + Counter(line.count(delimiter) for line in text.split("\n", 50)[:50]).most_common(1)[0][0]
    parts = [read(text, usual_width)]
    parts += [read("".join(f"{row}\n" for row in rows.values()), width) for width, rows in others.items()]
    set_aside_places = np.array([place for rows in others.values() for place in rows], int)
    usual_places = np.setdiff1d(np.arange(1, 1 + sum(map(len, parts))), set_aside_places)
    order = np.argsort(np.concatenate([usual_places, set_aside_places]))
    widths = np.repeat([part.num_columns for part in parts], list(map(len, parts)))
    return pyarrow.concat_tables(parts, promote_options="default").take(order), widths[order]
