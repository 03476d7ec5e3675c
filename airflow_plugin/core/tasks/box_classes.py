"""The ways in which a detector may number the dataset's classes. The reference's answers decide among them."""

from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.labels import places_in_list
from airflow_plugin.core.tasks.box_matching import OVERLAPS, overlaps
from airflow_plugin.core.tasks.task import TaskSetting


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
