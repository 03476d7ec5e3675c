"""Turning labels, as people store them, into class numbers."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.wording.errors import InputError, quoted

_NUMBER = re.compile(r"[+-]?[0-9]{1,9}(,00?|\.[0-9]*)?([eE][+-][0-9]{1,2})?")


def normal(name: str) -> str:
    """macOS stores accented file names decomposed, and editors store them composed."""
    return unicodedata.normalize("NFC", name).strip()


def whole_number(text: str) -> int | None:
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else 0.5
    return int(value) if value.is_integer() and abs(value) < 2**31 else None


def class_numbers(where: object, values: Array) -> Array:
    """Labels shaped [n], [n, 1] or one-hot."""
    rows = values.reshape(len(values), -1)
    if rows.shape[1] != 1:
        if not (np.isin(rows, (0, 1)).all() and (np.count_nonzero(rows, axis=1) == 1).all()):
            raise InputError(
                f"{where} has {rows.shape[1]} values for each sample, and is not one-hot; give one class each"
            )
        return np.asarray(rows.argmax(axis=1), np.int64)
    with np.errstate(invalid="ignore"):
        numbers = rows[:, 0].real.astype(np.int64)
    if (wrong := numbers != rows[:, 0]).any():
        raise InputError(f"{where} holds the label {rows[wrong][0, 0]}, but labels must be whole class numbers")
    return numbers


def name_labels(where: object, names: Sequence[str], classes: list[str] | None) -> tuple[Array, list[str] | None]:
    """Number the names: by the class list, or as the numbers that they are, or else in sorted order."""
    distinct = {name: _plain(name) for name in set(names)}
    numbers = {name: whole_number(text) for name, text in distinct.items()}
    numeric = None not in numbers.values()
    if classes is None and not numeric:
        classes = sorted(set(distinct.values()))
        _refuse_slips(where, classes)
    if classes is not None:
        places = _places(list(map(_plain, classes)))
        listed = {name: places.get(text, places.get(text.casefold())) for name, text in distinct.items()}
        if missing := sorted(name for name, place in listed.items() if place is None):
            if not numeric or len(missing) < len(listed):
                raise InputError(f"{where} has the classes {quoted(missing)}, which the class list lacks")
        elif twice := sorted(name for name, place in listed.items() if place == -1):
            raise InputError(f"the class list names {quoted(twice)} more than once, so their labels are unclear")
        else:
            numbers = listed
    return np.array([numbers[name] for name in names], np.int64), classes


def _plain(name: str) -> str:
    """Full-width letters and digits as ordinary ones."""
    return unicodedata.normalize("NFKC", name).strip()


def _refuse_slips(where: object, classes: list[str]) -> None:
    """Without a class list, one mistyped label would become a class, and shift all that sort after it."""
    words = [name for name in classes if whole_number(name) is None]
    if 2 * len(words) < len(classes):
        raise InputError(f"{where} has numbers as labels, but also {quoted(words)}; mend them, or give a classes file")
    seen: dict[str, str] = {}
    for name in classes:
        if len(name) > 1 and (twin := seen.setdefault(name.casefold().rstrip("."), name)) != name:
            raise InputError(f'{where} has both "{twin}" and "{name}"; make them one, or give a classes file')


def _places(classes: list[str]) -> dict[str, int]:
    """Each class by its name, and less firmly by its first word, as in "n01440764 tench". -1 is ambiguous."""
    places: dict[str, int] = {}
    for key in (lambda name: re.split(r"[\s,;]", name)[0].casefold(), str.casefold, str):
        found: dict[str, int] = {}
        for place, name in enumerate(classes):
            found[key(name)] = -1 if key(name) in found else place
        places |= found
    return places


def check_same_classes(first: str, ours: list[str] | None, second: str, theirs: list[str] | None) -> None:
    if ours is None or theirs is None or ours == theirs:
        return
    place = next((n for n, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1), None)
    detail = (
        f"{len(ours)} classes against {len(theirs)}"
        if place is None
        else f'label {place} is "{ours[place]}" against "{theirs[place]}"'
    )
    raise InputError(f"the class maps of {first} and {second} disagree: {detail}; give both the same classes file")
