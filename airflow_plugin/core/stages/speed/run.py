"""Time two models in turns, so that whatever else slows the machine slows both."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from airflow_plugin.core.backends.feeding import Feed, one_at_a_time
from airflow_plugin.core.backends.runtime import ModelError, Runtime, RuntimeOptions
from airflow_plugin.core.backends.table import find_model
from airflow_plugin.core.data.blocks import Arrays, Block, regroup
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.speed import Speed, SpeedSummary
from airflow_plugin.core.job import Job
from airflow_plugin.core.options.models import FeedingSpec
from airflow_plugin.core.stages.record.padding import Padding
from airflow_plugin.core.stages.speed.spec import SpeedSpec

_SECONDS, _MIN_PAIRS, _MAX_PAIRS = 1.0, 3, 200
_DISTINCT_CALLS, _INPUT_BYTES = 32, 64 << 20


def time_in_turns(
    model: Runtime,
    baseline: Runtime,
    source: Source,
    spec: FeedingSpec,
    progress: Callable[[int], None] = lambda _: None,
) -> tuple[float, float, float, int]:
    """Return each one's milliseconds for a call, their ratio, and the number of pairs, whose middle half counts."""
    batches = list(_batches_of(source, spec))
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


def _batches_of(source: Source, spec: FeedingSpec) -> Iterator[Block]:
    size = spec.batch_size or 1
    count = max(1, min(_DISTINCT_CALLS, _INPUT_BYTES // max(1, size * source.first_sample().row_bytes)))
    samples, padding = source.head(count * size), Padding.of(source, spec, size)
    return itertools.islice(padding.apply(samples) if padding else regroup(samples, lambda _: size), count)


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
    file = find_model(job.inputs["model"])
    model = file.open(RuntimeOptions.of(spec, spec.signature, spec.threads))
    baseline = find_model(job.inputs["baseline_model"]).open(RuntimeOptions(spec.signature, spec.threads))
    source = open_dataset(job.inputs["dataset"], job.note, baseline.inputs, baseline.card)
    try:
        figures = time_in_turns(model, baseline, source, spec, lambda done: job.progress(done, None, "pairs of calls"))
    except ModelError:  # It was recorded one sample at a time, then, and that stage has said so.
        spec = spec.model_copy(update={"batch_size": None})
        figures = time_in_turns(model, baseline, source, spec)
    speed = Speed(
        **dict(zip(("milliseconds", "baseline_milliseconds", "latency_ratio", "pairs"), figures, strict=True)),
        model_digest=file.digest(),
        batch_size=max(spec.batch_size or 1, model.fixed_batch),
        threads=spec.threads,
    )
    speed.write_into(job.output)
    return SpeedSummary(**dict(speed))
