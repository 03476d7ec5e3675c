"""From one image's outputs to its detections: rows of x1, y1, x2, y2, score and class."""

from collections import UserDict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.user_code import load_function
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.documents.tensor import Tensor, format_shape
from airflow_plugin.core.metrics.boxes import overlaps
from airflow_plugin.core.tasks.task import MisfitError, TaskSetting

OWN_DECODER = f"write a decoder of your own, and give it as {option('decoder', 'module:function')}"
_MIN_SCORE, _SUPPRESSED_ABOVE_IOU, _MAX_CANDIDATES, _MAX_BOXES = 0.001, 0.7, 3000, 100
_KNOWN_HEADS = {
    None, "Detect", "Segment", "Segment26", "Pose", "Pose26", "v10Detect", "WorldDetect", "YOLOEDetect", "YOLOESegment",
    "YOLOESegment26", "RTDETRDecoder",
}  # fmt: skip
_SURE_SCORE, _MOST, _ROUNDING = 0.3, 0.8, 0.05
_USUAL_MASK_WEIGHTS = 32
_OUTPUTS_OF_DETR = frozenset({"logits", "pred_boxes"})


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
        f"as if it held key points, an angle or logits; give the file as Ultralytics exported it, or {OWN_DECODER}"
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


class Decoder(NamedTuple):
    decode: Callable[[Arrays], Array]
    reads: Collection[str]
    """The outputs that it looks at."""
    has_own_units: bool = False
    """Its format fixes the units of its boxes, so they are converted to the labels'."""
    has_slots: bool = True
    """Its outputs are, or may be, lists of boxes, whose order means nothing."""


def choose_decoder(setting: TaskSetting, first_outputs: list[Arrays]) -> Decoder:
    """Return the decoder that the user named, or else the built-in one whose shapes fit."""
    name = setting.spec.decoder
    built_in = {"boxes": _boxes, "detr": _detr, "tflite": _tflite, "yolo": _yolo}
    if name is None and first_outputs[0].keys() >= _OUTPUTS_OF_DETR:
        name = "detr"
    elif name is None and setting.card:
        name = "yolo"
    elif name is None:
        outputs = setting.reference.description.tensors
        name = "tflite" if len(outputs) == 4 else "boxes"  # A raw head has too many look-alikes to be guessed.
    return built_in[name](setting, first_outputs) if name in built_in else _own(name, first_outputs)


def _has_columns(tensor: Tensor, count: int) -> bool:
    return tensor.shape is not None and len(tensor.shape) > 1 and tensor.shape[-1] == count


def _boxes(setting: TaskSetting, first_outputs: list[Arrays]) -> Decoder:
    needs = "an output of [boxes, 6], or decoder set to detr, tflite, yolo or module:function"
    name = setting.find_output(needs, lambda tensor: _has_columns(tensor, 6)).name
    rows = np.concatenate([outputs[name].reshape(-1, 6) for outputs in first_outputs])
    if not have_corners(rows[(rows[:, 4] > 0) & (rows[:, 5] > -0.5)]):
        raise MisfitError(
            f'the boxes in "{name}" end before they start, as if each were a centre and a size; '
            f"for a raw YOLO head, add {option('decoder', 'yolo')}, and otherwise {OWN_DECODER}"
        )
    return Decoder(lambda outputs: outputs[name].reshape(-1, 6), [name])


def _detr(setting: TaskSetting, first_outputs: list[Arrays]) -> Decoder:
    """DETR's last class is "no object", which most of its queries answer. Its successors score each class apart."""
    if not first_outputs[0].keys() >= _OUTPUTS_OF_DETR:
        raise MisfitError('the decoder detr needs the outputs "logits" and "pred_boxes"')
    logits = np.concatenate([outputs["logits"] for outputs in first_outputs])
    if setting.card and setting.card.classes:
        has_no_object_class = logits.shape[1] > len(setting.card.classes)
    else:
        has_no_object_class = np.mean(logits.max(axis=1) > 0) > _MOST

    def decode(outputs: Arrays) -> Array:
        if has_no_object_class:
            scores = softmax(outputs["logits"], axis=1)[:, :-1]
            queries, classes = np.arange(len(scores)), scores.argmax(axis=1)
        else:
            scores = expit(outputs["logits"])
            queries, classes = np.divmod(np.argsort(-scores, axis=None, kind="stable")[:_MAX_BOXES], scores.shape[1])
        centres, sizes = np.hsplit(outputs["pred_boxes"][queries], 2)
        return np.column_stack([centres - sizes / 2, centres + sizes / 2, scores[queries, classes], classes])

    return Decoder(decode, _OUTPUTS_OF_DETR, has_own_units=True)


