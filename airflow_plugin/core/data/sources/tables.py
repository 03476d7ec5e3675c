"""A table as a dataset, with a sample in each row."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import MAX_COLUMN_CHARACTERS, Array, Arrays, Block, row_count
from airflow_plugin.core.data.class_numbers import are_all_listed, labels_from_text
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.images.encoded import EncodedImage, ImageSource, starts_as_image
from airflow_plugin.core.data.source import InMemory, Source, describe_block
from airflow_plugin.core.data.sources.arrays import ID_ARRAY, checked_ids
from airflow_plugin.core.data.text.delimited import first_named
from airflow_plugin.core.data.text.table_files import file_in_cell, read_table
from airflow_plugin.core.data.text.transcripts import TRANSCRIPT_HEADINGS
from airflow_plugin.core.documents.dataset import SPEECH

_USUAL_LABEL_NAMES = ("label", "labels")
PAIR_HEADINGS = (
    ("sentence1", "sentence2"), ("question1", "question2"), ("premise", "hypothesis"), ("question", "sentence"),
)  # fmt: skip
_SCORE_HEADINGS = ("score", "similarity_score", "similarity", "relatedness_score")


class Table:
    """The cells of some files with one heading, and the ids, labels and columns among them."""

    def __init__(self, paths: list[Path], hints: Hints) -> None:
        self.where, self._hints = paths[0], hints
        if hints.labels or hints.metadata:
            raise InputError("a table carries its own labels and columns: set label_feature, not labels or metadata")
        usual = {spelling for name in _USUAL_LABEL_NAMES for spelling in (name, name.title(), name.upper())}
        usual = set() if hints.outputs else usual - set(hints.columns)
        as_typed = {
            ID_ARRAY,
            *hints.columns,
            *(hints.label_names or usual),
            *(hints.features if hints.tokenizing else ()),
        }
        self.cells, self.place_of, self._names_in_the_file = read_table(
            paths, as_typed, hints.note, holds_texts=hints.tokenizing is not None
        )
        if missing := [
            name for name in (*hints.label_names, *hints.columns, *hints.features) if name not in self.cells
        ]:
            raise InputError(f"{self.where} has no column {quoted(missing)}; it has {quoted(self.cells, 20)}")
        self._label_names = hints.label_names or [name for name in self.cells if name in usual]
        if hints.task == SPEECH and not hints.label_names:
            self._label_names = first_named(self.cells, TRANSCRIPT_HEADINGS)
        elif hints.may_hold_scored_pairs and not hints.label_names and self._has_pairs():
            self._label_names = first_named(self.cells, _SCORE_HEADINGS) or self._label_names
        if len(self._label_names) > 1 and not hints.label_names:
            raise InputError(f"{self.where} has both {quoted(self._label_names)}; set label_feature to one")
        self.classes = hints.classes

    def _has_pairs(self) -> bool:
        if self._hints.features:
            return len(self._hints.features) == 2
        return any(set(pair) <= set(map(str.lower, self.cells)) for pair in PAIR_HEADINGS)

    @property
    def unclaimed(self) -> Arrays:
        """The cells that are not the id, the label or what `columns` names."""
        claimed = {ID_ARRAY, *self._label_names, *self._hints.columns}
        return {name: cells for name, cells in self.cells.items() if name not in claimed}

    def rows(self, with_whole_numbers: bool = False) -> Block:
        """Return every row's id, label and columns, with no arrays. Short texts are columns without being named."""
        ids = np.arange(row_count(self.cells))
        if ID_ARRAY in self.cells:
            ids = checked_ids(f'{self.where}: "{ID_ARRAY}"', self.cells[ID_ARRAY].astype(str))
        names = [name for name, cells in self.unclaimed.items() if _is_short_text(cells)]
        if with_whole_numbers:
            names += [name for name, cells in self.unclaimed.items() if cells.ndim == 1 and cells.dtype.kind in "biu"]
        rows = Block({}, ids, columns={name: self.cells[name].astype(str) for name in (*self._hints.columns, *names)})
        if not self._label_names or self._hints.without_labels:
            return rows
        if self._hints.task == SPEECH:
            return replace(rows, targets=self.cells[self._label_names[0]].astype(str))
        for name in self._label_names:
            if not all(cell is None or np.isscalar(cell) for cell in self.cells[name].flat):
                raise InputError(
                    f'{self.where}: the labels in "{name}" are lists of different lengths, or objects; '
                    "give a 0 or 1 for each class, or rename the column and let preprocess return the label"
                )
        cells = np.column_stack([self.cells[name].reshape(len(ids), -1).astype(str) for name in self._label_names])
        cells[
            np.column_stack(
                [np.equal(self.cells[name], np.array(None)).reshape(len(ids), -1) for name in self._label_names]
            )
        ] = ""
        if (cells == "-1").all() and not self._hints.label_offset:  # So a published test split withholds them.
            self._hints.note(f"{self.where.name}: every label is -1, so the samples count as unlabelled")
            return rows
        cells, are_names = self._by_name_where_known(cells), bool(self._hints.label_offset)
        self.classes = self._hints.classes_for(())
        numbers, values, self.classes = labels_from_text(self.where, cells, self.classes, are_names, self.place_of)
        if values is not None and len(self._label_names) == 1:
            values = values.reshape(self.cells[self._label_names[0]].shape)
        return replace(rows, labels=numbers, targets=values)

    def _by_name_where_known(self, cells: Array) -> Array:
        """A dataset may number its classes otherwise than the model does, and then only their names are right."""
        names, classes = self._names_in_the_file.get(self._label_names[0], []), self._hints.classes_for(())
        by_number = {str(number): name for number, name in enumerate(names)}
        if classes and names and are_all_listed(names, classes) and set(cells.flat) <= set(by_number):
            return np.vectorize(by_number.get)(cells)  # type: ignore[no-any-return]
        return cells


