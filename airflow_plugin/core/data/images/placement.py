"""Where an image lies in the frame that a model is fed, so that its boxes and its mask can follow it there."""

from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.dataset import Preprocessing

IGNORED_PIXEL = 255
BOXES_IN_PIXELS, MASK = "boxes", "mask"
"""The names of a dataset's target, where Quantgate placed it, and so knows what it is."""
_LARGEST_SHARE = 2
"""A box may reach over the image's edge, so a share can be above 1."""


class Placement(NamedTuple):
    """Each is a pair of height and width."""

    original: tuple[int, int]
    resized: tuple[int, int]
    corner: tuple[int, int]
    """Where the resized image starts in the frame. It is negative for a crop."""
    frame: tuple[int, int]

    def into_frame(self, resized: Array, fill: float) -> Array:
        """Crop or pad an array of the resized image's size."""
        result = np.full((*self.frame, *resized.shape[2:]), fill, resized.dtype)
        top, left = self.corner
        part = resized[max(0, -top) : self.frame[0] - top, max(0, -left) : self.frame[1] - left]
        result[max(0, top) :, max(0, left) :][: part.shape[0], : part.shape[1]] = part
        return result

    def place_mask(self, mask: Array) -> Array:
        mask = resize_mask(mask, *self.resized)
        return self.into_frame(mask.astype(np.promote_types(mask.dtype, np.uint8)), IGNORED_PIXEL)

    def place_boxes(self, boxes: Array, in_shares: bool) -> Array:
        """Return one image's padded boxes in the frame's pixels. A crop cuts them, and drops those outside it."""
        scale = np.array(self.resized) / (1 if in_shares else np.array(self.original))
        placed = boxes.astype(np.float64)
        placed[:, 1:5] = placed[:, 1:5] * np.tile(scale[::-1], 2) + np.tile(self.corner[::-1], 2)
        if self.resized[0] > self.frame[0] or self.resized[1] > self.frame[1]:
            placed[:, 1:5] = placed[:, 1:5].clip(0, np.tile(self.frame[::-1], 2))
            placed[(placed[:, 3:5] <= placed[:, 1:3]).any(axis=1), 0] = -1
        placed[placed[:, 0] < 0, 1:] = 0
        return placed


def plan_placement(image_shape: tuple[int, ...], settings: Preprocessing) -> Placement:
    height, width = image_shape[:2]
    original, frame = (height, width), settings.frame
    if settings.fit == "scale" and settings.sides:
        scaled = _scaled(original, min(settings.sides), max(settings.sides))
        return Placement(original, scaled, (0, 0), scaled)
    if frame is None or (settings.fit == "stretch" and not settings.resize):
        return Placement(original, frame or original, (0, 0), frame or original)
    ratios, margin = (frame[0] / height, frame[1] / width), (settings.resize or min(frame)) / min(frame)
    scale = min(ratios) if settings.fit == "letterbox" else max(ratios) * margin
    sides = [max(1, round(side * scale)) for side in original]
    if settings.fit == "stretch":
        sides = [round(side * margin) for side in frame]
    elif settings.is_preset_crop and settings.is_for_pytorch:  # Each preset rounds in its framework's way.
        sides = [int((settings.resize or frame[0]) * side / min(original)) for side in original]
    elif settings.is_preset_crop:
        ratio = np.float32(settings.resize or frame[0]) / np.float32(min(original))
        sides = [max(frame[0], int(np.float32(side) * ratio)) for side in original]
    rounds_to_even = settings.preset == "torchvision" and (settings.is_preset_crop or settings.fit == "stretch")
    halves = [(outer - side) / 2 for outer, side in zip(frame, sides, strict=True)]
    top, left = (round(half) if rounds_to_even else int(half) for half in halves)
    return Placement(original, (sides[0], sides[1]), (top, left), frame)


def _scaled(original: tuple[int, int], shorter: float, longer: int) -> tuple[int, int]:
    """Return the largest size within both limits, rounded as transformers does for its detectors."""
    short, long = sorted(original)
    shorter = longer * short / long if long / short * shorter > longer else shorter
    if round(shorter) == short:
        return original
    height, width = (max(1, round(shorter) if side == short else int(shorter * long / short)) for side in original)
    return height, width


def resize_mask(mask: Array, height: int, width: int) -> Array:
    """Give each new pixel the class of the old one under its centre."""
    rows, columns = (
        (np.arange(new) * 2 + 1) * old // (2 * new) for old, new in zip(mask.shape, (height, width), strict=False)
    )
    return np.asarray(mask[rows][:, columns])


def are_shares(corners: Array) -> bool:
    """Tell coordinates that are shares of the image from those in pixels. A few stray boxes do not count."""
    return bool(corners.size and np.quantile(corners.max(axis=-1), 0.9) <= _LARGEST_SHARE)


def image_size_of(shape: tuple[int, ...] | None) -> tuple[int, int] | None:
    """Return the height and width of a sample that is an image of a fixed size, in either layout."""
    if shape is None or len(shape) not in (2, 3):
        return None
    height, width = shape[1:] if len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3) else shape[:2]
    return (height, width) if min(height, width) > 1 else None