def _tflite(setting: TaskSetting, first_outputs: list[Arrays]) -> Decoder:
    """The order of these outputs differs between TensorFlow's versions, so each is told by its shape and values."""
    tensors = setting.reference.description.tensors
    boxes = [tensor.name for tensor in tensors if _has_columns(tensor, 4)]
    counts = [name for name, values in first_outputs[0].items() if values.size == 1]
    lists = [tensor.name for tensor in tensors if tensor.name not in boxes + counts]
    if (len(boxes), len(counts), len(lists)) != (1, 1, 2):
        raise MisfitError("the decoder tflite needs four outputs: the boxes, their classes, their scores and a count")

    def filled(outputs: Arrays, name: str, width: int = 1) -> Array:
        return outputs[name].reshape(-1, width)[: max(0, round(np.nan_to_num(outputs[counts[0]].item())))]

    def fractions(name: str) -> int:
        return sum(int(np.count_nonzero(filled(outputs, name) % 1)) for outputs in first_outputs)

    classes, scores = sorted(lists, key=fractions)
    if fractions(classes) or not fractions(scores):
        raise MisfitError(f'nothing tells which of "{classes}" and "{scores}" holds the classes, and which the scores')

    def decode(outputs: Arrays) -> Array:
        corners = filled(outputs, boxes[0], 4)[:, [1, 0, 3, 2]]  # It gives y before x.
        return np.hstack([corners, filled(outputs, scores), filled(outputs, classes)])

    return Decoder(decode, [*boxes, *counts, *lists], has_own_units=True)


def _yolo(setting: TaskSetting, first_outputs: list[Arrays]) -> Decoder:
    def is_a_head(tensor: Tensor) -> bool:
        sizes = _sizes(tensor)
        return len(sizes) == 2 and min(size for size in (*sizes, 5) if size >= 0) > 4

    name = setting.find_output("one output of [4 + classes, anchors]", is_a_head).name
    heads = [_as_table(outputs[name]) for outputs in first_outputs]
    # A model that segments also gives the prototypes of its masks, and a weight for each of them after each box.
    prototypes = [sizes for sizes in map(_sizes, setting.reference.description.tensors) if len(sizes) == 3]
    mask_weights = _USUAL_MASK_WEIGHTS if prototypes and _USUAL_MASK_WEIGHTS in prototypes[0] else 0
    if setting.card and setting.card.is_from_ultralytics:
        head = head_by_metadata(setting.card, heads, mask_weights)
    else:
        head = head_by_values(heads, len(setting.class_names) if setting.class_names else None, mask_weights)
    if head.has_objectness:
        setting.note(f'"{name}" is read as a YOLOv5 head, with objectness before the scores of the classes')
    return Decoder(
        lambda outputs: head.decode(_as_table(outputs[name])),
        [name],
        has_own_units=True,
        has_slots=head.classes is None,
    )


def _sizes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape or () if size != 1]


def _as_table(output: Array) -> Array:
    return output if output.ndim == 2 else np.squeeze(output)


class _WatchedOutputs(UserDict[str, Array]):
    """Notes which outputs a user's decoder takes, so that the others are judged by themselves."""

    def __init__(self, outputs: Arrays, taken: set[str]) -> None:
        super().__init__(outputs)
        self._taken = taken

    def __getitem__(self, name: str) -> Array:
        self._taken.add(name)
        return super().__getitem__(name)


def _own(name: str, first_outputs: list[Arrays]) -> Decoder:
    function = load_function(name)

    def decode(outputs: Mapping[str, Array]) -> Array:
        result = function(outputs)
        try:
            rows = np.asarray(result, np.float64)
        except (TypeError, ValueError):
            rows = np.zeros(1)
        if rows.size and (rows.ndim != 2 or rows.shape[1] != 6):
            raise InputError(f'"{name}" returned {result!r:.60}, but rows of x1, y1, x2, y2, score, class are needed')
        return rows.reshape(-1, 6)

    taken: set[str] = set()
    for outputs in first_outputs:
        if len(outputs) > 1:
            decode(_WatchedOutputs(outputs, taken))
    return Decoder(decode, taken or list(first_outputs[0]))
