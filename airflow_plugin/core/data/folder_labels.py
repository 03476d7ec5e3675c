"""The labels and columns of a folder's files: from its subfolders, a table, boxes or masks, or none at all."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.box_files import BoxLabels
from airflow_plugin.core.data.class_lists import ClassList, read_classes
from airflow_plugin.core.data.drawn_labels import names_drawn_labels, read_drawn_labels
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.label_tables import read_column_table, read_label_table
from airflow_plugin.core.data.labels import labels_from_text
from airflow_plugin.core.data.mask_files import MaskLabels
from airflow_plugin.core.data.splits import names_a_split, refuse_folders_of_several_splits
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError, quoted

CLASS_LIST = "classes.txt"
_LABEL_TABLE = re.compile(r".*\.[ct]sv|(metadata|labels)\.(jsonl|parquet)", re.IGNORECASE)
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
        if not self.classes and set(cells.ravel().tolist()) <= set(hints.model_classes):
            self.classes = list(hints.model_classes)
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
