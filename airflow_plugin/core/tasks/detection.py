"""Models that find objects. Their boxes are matched to the labelled ones, and never compared slot by slot."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from airflow_plugin.core.data.blocks import Array, Arrays, row_count, slice_arrays
from airflow_plugin.core.data.class_numbers import places_in_list
from airflow_plugin.core.data.images.placement import BOXES_IN_PIXELS, are_shares, image_size_of
from airflow_plugin.core.documents.evaluation import CLASS_COLUMN, Evaluation, Finding
from airflow_plugin.core.documents.measurements import CLASS_RECALL, Measurement, MetricLabel, Scope, class_name
from airflow_plugin.core.documents.tensor import Tensor, format_shape
from airflow_plugin.core.metrics.boxes import OVERLAPS, MeanAveragePrecision, match_boxes, overlaps
from airflow_plugin.core.metrics.definitions import Evidence, RatioOf
from airflow_plugin.core.metrics.resampling import compare_metric
from airflow_plugin.core.tasks.box_decoders import choose_decoder
from airflow_plugin.core.tasks.class_order import class_fit, offset_finding, order_finding, unfound_classes_finding
from airflow_plugin.core.tasks.decisions import POOLED_PRECISION, POOLED_RECALL, at_threshold
from airflow_plugin.core.tasks.segmentation import class_colour
from airflow_plugin.core.tasks.task import MisfitError, Paired, Task, TaskSetting, TooLittleDataError

_MAP = MeanAveragePrecision(MetricLabel(name="map", title="mAP", unit="share"), len(OVERLAPS))
_MAP50 = MeanAveragePrecision(MetricLabel(name="map50", title="mAP at IoU 0.5", unit="share"), 1)
_CLASS_RECALL = RatioOf(CLASS_RECALL, "found", "boxes", "boxes")
_SAME_BOX_FROM_IOU = 0.8
_NEEDS = "boxes as [samples, boxes, 5]: class, x1, y1, x2, y2"
_COCO_IDS, _UNUSED_COCO_IDS = 91, (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_MAX_CLASSES = 100_000
_DEFAULT_SURE_SCORE = 0.3
"""From this score on, or from `threshold`, a box counts as an answer, and is drawn. The mAP counts every box."""


class Numbering(NamedTuple):
    how: str = ""
    model_numbers: tuple[int, ...] = ()
    """For each of the dataset's classes, or -1 if the model lacks it. With none, the numbers are the same."""

    def as_the_datasets(self, answers: Array) -> Array:
        """A class that only the model has gets a number beyond the dataset's."""
        if not self.model_numbers:
            return answers
        numbers, count = np.array(self.model_numbers), len(self.model_numbers)
        table = count + np.arange(1 + max(numbers.max(), int(answers.max(initial=0))))
        table[numbers[numbers >= 0]] = np.flatnonzero(numbers >= 0)
        return np.asarray(table[answers.astype(int)])


def possible_numberings(setting: TaskSetting) -> list[Numbering]:
    """Return the likeliest first."""
    numberings = [Numbering()]
    if ids := setting.class_ids:
        numberings.append(Numbering("by their ids in the COCO file", tuple(ids)))
        numberings.append(Numbering("by their ids in the COCO file, less 1", tuple(number - 1 for number in ids)))
    if setting.card and len(setting.card.classes) == _COCO_IDS and setting.card.classes[1] == "person":
        ids = [number for number in range(_COCO_IDS) if number not in _UNUSED_COCO_IDS]
        numberings.append(Numbering("as COCO's 80 classes in their order", tuple(ids)))
    if setting.card and setting.class_names:
        places = places_in_list(setting.class_names, setting.card.classes)
        numbers = tuple(-1 if (place := places[name]) is None else place for name in setting.class_names)
        numberings.insert(0 if min(numbers) >= 0 else 1, Numbering("by the names in the model's file", numbers))
    distinct: dict[tuple[int, ...], Numbering] = {}
    for numbering in numberings:
        is_plain = numbering.model_numbers == tuple(range(len(numbering.model_numbers)))
        distinct.setdefault(() if is_plain else numbering.model_numbers, Numbering() if is_plain else numbering)
    return list(distinct.values())


