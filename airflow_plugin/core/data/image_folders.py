"""A folder of images, labelled by the names of its subfolders, by a table, or not at all."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from airflow_plugin.core.data.class_lists import read_classes
from airflow_plugin.core.data.images import Decoding, EncodedImage, ImageSource, has_image_suffix, is_image
from airflow_plugin.core.data.label_tables import read_label_table
from airflow_plugin.core.data.labels import composed, number_named_labels
from airflow_plugin.core.data.splits import names_a_split, refuse_folders_of_several_splits
from airflow_plugin.core.wording.errors import InputError, quoted

_NO_CLASS_NAMES = {"images", "img", "data"}


class ImageFolder(ImageSource):
    def __init__(
        self, base: Path, names: list[str], table: Path | None, classes: list[str] | None, decoding: Decoding
    ) -> None:
        """`names` are all the files below `base`. A classes.txt or a table among them is used unless one is given."""
        self._base = base
        self._names = sorted((name for name in names if is_image(base, name)), key=composed)
        self.count = len(self._names)
        self._refuse_several_splits()
        other_files = [name for name in names if "/" not in name and not has_image_suffix(name)]
        if classes is None and "classes.txt" in other_files:
            classes = read_classes(base / "classes.txt")
            decoding.note("took the class list from classes.txt in the folder")
        label_names = None if table else self._class_folders()
        if not table and not label_names:
            table = self._table_among(other_files, decoding.note)
        if table:
            label_names = read_label_table(table, self._names)
        self._labels = None
        if label_names:
            self._labels, classes = number_named_labels(table or base, label_names, classes)
        super().__init__(decoding, labelled=self._labels is not None, has_ids=True, classes=classes)

    def _refuse_several_splits(self) -> None:
        """Look at every level, since the splits may lie above the classes' folders or within them."""
        children: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for folders in {tuple(name.split("/")[:-1]) for name in self._names}:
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
        """Return each image's class: its first folder below those that all images share. None for a flat folder."""
        folders_above = [name.split("/")[:-1] for name in self._names]
        depth = 0
        while level := [folders[depth] for folders in folders_above if len(folders) > depth]:
            if len(level) < len(self._names):
                loose = next(name for name in self._names if name.count("/") <= depth)
                raise InputError(
                    f'{self._base} has class folders, but "{loose}" is in none of them; '
                    "move it, or give a table of labels"
                )
            if len(set(level)) > 1:
                return level
            depth += 1
            if all(len(folders) == depth for folders in folders_above):  # All lie in one folder, which may be a class.
                return None if level[0].lower() in _NO_CLASS_NAMES or names_a_split(level[0]) else level
        return None

    def _images(self) -> Iterator[EncodedImage]:
        for row, name in enumerate(self._names):
            label = None if self._labels is None else int(self._labels[row])
            yield EncodedImage(composed(name), label, f"{self._base}/{name}")
