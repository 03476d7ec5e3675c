"""Read a source once, preprocess it and store it."""

import numpy as np
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.backends.table import find_model
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Block, fingerprint
from airflow_plugin.core.data.images.encoded import ImageSource
from airflow_plugin.core.data.opening import open_prepared
from airflow_plugin.core.data.prepared import PreparedSource
from airflow_plugin.core.data.saving import Survey, save_dataset
from airflow_plugin.core.data.source import Rows, Source, group_names, is_background
from airflow_plugin.core.data.sources.synthetic import SyntheticSource, sample_tensors
from airflow_plugin.core.documents.dataset import DatasetSummary, Preprocessing
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.dataset.images import save_images
from airflow_plugin.core.stages.dataset.spec import DEFAULT_TUNING_SHARE, DatasetSpec, FittedDatasetSpec


def rows_of_split(source: Source, spec: DatasetSpec) -> Array:
    """Tuning gets no sample that the evaluation has too, be it only once both are prepared."""
    catalog = source.whole_catalog()
    fingerprints = catalog.source_fingerprints()
    groups = group_names(source, catalog, spec.group_by)
    units = groups or list(map(str, fingerprints.tolist()))
    hashes = np.array([xxh3_64_intdigest(unit.encode(), spec.seed) for unit in units], np.uint64)
    is_for_tuning = hashes / 2**64 < (spec.tuning_share or DEFAULT_TUNING_SHARE)
    is_searched = is_background(source.description, catalog)
    is_judged = ~is_for_tuning & ~is_searched
    if spec.split == "tuning":
        prepared = _fingerprints_as_prepared(source, catalog, np.flatnonzero(~is_searched))
        is_like_a_judged_one = np.isin(fingerprints, fingerprints[is_judged]) | np.isin(prepared, prepared[is_judged])
        is_taken = ~is_like_a_judged_one & ~is_searched
    else:
        is_taken = is_judged
    rows = np.flatnonzero(is_taken[: spec.count])
    if not len(rows):
        counted = f"{len(set(units)):,} {'groups' if groups else 'samples'}"
        raise InputError(f"split is {spec.split}, but none of the {counted} fell to it; change tuning_share or seed")
    return rows


def _fingerprints_as_prepared(source: Source, catalog: Block, rows: Array) -> Array:
    """Texts that differ in their capitals, or two files of one picture, can be the same input to a model.

    Any other row, and an image that cannot be decoded, keeps its source's fingerprint.
    """
    fingerprints = catalog.source_fingerprints().copy()
    row_by_id = dict(zip(catalog.ids[rows].tolist(), rows.tolist(), strict=True))
    for block in source.read(rows):
        fingerprints[[row_by_id[name] for name in block.ids.tolist()]] = fingerprint(block.arrays)
    return fingerprints


def run(spec: FittedDatasetSpec, job: Job) -> DatasetSummary:
    runtime = find_model(job.inputs["model"]).open() if "model" in job.inputs else None
    model_inputs, card = (runtime.inputs, runtime.card) if runtime else (spec.model_inputs or [], spec.model_card)

    def opened(job: Job) -> PreparedSource:
        if spec.synthetic:
            return _synthetic_source(spec, model_inputs)
        return open_prepared(job.inputs["source"], spec, job, model_inputs, card, bool(spec.without_labels), spec.task)

    source = opened(job)
    if spec.count and spec.count > source.total():
        raise InputError(f"count is {spec.count:,}, but the source has only {source.total():,} samples")
    survey = Survey()
    rows: Rows = range(spec.count) if spec.count else None
    if spec.split:  # To find the tuning side it reads the other, whose notes and skipped images belong elsewhere.
        rows = rows_of_split(opened(job.without_notes()) if spec.split == "tuning" else source, spec)
    if rows is not None and source.description.background_column:
        rows = np.union1d(rows, np.flatnonzero(is_background(source.description, source.whole_catalog())))
    # A sample of a split keeps its row in the whole set as its id.
    description = source.description.model_copy(update={"has_ids": True}) if spec.split else source.description
    if isinstance(source.source, ImageSource):
        summary = save_images(job, source, description, rows, survey)
    else:
        stored = save_dataset(job, description, source.read(rows), source.count if rows is None else len(rows), survey)
        summary = DatasetSummary(**dict(stored), skipped=0)
    if spec.label_offset is None and not source.description.classes:
        _note_labels_from_one(survey, job)
    return summary


def _note_labels_from_one(survey: Survey, job: Job) -> None:
    if len(survey.label_counts) > 1 and min(survey.label_counts) == 1:
        job.note("the labels start at 1; if the model counts its classes from 0, set label_offset to -1")


def _synthetic_source(spec: DatasetSpec, model_inputs: list[Tensor]) -> PreparedSource:
    assert spec.synthetic and spec.count
    for_real_data = {*Preprocessing.model_fields, "like", "classes", "labels", "metadata", "preprocess", "sample_rate"}
    for_real_data -= {"shape", "dtype"}
    if given := sorted(name for name in for_real_data if getattr(spec, name) is not None):
        raise InputError(f"{given[0]} does not apply to synthetic data; use shape, dtype and value_range")
    if spec.shape and len(model_inputs) > 1:
        raise InputError("shape describes one input, but the model has several; leave it out")
    if spec.shape:
        name = model_inputs[0].name if model_inputs else "input"
        tensors = [Tensor(name=name, dtype="float32", shape=tuple(spec.shape))]
    else:
        tensors = sample_tensors(model_inputs)
    if spec.dtype:
        tensors = [tensor.model_copy(update={"dtype": spec.dtype}) for tensor in tensors]
    source = SyntheticSource(tensors, spec.count, spec.seed, spec.synthetic, spec.value_range)
    return PreparedSource(source, settings=None, label_offset=0)
