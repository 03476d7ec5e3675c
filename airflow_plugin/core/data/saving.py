"""Storing samples as a dataset artifact, and surveying their ranges on the way."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.data.parts import PartWriter
from airflow_plugin.core.data.text.tokens import in_padded_groups, lengths_vary
from airflow_plugin.core.documents.dataset import DatasetIndex, Description, Outlier, StoredSamplesSummary, ValueRange
from airflow_plugin.core.job import Job

OUTLIER_FACTOR = 8
"""A sample is an outlier if its largest magnitude is this many times that of nine samples in ten."""
_OUTLIERS_LISTED = 10


def range_of(array: Array) -> ValueRange:
    """Return the lowest and highest finite value, and count the others."""
    if not array.size or array.dtype.kind == "c":
        return ValueRange()
    low, high = float(array.min()), float(array.max())
    if math.isfinite(low) and math.isfinite(high):
        return ValueRange(min=low, max=high)
    finite = array[np.isfinite(array)]
    return range_of(finite).model_copy(update={"non_finite": array.size - finite.size})


class Survey:
    def __init__(self, find_outliers: bool = False) -> None:
        """Finding outliers takes memory for each sample, so it is only for calibration sets."""
        self.find_outliers = find_outliers
        self.count = 0
        self.ranges: dict[str, ValueRange] = {}
        self.label_counts: Counter[int] = Counter()
        self.outlier_rows: set[int] = set()
        self._peaks: dict[str, list[Array]] = {}
        self._ids: list[Array] = []

    def watch(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Pass the blocks through. The outliers are known once the last one has passed."""
        for block in blocks:
            self.add(block)
            yield block
        for name, peaks in self._peaks.items():
            self._mark_outliers(self.ranges[name], np.concatenate(peaks))

    def add(self, block: Block) -> None:
        self.count += len(block)
        if block.labels is not None:
            self.label_counts.update(block.labels.tolist())
        for name, array in block.arrays.items():
            self.ranges.setdefault(name, ValueRange()).merge(range_of(array))
            if self.find_outliers and array.dtype.kind == "f":
                peaks = np.abs(array.reshape(len(array), -1)).max(axis=1, initial=0)
                self._peaks.setdefault(name, []).append(np.nan_to_num(peaks.astype(np.float64), posinf=0))
        if self.find_outliers:
            self._ids.append(block.ids)

    def _mark_outliers(self, value_range: ValueRange, peaks: Array) -> None:
        value_range.typical_peak = float(np.quantile(peaks, 0.9, method="lower"))
        if not value_range.typical_peak:  # Nearly all samples are zeros, which gives no scale to judge by.
            return
        rows = np.flatnonzero(peaks > OUTLIER_FACTOR * value_range.typical_peak).tolist()
        worst = sorted(rows, key=lambda row: -peaks[row])[:_OUTLIERS_LISTED]
        ids = np.concatenate(self._ids)
        self.outlier_rows.update(rows)
        value_range.outlier_count = len(rows)
        value_range.outliers = [Outlier(id=ids[row].item(), peak=peaks[row]) for row in worst]


def save_dataset(
    job: Job, description: Description, blocks: Iterable[Block], expected_count: int | None, survey: Survey
) -> StoredSamplesSummary:
    """Write the parts and their index into the job's output. The survey sees every sample on the way."""

    target_shapes = set()

    def surveyed() -> Iterator[Block]:
        for block in survey.watch(blocks):
            if block.targets is not None:
                target_shapes.add(block.targets.shape[1:])
            yield replace(block, fingerprints=block.source_fingerprints())
            job.progress(survey.count, expected_count)

    writer = PartWriter(job.output, expected_count)
    text = description.text if lengths_vary(description.tensors) else None
    writer.write(in_padded_groups(surveyed(), writer.max_rows, text.pad_id) if text else surveyed())
    tensors = description.tensors if text else writer.tensors
    index = DatasetIndex(description=description.model_copy(update={"tensors": tensors}), parts=writer.part_sizes)
    return finish_dataset(job, index, target_shapes, survey)


def finish_dataset(
    job: Job, index: DatasetIndex, target_shapes: set[tuple[int, ...]], survey: Survey
) -> StoredSamplesSummary:
    """Write the index of the parts that are in the job's output, with the shapes that the labels turned out to have."""
    if not survey.count:
        raise InputError("no usable samples are left")
    description = index.description
    if description.target:
        one_shape = next(iter(target_shapes))
        shape = one_shape if len(target_shapes) == 1 else (-1,) * len(one_shape)
        description.target = description.target.model_copy(update={"shape": shape})
    index.write_into(job.output)
    for name, value_range in survey.ranges.items():
        if value_range.non_finite:
            job.note(f'"{name}" holds {value_range.non_finite:,} values that are NaN or infinite')
    return _summarise(description, survey)


def _summarise(description: Description, survey: Survey) -> StoredSamplesSummary:
    range_fields = None if survey.find_outliers else {"min", "max", "non_finite"}
    inputs = {}
    for tensor in description.tensors:
        value_range = survey.ranges[tensor.name].model_dump(include=range_fields)
        inputs[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, **value_range}
    return StoredSamplesSummary(
        count=survey.count,
        inputs=inputs,
        labelled=description.labelled or description.target is not None,
        label=str(description.target) if description.target else None,
        columns=description.columns or None,
        classes=len(survey.label_counts) or None,
        synthetic=description.synthetic,
        preprocessing=description.preprocessing.model_dump(exclude_none=True) if description.preprocessing else None,
    )
