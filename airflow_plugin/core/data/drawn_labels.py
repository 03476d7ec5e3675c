"""Telling which kind of boxes or masks a file or a folder holds, as labelling tools export them."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from airflow_plugin.core.artifacts.listing import list_files
from airflow_plugin.core.data.box_files import MASK_SUFFIX, BoxLabels, files_beside
from airflow_plugin.core.data.class_lists import ClassList, read_classes
from airflow_plugin.core.data.coco_files import read_coco
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.images import has_image_suffix
from airflow_plugin.core.data.labels import number_named_labels
from airflow_plugin.core.data.mask_files import MaskLabels
from airflow_plugin.core.data.splits import refuse_folders_of_several_splits
from airflow_plugin.core.data.table_files import is_table
from airflow_plugin.core.data.voc_files import read_voc
from airflow_plugin.core.data.yolo_files import read_yolo
from airflow_plugin.core.wording.errors import InputError, quoted

_CLASS_FILES = ("classes.txt", "data.yaml", "obj.names", "labelmap.txt")
_MASK_FOLDER = re.compile(r"(^|/)Segmentation(Class|Object)/")
_NO_CLASS_LABELS = re.compile(r"(^|/)(SegmentationObject|ImageSets)/")


def names_drawn_labels(path: Path) -> bool:
    return path.is_dir() or (path.suffix.lower() in (".json", ".xml") and not is_table(path))


def without_masks(images: list[str]) -> list[str]:
    """Roboflow puts NAME_mask.png beside each photo, and Pascal VOC has folders for masks. Neither is a sample."""
    masks = {posixpath.splitext(name)[0] + MASK_SUFFIX for name in images}
    return [
        name
        for name in images
        if _is_jpeg(name) or not (posixpath.splitext(name)[0] in masks or _MASK_FOLDER.search(name))
    ]


def _is_jpeg(name: str) -> bool:
    return name.lower().endswith((".jpg", ".jpeg"))


def read_drawn_labels(
    path: Path, base: Path, files: list[str], classes: ClassList | None, hints: Hints
) -> tuple[BoxLabels | MaskLabels, list[str] | None]:
    """Return the labels of the images `files`, which lie below `base`, and the names of the classes."""
    if path.suffix.lower() == ".xml" and path.is_file():
        raise InputError(f"{path} is one XML file; give a folder in Pascal VOC's form, or COCO JSON")
    if not path.is_dir():
        boxes = read_coco(path, files, classes.names if classes else None)
        return boxes, boxes.classes
    names = [name for name in list_files(path)[1] if not _NO_CLASS_LABELS.search(name)]
    kind, by_row = _label_files(path, names, files, {base / name for name in files}, hints.note)
    own_file = next((name for name in _CLASS_FILES if name in names), None)
    if own_file and not classes:
        classes = read_classes(path / own_file)
        hints.note(f"took the class list from {own_file} among the labels")
    listed = classes.names if classes else None
    if kind == "masks":
        colours = classes.colours if classes else None
        if not colours and "labelmap.txt" in names:
            colours = _colours_by_name(path / "labelmap.txt", listed)
        return MaskLabels(path, by_row, hints.label_map, colours), listed
    if kind == "VOC boxes":
        boxes = read_voc(path, by_row, len(files), listed)
    else:
        boxes = read_yolo(path, by_row, len(files), listed, classes.has_key_points if classes else None)
    return boxes, boxes.classes


def _colours_by_name(path: Path, listed: list[str] | None) -> dict[int, int]:
    """Give each of the tool's colours the number that its class has in the model's list."""
    own = read_classes(path)
    numbers = number_named_labels(path, own.names, listed)[0].tolist()
    return {colour: numbers[place] for colour, place in (own.colours or {}).items()}


def _label_files(
    folder: Path, names: list[str], files: list[str], samples: set[Path], note: Callable[[str], None]
) -> tuple[str, dict[int, str]]:
    """Return the kind of file that most images have, and each image's own by its row."""
    pictures = [name for name in names if has_image_suffix(name) and folder / name not in samples]
    photos = set(filter(_is_jpeg, pictures))
    kinds = {
        "YOLO boxes": [name for name in names if name.lower().endswith(".txt") and name not in _CLASS_FILES],
        "masks": [name for name in pictures if name not in photos],
        "VOC boxes": [name for name in names if name.lower().endswith(".xml")],
    }
    found = {kind: by_row for kind, of_kind in kinds.items() if (by_row := files_beside(of_kind, files))}
    if not found and (by_row := files_beside(sorted(photos), files)):
        found = {"masks": by_row}
    if not found:
        raise InputError(_why_no_labels(folder, names, files[0]))
    kind = max(found, key=lambda kind: len(found[kind]))
    by_row = found.pop(kind)
    if found:
        note(f"the labels are the {kind} in {folder.name}; for its {' or '.join(found)}, give a folder with only those")
    refuse_folders_of_several_splits(folder, {part for name in by_row.values() for part in name.split("/")[:-1]})
    return kind, by_row


def _why_no_labels(folder: Path, names: list[str], image: str) -> str:
    if any(re.match(r"task-\d+-annotation-", name) for name in names):
        return (
            f"{folder} holds Label Studio's brush export, which has a file for each class and names no image; "
            "join them into one mask for each image, and name it like the image"
        )
    if lists := [name for name in names if name.lower().endswith(".json") and name != "notes.json"]:
        return f'{folder} has no label file that is named like an image; if "{lists[0]}" is COCO JSON, give that file'
    found = quoted(names, 3) if names else "no file"
    return f'{folder} has {found}, but no .txt, .xml or mask that is named like an image, such as "{image}"'
