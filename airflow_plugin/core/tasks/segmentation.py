"""Models that give every pixel a class, as scores or as class numbers."""

import colorsys

import numpy as np
from PIL import Image

from airflow_plugin.core.backends.feeding import dequantize
from airflow_plugin.core.base.wording import option, show
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.images.placement import IGNORED_PIXEL, resize_mask
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.measurements import MetricLabel
from airflow_plugin.core.documents.tensor import Tensor, format_shape
from airflow_plugin.core.metrics.definitions import Evidence, Overlap, RatioOf, divide, mean_over_classes
from airflow_plugin.core.tasks.class_order import unfound_classes_finding
from airflow_plugin.core.tasks.task import MisfitError, Paired, Task, TaskSetting, TooLittleDataError

_NEEDS = "a mask of class numbers for each sample"
_GOLDEN_RATIO = 0.618034


_MIOU = Overlap(MetricLabel(name="miou", title="mIoU", unit="share"), "right", "union", "labelled")
_PIXEL_ACCURACY = RatioOf(
    MetricLabel(name="pixel_accuracy", title="pixel accuracy", unit="share"), "all_right", "pixels", "pixels"
)


def _sizes(shape: tuple[int, ...] | None) -> list[int]:
    return [size for size in shape or () if size != 1]


class Segmentation(Task):
    name = "segmentation"
    metrics = (_MIOU, _PIXEL_ACCURACY)
    class_counts = "labelled"
    why_undefined = "all of its pixels are ignored"

    def __init__(self, setting: TaskSetting) -> None:
        masks = _as_masks(setting.first_labels(_NEEDS))
        output = setting.find_output("a map of pixels", lambda tensor: len(_sizes(tensor.shape)) in (2, 3))
        self.output, self._note = output.name, setting.note
        sizes = _sizes(output.shape)
        self._channel_axis, self._threshold, channels = None, None, None
        if len(sizes) == 3:
            is_last = tuple(sizes[:2]) == masks.shape[1:] or (
                tuple(sizes[1:]) != masks.shape[1:] and sizes[2] <= sizes[0]
            )
            self._channel_axis, channels = (3, sizes[2]) if is_last else (1, sizes[0])
        else:
            self._threshold = _threshold_of(output, setting)
            channels = None if self._threshold is None else 2
        self._channels = channels
        self._classes = channels or max(IGNORED_PIXEL, len(setting.class_names or ()))
        self.incomparable_outputs = [output.name] if channels is None else []

    def _answers(self, outputs: Arrays, mask_shape: tuple[int, ...]) -> Array:
        """Return each pixel's class, at the masks' size."""
        assert self.output
        values = outputs[self.output]
        values = values.reshape(len(values), *_sizes(values.shape[1:]))
        if self._channel_axis:
            values = values.argmax(axis=self._channel_axis)
        elif self._threshold is not None:
            values = values >= self._threshold
        elif values.dtype.kind == "f":
            values = np.rint(np.nan_to_num(values))
        if values.shape[1:] == mask_shape:
            return values
        sizes = f"the output is {format_shape(values.shape[1:])}, and the masks are {format_shape(mask_shape)}"
        if not np.isclose(values.shape[1] / values.shape[2], mask_shape[0] / mask_shape[1], rtol=0.1):
            raise MisfitError(f"{sizes}; prepare the dataset at the model's size")
        self._note(f"{sizes}, so each pixel of a mask gets the nearest answer")
        return np.stack([resize_mask(answer, *mask_shape) for answer in values])

    def evidence(self, outputs: Arrays, labels: Array | None, inputs: Arrays) -> Evidence:
        assert labels is not None
        masks = _as_masks(labels)
        counts = np.array(list(map(self._count, masks, self._answers(outputs, masks.shape[1:]))), np.int32)
        return {"right": counts[:, 0], "labelled": counts[:, 1], "answered": counts[:, 2]}

    def _count(self, mask: Array, answer: Array) -> list[Array]:
        """Return each class's pixels that are right, that are labelled so, and that are answered so."""
        if self._classes > IGNORED_PIXEL:  # Its bin is then among the classes', and must stay empty.
            mask = np.where(mask == IGNORED_PIXEL, -1, mask.astype(np.int32))
        counted = mask != (-1 if self._classes > IGNORED_PIXEL else IGNORED_PIXEL)
        mask, answer = mask[counted], answer[counted]
        if mask.size and not 0 <= mask.min() <= mask.max() < self._classes:
            raise MisfitError(
                f"a mask holds classes from {mask.min()} to {mask.max()}, but the model has {self._classes}; "
                f"prepare the dataset with a map to the model's classes, such as {option('label_map', '1=15,*=0')}"
            )
        known = answer if self._channels else answer[(answer >= 0) & (answer < self._classes)]
        return [
            np.bincount(part.astype(np.intp), minlength=self._classes) for part in (mask[mask == answer], mask, known)
        ]

    def combine(self, reference: Evidence, candidate: Evidence, windows: Array | None) -> Paired:
        occurring = np.flatnonzero(reference["labelled"].any(axis=0))
        if len(occurring) < 2:
            raise TooLittleDataError(
                f"the masks hold fewer than two classes, since {IGNORED_PIXEL} is ignored; if that is the object, "
                f"prepare the dataset with {option('label_map', f'{IGNORED_PIXEL}=1')}"
            )
        sides = []
        for side in (reference, candidate):
            side = {name: counts[:, : occurring[-1] + 1] for name, counts in side.items()}
            side["union"] = side["labelled"] + side["answered"] - side["right"]
            sides.append(side | {"all_right": side["right"].sum(axis=1), "pixels": side["labelled"].sum(axis=1)})
        return Paired(sides[0], sides[1])

    def chance(self, reference: Evidence) -> dict[str, float]:
        """Return the mIoU of the reference's own answers, dealt to the pixels at random."""
        labelled, answered = (reference[name].sum(axis=0, dtype=np.float64) for name in ("labelled", "answered"))
        right = labelled * answered / labelled.sum()
        return {_MIOU.label.name: mean_over_classes(divide(right, labelled + answered - right)[labelled > 0])}

    @staticmethod
    def findings(evaluation: Evaluation) -> list[Finding]:
        return list(filter(None, [unfound_classes_finding(evaluation)]))

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        return np.asarray((reference["all_right"] - candidate["all_right"]) / np.maximum(1, reference["pixels"]))

    def describe_answer(self, evidence: Evidence) -> str:
        return f"{show(float(evidence['all_right'] / max(1, evidence['pixels'])), 'share')} of pixels right"

    def draw_label(self, image: Image.Image, label: Array) -> Image.Image:
        return _tinted(image, _as_masks(label[np.newaxis])[0])

    def draw_answer(self, image: Image.Image, outputs: Arrays, label: Array) -> Image.Image:
        return _tinted(image, self._answers(outputs, _as_masks(label[np.newaxis]).shape[1:])[0])


