"""Reading a list of class names: one on each line, each beside its number, or as a labelling tool writes it."""

import re
from pathlib import Path
from typing import NamedTuple

from airflow_plugin.core.data.class_literals import by_their_numbers, names_in, read_class_literal
from airflow_plugin.core.data.labels import composed, whole_number
from airflow_plugin.core.data.text_tables import NAME_HEADINGS, TextRow, heading_word, possible_tables, read_text
from airflow_plugin.core.wording.errors import InputError

_NUMBER_HEADINGS = {"id", "index", "idx", "number", "no", "classid", "labelid", "classindex", "categoryid"}
_HEADINGS = NAME_HEADINGS | _NUMBER_HEADINGS
_YAML_NAMES = re.compile(r"(?m)^names\s*:(\s*#.*)*\s*([\[{]|- |['\"]?\d+['\"]?\s*:)")
_TENSORFLOW_ITEM = re.compile(r"(?m)^\s*item\s*\{([^{}]*)")
_COLOURED_CLASS = re.compile(r"([^:]+):\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*(?::.*)?")
"""A line of CVAT's labelmap.txt."""


class ClassList(NamedTuple):
    names: list[str]
    """In the model's order."""
    colours: dict[int, int] | None = None
    """The class of each 0xRRGGBB in a mask."""
    has_key_points: bool | None = None
    """Whether YOLO labels hold key points after each box, if the file tells."""


def read_classes(path: Path) -> ClassList:
    text = read_text(path)
    if path.suffix.lower() in (".yaml", ".yml") or _YAML_NAMES.search(text):
        return _read_yaml(path, text)
    if items := _TENSORFLOW_ITEM.findall(text):
        return ClassList(by_their_numbers(path, list(map(_number_and_name, items))))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith(("#", "```"))]
    if any(coloured := list(map(_COLOURED_CLASS.fullmatch, lines))):
        return _with_colours(path, lines, coloured)
    return ClassList(read_class_literal(path, text) or _read_listed(path))


def _read_yaml(path: Path, text: str) -> ClassList:
    """Read Ultralytics' data.yaml. Every value stays text, so that a class "no" is not false."""
    import yaml

    try:
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    if not isinstance(content, dict):
        return ClassList(names_in(path, content))
    describes_a_dataset = bool({"train", "val"} & content.keys())
    if "names" not in content and describes_a_dataset:
        raise InputError(f'{path} has no "names"; add them, or give a file with one class on each line')
    names = names_in(path, content)
    if whole_number(str(content.get("nc", len(names)))) != len(names):
        raise InputError(f'{path} has {len(names)} names, but "nc" is {content["nc"]}')
    return ClassList(names, has_key_points="kpt_shape" in content or (False if describes_a_dataset else None))


def _number_and_name(item: str) -> tuple[int | None, str]:
    """Read one entry of a label map of TensorFlow's Object Detection API."""
    values = {key: value.strip("'\"") for key, value in re.findall(r"""(\w+)\s*:\s*(".*?"|'.*?'|\d+)""", item)}
    return whole_number(values.get("id", "")), composed(values.get("display_name", values.get("name", "")))


def _with_colours(path: Path, lines: list[str], matches: list[re.Match[str] | None]) -> ClassList:
    names: list[str] = []
    colours: dict[int, int] = {}
    for line, match in zip(lines, matches, strict=True):
        if match is None or max(colour := [int(part) for part in match.groups("0")[1:]]) > 255:
            raise InputError(f'{path} has the line "{line:.60}", but the others are like "cat:250,50,83::"')
        if colours.setdefault(int.from_bytes(colour), len(names)) != len(names):
            raise InputError(f'{path} gives "{match[1]}" the colour of an earlier class; change one, and export again')
        names.append(composed(match[1]))
    return ClassList(names, colours)


def _read_listed(path: Path) -> list[str]:
    """Use the first delimiter with which the file makes sense."""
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
        pairs = [(number, joiner.join(row[name_cells])) for number, row in zip(numbers, rows, strict=True)]
        try:
            return by_their_numbers(path, pairs)
        except InputError:
            if not is_split_by_words:
                raise
    return None
