"""Pick a calibration set from a pool, decoding only what is picked."""

import math
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import Value
from airflow_plugin.core.data.blocks import Array, Block, earlier_equals, fingerprint
from airflow_plugin.core.data.class_numbers import check_same_classes
from airflow_plugin.core.data.images.encoded import ImageSource
from airflow_plugin.core.data.opening import open_dataset, open_prepared
from airflow_plugin.core.data.saving import Survey, save_dataset
from airflow_plugin.core.data.source import Source, group_names
from airflow_plugin.core.documents.dataset import StoredSamplesSummary
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.sample.spec import SampleSpec

_MOST_TO_SET_ASIDE = 0.2


class ClassCoverage(Value):
    """How well a calibration set covers the classes of its pool."""

    covered: int
    in_pool: int
    fewest: int
    most: int
    missing: list[int]


class SampleSummary(StoredSamplesSummary):
    pool: int
    strategy: str
    excluded: int
    skipped: int
    class_coverage: ClassCoverage | None


class Picker:
    """Chooses calibration samples by their fingerprints and labels, so that only the chosen ones are ever decoded."""

    def __init__(self, pool: Source, unwanted: Array, stratified: bool, seed: int) -> None:
        """`unwanted` holds the fingerprints of samples that must not be picked."""
        self._pool, self._unwanted = pool, unwanted
        catalog = pool.whole_catalog()
        fingerprints = catalog.source_fingerprints()
        allowed = np.flatnonzero(~np.isin(fingerprints, unwanted))
        labels = catalog.labels[allowed] if stratified and catalog.labels is not None else None
        self._waiting_rows = allowed[pick_order(fingerprints[allowed], labels, seed)]
        self.pool_size = len(catalog)
        self.classes_in_pool = set() if catalog.labels is None else set(np.unique(catalog.labels).tolist())
        self.excluded = len(catalog) - len(allowed)

    def pick(self, count: int, allow_fewer: bool = False) -> Iterator[Block]:
        """Yield the picks. One that proves undecodable, or unwanted once preprocessed, is replaced by the next."""
        picked = 0
        while missing := count - picked:
            if allow_fewer and picked and not len(self._waiting_rows):
                return
            if missing > len(self._waiting_rows) and not (allow_fewer and len(self._waiting_rows)):
                available = picked + len(self._waiting_rows)
                because = f", after {self.excluded:,} were excluded" if self.excluded else ""
                if self.excluded and not available:
                    because += ", since a sample that judges a model must not calibrate it; give a pool of others"
                raise InputError(f"count is {count:,}, but the pool has only {available:,} samples{because}")
            rows, self._waiting_rows = self._waiting_rows[:missing], self._waiting_rows[missing:]
            for block in self._pool.read(np.sort(rows)):
                kept = block[~np.isin(fingerprint(block.arrays), self._unwanted)] if len(self._unwanted) else block
                self.excluded += len(block) - len(kept)
                picked += len(kept)
                if len(kept):
                    yield kept


def pick_order(fingerprints: Array, labels: Array | None, seed: int) -> Array:
    """Return every row, best first. With labels, any prefix covers the classes, then follows their proportions."""
    # Copies of one sample get ranks of their own, or they would all be picked or none.
    seeded = _scramble(fingerprints ^ _scramble(np.array([seed], np.uint64)))
    ranks = _scramble(seeded + earlier_equals(fingerprints).astype(np.uint64))
    order = np.argsort(ranks, kind="stable")
    if labels is None:
        return order
    _, classes, class_sizes = np.unique(labels[order], return_inverse=True, return_counts=True)
    earlier_in_class = earlier_equals(classes)
    # Each class gets one pick first. The rest are shared in proportion, as Sainte-Laguë's rule shares seats.
    priority = np.where(earlier_in_class == 0, 0.0, (earlier_in_class + 0.5) / class_sizes[classes])
    return np.asarray(order[np.argsort(priority, kind="stable")])


