"""Boxes in a Pascal VOC XML file for each image."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.class_numbers import as_number, composed, number_named_labels
from airflow_plugin.core.data.labels.boxes import BoxLabels, check_corners
from airflow_plugin.core.data.text.delimited import read_text

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Annotation(NamedTuple):
    size: tuple[int, int] | None
    names: list[str]
    boxes: list[list[float]]


def read_voc(folder: Path, by_row: dict[int, str], count: int, classes: list[str] | None) -> BoxLabels:
    """An image with no file has no box. A box that is marked as difficult counts as a crowd does."""
    found = [_read_file(folder / by_row[row]) if row in by_row else _Annotation(None, [], []) for row in range(count)]
    numbers, classes = number_named_labels(folder, [name for each in found for name in each.names], classes)
    labels = iter(numbers.tolist())
    boxes = [[[next(labels), *box] for box in each.boxes] for each in found]
    return BoxLabels(boxes, classes, [each.size for each in found])


def _read_file(path: Path) -> _Annotation:
    try:
        root = ElementTree.fromstring(read_text(path).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML: {error}") from None
    if root.tag != "annotation":
        raise InputError(f"{path} holds <{root.tag}>, but Pascal VOC's files hold <annotation>")
    height, width = (_number_in(root, f"size/{side}") for side in ("height", "width"))
    annotation = _Annotation((round(height), round(width)) if height >= 1 and width >= 1 else None, [], [])
    for number, element in enumerate(root.findall("object"), 1):
        where, name = f"{path}: object {number}", composed(element.findtext("name", ""))
        corners = np.array([_number_in(element, f"bndbox/{corner}") for corner in _CORNERS])
        if not (name and np.isfinite(corners).all()):
            raise InputError(f"{where} needs a <name>, and a <bndbox> with numbers in {', '.join(_CORNERS)}")
        if corners.max() <= 1:
            raise InputError(f"{where} is given in shares of the image, but Pascal VOC's boxes are in pixels")
        shares = corners / ([width, height] * 2 if annotation.size else corners.max())
        check_corners(shares.tolist(), where, "Pascal VOC's boxes are two corners, in pixels")
        annotation.names.append(name)
        annotation.boxes.append([*(shares if annotation.size else corners), _number_in(element, "difficult") == 1])
    return annotation


def _number_in(element: ElementTree.Element, child: str) -> float:
    number = as_number(element.findtext(child, "").strip().replace(",", "."))
    return np.nan if number is None else number