def _is_short_text(cells: Array) -> bool:
    return cells.dtype == object and all(isinstance(cell, str) and len(cell) <= MAX_COLUMN_CHARACTERS for cell in cells)


class TableSource(InMemory):
    """The numbers of a row are one float32 vector, and a column of lists is an array of its own."""

    def __init__(self, table: Table, hints: Hints) -> None:
        numeric = {name: cells for name, cells in table.unclaimed.items() if cells.dtype != object}
        lists = [
            name
            for name, cells in table.unclaimed.items()
            if name not in numeric and any(isinstance(cell, np.ndarray) for cell in cells)
        ]
        if lists and not hints.features:
            hints.note(f"{quoted(lists)} is no input, since it is not a list of as many numbers in every row")
        if texts := [name for name in hints.features if name not in numeric]:
            raise InputError(f"features names {quoted(texts)}, which is a label, a column or text")
        chosen = {name: numeric[name] for name in hints.features or numeric}
        if not chosen:
            raise InputError(
                f"{table.where} has no column of numbers, but only {quoted(table.cells, 8)}; "
                "for text, set tokenizer, and to read anything else, set preprocess"
            )
        arrays = {name: cells for name, cells in chosen.items() if cells.ndim > 1}
        if scalars := [name for name in chosen if name not in arrays]:
            arrays["input"] = np.column_stack([chosen[name] for name in scalars]).astype(np.float32)
            hints.note(f"the input is made of {quoted(scalars, 12)}, in that order")
        rows = table.rows(with_whole_numbers=bool(hints.features))
        super().__init__(replace(rows, arrays=arrays), ID_ARRAY in table.cells, table.classes)
        self.description.features = list(chosen)


class ImageTable(ImageSource):
    """A table with an encoded image in each row, as Hugging Face stores its datasets of images."""

    def __init__(self, table: Table, column: str, hints: Hints) -> None:
        self._table, self._column, self._rows = table, column, table.rows(with_whole_numbers=True)
        self.count = len(self._rows)
        found = describe_block(self._rows)
        super().__init__(hints.decoding(), found.labelled, ID_ARRAY in table.cells, table.classes)
        self.description.target, self.description.columns = found.target, found.columns

    def _images(self) -> Iterator[EncodedImage]:
        for row, cell in enumerate(self._table.cells[self._column]):
            sample = self._rows[row : row + 1]
            yield EncodedImage(
                sample.ids.item(),
                None if sample.labels is None else sample.labels.item(),
                self._table.place_of(row),
                file_in_cell(cell) or b"",
                sample.columns,
                None if sample.targets is None else partial(_whatever_the_placement, sample.targets[0, ...]),
            )


def _whatever_the_placement(values: Array, placement: object) -> Array:
    return values


def open_table(table: Table, hints: Hints) -> Source:
    images = [name for name, cells in table.cells.items() if starts_as_image(file_in_cell(cells[0]) or b"")]
    if hints.image_feature in images or len(images) == 1:
        return ImageTable(table, hints.image_feature if hints.image_feature in images else images[0], hints)
    if images:
        raise InputError(f"{table.where} has images in {quoted(images)}; set image_feature to one")
    return TableSource(table, hints)
