"""Feeding a calibration set to a quantiser, and noting what it held."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.blocks import Arrays, fingerprint
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.survey import Survey
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.batching import one_at_a_time
from airflow_plugin.core.runtimes.facts import Calibration
from airflow_plugin.core.runtimes.feeding import Feed
from airflow_plugin.core.runtimes.runtime import Runtime
from airflow_plugin.core.wording.errors import InputError


def describe_calibration(item: LocalInput, source: Source, names: Mapping[str, str] | None = None) -> Calibration:
    """`names` gives the array that feeds each input."""
    survey = Survey(find_outliers=True)
    hashes: Sequence[list[int]] = [], []
    for block in survey.watch(source.read()):
        hashes[0].extend(block.source_fingerprints().tolist())
        hashes[1].extend(fingerprint(block.arrays).tolist())
    return Calibration(
        digest=item.origin.digest,
        count=survey.count,
        ranges={name: survey.ranges[array] for name, array in names.items()} if names else survey.ranges,
        fingerprints=np.array(hashes, ">u8").tobytes().hex(),
        **source.description.model_dump(include={"synthetic", "classes", "preprocessing"}),
    )


class CalibrationSet:
    def __init__(self, job: Job, runtime: Runtime, input_map: Mapping[str, str] | None = None) -> None:
        if "calibration" not in job.inputs:
            raise InputError("calibration is required: the ranges of the activations come from its samples")
        self._job = job
        self._source = open_dataset(job.inputs["calibration"], job.note, runtime.inputs)
        self._feed = Feed(runtime.inputs, self._source.description.tensors, input_map, "calibration")
        self._batching = one_at_a_time(runtime, self._feed.batched)
        self.facts = describe_calibration(job.inputs["calibration"], self._source, self._feed.names)
        for name, found in self.facts.ranges.items():
            if found.non_finite:
                raise InputError(f'calibration has {found.non_finite:,} NaN or infinite values for "{name}"')
        runtime.run(next(iter(self)))

    def __iter__(self) -> Iterator[Arrays]:
        """One sample at a time, by input name."""
        done = 0
        for block in self._source.read():
            inputs = self._feed.convert(block.arrays)
            for row in range(len(block)):
                yield self._batching.call_inputs(inputs, row)
                self._job.progress(done := done + 1, self.facts.count)