def _scramble(values: Array) -> Array:
    """Mix each value's bits, by the step of the SplitMix64 generator."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))


def run(spec: SampleSpec, job: Job) -> SampleSummary:
    pool = open_prepared(job.inputs["dataset"], spec, job)
    strategy = _choose_strategy(spec, pool)
    unwanted = _excluded_fingerprints(job, pool)
    if spec.set_aside:
        unwanted = np.concatenate([unwanted, _fingerprints_of_groups_that_judge(pool, spec)])
    picker = Picker(pool, unwanted, strategy == "stratified", spec.seed)
    survey = Survey(find_outliers=True)
    # A pick keeps its row in the pool as its id.
    description = pool.description.model_copy(update={"has_ids": True, "set_aside": bool(spec.set_aside)})
    count = min(spec.count, math.ceil(picker.pool_size * _MOST_TO_SET_ASIDE)) if spec.set_aside else spec.count
    stored = save_dataset(job, description, picker.pick(count, bool(spec.allow_fewer or spec.set_aside)), count, survey)
    if stored.count < spec.count and not spec.allow_fewer:
        job.note(f"only {stored.count:,} samples calibrate, since at most a fifth of the dataset is set aside")
    coverage = None
    if not spec.set_aside:  # The model may turn out to need no calibration.
        coverage = _class_coverage(picker.classes_in_pool, survey, job) if description.labelled else None
        _note_outliers(survey, job)
    return SampleSummary(
        **dict(stored),
        pool=picker.pool_size,
        strategy=strategy,
        excluded=picker.excluded,
        skipped=pool.skipped_images(),
        class_coverage=coverage,
    )


def _fingerprints_of_groups_that_judge(pool: Source, spec: SampleSpec) -> Array:
    """A group that calibrates is left out of the evaluation whole, so all picks come from a fifth of the groups."""
    catalog = pool.whole_catalog()
    if (groups := group_names(pool, catalog, spec.group_by)) is None:
        return np.empty(0, np.uint64)
    ranked = sorted(set(groups), key=lambda name: xxh3_64_intdigest(name.encode(), spec.seed))
    return catalog.source_fingerprints()[np.isin(groups, ranked[math.ceil(len(ranked) * _MOST_TO_SET_ASIDE) :])]


def _choose_strategy(spec: SampleSpec, pool: Source) -> str:
    if pool.description.labelled:
        # One of each class would take all that there is of a rare one, and damage to it could not show.
        return spec.strategy or ("uniform" if spec.set_aside else "stratified")
    if spec.strategy == "stratified":
        raise InputError("strategy is stratified, but the pool has no labels; use uniform")
    return "uniform"


def _excluded_fingerprints(job: Job, pool: Source) -> Array:
    """Return the fingerprints of the samples in `exclude`, as their source held them and as they are stored."""
    if "exclude" not in job.inputs:
        return np.empty(0, np.uint64)
    excluded = open_dataset(job.inputs["exclude"])
    if isinstance(excluded, ImageSource):
        return np.concatenate([block.source_fingerprints() for block in excluded.catalog()])
    if excluded.description.target is None:
        check_same_classes("dataset", pool.description.classes, "exclude", excluded.description.classes)
    fingerprints = []
    for block in excluded.read():
        fingerprints += [block.source_fingerprints(), fingerprint(block.arrays)]
    return np.concatenate(fingerprints)


def _class_coverage(classes_in_pool: set[int], survey: Survey, job: Job) -> ClassCoverage:
    picks_by_class = survey.label_counts
    missing = sorted(classes_in_pool - set(picks_by_class))
    if missing:
        job.note(
            f"the calibration set has no sample of {len(missing):,} of its source's {len(classes_in_pool):,} classes"
        )
    return ClassCoverage(
        covered=len(picks_by_class),
        in_pool=len(classes_in_pool),
        fewest=0 if missing else min(picks_by_class.values()),
        most=max(picks_by_class.values()),
        missing=missing[:20],
    )


def _note_outliers(survey: Survey, job: Job) -> None:
    for name, value_range in survey.ranges.items():
        if value_range.outliers:
            worst = value_range.outliers[0]
            job.note(
                f'"{name}" has outliers: sample {worst.id} reaches {worst.peak:.4g}, '
                f"where nine in ten stay within {value_range.typical_peak:.4g}"
            )
