"""A folder of images."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from airflow_plugin.core.data.blocks import Array, slice_arrays
from airflow_plugin.core.data.class_numbers import composed
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.images.encoded import EncodedImage, ImageSource, has_image_suffix, is_image
from airflow_plugin.core.data.images.placement import MASK, Placement
from airflow_plugin.core.data.labels.folders import FolderLabels, without_masks


class ImageFolder(ImageSource):
    def __init__(self, base: Path, names: list[str], hints: Hints) -> None:
        """`names` are all the files below `base`."""
        self._base, decoding = base, hints.decoding()
        images = [name for name in names if is_image(base, name)]
        self._names = sorted(without_masks(images) or images, key=composed)
        if hints.labels and base in hints.labels.parents:  # The masks may lie within the folder, and are no samples.
            self._names = [name for name in self._names if hints.labels not in (base / name).parents]
        self.count = len(self._names)
        side_files = [name for name in names if "/" not in name and not has_image_suffix(name)]
        if len(self._names) < len(images):
            hints.note(f"{len(images) - len(self._names):,} of the images are masks, and are no samples")
            side_files = [name for name in side_files if name != "_classes.csv"]  # Roboflow's names of their values.
        labels = self._labels = FolderLabels(base, self._names, side_files, hints)
        super().__init__(decoding, labelled=labels.numbers is not None, has_ids=True, classes=labels.classes)
        self.description.target, self.description.columns = labels.target, list(labels.columns)
        self.description.class_ids = labels.class_ids
        if self.description.target and self.description.target.name == MASK and decoding.settings.frame:
            self.description.target = self.description.target.model_copy(update={"shape": decoding.settings.frame})

    def _images(self) -> Iterator[EncodedImage]:
        labels = self._labels
        for row, name in enumerate(self._names):
            yield EncodedImage(
                composed(name),
                None if labels.numbers is None else int(labels.numbers[row]),
                f"{self._base}/{name}",
                columns=slice_arrays(labels.columns, slice(row, row + 1)),
                target=partial(self._target, row) if self.description.target else None,
            )

    def _target(self, row: int, placement: Placement) -> Array:
        if self._labels.drawn:
            return self._labels.drawn.placed(row, placement)
        assert self._labels.values is not None
        return self._labels.values[row, ...]
