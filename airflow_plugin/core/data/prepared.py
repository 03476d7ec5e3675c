"""A source whose arrays are preprocessed, and whose labels are shifted, as it is read."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from airflow_plugin.core.data import recipes
from airflow_plugin.core.data.blocks import Array, Block, regroup
from airflow_plugin.core.data.images import ImageSource
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.data.source import Rows, Source
from airflow_plugin.core.documents.dataset import Preprocessing
from airflow_plugin.core.wording.errors import InputError, quoted


class PreparedSource(Source):
    def __init__(self, source: Source, settings: Preprocessing | None, label_offset: int) -> None:
        self.source, self._settings, self._offset = source, settings, label_offset
        self.count = source.count
        self.description = source.description.model_copy()
        if label_offset and not source.description.labelled:
            raise InputError("label_offset is set, but the source has no labels")
        if settings:
            tensors = source.description.tensors
            if len(tensors) > 1:
                names = quoted(tensor.name for tensor in tensors)
                raise InputError(f"preprocessing applies to one array, but the source has {names}")
            first = self._preprocess(source.first_sample().arrays[tensors[0].name])
            changed = {"dtype": first.dtype.name, "shape": first.shape[1:], "scale": None, "zero_point": 0}
            self.description.tensors = [tensors[0].model_copy(update=changed)]
            self.description.preprocessing = settings

    def skipped_images(self) -> int:
        """Count the images that could not be decoded so far."""
        return len(self.source.skipped) if isinstance(self.source, ImageSource) else 0

    def total(self) -> int:
        return self.source.total()

    def catalog(self) -> Iterator[Block]:
        return map(self._shift_labels, self.source.catalog())

    def read(self, rows: Rows = None) -> Iterator[Block]:
        blocks = map(self._shift_labels, self.source.read(rows))
        if not self._settings:
            yield from blocks
            return
        # A sample may grow, as float32 and at a larger size, and a block must stay small either way.
        bytes_after = 4 * math.prod(self.description.tensors[0].shape or ())
        for block in regroup(blocks, lambda block: rows_per_block(max(bytes_after, block.row_bytes))):
            arrays = {name: self._preprocess(array) for name, array in block.arrays.items()}
            yield replace(block, arrays=arrays, fingerprints=block.source_fingerprints())

    def _shift_labels(self, block: Block) -> Block:
        if block.labels is None:
            return block
        labels = block.labels + self._offset
        if labels.min() < 0:
            raise InputError(
                f'sample "{block.ids[labels.argmin()]}" has the label {labels.min()} with label_offset '
                f"{self._offset}; labels cannot be negative"
            )
        return replace(block, labels=labels)

    def _preprocess(self, batch: Array) -> Array:
        settings = self._settings
        assert settings
        if settings.image_size or (settings.layout == "NCHW" and not settings.shape):
            batch = batch[..., np.newaxis] if batch.ndim == 3 else batch
            if batch.ndim != 4 or batch.shape[3] > 4:
                raise InputError(f"samples of {list(batch.shape[1:])} are not [height, width, channels] images")
            batch = np.stack([recipes.crop(pixels, settings) for pixels in batch])
        scaled = settings.divide_by or settings.mean or settings.std or settings.image_size
        dtype = settings.dtype or ("float32" if scaled else batch.dtype.name)
        return recipes.reshape(recipes.normalise(batch, settings, dtype), settings)
