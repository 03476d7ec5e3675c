"""Reading CSV, TSV, Parquet and JSON Lines into named columns, from one file or from several."""

import bisect
import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from airflow_plugin.core.base.errors import InputError, first_line, quoted
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.class_numbers import composed
from airflow_plugin.core.data.compression import first_bytes
from airflow_plugin.core.data.text.csv_tables import as_numbers, read_csv
from airflow_plugin.core.data.text.delimited import TextRow, possible_tables, read_text

_TABLE_NAME = re.compile(r".*\.(parquet|(csv|tsv|jsonl|ndjson)(\.gz)?)", re.IGNORECASE)
_JSON_NAME = re.compile(r".*\.(jsonl?|ndjson)(\.gz)?", re.IGNORECASE)
_TWO_JSON_LINES = re.compile(rb"[^\n\[{]*\{.*\}\s*\n\s*\{")
_LONGEST_FIRST_LINE = 1 << 16


class TableCells(NamedTuple):
    columns: Arrays
    """Numbers, text, or for lists of one length one more axis."""
    place_of: Callable[[int], str]
    """Names a row's file and line."""
    class_names: dict[str, list[str]]
    """For each column of class numbers whose names the file tells."""


def is_table(path: Path) -> bool:
    if path.suffix.lower() == ".json":  # Hugging Face writes JSON Lines under that name too.
        return _TWO_JSON_LINES.match(first_bytes(path, _LONGEST_FIRST_LINE)) is not None
    return _TABLE_NAME.fullmatch(path.name) is not None or _is_parquet(path)


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" or first_bytes(path, 4) == b"PAR1"


def read_table(
    paths: Sequence[Path], as_typed: Collection[str], note: Callable[[str], None], holds_texts: bool = False
) -> TableCells:
    """The columns `as_typed` may have empty cells, and in a CSV they stay text, as all do if it `holds_texts`."""
    import pyarrow

    tables, lines = [], []
    for path in paths:
        if (table := _read_typed(path)) is None:
            found = read_csv(path, note, {*as_typed, "text", "sentence"} if holds_texts else ())
            names = found.cells.column_names
            as_typed = names if holds_texts else as_typed
            cells = [found.cells[name] if name in as_typed else as_numbers(path, found, name, note) for name in names]
            tables.append(pyarrow.table(cells, names))
            lines.append(("line", found.lines))
        else:
            tables.append(_with_quoted_numbers_read(table, as_typed) if _JSON_NAME.fullmatch(path.name) else table)
            lines.append(("row", np.arange(1, len(table) + 1)))
    starts = np.cumsum([0, *map(len, tables)]).tolist()

    def place_of(row: int) -> str:
        file = bisect.bisect_right(starts, row) - 1
        unit, numbers = lines[file]
        return f"{paths[file]}, {unit} {numbers[row - starts[file]]:,}"

    whole = _joined({path: table for path, table in zip(paths, tables, strict=True) if len(table)}, paths)
    columns = {name: _as_array(name, whole[name], name in as_typed, place_of) for name in whole.column_names}
    return TableCells(columns, place_of, _class_names_in(tables[0]))


