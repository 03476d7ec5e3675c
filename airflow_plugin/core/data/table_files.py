"""Reading a CSV or Parquet file into named columns."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.compression import first_bytes
from airflow_plugin.core.data.labels import as_number
from airflow_plugin.core.data.text_tables import TextRow, possible_tables
from airflow_plugin.core.wording.errors import InputError, first_line, quoted

_GROUPED_DIGITS = re.compile(r"[-+−]?\d[\d.,\s]*")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".parquet") or first_bytes(path, 4) == b"PAR1"


def read_table(path: Path, as_typed: set[str]) -> Arrays:
    """Return numbers, text, or for a Parquet list one more axis. In a CSV, the columns `as_typed` stay text."""
    columns = _read_parquet(path) if first_bytes(path, 4) == b"PAR1" else _read_csv(path, as_typed)
    if not columns or not len(next(iter(columns.values()))):
        raise InputError(f"{path} holds no samples")
    return columns


def _read_parquet(path: Path) -> Arrays:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(path).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged: {first_line(error, 200)}") from None
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        kind = column.type
        if name.startswith("__index_level_"):  # pandas's own.
            continue
        if pyarrow.types.is_decimal(kind) or (pyarrow.types.is_primitive(kind) and not pyarrow.types.is_temporal(kind)):
            if column.null_count:
                raise InputError(
                    f'{path} has {column.null_count:,} empty cells in "{name}"; fill them, or drop the rows'
                )
            columns[name] = (column.cast("float64") if pyarrow.types.is_decimal(kind) else column).to_numpy()
        elif pyarrow.types.is_nested(kind) or pyarrow.types.is_binary(kind):
            columns[name] = _stacked(column.to_numpy())
        else:
            columns[name] = np.array(["" if cell is None else str(cell) for cell in column.to_pylist()], object)
    return columns


def _stacked(cells: Array) -> Array:
    """Return lists of one length as one array. Anything else stays as it is, for a function of the user's to read."""
    try:
        return np.stack([_stacked(cell) if cell.dtype == object else cell for cell in cells])
    except (ValueError, AttributeError):
        return cells


def _read_csv(path: Path, as_typed: set[str]) -> Arrays:
    def regularity(split: tuple[str, list[TextRow]]) -> int:
        """The right delimiter gives the most rows one width. With decimal commas, the comma does not."""
        widths = Counter(len(row.cells) for row in split[1] if len(row.cells) > 1)
        return max(widths.values(), default=0)

    delimiter, rows = max(possible_tables(path, "\t;|,"), key=regularity)
    heading, rows = _split_off_heading(path, rows)
    columns = {}
    for place, name in enumerate(heading):
        cells = [row.cell(place) for row in rows]
        if name:  # pandas writes its index under no heading.
            numbers = None if name in as_typed else _numbers(path, name, cells, rows, delimiter)
            columns[name] = np.array(cells, object) if numbers is None else numbers
    return columns


def _split_off_heading(path: Path, rows: list[TextRow]) -> tuple[list[str], list[TextRow]]:
    """Return the columns' names and the rows of data, without a title above them or a heading that is repeated."""
    widest = max((sum(map(bool, row.cells)) for row in rows[:20]), default=0)
    start = next((place for place, row in enumerate(rows) if 2 * sum(map(bool, row.cells)) > widest), None)
    if start is None:
        raise InputError(f"{path} holds no samples")
    heading = rows[start].cells
    if all(as_number(cell.replace(",", ".")) is not None for cell in heading if cell) and heading[:2] != ["0", "1"]:
        raise InputError(f"{path}, line {rows[start].line}: the table needs a heading that names its columns")
    if repeated := [name for name, count in Counter(filter(None, heading)).items() if count > 1]:
        raise InputError(f"{path} has the heading {quoted(repeated)} more than once")
    data = [row for row in rows[start + 1 :] if row.cells != heading]
    for row in data:
        if any(row.cells[len(heading) :]):
            raise InputError(f"{path}, line {row.line}: it has {len(row.cells)} cells, and the heading {len(heading)}")
    return heading, data


def _numbers(path: Path, name: str, cells: list[str], rows: list[TextRow], delimiter: str) -> Array | None:
    """Return the column's numbers, or None if it is text. One that is mostly numbers must be so throughout."""
    has_decimal_commas = delimiter != "," and not any("." in cell for cell in cells)
    numbers = [as_number(cell.replace(",", ".") if has_decimal_commas else cell) for cell in cells]
    if None not in numbers:
        values = np.array(numbers)
        are_whole = all(cell.lstrip("+-").isdecimal() for cell in cells) and np.abs(values).max(initial=0) < 2**53
        return values.astype(np.int64) if are_whole else values
    like_numbers = sum(
        number is not None or bool(_GROUPED_DIGITS.fullmatch(cell)) for number, cell in zip(numbers, cells, strict=True)
    )
    if 2 * like_numbers <= sum(map(bool, cells)):
        return None
    place = numbers.index(None)
    raise InputError(
        f'{path}, line {rows[place].line}: "{name}" is "{cells[place]:.40}", but the column holds numbers; '
        "mend it, or name the column in columns if the model does not read it"
    )
