"""From one image's outputs to its detections: rows of x1, y1, x2, y2, score and class."""

from collections import UserDict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.environment.user_code import load_function
from airflow_plugin.core.tasks.task import MisfitError, TaskSetting
from airflow_plugin.core.tasks.yolo_heads import OWN_DECODER, have_corners, head_by_metadata, head_by_values
from airflow_plugin.core.wording.errors import InputError
from airflow_plugin.core.wording.options import option

_USUAL_MASK_WEIGHTS = 32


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
    if name is None and setting.card:
        name = "yolo"
    elif name is None:
        outputs = setting.reference.description.tensors
        name = "tflite" if len(outputs) == 4 else "boxes"  # A raw head has too many look-alikes to be guessed.
    return built_in[name](setting, first_outputs) if name in built_in else _own(name, first_outputs)


def _has_columns(tensor: Tensor, count: int) -> bool:
    return tensor.shape is not None and len(tensor.shape) > 1 and tensor.shape[-1] == count


def _boxes(setting: TaskSetting, first_outputs: list[Arrays]) -> Decoder:
    needs = "an output of [boxes, 6], or decoder set to tflite, yolo or module:function"
    name = setting.find_output(needs, lambda tensor: _has_columns(tensor, 6)).name
    rows = np.concatenate([outputs[name].reshape(-1, 6) for outputs in first_outputs])
    if not have_corners(rows[(rows[:, 4] > 0) & (rows[:, 5] > -0.5)]):
        raise MisfitError(
            f'the boxes in "{name}" end before they start, as if each were a centre and a size; '
            f"for a raw YOLO head, add {option('decoder', 'yolo')}, and otherwise {OWN_DECODER}"
        )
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
        sizes = _sizes(tensor)
        return len(sizes) == 2 and min(size for size in (*sizes, 5) if size >= 0) > 4

    name = setting.find_output("one output of [4 + classes, anchors]", is_a_head).name
    heads = [_as_table(outputs[name]) for outputs in first_outputs]
    # A model that segments also gives the prototypes of its masks, and a weight for each of them after each box.
    prototypes = [sizes for sizes in map(_sizes, setting.reference.description.tensors) if len(sizes) == 3]
    mask_weights = _USUAL_MASK_WEIGHTS if prototypes and _USUAL_MASK_WEIGHTS in prototypes[0] else 0
    if setting.card:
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
