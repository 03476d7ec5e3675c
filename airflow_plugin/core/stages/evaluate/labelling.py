"""The list of disagreements that a person labels, and reading it back."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.base.wording import as_cell, from_cell
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.class_numbers import as_number, composed, is_a_gap, places_in_list, whole_number
from airflow_plugin.core.data.text.csv_tables import read_csv
from airflow_plugin.core.data.text.delimited import heading_word
from airflow_plugin.core.documents.labels import Labels, LabelsFile
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.digests import digest_file
from airflow_plugin.core.store.listing import list_files
from airflow_plugin.core.tasks.binary import NAMES

NO_CLASS = "none"
"""A multilabel sample's label where it has no class, since an empty cell is one that nobody has labelled."""


@dataclass(frozen=True)
class Classes:
    """What a label can be."""

    count: int
    names: list[str] | None
    are_flags: bool
    """Whether a sample can have any number of them."""

    def no_labels(self) -> Labels:
        return Labels(
            kind=digest_json([self.count, self.are_flags]), names=digest_json(self.names) if self.names else None
        )

    def as_decisions(self, numbers: Sequence[int]) -> Array:
        return np.isin(np.arange(self.count), numbers) if self.are_flags else np.array(numbers)

    def numbers_in(self, cell: str) -> list[int] | None:
        """Return None if the cell names no class, or one that the model lacks."""
        if (number := self._number_of(cell)) is not None:
            return [number]
        if not self.are_flags:
            return None
        parts = (
            []
            if cell.lower() == NO_CLASS
            else re.split(r"\s*[;|]\s*" if re.search("[;|]", cell) else r"\s*,\s*|\s+", cell)
        )
        numbers = [self._number_of(part) for part in parts if part]
        return None if None in numbers else sorted({number for number in numbers if number is not None})

    def _number_of(self, text: str) -> int | None:
        """A whole name comes before a number, since classes can be named "1" to "10". Other spellings come last."""
        names = self.names or (list(NAMES) if self.count == 2 and not self.are_flags else [])
        if names.count(text) == 1:
            return names.index(text)
        number = whole_number({"true": "1", "false": "0"}.get(text.lower(), text))
        number = places_in_list([text], names)[text] if number is None else number
        return number if number is not None and 0 <= number < self.count else None


def list_to_label(ids: Sequence[str]) -> bytes:
    """With its byte order mark, a spreadsheet opens it as UTF-8. A list with no such letters needs none."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([("sample_id", "label"), *((as_cell(each), "") for each in ids)])
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def known_labels(classes: Classes, samples_by_id: Mapping[str, str], job: Job) -> tuple[dict[str, list[int]], Labels]:
    """Return every sample's classes that are remembered or given, and apart from those the ones that are new."""
    remembered, new, given = _remembered(classes, job), classes.no_labels(), dict[str, list[int]]()
    files = {
        digest_file(path): path for path in (_files_of(job.inputs["labelled"].path) if "labelled" in job.inputs else ())
    }
    places: dict[str, str] = {}  # Where each sample was labelled, in the files that are read for the first time.
    for digest in filter(files.__contains__, {**remembered.by_file, **files}):  # A later file mends an earlier one.
        ids, rows = _read_labels(path := files[digest], classes, job)
        is_new = digest not in remembered.by_file
        samples = _samples_named(ids, samples_by_id, job.context.labels, path) if is_new else remembered.by_file[digest]
        for line, sample_id, numbers in rows:
            if (sample := samples.get(sample_id)) is None:
                raise InputError(f'{path}, line {line}: "{sample_id}" is no sample of the unlabelled data')
            if sample in places and given[sample] != numbers:
                raise InputError(f"{path}, line {line}: this sample was given another label in {places[sample]}")
            given[sample] = numbers
            if is_new:
                places[sample] = f"{path.name}, line {line}"
                new.by_file.setdefault(digest, {})[sample_id] = sample
    if absent := len(places.keys() - set(samples_by_id.values())):
        job.note(
            f"{absent:,} of the labels are for samples of an earlier list, which the unlabelled data no longer has"
        )
    new.by_sample = {
        sample: numbers for sample, numbers in given.items() if remembered.by_sample.get(sample) != numbers
    }
    return remembered.by_sample | given, new


def _remembered(classes: Classes, job: Job) -> Labels:
    """A later label replaces an earlier one. Classes with no names are taken for any others of the same number."""
    remembered = classes.no_labels()
    for earlier in filter(None, (file.labels for file in job.context.labels)):
        if earlier.kind == remembered.kind and len({earlier.names, remembered.names} - {None}) < 2:
            remembered.by_sample |= earlier.by_sample
            remembered.by_file |= earlier.by_file
        else:
            job.note("some remembered labels are not used, since they were given for other classes")
    return remembered


def _files_of(path: Path) -> list[Path]:
    base, names = list_files(path)
    return [base / name for name in names if path.is_file() or name.lower().endswith((".csv", ".tsv"))]


def _read_labels(path: Path, classes: Classes, job: Job) -> tuple[list[str], list[tuple[int, str, list[int]]]]:
    """Return all ids, and the line, the id and the classes of each row that has a label."""
    table = read_csv(path, job.note)
    columns = {heading_word(name): table.cells[name].to_pylist() for name in table.cells.column_names}
    if not {"sampleid", "label"} <= columns.keys():
        raise InputError(
            f'{path} needs the columns "sample_id" and "label", but has {quoted(table.cells.column_names)}'
        )
    ids, cells = (list(map(from_cell, columns[name])) for name in ("sampleid", "label"))
    numbers_by_cell, rows = {cell: classes.numbers_in(cell) for cell in set(cells) if cell}, []
    for line, sample_id, cell in zip(table.lines, ids, cells, strict=True):
        if (numbers := numbers_by_cell.get(cell)) is not None:
            rows.append((line, sample_id, numbers))
        elif cell != "?" and not is_a_gap(cell):
            known = f"one of {quoted(classes.names)}, or " if classes.names else ""
            raise InputError(
                f'{path}, line {line}: the label "{cell}" must be {known}a number from 0 to {classes.count - 1}'
            )
    return ids, rows


def _samples_named(ids: list[str], today: Mapping[str, str], earlier: list[LabelsFile], path: Path) -> dict[str, str]:
    """Read the ids as the latest list that held all of them meant them, since rows move as the data changes."""
    lists = [_look_up(ids, file.asked) for file in reversed(earlier) if file.asked]
    if whole := next((found for found in lists if found.keys() == set(ids)), None):
        return whole
    found = _look_up(ids, today)
    if moved := [name for other in lists for name, sample in other.items() if found.get(name, sample) != sample]:
        raise InputError(
            f'{path}: "{moved[0]}" was another sample in an earlier list; keep each list in a file of its own'
        )
    return {name: sample for other in reversed(lists) for name, sample in other.items()} | found


def _look_up(ids: list[str], samples: Mapping[str, str]) -> dict[str, str]:
    """A spreadsheet saves the id "007" as 7."""
    samples = {composed(name): sample for name, sample in samples.items()}
    by_value: dict[float | None, list[str]] = {}
    for name, sample in samples.items() if not samples.keys() >= set(ids) else ():
        by_value.setdefault(as_number(name), []).append(sample)
    by_value.pop(None, None)
    alike = {name: found[0] for name in ids if len(found := by_value.get(as_number(name), [])) == 1}
    return alike | {name: samples[name] for name in ids if name in samples}
