"""The tuning data, and the two ways to measure a model on it: on all samples as the gate would, or on a few."""

import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np

from airflow_plugin.core.backends.facts import describe_model
from airflow_plugin.core.backends.feeding import Feed, dequantize, one_at_a_time
from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Arrays, fingerprint, fingerprints_as_text, single_samples
from airflow_plugin.core.data.images.encoded import ImageSource
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.parts import PartsSource
from airflow_plugin.core.data.saving import Survey, save_dataset
from airflow_plugin.core.data.source import Source, is_background
from airflow_plugin.core.documents.dataset import DatasetIndex
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.evaluate.comparing import compare_recordings
from airflow_plugin.core.stages.evaluate.pairing import Pairing
from airflow_plugin.core.stages.record.batch_plan import BatchPlan
from airflow_plugin.core.stages.record.engine import infer, plan_cores
from airflow_plugin.core.stages.record.reading import Recording
from airflow_plugin.core.stages.record.recorder import record_aside
from airflow_plugin.core.stages.repair.spec import RepairSpec
from airflow_plugin.core.stages.speed.run import time_in_turns
from airflow_plugin.core.targets.target import Target

_MIN_PROBE_SAMPLES, _MAX_PROBE_SAMPLES = 16, 64
_PROBE_BYTES = 8 << 20
_SECONDS_PER_PROBED_SAMPLE = 0.005
"""It only sets how many samples a worker takes at a time, so it is not worth measuring."""


class TuningData:
    def __init__(self, float_model: ModelFile, spec: RepairSpec, job: Job, target: Target) -> None:
        self._spec, self._job, self._target = spec, job, target
        # A probe only ranks recipes, so it runs on the host. Every trial runs on the target.
        self.options = target.for_the_host(RuntimeOptions.of(spec, spec.signature))
        self._float_runtime = float_model.open(RuntimeOptions(spec.signature))  # As the gate's reference is run.
        self._source = self._decoded(
            open_dataset(job.inputs["dataset"], job.note, self._float_runtime.inputs, self._float_runtime.card)
        )
        self.count = self._source.total()
        self._reference = self._record(float_model, self._float_runtime, self._new_folder())
        self.float_size_bytes = self._reference.model.size_bytes if self._reference.model else None
        wanted = _PROBE_BYTES // max(1, self._source.first_sample().row_bytes)
        probe_count = min(self.count, max(_MIN_PROBE_SAMPLES, min(_MAX_PROBE_SAMPLES, wanted)))
        self._probe_blocks = list(self._source.read(np.arange(probe_count) * self.count // probe_count))

    @cached_property
    def fingerprints(self) -> str:
        """Each sample's hash as its source held it and as it is stored. A corpus is searched on both sides."""
        rows = np.flatnonzero(~is_background(self._source.description, self._source.whole_catalog()))
        hashes = [(block.source_fingerprints(), fingerprint(block.arrays)) for block in self._source.read(rows)]
        return fingerprints_as_text(np.unique(np.concatenate([part for pair in hashes for part in pair])))

    def evaluate(self, model: ModelFile, must_fit: bool) -> Evaluation:
        runtime = self._target.open(model, RuntimeOptions.of(self._spec, self._spec.signature))
        arena_bytes, limit = runtime.target and runtime.target.arena_bytes, self._spec.max_arena_bytes
        if must_fit and arena_bytes and limit and arena_bytes > limit:
            raise InputError(f"it needs an arena of {arena_bytes:,} bytes, and the limit is {limit:,}")
        with tempfile.TemporaryDirectory(dir=self._job.scratch) as folder:
            return self._compare(self._record(model, runtime, Path(folder)))

    def evaluate_float_model(self) -> Evaluation:
        return self._compare(self._reference)

    def probe(self, runtime: Runtime | None = None) -> list[Arrays]:
        """Return a model's real outputs, or the float model's, for each of a few samples from all over the data."""
        runtime = runtime or self._float_runtime
        feed = self._feed_for(runtime)
        plan = BatchPlan(one_at_a_time(runtime, feed.has_batch_axis), "a probe", _SECONDS_PER_PROBED_SAMPLE)
        scales = {tensor.name: (tensor.scale, tensor.zero_point) for tensor in runtime.outputs}
        blocks = infer(runtime, feed, plan, plan_cores(None, None, None).workers, self._probe_blocks, None)
        return [
            {name: dequantize(values[0], *scales.get(name, (None, 0))) for name, values in sample.arrays.items()}
            for sample in single_samples(blocks)
        ]

    def latency_ratio(self, model: ModelFile, baseline: ModelFile | None) -> float:
        """Without a baseline, the float model is that."""
        other = baseline.open(self.options) if baseline else self._float_runtime
        return time_in_turns(model.open(self.options), other, self._source, self._spec)[2]

    def _feed_for(self, runtime: Runtime) -> Feed:
        return Feed(runtime.inputs, self._source.description.tensors, self._spec.input_map)

    def _decoded(self, source: Source) -> Source:
        """Decode image files once, and not for each trial."""
        if not isinstance(source, ImageSource):
            return source
        job = self._job_writing_into(self._new_folder())
        save_dataset(job, source.description, source.read(), source.count, Survey())
        return PartsSource.in_folder(job.output, DatasetIndex.read_from(job.output))

    def _record(self, model: ModelFile, runtime: Runtime, folder: Path) -> Recording:
        return record_aside(runtime, describe_model(model, runtime), self._source, self._spec, self._job, folder)

    def _compare(self, candidate: Recording) -> Evaluation:
        pairing = Pairing(self._reference, candidate, self._source)
        return compare_recordings(pairing, None, self._spec.evaluation(), self._job_writing_into(self._job.scratch))

    def _job_writing_into(self, folder: Path) -> Job:
        """The notes of a single trial would be taken for notes on the result, so they are dropped."""
        return self._job.without_notes(output=folder, checkpoints=folder / "unfinished")

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._job.scratch))
