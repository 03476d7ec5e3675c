"""The labels and columns of a folder's files: from its subfolders, a table, boxes or masks, or none."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.class_lists import ClassList, read_classes
from airflow_plugin.core.data.class_numbers import labels_from_text, number_named_labels
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.images.encoded import has_image_suffix
from airflow_plugin.core.data.labels.boxes import MASK_SUFFIX, BoxLabels, files_beside
from airflow_plugin.core.data.labels.coco import read_coco
from airflow_plugin.core.data.labels.masks import MaskLabels
from airflow_plugin.core.data.labels.tables import read_column_table, read_label_table
from airflow_plugin.core.data.labels.voc import read_voc
from airflow_plugin.core.data.labels.yolo import read_yolo
from airflow_plugin.core.data.splits import names_a_split, refuse_folders_of_several_splits
from airflow_plugin.core.data.text.table_files import is_table
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.store.listing import list_files

_CLASS_FILES = ("classes.txt", "data.yaml", "obj.names", "labelmap.txt")
_MASK_FOLDER = re.compile(r"(^|/)Segmentation(Class|Object)/")
_NO_CLASS_LABELS = re.compile(r"(^|/)(SegmentationObject|ImageSets)/")
CLASS_LIST = "classes.txt"
_LABEL_TABLE = re.compile(r".*\.[ct]sv|(metadata|labels)\.(jsonl|parquet)", re.IGNORECASE)
_NO_CLASS_NAMES = {"images", "img", "data"}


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


class FolderLabels:
    def __init__(self, base: Path, files: list[str], side_files: list[str], hints: Hints) -> None:
        """`side_files` lie directly in the folder. A classes.txt or a table among them is used unless one is given."""
        self._base, self._files, self._hints = base, files, hints
        self.classes = hints.classes
        self.numbers: Array | None = None
        self.values: Array | None = None
        self.drawn: BoxLabels | MaskLabels | None = None
        """Labels that lie on the image, and so move with it."""
        self.columns: Arrays = {}
        self.class_ids: list[int] | None = None
        self._refuse_several_splits()
        listed = ClassList(hints.classes) if hints.classes and not hints.class_list else hints.class_list
        if listed is None and CLASS_LIST in side_files:
            listed = read_classes(base / CLASS_LIST)
            self.classes = listed.names
            hints.note(f"took the class list from {CLASS_LIST} in the folder")
        if hints.labels and names_drawn_labels(hints.labels):
            self._read_boxes_or_masks(hints.labels, listed)
        else:
            self._read_names_or_values(side_files)
        if hints.label_map and not isinstance(self.drawn, MaskLabels):
            raise InputError("label_map renumbers masks, but labels names no folder of masks")
        if hints.metadata:
            self.columns |= read_column_table(hints.metadata, files)

    @property
    def target(self) -> Tensor | None:
        if self.values is not None:
            return Tensor(name="label", dtype=self.values.dtype.name, shape=self.values.shape[1:])
        return self.drawn.tensor if self.drawn else None

    def _read_boxes_or_masks(self, path: Path, listed: ClassList | None) -> None:
        self.drawn, self.classes = read_drawn_labels(path, self._base, self._files, listed, self._hints)
        if not isinstance(self.drawn, BoxLabels):
            return
        self.columns, offset = self.drawn.columns, self._hints.label_offset
        self.class_ids = self.drawn.class_ids
        if offset and self.classes and not self._hints.classes:  # The labels' own names move with their numbers.
            self.classes = [f"(unused {number})" for number in range(offset)] + self.classes[max(0, -offset) :]
        if empty := sum(not boxes for boxes in self.drawn.boxes):
            self._hints.note(f"{empty:,} of the {len(self._files):,} images have no box")

    def _read_names_or_values(self, side_files: list[str]) -> None:
        table, hints = self._hints.labels, self._hints
        folder_names = None if table else self._class_folders()
        if not table and not folder_names and not hints.metadata:
            table = self._table_among(side_files, hints.note)
        if table:
            cells, self.columns, place_of = read_label_table(table, self._files, hints.label_names, hints.note)
        elif folder_names:
            cells, place_of = np.array(folder_names)[:, None], self._files.__getitem__
        else:
            return
        self.classes = hints.classes_for(set(cells.ravel().tolist()), self.classes)
        are_names = bool(folder_names or hints.label_offset)
        self.numbers, self.values, self.classes = labels_from_text(
            table or self._base, cells, self.classes, are_names, place_of
        )

    def _refuse_several_splits(self) -> None:
        """Look at every level, since the splits may lie above the classes' folders or within them."""
        children: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for folders in {tuple(name.split("/")[:-1]) for name in self._files}:
            for depth, folder in enumerate(folders):
                children[folders[:depth]].add(folder)
        for parent, names in sorted(children.items()):
            refuse_folders_of_several_splits(self._base.joinpath(*parent), names)

    def _table_among(self, files: list[str], note: Callable[[str], None]) -> Path | None:
        tables = list(filter(_LABEL_TABLE.fullmatch, files))
        if len(tables) > 1:
            raise InputError(f"{self._base} has the tables {quoted(tables)}; set labels to the one to use")
        if not tables:
            return None
        note(f"took the labels from {tables[0]} in the folder")
        return self._base / tables[0]

    def _class_folders(self) -> list[str] | None:
        """Return each file's class: its first folder below those that all files share. None for a flat folder."""
        folders_above = [name.split("/")[:-1] for name in self._files]
        depth = 0
        while level := [folders[depth] for folders in folders_above if len(folders) > depth]:
            if len(level) < len(self._files):
                loose = next(name for name in self._files if name.count("/") <= depth)
                raise InputError(
                    f'{self._base} has class folders, but "{loose}" is in none of them; '
                    "move it, or give a table of labels"
                )
            if {"images", "masks"} <= {name.lower() for name in level}:
                raise InputError(f"{self._base} holds images and masks; give the first as source, the second as labels")
            if len(set(level)) > 1:
                return level
            depth += 1
            if all(len(folders) == depth for folders in folders_above):  # All lie in one folder, which may be a class.
                return None if level[0].lower() in _NO_CLASS_NAMES or names_a_split(level[0]) else level
        return None
