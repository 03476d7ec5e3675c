"""Boxes as teams keep them: one COCO JSON file, or a folder with a YOLO text file for each image."""

import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.label_tables import FileFinder
from airflow_plugin.core.data.labels import as_number, composed, number_named_labels
from airflow_plugin.core.data.placement import BOXES_IN_PIXELS, Placement
from airflow_plugin.core.data.recipes import BadImageError
from airflow_plugin.core.data.text_tables import read_text
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError, quoted

_MAX_OVERHANG = 0.25
"""How far a box may reach over the image's edge, as a share of the image, before it is taken for another format."""
_NO_COLUMNS = {"license", "coco_url", "flickr_url", "date_captured", "label", "class"}


@dataclass
class BoxLabels:
    boxes: list[list[list[float]]]
    """For each image, rows of class, x1, y1, x2, y2 and crowd, in shares of the image."""
    classes: list[str] | None
    stated_sizes: list[tuple[int, int]] | None = None
    columns: Arrays = field(default_factory=dict)

    def __post_init__(self) -> None:
        has_crowds = any(box[5] for boxes in self.boxes for box in boxes)
        self._shape = max(1, *map(len, self.boxes)), 6 if has_crowds else 5
        self.tensor = Tensor(name=BOXES_IN_PIXELS, dtype="float64", shape=self._shape)

    def placed(self, row: int, placement: Placement) -> Array:
        if self.stated_sizes:
            (height, width), (real_height, real_width) = self.stated_sizes[row], placement.original
            if not np.isclose(height / width, real_height / real_width, rtol=0.05):  # A smaller copy of it is fine.
                raise BadImageError(
                    f"upright, it is {real_width} × {real_height}, but its boxes were drawn on {width} × {height}"
                )
        padded = np.full(self._shape, -1.0)
        padded[: len(self.boxes[row])] = np.reshape(self.boxes[row], (-1, 6))[:, : self._shape[1]]
        return placement.place_boxes(padded, in_shares=True)


class _CocoImage(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: int | str
    file_name: str
    width: int
    height: int


class _CocoAnnotation(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = False


class _CocoCategory(BaseModel):
    id: int
    name: str


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory]


def read_coco(path: Path, files: list[str], classes: list[str] | None) -> BoxLabels:
    """Categories are numbered by the class list, or else from 0 in the order of their ids, which closes any gaps."""
    try:
        coco = _CocoFile.model_validate_json(read_text(path))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path} is not COCO JSON: {'.'.join(map(str, fault['loc']))} {fault['msg']}") from None
    images = _images_of_files(path, coco.images, files)
    names = {category.id: composed(category.name) for category in sorted(coco.categories, key=lambda item: item.id)}
    rows, listed = {str(image.id): row for row, image in enumerate(images)}, {str(image.id) for image in coco.images}
    for annotation in coco.annotations:
        if annotation.category_id not in names or str(annotation.image_id) not in listed:
            raise InputError(
                f"{path} has a box of the category {annotation.category_id} in the image {annotation.image_id}, "
                "but does not list both"
            )
    annotations = [annotation for annotation in coco.annotations if str(annotation.image_id) in rows]
    if annotations and all(max(annotation.bbox) <= 1 for annotation in annotations):
        raise InputError(f"{path} gives its boxes in shares of the image, but COCO's are in pixels")
    numbers = {category: number for number, category in enumerate(names)}
    if classes:
        used = sorted({annotation.category_id for annotation in annotations})
        places, _ = number_named_labels(path, [names[category] for category in used], classes)
        numbers = dict(zip(used, places.tolist(), strict=True))
    boxes: list[list[list[float]]] = [[] for _ in files]
    for annotation in annotations:
        row, (x, y, width, height) = rows[str(annotation.image_id)], annotation.bbox
        corners = np.divide([x, y, x + width, y + height], [images[row].width, images[row].height] * 2).tolist()
        where = f'{path}: the box {list(annotation.bbox)} of "{files[row]}"'
        _check_corners(corners, where, "COCO's boxes are x, y, width and height, in pixels")
        boxes[row].append([numbers[annotation.category_id], *corners, bool(annotation.iscrowd)])
    sizes = [(image.height, image.width) for image in images]
    return BoxLabels(boxes, classes or list(names.values()), sizes, _extra_fields(images))


