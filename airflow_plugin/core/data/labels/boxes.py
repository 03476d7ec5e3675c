"""What the formats of boxes have in common."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.class_numbers import composed
from airflow_plugin.core.data.images.placement import BOXES_IN_PIXELS, Placement
from airflow_plugin.core.data.images.recipes import BadImageError
from airflow_plugin.core.data.labels.tables import FileFinder
from airflow_plugin.core.documents.tensor import Tensor

MASK_SUFFIX = "_mask"
_MAX_OVERHANG = 0.25
"""How far a box may reach over the image's edge, as a share of the image, before it is taken for another format."""


@dataclass
class BoxLabels:
    boxes: list[list[list[float]]]
    """For each image, rows of class, x1, y1, x2, y2 and crowd, in shares of the image."""
    classes: list[str] | None
    stated_sizes: Sequence[tuple[int, int] | None] = ()
    """The height and width on which each image's boxes were drawn. Those of an image with None are in its pixels."""
    columns: Arrays = field(default_factory=dict)
    class_ids: list[int] | None = None

    def __post_init__(self) -> None:
        has_crowds = any(box[5] for boxes in self.boxes for box in boxes)
        self._shape = max(1, *map(len, self.boxes)), 6 if has_crowds else 5
        self.tensor = Tensor(name=BOXES_IN_PIXELS, dtype="float64", shape=self._shape)

    def placed(self, row: int, placement: Placement) -> Array:
        stated_size = self.stated_sizes[row] if self.stated_sizes else placement.original
        if stated_size:
            (height, width), (real_height, real_width) = stated_size, placement.original
            if not np.isclose(height / width, real_height / real_width, rtol=0.05):  # A smaller copy of it is fine.
                raise BadImageError(
                    f"upright, it is {real_width} × {real_height}, but its boxes were drawn on {width} × {height}"
                )
        padded = np.full(self._shape, -1.0)
        padded[: len(self.boxes[row])] = np.reshape(self.boxes[row], (-1, 6))[:, : self._shape[1]]
        return placement.place_boxes(padded, in_shares=stated_size is not None)


def check_corners(corners: list[float], where: str, rule: str) -> None:
    x1, y1, x2, y2 = corners
    if not (x1 <= x2 and y1 <= y2 and min(corners) >= -_MAX_OVERHANG and max(corners) <= 1 + _MAX_OVERHANG):
        raise InputError(f"{where} does not lie in its image; {rule}")


def files_beside(label_files: list[str], files: list[str]) -> dict[int, str]:
    """Return, by the row of each image, the label file that has its name with another ending, or with "_mask"."""
    finder = FileFinder([posixpath.splitext(name)[0] + ".any" for name in files])
    by_row: dict[int, str] = {}
    for name in label_files:
        stem = composed(posixpath.splitext(name)[0])
        rows = (finder.place_of(f"{own}.any") for own in (stem, stem.removesuffix(MASK_SUFFIX)))
        row = next((row for row in rows if row is not None), None)
        if row is not None and by_row.setdefault(row, name) != name:
            raise InputError(
                f'both "{by_row[row]}" and "{name}" could be the labels of "{files[row]}"; give only one folder'
            )
    return by_row
