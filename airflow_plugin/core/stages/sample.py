"""Pick a calibration set, decoding only what is picked."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.data.blocks import Array, Block, fingerprint
from airflow_plugin.core.data.images import ImageSource
from airflow_plugin.core.data.labels import check_same_classes
from airflow_plugin.core.data.opening import open_dataset, open_prepared, skipped_images
from airflow_plugin.core.data.sampling import pick_order
from airflow_plugin.core.data.saving import save_dataset
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.survey import Survey
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.specs.data import SampleSpec
from airflow_plugin.core.wording.errors import InputError


def run(spec: SampleSpec, job: Job) -> Json:
    pool = open_prepared(job.inputs["dataset"], spec, job)
    strategy = spec.strategy or ("stratified" if pool.description.labelled else "uniform")
    if strategy == "stratified" and not pool.description.labelled:
        raise InputError("strategy is stratified, but the pool has no labels; use uniform")
    catalog = [(block.source_fingerprints(), block.labels) for block in pool.catalog()]
    fingerprints = np.concatenate([item for item, _ in catalog])
    labels = np.concatenate([item for _, item in catalog if item is not None] or [np.empty(0, int)])
    unwanted = _unwanted(job, pool)
    allowed = np.flatnonzero(~np.isin(fingerprints, unwanted))
    order = allowed[pick_order(fingerprints[allowed], labels[allowed] if strategy == "stratified" else None, spec.seed)]
    excluded = len(fingerprints) - len(allowed)
    survey = Survey(find_outliers=True)

    def picks() -> Iterator[Block]:
        """A pick that proves undecodable, or excluded once preprocessed, is replaced by the next in order."""
        nonlocal excluded, order
        while missing := spec.count - survey.count:
            if missing > len(order):
                less = f", after {excluded:,} were excluded" if excluded else ""
                raise InputError(
                    f"count is {spec.count:,}, but the pool has only {survey.count + len(order):,} samples{less}"
                )
            rows, order = np.sort(order[:missing]), order[missing:]
            for block in pool.read(rows):
                kept = block[~np.isin(fingerprint(block.arrays), unwanted)] if len(unwanted) else block
                excluded += len(block) - len(kept)
                if len(kept):
                    yield kept

    description = pool.description.model_copy(update={"has_ids": True})
    summary = save_dataset(job, description, picks(), spec.count, survey)
    absent = sorted(set(np.unique(labels).tolist()) - set(survey.labels))
    if absent:
        job.note(f"{len(absent):,} of the pool's {len(absent) + len(survey.labels):,} classes have no sample")
    for name, found in survey.ranges.items():
        if found.outliers:
            worst = found.outliers[0]
            job.note(
                f'"{name}" has outliers: sample {worst.id} reaches {worst.peak:.4g}, '
                f"where nine in ten stay within {found.typical_peak:.4g}"
            )
    coverage = {
        "covered": len(survey.labels),
        "in_pool": len(survey.labels) + len(absent),
        "fewest": 0 if absent else min(survey.labels.values(), default=0),
        "most": max(survey.labels.values(), default=0),
        "missing": absent[:20],
    }
    return summary | {
        "pool": len(fingerprints),
        "strategy": strategy,
        "excluded": excluded,
        "skipped": len(skipped_images(pool)),
        "class_coverage": coverage if pool.description.labelled else None,
    }


def _unwanted(job: Job, pool: Source) -> Array:
    """Fingerprints of the excluded samples, as their source held them and as they are stored."""
    if "exclude" not in job.inputs:
        return np.empty(0, np.uint64)
    other = open_dataset(job.inputs["exclude"])
    if isinstance(other, ImageSource):
        return np.concatenate([block.source_fingerprints() for block in other.catalog()])
    check_same_classes("dataset", pool.description.classes, "exclude", other.description.classes)
    return np.concatenate([found for b in other.read() for found in (b.source_fingerprints(), fingerprint(b.arrays))])
