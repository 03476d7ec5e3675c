"""The labels and columns of a folder's files: from its subfolders, a table, boxes or masks, or none at all."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from airflow_plugin.core.artifacts.listing import list_files
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.box_files import BoxLabels, read_coco, read_yolo
from airflow_plugin.core.data.class_lists import read_classes
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.images import has_image_suffix
from airflow_plugin.core.data.label_tables import read_column_table, read_label_table
from airflow_plugin.core.data.labels import labels_from_text
from airflow_plugin.core.data.mask_files import MaskLabels
from airflow_plugin.core.data.splits import names_a_split, refuse_folders_of_several_splits
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError, quoted

CLASS_LIST = "classes.txt"
_NO_CLASS_NAMES = {"images", "img", "data"}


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
        self._refuse_several_splits()
        if self.classes is None and CLASS_LIST in side_files:
            self.classes = read_classes(base / CLASS_LIST)
            hints.note(f"took the class list from {CLASS_LIST} in the folder")
        if hints.labels and (hints.labels.is_dir() or hints.labels.suffix.lower() == ".json"):
            self._read_boxes_or_masks(hints.labels)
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

    def _read_boxes_or_masks(self, path: Path) -> None:
        names = list_files(path)[1] if path.is_dir() else []
        texts = [name for name in names if name.lower().endswith(".txt") and name != CLASS_LIST]
        masks = [name for name in names if has_image_suffix(name) and not path.samefile(self._base)]
        if self.classes is None and CLASS_LIST in names:
            self.classes = read_classes(path / CLASS_LIST)
        if len(masks) > len(texts):
            self.drawn = MaskLabels(path, masks, self._files, self._hints.label_map)
            return
        if path.is_dir():
            self.drawn = read_yolo(path, texts, self._files, self.classes)
        else:
            self.drawn = read_coco(path, self._files, self.classes)
        self.classes, self.columns = self.drawn.classes, self.drawn.columns
        if empty := sum(not boxes for boxes in self.drawn.boxes):
            self._hints.note(f"{empty:,} of the {len(self._files):,} images have no box")

    def _read_names_or_values(self, side_files: list[str]) -> None:
        table, hints = self._hints.labels, self._hints
        folder_names = None if table else self._class_folders()
        if not table and not folder_names and not hints.metadata:
            table = self._table_among(side_files, hints.note)
        if table:
            cells, self.columns = read_label_table(table, self._files, hints.label_names)
        elif folder_names:
            cells = np.array(folder_names)[:, None]
        else:
            return
        are_names = bool(folder_names or hints.label_offset)
        self.numbers, self.values, self.classes = labels_from_text(table or self._base, cells, self.classes, are_names)

    def _refuse_several_splits(self) -> None:
        """Look at every level, since the splits may lie above the classes' folders or within them."""
        children: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for folders in {tuple(name.split("/")[:-1]) for name in self._files}:
            for depth, folder in enumerate(folders):
                children[folders[:depth]].add(folder)
        for parent, names in sorted(children.items()):
            refuse_folders_of_several_splits(self._base.joinpath(*parent), names)

    def _table_among(self, files: list[str], note: Callable[[str], None]) -> Path | None:
        tables = [name for name in files if name.lower().endswith((".csv", ".tsv"))]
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
