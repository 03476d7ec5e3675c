"""Turning labels, as people store them, into class numbers."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array

_NUMBER = re.compile(r"[+-]?[0-9]{1,9}(,00?|\.[0-9]*)?([eE][+-][0-9]{1,2})?")
"""A number as a spreadsheet may write a whole one: 3, 3.0, 3,00 or 1.1E+01."""
_TRUTH_VALUES = {"true": "1", "false": "0"}
_GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
"""How people and their tools write a number that is missing."""
_AMBIGUOUS = -1
_PASCAL_VOC_SPELLINGS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
"""Darknet gave COCO's classes these older names, and many label files still have them."""


def composed(name: str) -> str:
    """Return the name in one Unicode form. macOS stores accented file names decomposed, and editors composed."""
    return unicodedata.normalize("NFC", name).strip()


def _comparable(name: str) -> str:
    """Return the name with full-width letters and digits as ordinary ones."""
    return unicodedata.normalize("NFKC", name).strip()


def is_a_gap(text: str) -> bool:
    return text.lower() in _GAPS


def whole_number(text: str) -> int | None:
    if not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() and abs(value) < 2**31 else None


def as_number(text: str) -> float | None:
    """Read a number as a spreadsheet writes it, with its minus sign, and with TRUE for 1."""
    try:
        return float(_TRUTH_VALUES.get(text.lower(), text.replace("−", "-")))
    except ValueError:
        return None


def class_numbers(values: Array, has_offset: bool = False) -> Array | None:
    """Return a class number for each row of labels that are [n], [n, 1] or one-hot, and None for any others.

    Numbers below 0 are taken for a regression's values, unless an offset is to make classes of them.
    """
    rows = values.reshape(len(values), -1)
    if rows.shape[1] != 1:
        is_vector = rows.shape[1] in values.shape[1:]
        is_one_hot = is_vector and np.isin(rows, (0, 1)).all() and (np.count_nonzero(rows, axis=1) == 1).all()
        return np.asarray(rows.argmax(axis=1), np.int64) if is_one_hot else None
    with np.errstate(invalid="ignore"):
        numbers = rows[:, 0].real.astype(np.int64)
    return None if (numbers.min() < 0 and not has_offset) or (numbers != rows[:, 0]).any() else numbers


def labels_from_text(
    where: object, cells: Array, classes: list[str] | None, are_names: bool, place_of: Callable[[int], str]
) -> tuple[Array | None, Array | None, list[str] | None]:
    """Return either class numbers or values for cells of [samples, columns], and then the class list.

    A gap among values is NaN. `place_of` names a row in errors.
    """
    texts = np.unique(cells).tolist()
    numbers = {cell: math.nan if cell.lower() in _GAPS else as_number(cell.replace(",", ".")) for cell in texts}
    not_numbers = [cell for cell, number in numbers.items() if number is None]
    if all(cell.lower() in _GAPS for cell in texts) and not classes:
        raise InputError(f"{where}: the column of labels is empty; fill it in, or remove it to go on without labels")
    if cells.shape[1] > 1 and not_numbers:
        raise InputError(f"{where} has {quoted(not_numbers)} in a label of several columns, which takes numbers")
    if not not_numbers and (cells.shape[1] > 1 or not (classes or are_names)):
        values = np.array([numbers[cell] for cell in cells.ravel().tolist()]).reshape(cells.shape)
        if cells.shape[1] > 1:
            return None, values, classes
        whole = class_numbers(values)
        return whole, values[:, 0] if whole is None else None, None
    if "" in numbers:
        raise InputError(
            f"{place_of(int((cells == '').argmax()))}: the label is empty; fill it in, or remove the sample"
        )
    if not classes and not_numbers and len(not_numbers) < len(numbers) / 2:
        raise _stray_words(where, not_numbers)
    labels, classes = number_named_labels(where, cells[:, 0].tolist(), classes)
    return labels, None, classes


def number_named_labels(
    where: object, labels: Sequence[str], classes: list[str] | None
) -> tuple[Array, list[str] | None]:
    """Return the class numbers of labels that are text, and the class list.

    They are numbered by the class list, or as the numbers that they spell, or else in sorted order.
    """
    numbers = {label: whole_number(_comparable(label)) for label in set(labels)}
    are_numeric = None not in numbers.values()
    if classes is None and not are_numeric:
        as_typed = {_comparable(label): composed(label) for label in sorted(numbers, reverse=True)}
        _refuse_typing_slips(where, sorted(as_typed))
        classes = [as_typed[name] for name in sorted(as_typed)]
    if classes is not None:
        places = places_in_list(numbers, classes)
        only_number_the_list = are_numeric and all(place is None for place in places.values())
        if not only_number_the_list:
            _refuse_unclear_places(where, places, classes)
            numbers = places
    return np.array([numbers[label] for label in labels], np.int64), classes


