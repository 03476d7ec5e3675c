"""The forms of a YOLO model's output. One is told by the file's metadata, or else by its shape and its values."""

from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.documents.tensor import format_shape
from airflow_plugin.core.tasks.box_matching import overlaps
from airflow_plugin.core.tasks.task import MisfitError
from airflow_plugin.core.wording.options import option

OWN_DECODER = f"write a decoder of your own, and give it as {option('decoder', 'module:function')}"
_MIN_SCORE, _SUPPRESSED_ABOVE_IOU, _MAX_CANDIDATES, _MAX_BOXES = 0.001, 0.7, 3000, 100
_KNOWN_HEADS = {
    None, "Detect", "Segment", "Segment26", "Pose", "Pose26", "v10Detect", "WorldDetect", "YOLOEDetect", "YOLOESegment",
    "YOLOESegment26", "RTDETRDecoder",
}  # fmt: skip
_SURE_SCORE, _MOST, _ROUNDING = 0.3, 0.8, 0.05


class YoloHead(NamedTuple):
    channel_axis: int
    classes: int | None
    """The number of scores after each box. None stands for finished boxes, each with one score and its class."""
    has_objectness: bool = False
    """As in YOLOv5, one score for all classes comes first."""
    has_corners: bool = False
    """Otherwise a box is a centre and a size."""

    def decode(self, output: Array) -> Array:
        """Return rows of x1, y1, x2, y2, score and class. Key points and the weights of masks are passed over."""
        head = np.moveaxis(output, self.channel_axis, 0)
        corners = head[:4] if self.has_corners else np.vstack([head[:2] - head[2:4] / 2, head[:2] + head[2:4] / 2])
        if self.classes is None:
            return np.vstack([corners, head[4:6]]).T
        by_class = head[5:][: self.classes] * head[4] if self.has_objectness else head[4:][: self.classes]
        scores = by_class.max(axis=0)
        anchors = np.argsort(-scores, kind="stable")[:_MAX_CANDIDATES]
        anchors = anchors[scores[anchors] >= _MIN_SCORE]
        return _suppress(np.vstack([corners[:, anchors], scores[anchors], by_class[:, anchors].argmax(axis=0)]).T)


def head_by_metadata(card: ModelCard, outputs: list[Array], mask_weights: int) -> YoloHead:
    if card.task not in ("detect", "segment", "pose") or card.head not in _KNOWN_HEADS:
        what = "rotated boxes" if card.task == "obb" else f'the task "{card.task}" with the head "{card.head}"'
        raise MisfitError(f"the file says that it is for {what}, which the decoder yolo cannot read; {OWN_DECODER}")
    shape, classes, more = outputs[0].shape, len(card.classes), card.key_point_values + mask_weights
    if shape[0] == 4 + classes + more and card.head != "RTDETRDecoder":
        return YoloHead(0, classes)
    if shape[1] == 6 + more and (card.head or _are_finished(np.concatenate(outputs))):
        return YoloHead(1, None, has_corners=card.head != "RTDETRDecoder")
    if shape[1] == 4 + classes + more:
        return YoloHead(1, classes)
    raise MisfitError(
        f"the file names {classes} classes, which do not fit its output {format_shape(shape)}; {OWN_DECODER}"
    )


def head_by_values(outputs: list[Array], class_count: int | None, mask_weights: int) -> YoloHead:
    """`outputs` are those of some images, and `class_count` is the length of the class list."""
    shape = outputs[0].shape
    if shape[1] >= 6 and _are_finished(np.concatenate(outputs)):
        return YoloHead(1, None, has_corners=True)
    listed = [axis for axis, size in enumerate(shape) if size - 4 - mask_weights == class_count]
    axis = listed[0] if listed else shape.index(min(shape))  # There are more anchors than classes.
    count = shape[axis] - 4 - mask_weights
    scores = np.concatenate([np.moveaxis(output, axis, 1)[:, 4 : 4 + count] for output in outputs])
    are_scores = count > 0 and scores.min() >= -_ROUNDING and scores.max() <= 1 + _ROUNDING
    if not listed and are_scores and axis == 1 and _starts_with_objectness(scores):
        return YoloHead(1, count - 1, has_objectness=True)
    if listed or (are_scores and not _fire_together(scores)):
        return YoloHead(axis, count)
    raise MisfitError(
        f"the output {format_shape(shape)} has {count} values after each box that are not all scores of classes, "
        f"as if it held key points, an angle or logits. Give the file as Ultralytics exported it, or {OWN_DECODER}"
    )


def have_corners(rows: Array) -> bool:
    """Tell boxes that end after they start. A centre and a size seldom look so."""
    return not len(rows) or bool((rows[:, 2:4] >= rows[:, :2]).all(axis=1).mean() > _MOST)


def _are_finished(rows: Array) -> bool:
    has_classes = np.abs(rows[:, 5] - np.rint(rows[:, 5])).max() < _ROUNDING
    return bool(has_classes and 0 < rows[:, 4].max() <= 1 + _ROUNDING and have_corners(rows[rows[:, :4].any(axis=1)]))


def _starts_with_objectness(scores: Array) -> bool:
    """Objectness is low for most anchors, and where it is high, so is about one class."""
    sure = scores[scores[:, 0] >= _SURE_SCORE, 1:]
    if not sure.size or np.median(scores[:, 0]) >= _SURE_SCORE:
        return False
    return bool(((sure.max(axis=1) >= _SURE_SCORE) & (sure.sum(axis=1) < 2)).mean() > _MOST)


def _fire_together(scores: Array) -> bool:
    """An anchor is seldom sure of two classes, while key points in shares of the image are high beside any."""
    sure_counts = np.count_nonzero(scores >= _SURE_SCORE, axis=1)
    first_is_sure = scores[:, 0] >= _SURE_SCORE
    return any(rows.any() and (sure_counts[rows] > 1).mean() > _MOST for rows in (sure_counts > 0, first_is_sure))


def _suppress(surest_first: Array) -> Array:
    """Drop each box that largely overlaps a surer one of its class."""
    kept: list[Array] = []
    while len(surest_first) and len(kept) < _MAX_BOXES:
        best, rest = surest_first[:1], surest_first[1:]
        kept.append(best[0])
        surest_first = rest[(overlaps(best, rest)[0] <= _SUPPRESSED_ABOVE_IOU) | (rest[:, 5] != best[0, 5])]
    return np.array(kept).reshape(-1, 6)
