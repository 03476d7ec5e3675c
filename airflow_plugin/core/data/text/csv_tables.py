"""Finding the heading, the rows and the numbers in a CSV or TSV file."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.class_numbers import as_number
from airflow_plugin.core.data.text.delimited import NOT_DATA, Grid, StrayQuoteError, TextRow, read_text, split_text

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_GROUPED_DIGITS = r"^[-+]?\d[\d.,\s']*$"
_TOTAL = r"(?i)^(grand |sub)?totals?:?$"
_ROWS_ABOVE_A_HEADING, _LINES_OF_A_TITLE = 20, 6
_ROWS_THAT_SHOW_THE_COLUMNS, _WORDS_OF_A_HEADING = 2000, 3


class CsvTable(NamedTuple):
    cells: Any
    """A PyArrow table of text, under the heading's names."""
    lines: Array
    delimiter: str


def read_csv(path: Path, note: Callable[[str], None], text_headings: Collection[str] = ()) -> CsvTable:
    """Every row below the heading is a sample. None is dropped for its shape: that is an error.

    A table of texts may lack a heading. `text_headings` are the names that show that it has one.
    """
    import pyarrow

    text = read_text(path)
    delimiter = _delimiter_of(path, text)
    grid = split_text(path, text, delimiter)
    if (start := _place_of_heading(grid)) is None:
        raise InputError(f"{path} holds no samples")
    *above, (line, heading) = grid.rows(start + 1)
    if (
        text_headings
        and not {*text_headings} & {*heading, *map(str.lower, heading)}
        and (names := _names_for_texts_with_no_heading(path, grid, heading))
    ):
        taken_for = " and ".join(f"the {name}" for name in names)
        note(f"{path.name} has no heading, so its columns are taken for {taken_for}")
        if unclear := [row.line for row in above if not NOT_DATA.match(row.cells[0])]:
            raise InputError(f"{path}, line {unclear[0]}: it is a title, or a text with no label; remove or mend it")
        heading, start = names, start - 1
    elif any(not NOT_DATA.match(row.cells[0]) or len(row.cells) == len(heading) > 1 for row in above):
        note(f"{path.name}: line {line} is taken for the heading, and what stands above it for a title")
    heading = [heading[0].removeprefix("# "), *heading[1:]]
    if repeated := [name for name, count in Counter(filter(None, heading)).items() if count > 1]:
        raise InputError(f"{path} has the heading {quoted(repeated)} more than once")
    data = _without_comments_or_headings(grid[np.arange(start + 1, len(grid.lines))], heading)
    _check_widths(path, data, heading, delimiter)
    # pandas writes its index under no heading.
    cells = pyarrow.table({name: data.cells.column(place) for place, name in enumerate(heading) if name})
    _refuse_a_heading_that_is_data(f"{path}, line {line}", cells)
    if cells.num_columns > 1 and _matches(data.cells.column(0), _TOTAL).nonzero()[0].tolist() == [len(cells) - 1]:
        raise InputError(f"{path}, line {data.lines[-1]}: it seems to be a total, and no sample; remove it")
    if cells.num_columns == 1 and (spanning := np.flatnonzero(_matches(cells.column(0), "\n"))).size:
        note(f"{path.name}: quotation marks join several lines into one sample, as at line {data.lines[spanning[0]]}")
    return CsvTable(cells, data.lines, delimiter)


def _names_for_texts_with_no_heading(path: Path, grid: Grid, first_row: list[str]) -> list[str] | None:
    """The first row is a sample if it holds a sentence, a number, or a label that other rows have too."""
    rows = [row.cells for row in grid.rows(_ROWS_THAT_SHOW_THE_COLUMNS) if row.cells != first_row]
    width = max(len(first_row), int(np.median(grid.widths)))
    columns = [{row[place] for row in rows if place < len(row)} - {""} for place in range(width)]
    while len(columns) > 1 and not columns[-1]:  # A separator may end each line.
        columns.pop()
    cells = [*first_row, *[""] * len(columns)][: len(columns)]
    is_sentence = [len(cell.split()) > _WORDS_OF_A_HEADING for cell in cells]
    is_label = [as_number(cell) is not None or cell in column for cell, column in zip(cells, columns, strict=True)]
    if not any(is_sentence + is_label) and (len(cells) != 2 or cells[1]):
        return None
    text = int(np.argmax([sum(map(len, column)) for column in columns]))
    if len(cells) == 1:
        return ["text"]
    if len(cells) == 3 and all(is_sentence[:2]) and as_number(cells[2].replace(",", ".")) is not None:
        return ["sentence1", "sentence2", "label"]
    if len(cells) > 2 or is_sentence[1 - text] or (cells[1 - text] and not is_label[1 - text]):
        raise InputError(f'{path} needs a heading that names its columns, such as "text" and "label"')
    return ["label", "text"] if text else ["text", "label"]


def _matches(column: Any, pattern: str) -> Array:
    from pyarrow import compute

    return np.asarray(compute.match_substring_regex(column, pattern).to_numpy(zero_copy_only=False))