def _refuse_typing_slips(where: object, classes: list[str]) -> None:
    """Without a class list, one mistyped label would become a class, and shift all that sort after it."""
    words = [name for name in classes if whole_number(name) is None]
    if 2 * len(words) < len(classes):
        raise _stray_words(where, words)
    first_spellings: dict[str, str] = {}
    for name in classes:
        if len(name) > 1:  # Single letters, as in handwriting, differ by case on purpose.
            twin = first_spellings.setdefault(name.casefold().rstrip("."), name)
            if twin != name:
                raise InputError(f'{where} has both "{twin}" and "{name}"; make them one, or give a classes file')


def _stray_words(where: object, words: list[str]) -> InputError:
    return InputError(f"{where} has numbers as labels, but also {quoted(words)}; mend them, or give a classes file")


def places_in_list(labels: Iterable[str], classes: list[str]) -> dict[str, int | None]:
    """Find each label among the classes: as it is, in another spelling, or as a part of "n01440764 tench"."""
    names = list(map(_comparable, classes))
    spellings = [
        _ids_in_front(names),
        [[_plain(synonym) for synonym in name.split(",")] for name in names],
        [[folder] for folder in _imagenet_folders(names)],
        [[_plain(name)] for name in names],
        [[word.strip() for word in name.split(",") if word != word.lower()] for name in names],  # Cardigan is a dog.
        [[name] for name in names],
    ]
    places: dict[str, int] = {}
    for keys_by_class in spellings:  # Each overrides the looser ones.
        counts = Counter(key for keys in keys_by_class for key in set(keys))
        for place, keys in enumerate(keys_by_class):
            places |= {key: place if counts[key] == 1 else _AMBIGUOUS for key in keys}
    return {label: places.get(_comparable(label), places.get(_plain(_comparable(label)))) for label in labels}


def _ids_in_front(names: list[str]) -> list[list[str]]:
    """A first word is an id if it has a digit, or if every line has one of its own. A horse is no "horse cart"."""
    words = [re.split(r"[\s,;]", name)[0] for name in names]
    are_ids = len(set(words)) == len(words) and not set(words) & set(names)
    return [[_plain(word)] if are_ids or re.search(r"\d", word) else [] for word in words]


def _plain(name: str) -> str:
    squeezed = re.sub(r"(?<=\D)[\s_]+", "", name.strip().casefold())
    return _PASCAL_VOC_SPELLINGS.get(squeezed, squeezed)


def _imagenet_folders(classes: list[str]) -> list[str]:
    """ImageNet's folders are named by WordNet ids, where its models name their classes in words."""
    background = [""] * (len(classes) == 1001)
    if len(classes) not in (1000, 1001) or "tench" not in classes[len(background)]:
        return []
    return background + Path(__file__).with_name("imagenet_ids.txt").read_text().split()


def are_all_listed(labels: Iterable[str], classes: list[str]) -> bool:
    """Tell whether the labels are names, of which each is clearly one of these classes."""
    places = places_in_list(labels, classes)
    return all(place not in (None, _AMBIGUOUS) and as_number(label) is None for label, place in places.items())


def _refuse_unclear_places(where: object, places: dict[str, int | None], classes: list[str]) -> None:
    if missing := sorted(label for label, place in places.items() if place is None):
        raise InputError(
            f"{where} has the classes {quoted(missing)}, which the class list lacks: it has {quoted(classes, 4)}. "
            "Rename them, or set classes to a file with your own names, in the model's order"
        )
    if repeated := sorted(label for label, place in places.items() if place == _AMBIGUOUS):
        raise InputError(f"the class list names {quoted(repeated)} more than once, so their labels are unclear")


def check_same_classes(first_name: str, first: list[str] | None, second_name: str, second: list[str] | None) -> None:
    """Refuse two class lists that differ. One that is unknown agrees with any."""
    if first is None or second is None or list(map(_comparable, first)) == list(map(_comparable, second)):
        return
    detail = f"{len(first)} classes against {len(second)}"
    for label, (one, other) in enumerate(zip(first, second, strict=False)):
        if _comparable(one) != _comparable(other):
            detail = f'label {label} is "{one}" against "{other}"'
            break
    raise InputError(
        f"the class maps of {first_name} and {second_name} disagree: {detail}; give both the same classes file"
    )