def rows_as_they_are(path: Path, note: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Yield each row by its columns' names, with lists and objects kept."""
    if (table := _read_typed(path)) is None:
        table = read_csv(path, note, {"text"}).cells
    for batch in table.to_batches(max_chunksize=256):
        yield from batch.to_pylist()


def _class_names_in(table: Any) -> dict[str, list[str]]:
    """Hugging Face's Parquet files describe their columns in the schema."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
        items = {name: column.get("feature", column) for name, column in features.items() if isinstance(column, dict)}
        return {name: list(map(str, item["names"])) for name, item in items.items() if "names" in item}
    return {}


def possible_text_rows(path: Path, delimiters: str) -> list[list[TextRow]]:
    """Return each way to read a table that need not have a heading. Parquet and JSON Lines have only one."""
    if not path.is_file() or (table := _read_typed(path)) is None:
        return [rows for _, rows in possible_tables(path, delimiters)]
    rows = [table.column_names, *(row.values() for row in table.to_pylist())]
    return [[TextRow(line, [composed(_as_text(cell)) for cell in row]) for line, row in enumerate(rows)]]


def _read_typed(path: Path) -> Any:
    """Return a Parquet or JSON Lines file as a PyArrow table, and None for delimited text."""
    import pyarrow
    import pyarrow.parquet

    try:
        if _is_parquet(path):
            table = pyarrow.parquet.ParquetFile(path).read()
            return table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
        return _read_json_lines(path) if _JSON_NAME.fullmatch(path.name) else None
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged: {first_line(error, 200)}") from None


def _read_json_lines(path: Path) -> Any:
    import pyarrow
    import pyarrow.json

    text = read_text(path)
    if "NaN" in text:  # Python writes it for a missing number, though JSON has only null.
        text = re.sub(r'("(?:[^"\\]++|\\.)*+")|NaN', lambda match: match[1] or "null", text)
    content = text.encode()
    if not content.strip():
        return pyarrow.table({})

    def read(texts: list[str]) -> Any:
        schema = pyarrow.schema([(name, pyarrow.string()) for name in texts])
        options = pyarrow.json.ReadOptions(block_size=min(len(content) + 1, 1 << 30))
        return pyarrow.json.read_json(pyarrow.BufferReader(content), options, pyarrow.json.ParseOptions(schema))

    try:
        table = read([])
    except pyarrow.ArrowInvalid as error:
        cause = re.sub(r"in row (\d+)", lambda row: f"in row {int(row[1]) + 1:,}", first_line(error, 200))
        raise InputError(
            f"{path} must hold one JSON object on each line, with one type for each key: {cause}"
        ) from None
    dates = [field.name for field in table.schema if pyarrow.types.is_temporal(field.type)]
    return read(dates).select(table.column_names) if dates else table  # It would rewrite a text that looks like a date.


def _with_quoted_numbers_read(table: Any, as_typed: Collection[str]) -> Any:
    """JSON that was converted from a CSV often holds every number as a text."""
    import pyarrow

    for place, field in enumerate(table.schema):
        for kind in ("int64", "float64") if field.type == pyarrow.string() and field.name not in as_typed else ():
            with contextlib.suppress(pyarrow.ArrowInvalid):
                table = table.set_column(place, field.name, table[place].cast(kind))
                break
    return table


def _joined(tables: dict[Path, Any], paths: Sequence[Path]) -> Any:
    import pyarrow

    if not tables:
        raise InputError(f"{paths[0]} holds no samples")
    first = next(iter(tables))
    for path, table in tables.items():
        if len(set(table.column_names)) < table.num_columns:
            raise InputError(f"{path} gives one name to several columns")
        if others := sorted(set(table.column_names) ^ set(tables[first].column_names)):
            raise InputError(f"only one of {first} and {path} has {quoted(others)}; give one dataset's files")
    parts = [_with_partitions(table, path) if len(paths) > 1 else table for path, table in tables.items()]
    try:
        return pyarrow.concat_tables(parts, promote_options="permissive")
    except pyarrow.ArrowException as error:
        raise InputError(f"{first} and the files beside it differ in a column: {first_line(error, 200)}") from None


def _with_partitions(table: Any, path: Path) -> Any:
    """Spark and pandas move a column into the folders' names, as in label=cat/part-0.parquet."""
    for folder in path.parents:
        name, is_a_partition, value = folder.name.partition("=")
        if not is_a_partition or name in table.column_names:
            break
        table = table.append_column(name, [[unquote(value)] * len(table)])
    return table


def _as_text(cell: object) -> str:
    return "" if cell is None else str(cell)


def _as_array(name: str, column: Any, may_be_empty: bool, place_of: Callable[[int], str]) -> Array:
    from pyarrow import types

    kind = column.type
    if types.is_nested(kind) or types.is_binary(kind) or types.is_large_binary(kind):
        return _stacked(column.to_numpy())
    is_number = types.is_decimal(kind) or types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    if not is_number or (column.null_count and may_be_empty):
        return np.array(list(map(_as_text, column.to_pylist())), object)
    if column.null_count:
        raise InputError(
            f'{place_of(column.is_null().to_numpy().argmax())}: "{name}" is empty, but the column holds numbers; '
            "mend it, or name the column in columns if the model does not read it"
        )
    return np.asarray((column.cast("float64") if types.is_decimal(kind) else column).to_numpy())


def _stacked(cells: Array) -> Array:
    """Return lists of one length as one array. Anything else stays as it is, for a function of the user's to read."""
    try:
        return np.stack([_stacked(cell) if cell.dtype == object else cell for cell in cells])
    except (ValueError, AttributeError):
        return cells


def file_in_cell(cell: object) -> bytes | None:
    """Return the file that a cell holds, plainly or as Hugging Face stores images and sound."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None