def _images_of_files(path: Path, images: list[_CocoImage], files: list[str]) -> list[_CocoImage]:
    """Return each file's entry. The list may hold more images, as when the folder is a part of COCO."""
    finder = FileFinder(files)
    by_row: dict[int, _CocoImage] = {}
    if len({str(image.id) for image in images}) < len(images):
        raise InputError(f"{path} gives one id to several images")
    for image in images:
        row = finder.place_of(composed(image.file_name))
        if row is not None and by_row.setdefault(row, image) is not image:
            raise InputError(f'{path} lists "{files[row]}" twice')
        if min(image.width, image.height) < 1:
            raise InputError(f'{path} gives "{image.file_name}" no size')
    if missing := [name for row, name in enumerate(files) if row not in by_row]:
        raise InputError(f"{path} does not list {quoted(missing, 3)}; an image with no box must be listed too")
    return [by_row[row] for row in range(len(files))]


def _extra_fields(images: list[_CocoImage]) -> Arrays:
    """Return what else the entries say of their images, such as a camera, as columns."""
    extras = [image.model_extra or {} for image in images]
    names = {name for extra in extras for name, value in extra.items() if isinstance(value, str | int)} - _NO_COLUMNS
    return {name: np.array([str(extra.get(name, "")) for extra in extras]) for name in sorted(names)}


def _check_corners(corners: list[float], where: str, rule: str) -> None:
    x1, y1, x2, y2 = corners
    if not (x1 <= x2 and y1 <= y2 and min(corners) >= -_MAX_OVERHANG and max(corners) <= 1 + _MAX_OVERHANG):
        raise InputError(f"{where} does not lie in its image; {rule}")


def read_yolo(folder: Path, label_files: list[str], files: list[str], classes: list[str] | None) -> BoxLabels:
    """An image with no text file has no box, as YOLO's own tools have it."""
    by_row = files_beside(label_files, files)
    if not by_row:
        raise InputError(f'{folder} has no text file that is named like an image, such as "{files[0]}"')
    boxes = [_read_yolo_file(folder / by_row[row], classes) if row in by_row else [] for row in range(len(files))]
    return BoxLabels(boxes, classes)


def files_beside(label_files: list[str], files: list[str]) -> dict[int, str]:
    """Return, by the row of each image, the label file that has its name with another ending."""
    finder = FileFinder([posixpath.splitext(name)[0] + ".any" for name in files])
    by_row: dict[int, str] = {}
    for name in label_files:
        row = finder.place_of(composed(posixpath.splitext(name)[0] + ".any"))
        if row is not None and by_row.setdefault(row, name) != name:
            raise InputError(f'both "{by_row[row]}" and "{name}" could be the labels of "{files[row]}"')
    return by_row


def _read_yolo_file(path: Path, classes: list[str] | None) -> list[list[float]]:
    boxes = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (cells := line.partition("#")[0].split()):
            continue
        where, values = f"{path}, line {number}", [as_number(re.sub(",(?=.)", ".", cell)) for cell in cells]
        label, *numbers = [value for value in values if value is not None and np.isfinite(value)] or [-1]
        is_polygon = len(numbers) >= 6 and len(numbers) % 2 == 0
        if len(numbers) != len(cells) - 1 or not (len(numbers) == 4 or is_polygon) or label < 0 or label % 1:
            raise InputError(f'{where}: "{line.strip():.60}" is not a class number, then x, y, width and height')
        if classes and label >= len(classes):
            raise InputError(f"{where} has the class {label:g}, but the class list has only {len(classes)}")
        points = np.reshape(numbers, (-1, 2))
        ends = (points.min(0), points.max(0)) if is_polygon else (points[0] - points[1] / 2, points[0] + points[1] / 2)
        corners = np.concatenate(ends).tolist()
        _check_corners(corners, f"{where}: the box", "YOLO's boxes are a centre and a size, in shares of the image")
        boxes.append([label, *corners, False])
    return boxes
