"""Boxes in a YOLO text file for each image. A line is a class, then a box, a box with key points, or a polygon."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.class_numbers import as_number
from airflow_plugin.core.data.labels.boxes import BoxLabels, check_corners
from airflow_plugin.core.data.text.delimited import read_text

_MOST = 0.9
_MARGIN = 0.05
"""How far, as a share of the image, a key point may lie beside its box, and a box beside the image."""


class _Line(NamedTuple):
    where: str
    label: int
    numbers: Array


def read_yolo(
    folder: Path, by_row: dict[int, str], count: int, classes: list[str] | None, has_key_points: bool | None
) -> BoxLabels:
    """An image with no text file has no box, as YOLO's own tools have it."""
    lines = [list(_read_file(folder / by_row[row], classes)) if row in by_row else [] for row in range(count)]
    if has_key_points is None:
        has_key_points = _are_key_points([line for file in lines for line in file if len(line.numbers) > 4])
    return BoxLabels([[_box_of(line, has_key_points) for line in file] for file in lines], classes)


def _read_file(path: Path, classes: list[str] | None) -> Iterator[_Line]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (cells := line.partition("#")[0].split()):
            continue
        where, values = f"{path}, line {number}", [as_number(re.sub(",(?=.)", ".", cell)) for cell in cells]
        label, *numbers = [value for value in values if value is not None and np.isfinite(value)] or [-1]
        if len(numbers) != len(cells) - 1 or len(numbers) < 4 or len(numbers) == 5 or label < 0 or label % 1:
            raise InputError(f'{where}: "{line.strip():.60}" is not a class number, then x, y, width and height')
        if classes and label >= len(classes):
            raise InputError(f"{where} has the class {label:g}, but the class list has only {len(classes)}")
        yield _Line(where, int(label), np.array(numbers))


def _are_key_points(lines: list[_Line]) -> bool:
    """Tell key points from polygons. They are as many on every line, and have flags of visibility or lie in the box."""
    if len({len(line.numbers) for line in lines}) != 1:
        return False
    boxes, rest = np.split(np.array([line.numbers for line in lines]), [4], axis=1)
    if rest.shape[1] % 2 or (rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all()):
        return True
    centres, sizes, points = boxes[:, None, :2], boxes[:, None, 2:], rest.reshape(len(rest), -1, 2)
    reach = sizes / 2 + _MARGIN
    fits = ((np.abs(points - centres) <= reach) | (points == 0)) & (np.abs(centres - 0.5) + sizes / 2 <= 0.5 + _MARGIN)
    if fits.all(axis=(1, 2)).mean() < _MOST:
        return False
    if (np.abs(sizes - centres) <= reach).all(axis=(1, 2)).mean() < _MOST:  # A polygon's second corner would be near.
        return True
    raise InputError(
        f"{lines[0].where} could be a polygon, or a box with key points; give the dataset's "
        f"{option('classes', 'data.yaml')}, which tells by having kpt_shape or not"
    )


def _box_of(line: _Line, has_key_points: bool) -> list[float]:
    if has_key_points or len(line.numbers) == 4:
        centre, size = line.numbers[:2], line.numbers[2:4]
        ends = centre - size / 2, centre + size / 2
    elif len(line.numbers) % 2 or line.numbers.max() == 2:
        raise InputError(
            f"{line.where} is no polygon; if it has key points, give a data.yaml with kpt_shape as classes"
        )
    else:
        ends = line.numbers.reshape(-1, 2).min(axis=0), line.numbers.reshape(-1, 2).max(axis=0)
    corners = np.concatenate(ends).tolist()
    check_corners(corners, f"{line.where}: the box", "YOLO's boxes are a centre and a size, in shares of the image")
    return [line.label, *corners, False]
