"""COCO's mean average precision: matching one image's detections to its labelled boxes, and scoring all images.

A detection is a row of x1, y1, x2, y2, score and class. A labelled box is a row of class, x1, y1, x2, y2 and crowd.
"""

from dataclasses import dataclass

import numpy as np

from airflow_plugin.core.data.blocks import Array, earlier_equals
from airflow_plugin.core.metrics.definitions import Evidence, Measure, MetricDefinition, divide

OVERLAPS = np.linspace(0.5, 0.95, 10)
"""The IoUs at which a detection may count as a match."""
_RECALL_STEPS = np.linspace(0, 1, 101)
_MAX_DETECTIONS_OF_A_CLASS = 100
MATCH = np.dtype([("score", "f8"), ("label", "i4"), ("found", "u2"), ("excused", "u2")])
"""One detection. The last two have a bit for each IoU: it matched a box, or it lies on a crowd and does not count."""


def overlaps(boxes: Array, others: Array, is_crowd: Array | bool = False) -> Array:
    """Return the IoU of each box with each of the others. With a crowd, it is the share of the box that lies in it."""
    sides = np.minimum(boxes[:, None, 2:4], others[:, 2:4]) - np.maximum(boxes[:, None, :2], others[:, :2])
    shared = sides.clip(min=0).prod(axis=2)
    areas, other_areas = ((corners[:, 2:4] - corners[:, :2]).prod(axis=1) for corners in (boxes, others))
    return np.nan_to_num(divide(shared, np.where(is_crowd, areas[:, None], areas[:, None] + other_areas - shared)))


def match_boxes(detections: Array, labelled: Array) -> Array:
    """Let each detection, the surest first, take the free box of its class that it overlaps most."""
    detections = detections[np.argsort(-detections[:, 4], kind="stable")]
    if len(detections) > _MAX_DETECTIONS_OF_A_CLASS:
        detections = detections[earlier_equals(detections[:, 5]) < _MAX_DETECTIONS_OF_A_CLASS]
    matches = np.zeros(len(detections), MATCH)
    matches["score"], matches["label"] = detections[:, 4], detections[:, 5]
    is_crowd = labelled[:, 5] != 0
    overlap = overlaps(detections, labelled[:, 1:5], is_crowd) * (detections[:, 5:6] == labelled[:, 0])
    reached = (1 << np.searchsorted(OVERLAPS, overlap, "right")) - 1  # A bit for each IoU that the pair reaches.
    rows, boxes = np.nonzero(reached * ~is_crowd)
    best_first = np.lexsort((-boxes, -overlap[rows, boxes], rows))
    rows, boxes = rows[best_first], boxes[best_first]
    found, taken = [0] * len(detections), [0] * len(labelled)
    for row, box, bits in zip(rows.tolist(), boxes.tolist(), reached[rows, boxes].tolist(), strict=True):
        won = bits & ~found[row] & ~taken[box]
        found[row] |= won
        taken[box] |= won
    matches["found"] = found
    matches["excused"] = reached[:, is_crowd].max(axis=1, initial=0) & ~matches["found"]
    return matches


def _flattened(column: Array) -> tuple[Array, Array]:
    """Join a column that holds an array for each image, and return each element's image beside it."""
    return np.concatenate(list(column)), np.repeat(np.arange(len(column)), list(map(len, column)))


@dataclass(frozen=True)
class MeanAveragePrecision(MetricDefinition):
    """It reads `matches`, which holds each image's array of MATCH, and `boxes`, which counts its boxes by class."""

    usual_loss = 2 / 3
    overlap_count: int
    """How many of the IoUs it averages over, from the lowest."""

    def measure(self, evidence: Evidence) -> Measure:
        boxes = evidence["boxes"].astype(np.float64)
        matches, images = _flattened(evidence["matches"])
        order = np.lexsort((-matches["score"], matches["label"]))  # Equal scores stay in the order of their images.
        matches, images = matches[order], images[order]
        curves = _Curves(matches, self.overlap_count, boxes.shape[1])

        def by_class(kept: Array) -> Array:
            counts = kept @ boxes
            return np.where(counts > 0, curves.average_precisions(kept.take(images), counts).mean(axis=0), np.nan)

        return by_class

    def sample_weights(self, evidence: Evidence) -> list[Array]:
        """An image can lose the recall that its matches add, and they add no more than that to its area."""
        matches, images = _flattened(evidence["matches"])
        found = np.mean([matches["found"] >> overlap & 1 for overlap in range(self.overlap_count)], axis=0)
        recalled = np.zeros(evidence["boxes"].shape)
        np.add.at(recalled, (images[found > 0], matches["label"][found > 0]), found[found > 0])
        return [recalled / np.maximum(1, evidence["boxes"].sum(axis=0))]


def _running_count(mask: Array) -> Array:
    return np.append(np.int32(0), np.cumsum(mask, dtype=np.int32))


class _Curves:
    """A curve of precision against recall for each IoU and class, end to end. Only matches are corners of a curve."""

    def __init__(self, matches: Array, overlap_count: int, class_count: int) -> None:
        self._shape = overlap_count, class_count
        bits = np.arange(overlap_count, dtype=np.uint16)[:, None]
        # Places in a table with a row for each IoU, and a column for each detection.
        found, excused = (np.flatnonzero(matches[name] >> bits & 1) for name in ("found", "excused"))
        overlap, self._found = np.divmod(found, max(1, len(matches)))
        self._excused, self._labels = excused % max(1, len(matches)), matches["label"][self._found]
        self._curve = overlap * class_count + self._labels
        self._class_start = np.searchsorted(matches["label"], self._labels)
        self._curve_start = np.searchsorted(self._curve, self._curve)
        self._starts_curve = self._curve_start == np.arange(len(found))
        self._excused_range = np.searchsorted(excused, [overlap * len(matches) + self._class_start, found])

    def average_precisions(self, is_kept: Array, box_counts: Array) -> Array:
        """Return them as [IoUs, classes], given a mask of the detections and each class's number of boxes."""
        kept_so_far, found_so_far = _running_count(is_kept), _running_count(is_kept[self._found])
        right = found_so_far[1:] - found_so_far[self._curve_start]
        excused_before, excused_until = _running_count(is_kept[self._excused])[self._excused_range]
        counted = kept_so_far[self._found + 1] - kept_so_far[self._class_start] - (excused_until - excused_before)
        # A precision is the best at this recall or any higher. The offset keeps each curve from seeing the next.
        offset = 2.0 * self._curve
        precision = np.maximum.accumulate((right / np.maximum(1, counted) - offset)[::-1])[::-1] + offset
        steps = np.searchsorted(_RECALL_STEPS, right / np.maximum(1, box_counts[self._labels]), "right")
        new_steps = np.where(self._starts_curve, steps, np.diff(steps, prepend=0))
        areas = np.bincount(self._curve, precision * new_steps, self._shape[0] * self._shape[1])
        return areas.reshape(self._shape) / len(_RECALL_STEPS)
