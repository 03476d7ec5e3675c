"""Run a dataset through a model, or through a server, and store the outputs."""

import contextlib
import shutil
import time
from collections.abc import Iterable, Iterator

import numpy as np

from airflow_plugin.core.artifacts.shards import part_name
from airflow_plugin.core.converters.factories import load_model
from airflow_plugin.core.data.blocks import Block, join
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.parts import PartWriter
from airflow_plugin.core.data.source import Rows, Source
from airflow_plugin.core.data.survey import ValueRange
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.recording.engine import infer
from airflow_plugin.core.recording.planning import plan_batches, split_cores
from airflow_plugin.core.recording.reading import RECORDING_INDEX, InputUse, RecordingIndex
from airflow_plugin.core.recording.tracing import default_layer_samples, trace_layers
from airflow_plugin.core.runtimes.batching import one_at_a_time
from airflow_plugin.core.runtimes.facts import ModelFacts, describe_model, stored_facts
from airflow_plugin.core.runtimes.feeding import Feed
from airflow_plugin.core.runtimes.opening import open_runtime
from airflow_plugin.core.runtimes.quantization import dequantize
from airflow_plugin.core.runtimes.runtime import Layer, ModelError, Options, Runtime
from airflow_plugin.core.specs.recording import RecordSpec
from airflow_plugin.core.wording.errors import InputError, quoted


def run(spec: RecordSpec, job: Job) -> Json:
    threads = split_cores(spec.workers, spec.threads, None)[1]
    with contextlib.ExitStack() as stack:
        if spec.endpoint:
            from airflow_plugin.core.serving.client import connect

            return _record(spec, job, stack.enter_context(connect(spec.endpoint, job.credentials)), None)
        assert spec.model
        model = load_model(spec.model, job, "dataset")
        options = Options(spec.signature, threads, spec.kernels, spec.delegate, spec.delegate_options or {})
        runtime = open_runtime(model, options)
        facts = stored_facts(job.inputs.get("model")) or describe_model(model, runtime)
        return _record(spec, job, runtime, facts)


def _record(spec: RecordSpec, job: Job, runtime: Runtime, facts: ModelFacts | None) -> Json:
    source = open_dataset(job.inputs["dataset"], job.note, runtime.inputs)
    feed = Feed(runtime.inputs, source.description.tensors, spec.input_map)
    if unused := sorted({tensor.name for tensor in source.description.tensors} - set(feed.names.values())):
        job.note(f"the model does not use {quoted(unused)}")
    if texts := [tensor.name for tensor in runtime.outputs if tensor.dtype == "object"]:
        raise InputError(f"the model's outputs {quoted(texts)} are text, which cannot be recorded")
    rows = source.shard(spec.shard_index, spec.shard_count) if spec.shard_count > 1 else None
    if rows is not None and not rows:
        raise InputError(f"shard_count is {spec.shard_count}, but the dataset has only {source.total()} samples")
    samples = source.count if rows is None else len(rows)
    head = source.head(32, rows)
    probe = feed.convert(join([block for block in head if block.layout == head[0].layout]).arrays)
    plan = plan_batches(runtime, feed.batched, probe, spec.batch_size, samples, job.note)
    workers, threads, why = split_cores(spec.workers, spec.threads, samples)
    layers = _trace(spec, job, runtime, feed, source, rows)

    job.checkpoints.mkdir(exist_ok=True)
    writer = PartWriter(job.checkpoints, samples)
    if resumed := writer.resume([tensor.name for tensor in runtime.outputs]):
        job.note(f"resuming after {resumed:,} samples that an earlier attempt finished")
    uses = {tensor.name: InputUse() for tensor in runtime.inputs}
    blocks = _after(resumed, _watch(source.read(rows), runtime, feed, uses))

    def outputs() -> Iterator[Block]:
        done = resumed
        for block in infer(runtime, feed, plan, workers, blocks, samples):
            yield Block({t.name: block.arrays[t.name] for t in runtime.outputs}, block.ids, block.labels)
            job.progress(done := done + len(block), samples)

    started = time.monotonic()
    writer.write(outputs())
    seconds = time.monotonic() - started
    for number in range(len(writer.parts)):
        shutil.move(job.checkpoints / part_name(number), job.output)
    shapes = {tensor.name: tensor.shape for tensor in writer.tensors}
    tensors = [tensor.model_copy(update={"shape": shapes[tensor.name]}) for tensor in runtime.outputs]
    index = RecordingIndex(
        description=source.description.model_copy(update={"tensors": tensors, "preprocessing": None}),
        parts=writer.parts,
        dataset_digest=job.inputs["dataset"].origin.digest,
        dataset=source.description,
        model=facts,
        settings=spec.model_dump(include={"kernels", "delegate", "signature", "input_map"}, exclude_none=True),
        inputs=uses,
        layers=layers,
        shard_index=spec.shard_index,
        shard_count=spec.shard_count,
    )
    (job.output / RECORDING_INDEX).write_bytes(index.to_bytes())
    for name, use in uses.items():
        if use.clipped:
            job.note(f'{use.clipped / use.values:.3%} of the values of "{name}" are clipped to the model\'s range')
    return index.summary() | {
        "workers": workers,
        "threads": threads,
        "batch_size": plan.batching.samples,
        "reason": f"{why}; {plan.reason}",
        "resumed": resumed,
        "samples_per_second": (sum(writer.parts) - resumed) / seconds,
    }


def _trace(spec: RecordSpec, job: Job, runtime: Runtime, feed: Feed, source: Source, rows: Rows) -> list[Layer]:
    if spec.shard_index or spec.layer_samples == 0:
        return []
    sizes = [4 * abs(int(np.prod(tensor.shape or ()))) for tensor in source.description.tensors]
    head = source.head(spec.layer_samples or default_layer_samples(sum(sizes)), rows)
    samples = [feed.convert(block[row : row + 1].arrays) for block in head for row in range(len(block))]
    try:
        return trace_layers(runtime, one_at_a_time(runtime, feed.batched), samples, job.output)
    except ModelError as error:
        job.note(f"the layers cannot be traced: {error}")
        return []


def _watch(blocks: Iterable[Block], runtime: Runtime, feed: Feed, uses: dict[str, InputUse]) -> Iterator[Block]:
    """Measure the range of each input, and count the values that quantising it clips."""
    limits = runtime.structure().input_limits
    for block in blocks:
        for tensor in runtime.inputs:
            array, use, found = block.arrays[feed.names[tensor.name]], uses[tensor.name], ValueRange()
            found.widen(array)
            use.values += array.size
            use.range.non_finite += found.non_finite
            if found.min is None or found.max is None:
                continue
            scale = None if array.dtype.kind == "f" else tensor.scale
            use.range.include(*dequantize(np.array([found.min, found.max]), scale, tensor.zero_point).tolist())
            if array.dtype.kind == "f" and tensor.name in limits:
                low, high = limits[tensor.name]
                half_step = (high - low) / (131070 if tensor.dtype == "int16" else 510)
                if found.min < low - half_step or found.max > high + half_step:
                    use.clipped += int(np.count_nonzero((array < low - half_step) | (array > high + half_step)))
        yield block


def _after(count: int, blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        if count < len(block):
            yield block[count:]
        count = max(0, count - len(block))
