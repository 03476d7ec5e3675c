"""From one image's outputs to its detections: rows of x1, y1, x2, y2, score and class."""

from collections import UserDict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.environment.user_code import load_function
from airflow_plugin.core.tasks.box_matching import overlaps
from airflow_plugin.core.tasks.task import MisfitError, TaskSetting
from airflow_plugin.core.wording.errors import InputError

_YOLO_MIN_SCORE, _YOLO_SUPPRESSED_ABOVE_IOU, _YOLO_MAX_CANDIDATES, _YOLO_MAX_BOXES = 0.001, 0.7, 3000, 100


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
    built_in = {"boxes": _boxes, "tflite": _tflite, "yolo": _yolo}
    if name is None:
        outputs = setting.reference.description.tensors
        name = "tflite" if len(outputs) == 4 else "boxes"  # A raw head has too many look-alikes to be guessed.
    return built_in[name](setting, first_outputs) if name in built_in else _own(name, first_outputs)


def _has_columns(tensor: Tensor, count: int) -> bool:
    return tensor.shape is not None and len(tensor.shape) > 1 and tensor.shape[-1] == count


def _boxes(setting: TaskSetting, first_outputs: list[Arrays]) -> Decoder:
    needs = "an output of [boxes, 6], or decoder set to tflite, yolo or module:function"
    name = setting.find_output(needs, lambda tensor: _has_columns(tensor, 6)).name
    return Decoder(lambda outputs: outputs[name].reshape(-1, 6), [name])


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
        sizes = [size for size in tensor.shape or () if size != 1]
        return len(sizes) == 2 and min(sizes) > 4

    name = setting.find_output("one output of [4 + classes, anchors]", is_a_head).name
    shape = np.squeeze(first_outputs[0][name]).shape
    listed = 4 + len(setting.class_names or ())
    channel_axis = shape.index(listed if listed in shape else min(shape))

    def decode(outputs: Arrays) -> Array:
        head = np.moveaxis(np.squeeze(outputs[name]), channel_axis, 0)
        scores = head[4:].max(axis=0)
        anchors = np.argsort(-scores, kind="stable")[:_YOLO_MAX_CANDIDATES]
        anchors = anchors[scores[anchors] >= _YOLO_MIN_SCORE]
        centres, sizes, classes = head[:2, anchors].T, head[2:4, anchors].T, head[4:, anchors].argmax(axis=0)
        return _suppress(np.column_stack([centres - sizes / 2, centres + sizes / 2, scores[anchors], classes]))

    return Decoder(decode, [name], has_own_units=True, has_slots=False)


def _suppress(surest_first: Array) -> Array:
    """Drop each box that largely overlaps a surer one of its class."""
    kept: list[Array] = []
    while len(surest_first) and len(kept) < _YOLO_MAX_BOXES:
        best, rest = surest_first[:1], surest_first[1:]
        kept.append(best[0])
        surest_first = rest[(overlaps(best, rest)[0] <= _YOLO_SUPPRESSED_ABOVE_IOU) | (rest[:, 5] != best[0, 5])]
    return np.array(kept).reshape(-1, 6)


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