def labels_and_answers(detections: Array, labelled: Array) -> Array:
    """Return a row for each labelled box that a detection covers: its class, and that of the surest such detection."""
    boxes = labelled[labelled[:, 5] == 0]
    if not len(detections):
        return np.empty((0, 2), int)
    covers = overlaps(detections, boxes[:, 1:5]) >= OVERLAPS[0]
    surest = np.where(covers, detections[:, 4:5], -np.inf).argmax(axis=0)
    return np.asarray(np.column_stack([boxes[:, 0], detections[surest, 5]])[covers.any(axis=0)], int)


class Detection(Task):
    name = "detection"
    metrics = (_MAP, _MAP50)
    decision_metrics = (POOLED_RECALL, POOLED_PRECISION)
    class_counts = "boxes"
    why_undefined = "it has no labelled box"

    def __init__(self, setting: TaskSetting) -> None:
        labelled = np.concatenate(list(map(_labelled_boxes, setting.first_labels(_NEEDS))))
        first_outputs = setting.first_outputs()
        self._decoder = choose_decoder(setting, first_outputs)
        self.class_names, self._note = setting.class_names, setting.note
        self._names_are_the_models = setting.card is not None and setting.class_names == setting.card.classes
        self._numberings = possible_numberings(setting)
        if self._decoder.has_slots:
            self._sort_outputs_beside_the_list(setting.reference.description.tensors, first_outputs)
        else:
            (self.output,) = self._decoder.reads
        self._sure_score = _DEFAULT_SURE_SCORE if setting.spec.threshold is None else setting.spec.threshold
        self._image_size = next(filter(None, (image_size_of(array.shape) for array in setting.inputs)), None)
        self._are_placed = setting.target is not None and setting.target.name == BOXES_IN_PIXELS
        self._labels_are_shares = not self._are_placed and are_shares(labelled[:, 1:5])
        self._power_of_the_size = 0
        """It turns the model's boxes into the labels' units."""
        detected = np.concatenate([self._detections(outputs, None) for outputs in first_outputs])
        if len(detected) and (len(labelled) or self._are_placed):
            self._agree_on_units(detected, setting)

    def _sort_outputs_beside_the_list(self, tensors: list[Tensor], first_outputs: list[Arrays]) -> None:
        """Find how each output that the decoder does not read, such as key points, can be compared."""
        lists = [tensor for tensor in tensors if tensor.name in self._decoder.reads and len(tensor.shape or ()) == 2]
        self._list = next((tensor.name for tensor in lists if tensor.shape and tensor.shape[1] in (4, 5, 6)), "")
        incomparable, by_box = list(self._decoder.reads), []
        for tensor in (tensor for tensor in tensors if tensor.name not in self._decoder.reads):
            samples = [(outputs[tensor.name], outputs.get(self._list)) for outputs in first_outputs]
            if all(boxes is not None and values.shape[:1] == boxes.shape[:1] for values, boxes in samples):
                by_box.append(tensor.name)
            elif -1 in (tensor.shape or ()) or all(values.size == 1 and values % 1 == 0 for values, _ in samples):
                incomparable.append(tensor.name)  # It counts the boxes, or its size does.
        self.incomparable_outputs, self.outputs_by_box = incomparable, by_box

    def pair_boxes(self, reference: Arrays, candidate: Arrays) -> tuple[Array, Array, Array]:
        pairs = []
        for row, (before, after) in enumerate(zip(reference[self._list], candidate[self._list], strict=True)):
            overlap = overlaps(before, after)
            if before.shape[1] == 6:
                overlap *= (before[:, 4:5] >= self._sure_score) & (np.rint(before[:, 5:]) == np.rint(after[:, 5]))
            twins = np.flatnonzero(overlap.max(axis=1, initial=0) >= _SAME_BOX_FROM_IOU)
            pairs += [(row, place, overlap[place].argmax()) for place in twins]
        rows, places_before, places_after = np.array(pairs, int).reshape(-1, 3).T
        return rows, places_before, places_after

    def _agree_on_units(self, detected: Array, setting: TaskSetting) -> None:
        if are_shares(detected[:, :4]) == self._labels_are_shares:
            return
        ours, theirs = ("pixels", "shares of the image")[:: 1 if self._labels_are_shares else -1]
        self.needs_inputs = self._are_placed and not self._image_size  # Each image has a size of its own.
        if not ((self._image_size or self.needs_inputs) and (self._decoder.has_own_units or self._are_placed)):
            raise MisfitError(
                f"the model's boxes are in {ours}, but the labels' are in {theirs}; give both in the same units, "
                "or prepare the dataset at the model's size"
            )
        self._power_of_the_size = -1 if self._labels_are_shares else 1
        setting.note(f"the model's boxes are in {ours}, and are converted to the labels' {theirs}")

    def _detections(self, outputs: Arrays, image_size: tuple[int, int] | None) -> Array:
        rows = self._decoder.decode(outputs).astype(np.float64)
        is_padding = (rows[:, 5] < -0.5) | ~rows[:, :5].any(axis=1)
        rows = rows[np.isfinite(rows).all(axis=1) & ~is_padding]
        height, width = self._image_size or image_size or (1, 1)
        rows[:, :4] *= np.array([width, height] * 2, np.float64) ** self._power_of_the_size
        rows[:, 5] = np.rint(rows[:, 5]).clip(max=_MAX_CLASSES)
        return rows

    def evidence(self, outputs: Arrays, labels: Array | None, inputs: Arrays) -> Evidence:
        assert labels is not None
        matches = np.empty((row_count(outputs), len(self._numberings)), object)
        classes, pairs = np.empty((2, row_count(outputs)), object)
        image_size = next(filter(None, (image_size_of(array.shape[1:]) for array in inputs.values())), None)
        for row, label in enumerate(labels):
            labelled, detections = _labelled_boxes(label), self._detections(slice_arrays(outputs, row), image_size)
            for place, numbering in enumerate(self._numberings):
                matches[row, place] = match_boxes(_renumbered(detections, numbering), labelled)
            classes[row] = labelled[labelled[:, 5] == 0, 0].astype(int)
            pairs[row] = labels_and_answers(detections, labelled)
        return {"matches": matches, "classes": classes, "pairs": pairs}

    def _choose_numbering(self, reference: Evidence, candidate: Evidence) -> None:
        """Keep the one under which the reference is most often right."""
        labels, answers = np.concatenate(list(reference["pairs"])).T
        renumbered = [numbering.as_the_datasets(answers) for numbering in self._numberings]
        best = int(np.argmax([np.count_nonzero(each == labels) for each in renumbered]))
        self._numbering, self._fit = (
            self._numberings[best],
            class_fit(renumbered[best], labels) if len(labels) else None,
        )
        if self._numbering.how:
            self._note(f"the dataset's classes are matched to the model's {self._numbering.how}")
        if self.class_names and self._names_are_the_models and (numbers := self._numbering.model_numbers):
            self.class_names = [
                self.class_names[place if number < 0 else number] for place, number in enumerate(numbers)
            ]
        for side in (reference, candidate):
            side["matches"] = side["matches"][:, best]
            del side["pairs"]

    def combine(self, reference: Evidence, candidate: Evidence, windows: Array | None) -> Paired:
        class_count = 1 + max(classes.max(initial=-1) for classes in reference["classes"])
        if not class_count:
            raise TooLittleDataError("no image has a labelled box")
        self._choose_numbering(reference, candidate)
        boxes = np.array([np.bincount(classes, minlength=class_count) for classes in reference["classes"]], np.int32)
        for side in (reference, candidate):
            found, false = np.array(list(map(self._found_and_false, side["matches"]))).T
            side.update(boxes=boxes, positive_count=boxes.sum(axis=1), hit_count=found, answer_count=found + false)
            side["found"] = np.array([self._found_by_class(matches, class_count) for matches in side["matches"]])
        return Paired(reference, candidate)

    def more_measurements(self, paired: Paired, groups: Array | None) -> Iterator[Measurement]:
        """An mAP is untouched if scores shrink until nothing is found, so the answers at the threshold count too."""
        images = np.count_nonzero(paired.reference["boxes"], axis=0).tolist()
        for label, found in compare_metric(_CLASS_RECALL, paired.reference, paired.candidate, groups).by_class.items():
            name = class_name(self.class_names, label) or str(label)
            found.scope = Scope(kind="class", column=CLASS_COLUMN, value=name, samples=images[label])
            yield from at_threshold([found])
        for definition in self.decision_metrics:
            found = compare_metric(definition, paired.reference, paired.candidate, groups).overall
            found.scope = Scope(kind="class", column="all classes together", samples=len(paired.reference["boxes"]))
            yield from at_threshold([found])

    def chance(self, reference: Evidence) -> dict[str, float]:
        return {_MAP50.label.name: 0}

    def add_results(self, evaluation: Evaluation, reference: Evidence, candidate: Evidence) -> None:
        evaluation.box_classes = self._fit

    @staticmethod
    def findings(evaluation: Evaluation) -> list[Finding]:
        fit, measure = evaluation.box_classes, " on the classes of the boxes that it finds"
        finding = (offset_finding(fit, 0, measure) or order_finding(fit, measure)) if fit else None
        return list(filter(None, [finding or unfound_classes_finding(evaluation)]))

    @staticmethod
    def warnings(evaluation: Evaluation) -> list[Finding]:
        card = evaluation.reference.card if evaluation.reference else None
        if not card or not (others := {"pose": "key points", "segment": "masks"}.get(card.task)):
            return []
        return [
            Finding(
                code="only_boxes",
                title=f"The model's {others} are not judged by labels",
                evidence="The mAP is that of its boxes.",
                next_step=f"To judge the {others} too, give a function of yours as metric.",
            )
        ]

    def _found_and_false(self, matches: Array) -> tuple[int, int]:
        sure = matches[matches["score"] >= self._sure_score]
        return int((sure["found"] & 1).sum()), int((~(sure["found"] | sure["excused"]) & 1).sum())

    def _found_by_class(self, matches: Array, class_count: int) -> Array:
        is_found = (matches["score"] >= self._sure_score) & (matches["found"] & 1 > 0)
        return np.bincount(matches["label"][is_found], minlength=class_count).astype(np.int32)

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        """A box that is no longer found counts twice as much as a new false one."""
        before, after = (1.5 * side["hit_count"] - 0.5 * side["answer_count"] for side in (reference, candidate))
        return np.asarray(before - after)

    def describe_label(self, evidence: Evidence) -> str:
        return f"{len(evidence['classes'])} to find"

    def describe_answer(self, evidence: Evidence) -> str:
        false_count = evidence["answer_count"] - evidence["hit_count"]
        return f"{evidence['hit_count']} found, {false_count} false, at scores from {self._sure_score:g}"

    def draw_label(self, image: Image.Image, label: Array) -> Image.Image:
        return self._outlined(image, _labelled_boxes(label)[:, [1, 2, 3, 4, 0]])

    def draw_answer(self, image: Image.Image, outputs: Arrays, label: Array) -> Image.Image:
        detections = _renumbered(self._detections(slice_arrays(outputs, 0), image.info["full_size"]), self._numbering)
        return self._outlined(image, detections[detections[:, 4] >= self._sure_score][:, [0, 1, 2, 3, 5]])

    def _outlined(self, image: Image.Image, boxes: Array) -> Image.Image:
        height, width = (1, 1) if self._labels_are_shares else image.info["full_size"]
        image = image.copy()
        canvas = ImageDraw.Draw(image)
        for *corners, label in boxes.tolist():
            left, right = sorted(x * image.width / width for x in corners[::2])
            top, bottom = sorted(y * image.height / height for y in corners[1::2])
            canvas.rectangle((left, top, right, bottom), outline=class_colour(int(label)), width=2)
            name = class_name(self.class_names, int(label)) or str(int(label))
            canvas.text((left + 3, top + 1), name, class_colour(int(label)), stroke_width=1, stroke_fill="black")
        return image


def _renumbered(detections: Array, numbering: Numbering) -> Array:
    return np.column_stack([detections[:, :5], numbering.as_the_datasets(detections[:, 5])])


def _labelled_boxes(label: Array) -> Array:
    """Return one image's boxes without their padding, and with a last column that marks crowds."""
    if label.ndim != 2 or label.shape[1] not in (5, 6):
        raise MisfitError(f"it needs {_NEEDS}, but each label is {format_shape(label.shape or (1,))}")
    boxes = np.zeros((np.count_nonzero(label[:, 0] >= 0), 6))
    boxes[:, : label.shape[1]] = label[label[:, 0] >= 0]
    if not (np.isfinite(boxes).all() and (boxes[:, 0] < _MAX_CLASSES).all()) or (boxes[:, 0] % 1).any():
        raise MisfitError(f"it needs {_NEEDS}, but a box has NaN, or a class that is no whole number")
    if (boxes[:, 3:5] < boxes[:, 1:3]).any():
        raise MisfitError(f"it needs {_NEEDS}, but a box ends before it starts, as if it gave a width and a height")
    return boxes
