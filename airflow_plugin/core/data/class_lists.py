"""Reading a list of class names: one on each line, each beside its number, or as a labelling tool writes it."""

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.class_numbers import composed, whole_number
from airflow_plugin.core.data.text.delimited import NAME_HEADINGS, TextRow, heading_word, possible_tables, read_text

_LITERAL = re.compile(r"\s*(?:\w+\s*[=:]\s*)?([\[{(].*)", re.DOTALL)
"""It may be assigned to a name, as in `classes = [...]` or YAML's `names: [...]`."""
_BRACKETED_NAME = re.compile(r"""\s*(?:\w+\s*:\s*)?[\[{(][^\[{("'\n]*[\]})].*\n\s*\S""")
"""The start of a list with one name on each line, of which the first has brackets, as "[UNK]" does."""
_MAX_SPREAD = 10
_ENCLOSING_KEYS = ("id2label", "names", "classes", "class_names", "labels")
_NUMBER_HEADINGS = {"id", "index", "idx", "number", "no", "classid", "labelid", "classindex", "categoryid"}
_HEADINGS = NAME_HEADINGS | _NUMBER_HEADINGS
_YAML_NAMES = re.compile(r"(?m)^names\s*:(\s*#.*)*\s*([\[{]|- |['\"]?\d+['\"]?\s*:)")
_TENSORFLOW_ITEM = re.compile(r"(?m)^\s*item\s*\{([^{}]*)")
_COLOURED_CLASS = re.compile(r"([^:]+):\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*(?::.*)?")
"""A line of CVAT's labelmap.txt."""


def read_class_literal(path: Path, text: str) -> list[str] | None:
    """Return the names in the model's order, or None if the text is no such literal."""
    text = re.sub(r"(?m)^\s*(#|// |```).*\n?", "", text)
    literal = _LITERAL.fullmatch(text)
    has_single_characters = all(len(line.strip()) < 2 for line in text.splitlines()[:3])  # As in handwriting.
    if literal is None or _BRACKETED_NAME.match(text) or has_single_characters:
        return None
    return names_in(path, _parse(path, literal[1].strip().removesuffix(";")))


def names_in(path: Path, value: object) -> list[str]:
    """Take a list of names, or a map between names and numbers, which may lie under a key such as "names"."""
    if isinstance(value, dict):
        value = next((value[key] for key in _ENCLOSING_KEYS if isinstance(value.get(key), list | dict)), value)
    entries = _in_order_of_their_numbers(path, value) if isinstance(value, dict) else value
    if not isinstance(entries, list | tuple) or not entries:
        raise _unreadable(path, "it is not a list of names, and does not number them")
    return [_name(path, entry) for entry in entries]


def _parse(path: Path, text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            raise _unreadable(path, "it starts like JSON or a Python list, but is neither") from None


def _in_order_of_their_numbers(path: Path, table: dict[object, object]) -> list[str]:
    """Take numbers to names, or names to numbers."""
    are_values_numbers = all(type(value) is int for value in table.values())
    pairs = [(value, key) if are_values_numbers else (key, value) for key, value in table.items()]
    return by_their_numbers(path, [(whole_number(str(number)), _name(path, name)) for number, name in pairs])


def by_their_numbers(path: Path, pairs: Sequence[tuple[int | None, str]]) -> list[str]:
    """The numbers count from 0 or from 1. A gap, such as COCO's ids have, is a class that no label uses."""
    names = {number: name for number, name in pairs if number is not None and 0 <= number <= _MAX_SPREAD * len(pairs)}
    if len(names) < len(pairs) or min(names) > 1:
        raise InputError(f"{path} must number its {len(pairs)} classes from 0 or 1, each number once")
    return [names.get(number, f"(unused {place})") for place, number in enumerate(range(min(names), max(names) + 1))]


def _name(path: Path, entry: object) -> str:
    if isinstance(entry, list | tuple) and entry and all(isinstance(part, str) for part in entry):
        entry = " ".join(entry)  # Such as ImageNet's ["n01440764", "tench"].
    if not isinstance(entry, str | int) or not str(entry).strip():
        raise _unreadable(path, f"{entry!r:.60} is not a name")
    return composed(str(entry))


def _unreadable(path: Path, cause: str) -> InputError:
    return InputError(f"{path} cannot be read as a class list: {cause}. Write one name on each line")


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
