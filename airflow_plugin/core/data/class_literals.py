"""Reading a class list that is written as JSON or as a Python literal, whatever the file is called."""

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path

from airflow_plugin.core.data.labels import composed, whole_number
from airflow_plugin.core.wording.errors import InputError

_LITERAL = re.compile(r"\s*(?:\w+\s*[=:]\s*)?([\[{(].*)", re.DOTALL)
"""It may be assigned to a name, as in `classes = [...]` or YAML's `names: [...]`."""
_BRACKETED_NAME = re.compile(r"""\s*(?:\w+\s*:\s*)?[\[{(][^\[{("'\n]*[\]})].*\n\s*\S""")
"""The start of a list with one name on each line, of which the first has brackets, as "[UNK]" does."""
_MAX_SPREAD = 10
_ENCLOSING_KEYS = ("id2label", "names", "classes", "class_names", "labels")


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
