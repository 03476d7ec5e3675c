"""Feeding a calibration set to a quantiser, noting what it held, and choosing ranges from it."""

import copy
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from airflow_plugin.core.backends.feeding import Feed, one_at_a_time
from airflow_plugin.core.backends.runtime import Runtime
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Arrays, fingerprint, fingerprints_as_text
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.saving import Survey
from airflow_plugin.core.data.source import SomeRows, Source
from airflow_plugin.core.documents.model import Calibration, Recipe
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.inputs import LocalInput

Range = tuple[float, float]


def describe_calibration(
    item: LocalInput, source: Source, array_names: Mapping[str, str] | None = None, survey: Survey | None = None
) -> Calibration:
    """Read the set once for its ranges and fingerprints. With `array_names`, ranges go by the model's input names."""
    survey = survey or Survey(find_outliers=True)
    as_in_source: list[Array] = []
    as_stored: list[Array] = []
    for block in survey.watch(source.read()):
        as_in_source.append(block.source_fingerprints())
        as_stored.append(fingerprint(block.arrays))
    return Calibration(
        digest=item.origin.digest,
        count=survey.count,
        ranges={name: survey.ranges[array] for name, array in array_names.items()} if array_names else survey.ranges,
        synthetic=source.description.synthetic,
        set_aside=source.description.set_aside,
        classes=source.description.classes,
        preprocessing=source.description.preprocessing,
        fingerprints=fingerprints_as_text(np.concatenate(as_in_source + as_stored)),
    )


class CalibrationSet:
    """The job's `calibration` input, checked against the model, as something to iterate over more than once."""

    def __init__(self, job: Job, runtime: Runtime, input_map: Mapping[str, str] | None = None) -> None:
        if "calibration" not in job.inputs:
            raise InputError("calibration is required: the ranges of the activations come from its samples")
        self._job, self._item, self._input_map = job, job.inputs["calibration"], input_map
        self._source = open_dataset(self._item, job.note, runtime.inputs, runtime.card)
        self._feed_to(runtime)
        survey = Survey(find_outliers=True)
        self.facts = describe_calibration(self._item, self._source, self._feed.array_names, survey)
        self._ordinary_rows = np.setdiff1d(np.arange(survey.count), list(survey.outlier_rows))
        self.has_outliers = bool(survey.outlier_rows)
        for name, value_range in self.facts.ranges.items():
            if value_range.non_finite:
                raise InputError(f'calibration has {value_range.non_finite:,} NaN or infinite values for "{name}"')
        self.first_sample = next(iter(self))
        runtime.run(self.first_sample)  # The runtime words a misfit better than a quantiser does.

    def __iter__(self) -> Iterator[Arrays]:
        """Yield one sample at a time, by input name."""
        done, total = 0, self._source.count or self.facts.count
        for block in self._source.read():
            inputs = self._feed.convert(block.arrays)
            for row in range(len(block)):
                yield self._batching.call_inputs(inputs, row)
                done += 1
                self._job.progress(done, total)

    def some(self, count: int) -> "CalibrationSet":
        """Return at most this many samples from all over the set, and no outlier. They serve only to iterate over."""
        fewer, rows = copy.copy(self), self._ordinary_rows
        fewer._source = SomeRows(self._source, rows[np.unique(np.arange(count) * len(rows) // count)])
        return fewer

    def fed_to(self, runtime: Runtime) -> "CalibrationSet":
        """Return the same samples as another form of the model takes them."""
        other = copy.copy(self)
        other._feed_to(runtime)
        return other

    def _feed_to(self, runtime: Runtime) -> None:
        self._feed = Feed(runtime.inputs, self._source.description.tensors, self._input_map, "calibration")
        self._batching = one_at_a_time(runtime, self._feed.has_batch_axis)

    def facts_under(self, recipe: Recipe) -> Calibration:
        """Describe the samples that the recipe takes its ranges from."""
        if not recipe.without_outliers:
            return self.facts
        return describe_calibration(self._item, SomeRows(self._source, self._ordinary_rows), self._feed.array_names)

    def range_under(self, recipe: Recipe, extremes: Array, limits: Range | None = None) -> Range:
        """Choose a range within any limits, from a tensor's lowest and highest value for each sample: [samples, 2]."""
        extremes = np.nan_to_num(np.clip(extremes, *limits) if limits else extremes)
        lows, highs = (extremes[self._ordinary_rows] if recipe.without_outliers else extremes).T
        percentile = recipe.range_percentile
        low, high = float(np.percentile(lows, 100 - percentile)), float(np.percentile(highs, percentile))
        # A tensor that is constant for most samples would lose its range altogether.
        return (low, high) if low < high else (float(lows.min()), float(highs.max()))

    def ranges_under(
        self, recipe: Recipe, extremes: Mapping[str, Array], ways_out: Collection[str], limits: Mapping[str, Range]
    ) -> dict[str, Range]:
        """A way out of the model loses only its outliers, since its highest scores would become ties if clipped."""
        unclipped = recipe.changed(range_percentile=100)
        return {
            name: self.range_under(unclipped, pairs)
            if name in ways_out
            else self.range_under(recipe, pairs, limits.get(name))
            for name, pairs in extremes.items()
        }
