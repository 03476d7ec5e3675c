"""A source whose arrays are preprocessed, and whose labels are shifted, as it is read."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array, Block, regroup, rows_per_block
from airflow_plugin.core.data.images import recipes
from airflow_plugin.core.data.images.encoded import ImageSource
from airflow_plugin.core.data.images.placement import BOXES_IN_PIXELS, MASK, are_shares, plan_placement
from airflow_plugin.core.data.source import Rows, Source
from airflow_plugin.core.data.tensor_matching import may_be_a_column
from airflow_plugin.core.documents.dataset import Preprocessing
from airflow_plugin.core.documents.tensor import Tensor, format_shape


class PreparedSource(Source):
    def __init__(
        self, source: Source, settings: Preprocessing | None, label_offset: int, without_labels: bool = False
    ) -> None:
        self.source, self._settings, self._offset = source, settings, label_offset
        self.count = source.count
        self.description = source.description.model_copy()
        self._drops_labels = without_labels
        if without_labels:
            self.description.labelled, self.description.target, label_offset = False, None, 0
        if label_offset and not (source.description.labelled or _holds_boxes(source.description.target)):
            raise InputError("label_offset is set, but the source has no labels that are classes or boxes")
        if label_offset:
            self.description.class_ids = None
        if settings:
            self._describe_preprocessed(settings)

    def _describe_preprocessed(self, settings: Preprocessing) -> None:
        tensors = self.description.tensors
        tensor, *others = [tensor for tensor in tensors if not may_be_a_column(tensor)] or tensors
        if others:
            names = quoted(tensor.name for tensor in tensors)
            raise InputError(f"preprocessing applies to one array, but the source has {names}")
        self._array = tensor.name
        first = self._preprocess(self.source.first_sample().arrays[tensor.name])
        self._sample_bytes = 4 * math.prod(first.shape)  # A sample may grow, as float32 and at a larger size.
        changed = {"dtype": first.dtype.name, "shape": first.shape[1:], "scale": None, "zero_point": 0}
        self.description.tensors = [other.model_copy(update=changed) if other is tensor else other for other in tensors]
        self.description.preprocessing = settings
        target = self.description.target
        if (target and settings.sides and sum(size != 1 for size in target.shape or ()) > 1) or _holds_boxes(target):
            self._describe_placed_target(tensor, settings)

    def _describe_placed_target(self, image: Tensor, settings: Preprocessing) -> None:
        target = self.description.target
        assert target and target.shape
        if settings.fit == "scale":
            raise InputError("fit is scale, which moves boxes and masks only with a folder of images")
        if not settings.frame:
            return
        if (
            target.shape[:2] == (image.shape or ())[:2]
            and target.shape[2:] in ((), (1,))
            and "float" not in target.dtype
        ):
            self.description.target = Tensor(name=MASK, dtype=target.dtype, shape=settings.frame)
        elif _holds_boxes(target):
            first = next(self.source.read_targets())
            self._boxes_are_shares = target.name != BOXES_IN_PIXELS and are_shares(first[first[..., 0] >= 0][:, 1:5])
            self.description.target = Tensor(name=BOXES_IN_PIXELS, dtype="float64", shape=target.shape)
        else:
            raise InputError(
                f"each label is {target.dtype} {format_shape(target.shape)}, which is neither a mask of whole numbers "
                "nor boxes, so it cannot follow the image's resize; resize both yourself"
            )

    def skipped_images(self) -> int:
        """Count the images that could not be decoded so far."""
        return len(self.source.skipped) if isinstance(self.source, ImageSource) else 0

    def total(self) -> int:
        return self.source.total()

    def catalog(self) -> Iterator[Block]:
        return map(self.shift_labels, self.source.catalog())

    def read(self, rows: Rows = None) -> Iterator[Block]:
        blocks = map(self.shift_labels, self.source.read(rows))
        if not self._settings:
            yield from blocks
            return
        for block in regroup(blocks, lambda block: rows_per_block(max(self._sample_bytes, block.row_bytes))):
            arrays = block.arrays | {self._array: self._preprocess(block.arrays[self._array])}
            targets = self._placed_targets(block, self._settings)
            yield replace(block, arrays=arrays, fingerprints=block.source_fingerprints(), targets=targets)

    def _placed_targets(self, block: Block, settings: Preprocessing) -> Array | None:
        target = self.description.target
        if block.targets is None or target is None or target is self.source.description.target:
            return block.targets
        placement = plan_placement(block.arrays[self._array].shape[1:], settings)
        if target.name == MASK:
            return np.stack([placement.place_mask(mask.reshape(mask.shape[:2])) for mask in block.targets])
        return np.stack([placement.place_boxes(boxes, self._boxes_are_shares) for boxes in block.targets])

    def shift_labels(self, block: Block) -> Block:
        if self._drops_labels:
            return replace(block, labels=None, targets=None)
        if block.targets is not None and self._offset:
            boxes = block.targets.astype(np.float64)
            is_box = boxes[..., 0] >= 0
            boxes[is_box, 0] += self._offset
            if (boxes[is_box, 0] < 0).any():
                raise InputError(f"with label_offset {self._offset}, a box would have a negative class")
            return replace(block, targets=boxes)
        if block.labels is None:
            return block
        labels = block.labels + self._offset
        if labels.min() < 0:
            raise InputError(
                f'sample "{block.ids[labels.argmin()]}" has the label {labels.min()} with label_offset '
                f"{self._offset}; labels cannot be negative, unless they are a regression's values, saved as floats"
            )
        return replace(block, labels=labels)

    def _preprocess(self, batch: Array) -> Array:
        settings = self._settings
        assert settings
        if settings.image_size or (settings.layout == "NCHW" and not settings.shape):
            batch = batch[..., np.newaxis] if batch.ndim == 3 else batch
            if batch.ndim != 4 or batch.shape[3] > 4:
                raise InputError(f"samples of {list(batch.shape[1:])} are not [height, width, channels] images")
            batch = np.stack([recipes.fit_to_frame(pixels, settings) for pixels in batch])
        scaled = settings.divide_by or settings.mean or settings.std or settings.image_size
        dtype = settings.dtype or ("float32" if scaled else batch.dtype.name)
        return recipes.reshape(recipes.normalise(batch, settings, dtype), settings)


def _holds_boxes(target: Tensor | None) -> bool:
    return target is not None and target.name != MASK and (target.shape or ())[1:] in ((5,), (6,))
