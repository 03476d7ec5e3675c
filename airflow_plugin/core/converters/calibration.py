"""Feeding a calibration set to a quantiser, and noting what it held."""

from collections.abc import Iterator, Mapping

import numpy as np

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.blocks import Array, Arrays, fingerprint
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.survey import Survey
from airflow_plugin.core.documents.model import Calibration
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.batching import one_at_a_time
from airflow_plugin.core.runtimes.feeding import Feed
from airflow_plugin.core.runtimes.runtime import Runtime
from airflow_plugin.core.wording.errors import InputError


def describe_calibration(item: LocalInput, source: Source, array_names: Mapping[str, str] | None = None) -> Calibration:
    """Read the set once for its ranges and fingerprints. With `array_names`, ranges go by the model's input names."""
    survey = Survey(find_outliers=True)
    as_in_source: list[int] = []
    as_stored: list[int] = []
    for block in survey.watch(source.read()):
        as_in_source += block.source_fingerprints().tolist()
        as_stored += fingerprint(block.arrays).tolist()
    return Calibration(
        digest=item.origin.digest,
        count=survey.count,
        ranges={name: survey.ranges[array] for name, array in array_names.items()} if array_names else survey.ranges,
        synthetic=source.description.synthetic,
        classes=source.description.classes,
        preprocessing=source.description.preprocessing,
        fingerprints=np.array(as_in_source + as_stored, ">u8").tobytes().hex(),
    )


def calibration_fingerprints(calibration: Calibration) -> Array:
    return np.frombuffer(bytes.fromhex(calibration.fingerprints), ">u8").astype(np.uint64)


class CalibrationSet:
    """The job's `calibration` input, checked against the model, as something to iterate over more than once."""

    def __init__(self, job: Job, runtime: Runtime, input_map: Mapping[str, str] | None = None) -> None:
        if "calibration" not in job.inputs:
            raise InputError("calibration is required: the ranges of the activations come from its samples")
        self._job = job
        self._source = open_dataset(job.inputs["calibration"], job.note, runtime.inputs)
        self._feed = Feed(runtime.inputs, self._source.description.tensors, input_map, "calibration")
        self._batching = one_at_a_time(runtime, self._feed.has_batch_axis)
        self.facts = describe_calibration(job.inputs["calibration"], self._source, self._feed.array_names)
        for name, value_range in self.facts.ranges.items():
            if value_range.non_finite:
                raise InputError(f'calibration has {value_range.non_finite:,} NaN or infinite values for "{name}"')
        runtime.run(next(iter(self)))  # The runtime words a misfit better than a quantiser does.

    def __iter__(self) -> Iterator[Arrays]:
        """Yield one sample at a time, by input name."""
        done = 0
        for block in self._source.read():
            inputs = self._feed.convert(block.arrays)
            for row in range(len(block)):
                yield self._batching.call_inputs(inputs, row)
                done += 1
                self._job.progress(done, self.facts.count)
