"""The page on which a person labels the disagreements. It does not tell which model gave which answer."""

import base64
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from airflow_plugin.core.base.wording import as_cell
from airflow_plugin.core.data.blocks import Block, single_samples
from airflow_plugin.core.data.sounds import has_sound_suffix
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.text.tokens import IDS
from airflow_plugin.core.documents.dataset import TOKENIZER_FILE
from airflow_plugin.core.report.labelling import page_for_labelling
from airflow_plugin.core.stages.evaluate.examples import as_jpeg, picture_of
from airflow_plugin.core.stages.evaluate.labelling import NO_CLASS, Classes
from airflow_plugin.core.stages.evaluate.pairing import AlignedSource
from airflow_plugin.core.store.inputs import LocalInput

_MOST_SAMPLES, _MOST_BYTES = 500, 30 << 20
_PICTURE_SIDE = 384
_CLASSES_WITH_A_KEY = 10
_VALUES_SHOWN = 64


class Question(NamedTuple):
    id: str
    row: int
    answers: list[int]
    """The classes that either model names, in the order of their numbers."""


def labelling_page(questions: Sequence[Question], classes: Classes, dataset: AlignedSource, item: LocalInput) -> str:
    names = classes.names or list(map(str, range(classes.count)))
    are_names_clear = len(set(names)) == len(names) and not any(set(name) & set(";|") for name in names)
    shown = [
        {"id": as_cell(question.id), "choices": _choices(question, classes), **view}
        for question, view in zip(questions, _views(questions[:_MOST_SAMPLES], dataset, item), strict=False)
    ]
    content = {
        "samples": shown,
        "others": [as_cell(question.id) for question in questions[len(shown) :]],
        "names": names,
        "cells": [as_cell(name) if are_names_clear else str(number) for number, name in enumerate(names)],
        "areFlags": classes.are_flags,
        "noClass": NO_CLASS,
    }
    return page_for_labelling(content)


def _choices(question: Question, classes: Classes) -> list[int]:
    return list(range(classes.count)) if classes.count <= _CLASSES_WITH_A_KEY else question.answers


def _views(questions: Sequence[Question], dataset: AlignedSource, item: LocalInput) -> Iterator[dict[str, Any]]:
    rows = sorted(dataset.own_row(question.row) for question in questions)
    samples, viewer = single_samples(dataset.source.read(np.array(rows))), _Viewer(dataset.source, item)
    views, size = dict(zip(rows, map(viewer.view, samples), strict=False)), 0
    for question in questions:
        yield (view := views[dataset.own_row(question.row)])
        if (size := size + len(str(view))) > _MOST_BYTES:
            return


class _Viewer:
    def __init__(self, source: Source, item: LocalInput) -> None:
        self._source, self._description, self._tokenizer = source, source.description, None
        origin = item.manifest.inputs.get("source") if item.manifest else None
        self._folder = Path(origin.uri) if origin else None
        if self._description.text and (item.path / TOKENIZER_FILE).is_file():
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(item.path / TOKENIZER_FILE))

    def view(self, sample: Block) -> dict[str, Any]:
        if self._tokenizer:
            return {"text": self._tokenizer.decode(sample.arrays[IDS][0].tolist())}
        if sound := self._sound(sample):
            return {"sound": base64.b64encode(sound).decode()}
        if not self._description.features and (image := picture_of(sample, self._source, _PICTURE_SIDE)):
            return {"image": as_jpeg(image)}
        values = np.concatenate([array.ravel() for array in sample.arrays.values()])
        names = self._description.features if len(self._description.features) == len(values) else range(len(values))
        row = [[str(name), f"{value:.6g}"] for name, value in zip(names, values[:_VALUES_SHOWN].tolist(), strict=False)]
        return {"row": [[name, str(cells[0])] for name, cells in sample.columns.items()] + row}

    def _sound(self, sample: Block) -> bytes | None:
        """Where the model is fed features, the sample's own file is played, if it is still in its folder."""
        import soundfile

        if (form := self._description.sound) is None:
            return None
        values, rate = np.squeeze(next(iter(sample.arrays.values()))), form.sample_rate
        window_column = self._description.window_column
        name = str((sample.columns[window_column] if window_column else sample.ids)[0])
        file = self._folder / name if self._folder and has_sound_suffix(name) and ".." not in Path(name).parts else None
        is_the_sound_itself = values.ndim == 1 and values.dtype.kind == "f" and np.abs(values).max() <= 1
        if file and file.is_file() and not Path(name).is_absolute() and not (window_column and is_the_sound_itself):
            values, rate = soundfile.read(file)
        elif not is_the_sound_itself:
            return None
        soundfile.write(content := io.BytesIO(), values, rate, format="WAV", subtype="PCM_16")
        return content.getvalue()
