"""Boxes in one COCO JSON file."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.class_numbers import composed, number_named_labels, places_in_list
from airflow_plugin.core.data.labels.boxes import BoxLabels, check_corners
from airflow_plugin.core.data.labels.tables import FileFinder
from airflow_plugin.core.data.text.delimited import read_text

_NO_COLUMNS = {"license", "coco_url", "flickr_url", "date_captured", "label", "class"}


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
    supercategory: str | None = None


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory]


def read_coco(path: Path, files: list[str], classes: list[str] | None) -> BoxLabels:
    """Categories are numbered by the class list, or else from 0 in the order of their ids, which closes any gaps."""
    text = read_text(path)
    try:
        coco = _CocoFile.model_validate_json(text)
    except ValidationError as error:
        if text.lstrip().startswith("[") and '"annotations"' in text:
            raise InputError(f"{path} is Label Studio's own JSON; export the project as COCO, YOLO or VOC") from None
        fault = error.errors()[0]
        raise InputError(f"{path} is not COCO JSON: {'.'.join(map(str, fault['loc']))} {fault['msg']}") from None
    images = _images_of_files(path, coco.images, files)
    names = {category.id: composed(category.name) for category in sorted(coco.categories, key=lambda item: item.id)}
    for category in _unused_parents(coco):
        del names[category]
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
        check_corners(corners, where, "COCO's boxes are x, y, width and height, in pixels")
        boxes[row].append([numbers[annotation.category_id], *corners, bool(annotation.iscrowd)])
    sizes = [(image.height, image.width) for image in images]
    class_ids = _ids_of(classes, names) if classes else list(names)
    return BoxLabels(
        boxes,
        classes or list(names.values()),
        sizes,
        _extra_fields(images),
        None if class_ids == list(range(len(class_ids))) else class_ids,
    )


def _ids_of(classes: list[str], names: dict[int, str]) -> list[int]:
    """A listed class that is no category gets -1."""
    places = places_in_list(names.values(), classes)
    ids = {places[name]: category for category, name in names.items()}
    return [ids.get(place, -1) for place in range(len(classes))]


def _unused_parents(coco: _CocoFile) -> set[int]:
    """Roboflow lists the project itself as the category 0, above the real ones."""
    used = {annotation.category_id for annotation in coco.annotations}
    return {
        category.id
        for category in coco.categories
        if category.id not in used
        and category.supercategory != category.name
        and any(other.supercategory == category.name and other is not category for other in coco.categories)
    }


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