def _delimiter_of(path: Path, text: str) -> str:
    """The right one splits the heading, and gives the most rows its width. With decimal commas, the comma does not."""
    top, fitting_rows = "".join(text.lstrip().split("\n", _ROWS_ABOVE_A_HEADING)[:_ROWS_ABOVE_A_HEADING]), {}
    candidates = [delimiter for delimiter in "\t;|," if delimiter in top]
    by_name = "\t" if ".tsv" in path.name.lower() else ","
    if candidates in ([], [by_name]):
        return by_name
    for delimiter in candidates:
        with contextlib.suppress(StrayQuoteError):
            grid = split_text(path, text, delimiter)
            if (start := _place_of_heading(grid)) is not None and grid.widths[start] > 1:
                fits = grid.widths[start:] == grid.widths[start]
                if by_name == "," or delimiter == by_name or (fits.all() and not start):  # A TSV's texts hold commas.
                    fitting_rows[delimiter] = np.count_nonzero(fits)
    return max(fitting_rows, key=fitting_rows.__getitem__, default=by_name)


def _place_of_heading(grid: Grid) -> int | None:
    """Return the first row that is no comment, unless it is a title: narrow, with wider rows and no other below."""
    rows = grid.rows(2 * _ROWS_ABOVE_A_HEADING)
    filled = {
        place: sum(map(bool, row.cells)) + (not row.cells[0] and all(row.cells[1:]))  # pandas leaves the first empty.
        for place, row in enumerate(rows)
        if not NOT_DATA.match(row.cells[0]) or _is_a_commented_heading(*rows[place : place + 2])
    }
    if not filled:
        return None
    first, wide = min(filled), next(place for place, count in filled.items() if 2 * count > max(filled.values()))
    is_regular_below = all(grid.widths[place] == grid.widths[wide] for place in filled if place > wide)
    is_a_title = filled[first] == 1 or grid.widths[first] < grid.widths[wide] or wide > first + 1
    is_a_title = is_a_title and sum(place < wide for place in filled) <= _LINES_OF_A_TITLE
    return wide if is_a_title and is_regular_below and wide < max(filled) else first


def _is_a_commented_heading(row: TextRow, below: TextRow | None = None) -> bool:
    """NumPy writes its heading after "# ", and a column may be called "# of rooms"."""
    if below is None or not row.cells[0].startswith("#") or not 1 < len(row.cells) == len(below.cells):
        return False
    return below.cells[:2] != ["0", "1"] and any(as_number(cell) is not None for cell in below.cells)


def _without_comments_or_headings(data: Grid, heading: list[str]) -> Grid:
    """Files that were joined repeat their heading. In a table of one column, every line is a sample."""
    from pyarrow import compute

    if len(heading) == 1:
        return data
    is_heading = np.all(
        [compute.equal(data.cells.column(place), name).to_numpy() for place, name in enumerate(heading)], axis=0
    )
    is_comment = _matches(data.cells.column(0), f"^({NOT_DATA.pattern})") & (data.widths < len(heading))
    return data[np.flatnonzero(~(is_heading | is_comment))]


def _check_widths(path: Path, data: Grid, heading: list[str], delimiter: str) -> None:
    is_odd = (data.widths == 1) & (len(heading) > 1)  # Other short rows have only lost their empty cells.
    for column in data.cells.columns[len(heading) :]:
        is_odd |= _matches(column, ".")
    if is_odd.any():
        place = is_odd.argmax()
        raise InputError(
            f"{path}, line {data.lines[place]}: it has {data.widths[place]} cell{'s' * int(data.widths[place] > 1)}, "
            f"and the heading {len(heading)}. Remove it if it is no sample, and put a text that holds "
            f"{delimiter!r} or a line break between quotation marks"
        )


def _refuse_a_heading_that_is_data(where: str, cells: Any) -> None:
    """Years or wavelengths can name columns, but then some other name is a word that no row repeats."""
    names = cells.column_names
    words = [name for name in names if as_number(name.replace(",", ".")) is None]
    if len(words) < len(names) and names[:2] != ["0", "1"] and all(word in cells[word].to_pylist() for word in words):
        raise InputError(f"{where}: the table needs a heading that names its columns")


def as_numbers(path: Path, table: CsvTable, name: str, note: Callable[[str], None]) -> Any:
    """Return the column as numbers, or as it is if it is text. One that is mostly numbers must be so throughout."""
    from pyarrow import compute

    typed = table.cells[name]
    cells = compute.utf8_lower(compute.utf8_normalize(typed, "NFKC"))
    has_decimal_commas = table.delimiter != "," and _matches(cells, ",").any() and not _matches(cells, r"\.").any()
    for old, new in {"−": "-", "true": "1", "false": "0", **({",": "."} if has_decimal_commas else {})}.items():
        cells = compute.replace_substring(cells, old, new)
    is_number = _matches(cells, _NUMBER)
    if is_number.all():
        if has_decimal_commas and _matches(typed, r"^[-+−]?[1-9]\d{0,2}(,\d{3})?$").all():
            note(f'{path.name}: the commas in "{name}" are taken for decimal ones, and not for marks of thousands')
        values = compute.utf8_ltrim(cells, "+")
        return values.cast("int64" if _matches(cells, r"^[-+]?\d{1,18}$").all() else "float64")
    if 2 * np.count_nonzero(is_number | _matches(cells, _GROUPED_DIGITS)) <= np.count_nonzero(_matches(cells, ".")):
        return typed
    place = int(is_number.argmin())
    raise InputError(
        f'{path}, line {table.lines[place]}: "{name}" is "{typed[place].as_py():.40}", but the column holds numbers; '
        "mend it, or name the column in columns if the model does not read it"
    )
