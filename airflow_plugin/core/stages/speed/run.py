"""Time two models in turns, so that whatever else slows the machine slows both."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from airflow_plugin.core.backends.feeding import Feed, one_at_a_time
from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import ModelError, Runtime, RuntimeOptions
from airflow_plugin.core.backends.table import find_model
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.data.blocks import Arrays, Block, regroup
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.speed import Speed, SpeedSummary
from airflow_plugin.core.documents.target import TargetFacts, Timing
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.packaging import is_language_model
from airflow_plugin.core.language.timing import time_language_models
from airflow_plugin.core.options.models import FeedingSpec
from airflow_plugin.core.stages.record.padding import Padding
from airflow_plugin.core.stages.speed.spec import SpeedSpec
from airflow_plugin.core.targets.table import open_target

_SECONDS, _MIN_PAIRS, _MAX_PAIRS = 1.0, 3, 200
_DISTINCT_CALLS, _INPUT_BYTES = 32, 64 << 20
_CALLS_ON_A_DEVICE, _SECONDS_ON_A_DEVICE = (10, 100, 1000), 30
"""The fewest calls, as many as a p99 needs, and the most, as far as they fit into that time."""
_COPIES_IN_MEMORY = 6
"""A model is received, parsed and repacked, and the device's own programs need room too."""


def time_in_turns(
    model: Runtime,
    baseline: Runtime,
    source: Source,
    spec: FeedingSpec,
    progress: Callable[[int], None] = lambda _: None,
) -> tuple[float, float, float, int]:
    """Return each one's milliseconds for a call, their ratio, and the number of pairs, whose middle half counts."""
    size = spec.batch_size or 1
    count = max(1, min(_DISTINCT_CALLS, _INPUT_BYTES // max(1, size * source.first_sample().row_bytes)))
    batches = list(itertools.islice(_batches_of(source.head(count * size), source, spec), count))
    sides = [(runtime, _calls_for(runtime, batches, source, spec)) for runtime in (model, baseline)]
    for runtime, calls in sides:  # A first call allocates its memory.
        runtime.run(calls[0])
    seconds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(seconds) < _MIN_PAIRS or (len(seconds) < _MAX_PAIRS and time.perf_counter() < deadline):
        order = 1 if len(seconds) % 2 else -1  # Neither always finds the caches as the other left them.
        times = [_time_one(runtime, calls[len(seconds) % len(calls)]) for runtime, calls in sides[::order]]
        seconds.append(times[::order])
        progress(len(seconds))
    by_ratio, disturbed = sorted(seconds, key=lambda pair: pair[0] / pair[1]), (len(seconds) + 1) // 4
    own, others = (1000 * np.mean(by_ratio[disturbed : len(seconds) - disturbed], axis=0)).tolist()
    return own, others, own / others, len(seconds)


def _batches_of(samples: Iterable[Block], source: Source, spec: FeedingSpec) -> Iterator[Block]:
    size = spec.batch_size or 1
    padding = Padding.of(source, spec, size)
    return padding.apply(samples) if padding else regroup(samples, lambda _: size)


def _calls_for(runtime: Runtime, batches: list[Block], source: Source, spec: FeedingSpec) -> list[Arrays]:
    feed = Feed(runtime.inputs, source.description.tensors, spec.input_map)
    batching = one_at_a_time(runtime, feed.has_batch_axis)
    if spec.batch_size and batching.rows == 1:
        batching = replace(batching.of_size(spec.batch_size), fills_the_last=False)
    return [batching.call_inputs(feed.convert(batch.arrays), 0) for batch in batches]


def _time_one(runtime: Runtime, inputs: Arrays) -> float:
    start = time.perf_counter()
    runtime.run(inputs)
    return time.perf_counter() - start


def run(spec: SpeedSpec, job: Job) -> SpeedSummary:
    file, float_file = (find_model(job.inputs[name]) for name in ("model", "baseline_model"))
    if is_language_model(job.inputs["baseline_model"]):
        if spec.target:
            raise InputError("target does not apply to a language model; leave it out")
        return _stored(time_language_models(file, float_file, spec.threads, job), job)
    baseline = float_file.open(RuntimeOptions(spec.signature, spec.threads))
    source = open_dataset(job.inputs["dataset"], job.note, baseline.inputs, baseline.card)

    def measure(spec: SpeedSpec) -> Json:
        if spec.target:
            return _time_on_the_device(file, float_file, source, spec, job)
        model = file.open(RuntimeOptions.of(spec, spec.signature, spec.threads))
        figures = time_in_turns(model, baseline, source, spec, lambda done: job.progress(done, None, "pairs of calls"))
        names = ("milliseconds", "baseline_milliseconds", "latency_ratio", "pairs")
        return dict(zip(names, figures, strict=True), batch_size=max(spec.batch_size or 1, model.fixed_batch))

    try:
        figures = measure(spec)
    except ModelError:  # It was recorded one sample at a time, then, and that stage has said so.
        figures = measure(spec.model_copy(update={"batch_size": None}))
    return _stored(Speed(**figures, model_digest=file.digest(), threads=spec.threads), job)


def _stored(speed: Speed, job: Job) -> SpeedSummary:
    speed.write_into(job.output)
    return SpeedSummary(**dict(speed))


def _time_on_the_device(file: ModelFile, float_file: ModelFile, source: Source, spec: SpeedSpec, job: Job) -> Json:
    """A device may have room for only one of the models, so they run one after the other."""

    def timed(model: ModelFile, options: RuntimeOptions) -> tuple[TargetFacts, Timing, int]:
        runtime = device.open(model, options)
        assert runtime.target
        return runtime.target, _time_all_over_the_data(runtime, source, spec), runtime.fixed_batch

    with open_target(spec, job) as device:
        facts, timing, fixed_batch = timed(file, RuntimeOptions.of(spec, spec.signature, spec.threads))
        in_float = None
        try:
            if (
                sum(path.stat().st_size for path in float_file.files().values())
                > device.memory_bytes / _COPIES_IN_MEMORY
            ):
                raise InputError("it may not fit the device's memory")
            in_float = timed(float_file, RuntimeOptions(spec.signature, spec.threads))[1].p50_ms
        except InputError as error:
            job.note(f"the float model is not timed: {error}")
    return {
        "milliseconds": timing.p50_ms,
        "baseline_milliseconds": in_float,
        "latency_ratio": in_float and timing.p50_ms / in_float,
        "pairs": timing.calls,
        "batch_size": max(spec.batch_size or 1, fixed_batch),
        "target": facts.model_copy(update={"timing": timing}),
    }


def _time_all_over_the_data(runtime: Runtime, source: Source, spec: SpeedSpec) -> Timing:
    """Some samples may take far longer than others, and the data may be sorted. Nothing travels during a call."""
    size, (fewest, enough, most) = spec.batch_size or 1, _CALLS_ON_A_DEVICE
    first = _calls_for(runtime, [next(_batches_of(source.head(size), source, spec))], source, spec)[0]
    runtime.run(first)  # The first call allocates memory, and may compile the model.
    start = runtime.clock()
    runtime.run(first)
    count = max(fewest, min(most, int(_SECONDS_ON_A_DEVICE / (runtime.clock() - start))))
    rows = np.sort(np.random.default_rng(0).permutation(source.total())[: count * size])
    runtime.take_timing()
    for _ in range(math.ceil(min(count, enough) / math.ceil(len(rows) / size))):
        for batch in _batches_of(source.read(rows), source, spec):
            runtime.run(_calls_for(runtime, [batch], source, spec)[0])
    timing = runtime.take_timing()
    assert timing
    return timing