def _as_masks(labels: Array) -> Array:
    if len(_sizes(labels.shape[1:])) != 2:
        raise MisfitError(f"it needs {_NEEDS}, but each label is {format_shape(labels.shape[1:] or (1,))}")
    if labels.dtype.kind == "f" and not np.array_equal(labels, np.rint(labels)):
        raise MisfitError(f"it needs {_NEEDS}, but the labels are not whole numbers")
    return labels.reshape(len(labels), *_sizes(labels.shape[1:]))


def _threshold_of(output: Tensor, setting: TaskSetting) -> float | None:
    """Return where one value for each pixel divides two classes, or None if the values are class numbers."""
    if setting.spec.threshold is not None:
        return setting.spec.threshold
    values = dequantize(setting.reference.first_sample().arrays[output.name], output.scale, output.zero_point)
    if np.array_equal(values, np.rint(values)) and values.min() >= 0:
        return None
    return 0.5 if values.min() >= 0 and values.max() <= 1.001 else 0.0


def class_colour(label: int) -> tuple[int, int, int]:
    """Return a bright colour that is far from those of the classes next to it."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.85, 1))
    return red, green, blue


def _tinted(image: Image.Image, mask: Array) -> Image.Image:
    """Colour the image by class. Class 0 is mostly the background, and stays as it is, like ignored pixels."""
    classes = resize_mask(mask.astype(np.intp), image.height, image.width)
    pixels = np.array(image)
    for label in set(np.unique(classes).tolist()) - {0, IGNORED_PIXEL}:
        pixels[classes == label] = 0.4 * pixels[classes == label] + 0.6 * np.array(class_colour(label))
    return Image.fromarray(pixels)
