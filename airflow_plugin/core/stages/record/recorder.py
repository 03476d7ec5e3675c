"""Recording one open model on one dataset, or on one shard of it."""

import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from airflow_plugin.core.backends.feeding import Batching, Feed, one_at_a_time
from airflow_plugin.core.backends.pooling import Pooler
from airflow_plugin.core.backends.runtime import ModelError, Runtime
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.data.blocks import Arrays, Block, join_blocks, single_samples
from airflow_plugin.core.data.parts import PartWriter
from airflow_plugin.core.data.source import Rows, Source
from airflow_plugin.core.data.text.tokens import lengths_vary
from airflow_plugin.core.documents.dataset import Description, Pooling
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.recording import (
    Layer,
    OutputsSummary,
    RecordingIndex,
    RecordSummary,
)
from airflow_plugin.core.documents.target import TFLITE_MICRO
from airflow_plugin.core.job import Job
from airflow_plugin.core.options.models import FeedingSpec
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.record.batch_plan import is_the_same_in_any_place, plan_batches
from airflow_plugin.core.stages.record.engine import CorePlan, infer, plan_cores
from airflow_plugin.core.stages.record.inputs import (
    EarlierRecording,
    InputMeter,
    InputReader,
    MatchedBlock,
)
from airflow_plugin.core.stages.record.padding import Padding, describe_batches
from airflow_plugin.core.stages.record.reading import (
    IN_BATCHES,
    Recording,
    default_layer_samples,
    recording_in,
    trace_layers,
)
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.store.inputs import LocalInput
from airflow_plugin.core.store.shards import even_share, part_name

DescribeModel = Callable[[], ModelFacts | None]
"""It is called once all samples have run. A served model has no facts."""
_PROBE_SAMPLES = 32
_USUAL_BATCH_SIZE = 32
_CLIPPED_SHARE_WORTH_A_NOTE = 1e-5


def record(
    runtime: Runtime, describe: DescribeModel, source: Source, spec: RecordSpec, job: Job, rows: range | None = None
) -> RecordSummary:
    """Write the outputs and their index into the job's output. `rows` stand in for those of the spec's shard."""
    feed, pooler = _feed_for(runtime, source, spec, job), _pooler_for(runtime, source, spec, job)
    rows = rows or _rows_of_shard(source, spec)
    sample_count = source.count if rows is None else len(rows)
    unbatched = replace(one_at_a_time(runtime, feed.has_batch_axis), pooler=pooler)
    probe = feed.convert(_probe(source, rows))
    cores = plan_cores(spec.workers, spec.threads, sample_count)
    if runtime.target and runtime.target.is_a_device:
        cores = CorePlan(1, spec.threads or 1, "one interpreter on the device")
    # Texts seldom have the same length twice in a row, and padding them can change their answers.
    is_varied_sound = source.description.sound and any(-1 in (each.shape or ()) for each in source.description.tensors)
    size = spec.batch_size or (
        1 if spec.padding or is_varied_sound or lengths_vary(source.description.tensors) else None
    )
    why_unbatched = (
        f"the {'sounds' if is_varied_sound else 'texts'} differ in length" if size and not spec.batch_size else None
    )
    if runtime.target and not size:
        size, why_unbatched = runtime.fixed_batch, "a target runs the model's own batch size"
    batches = plan_batches(runtime, unbatched, probe, size, sample_count, cores.workers, job.note)
    padding = Padding.of(source, spec, batches.batching.samples)
    layers = _trace_first_samples(runtime, unbatched, feed, source, rows, spec, job)

    starts_over = batches.changes_answers or padding is not None
    writer, resumed = _resume(runtime, sample_count, starts_over, job)
    usable = None if starts_over else _usable_earlier_result(job, runtime, batches.batching, cores.threads, probe)
    earlier_result = EarlierRecording(usable)
    meter = InputMeter(runtime, feed)
    # It sees the resumed samples too, which are read but not run.
    reader = InputReader(meter, feed, earlier_result, cores.workers)
    remaining = _without_first(resumed, reader.read(job.inputs["dataset"], source, rows))
    outputs = earlier_result.fill_in(
        remaining,
        lambda new: infer(runtime, feed, batches, cores.workers, new, sample_count, padding),
    )
    runtime.take_timing()  # That of the calls which only planned the work.
    started = time.monotonic()
    writer.write(_in_model_order(outputs, runtime, resumed, sample_count, job))
    seconds, timing = time.monotonic() - started, runtime.take_timing()
    if "clipped_inputs" not in (spec.ignore or ()):
        meter.refuse_if_mostly_clipped(reader.uses)

    reader.write_into(job.output)
    for number in range(len(writer.part_sizes)):
        shutil.move(job.checkpoints / part_name(number), job.output)

    index = RecordingIndex(
        description=_describe_outputs(runtime, writer, source),
        parts=writer.part_sizes,
        dataset_digest=job.inputs["dataset"].origin.digest,
        dataset=source.description,
        fed_checksum=str(reader.checksum),
        model=describe(),
        settings=_settings_of(spec),
        target=runtime.target,
        batches=describe_batches(batches.batching.samples, padding) if spec.batch_size or spec.padding else None,
        pooling=pooler.pooling if pooler else None,
        holds_single_answers=not (starts_over or pooler or runtime.target),
        inputs=reader.uses,
        can_overflow=runtime.can_overflow(),
        layers=layers,
        shard_index=spec.shard_index,
        shard_count=spec.shard_count,
    )
    index.write_into(job.output)
    _note_clipping(index, job)
    _note_lists_taken_for_batches(index, job)
    if not spec.batch_size and _may_be_served_in_batches(runtime, unbatched, source):
        job.tell(f"the model's answers depend on its batch, so it is recorded in batches of {_USUAL_BATCH_SIZE} too")
        in_batches = spec.model_copy(update={"batch_size": _USUAL_BATCH_SIZE, "layer_samples": 0})
        (folder := job.output / IN_BATCHES).mkdir()
        own_job = job.without_notes(output=folder, checkpoints=job.checkpoints / IN_BATCHES)
        record(runtime, lambda: None, source, in_batches, own_job, rows)
    target = index.target and index.target.model_copy(update={"timing": timing})
    return RecordSummary(
        **dict(OutputsSummary.of(index)) | {"target": target},
        workers=cores.workers,
        threads=cores.threads,
        batch_size=batches.batching.samples,
        reason=f"{cores.reason}; {why_unbatched or batches.reason}",
        resumed=resumed,
        reused_samples=earlier_result.reused_count,
        samples_per_second=(sum(index.parts) - resumed - earlier_result.reused_count) / seconds,
    )


def record_aside(
    runtime: Runtime, facts: ModelFacts | None, source: Source, spec: Spec, job: Job, folder: Path
) -> Recording:
    """Record as one step of another stage, with that stage's way to feed the model. The notes would mislead there."""
    settings = spec.model_dump(include=set(FeedingSpec.model_fields))
    own = RecordSpec.build(
        {"model": "any", "dataset": "any", "layer_samples": 0, "ignore": "clipped_inputs", **settings}
    )
    record(runtime, lambda: facts, source, own, job.without_notes(output=folder, checkpoints=folder / "unfinished"))
    return recording_in(folder)


def _settings_of(spec: RecordSpec) -> Json:
    of_the_runtime = set() if spec.target == TFLITE_MICRO else {"kernels", "delegate", "provider"}
    return spec.model_dump(include={"target", *of_the_runtime, *FeedingSpec.model_fields}, exclude_none=True)


def _feed_for(runtime: Runtime, source: Source, spec: RecordSpec, job: Job) -> Feed:
    feed = Feed(runtime.inputs, source.description.tensors, spec.input_map)
    if unused := sorted({tensor.name for tensor in source.description.tensors} - set(feed.array_names.values())):
        job.note(f"the model does not use {quoted(unused)}")
    if texts := [tensor.name for tensor in runtime.outputs if tensor.dtype == "object"]:
        raise InputError(f"the model's outputs {quoted(texts)} are text, which cannot be recorded")
    return feed


def _pooler_for(runtime: Runtime, source: Source, spec: RecordSpec, job: Job) -> Pooler | None:
    own = source.description.pooling
    chosen = Pooling(method=spec.pooling, normalized=bool(own and own.normalized)) if spec.pooling else own
    pooler = Pooler.of(runtime, chosen)
    if spec.pooling and not pooler:
        job.note("the model gives no vector for each token, so pooling does not apply to it")
    return pooler


def _may_be_served_in_batches(runtime: Runtime, unbatched: Batching, source: Source) -> bool:
    """Tell whether its answers depend on a batch that can be made at all. Images of several sizes form none."""
    takes_batches = all(tensor.shape and tensor.shape[0] < 0 for tensor in runtime.inputs)
    have_one_shape = all(-1 not in (tensor.shape or ()) for tensor in source.description.tensors)
    can_be_batched = takes_batches and all(unbatched.has_batch_axis.values()) and not runtime.outputs_without_batch_axis
    return (
        runtime.takes_ranges_from_the_batch
        and can_be_batched
        and (have_one_shape or lengths_vary(source.description.tensors))
    )


def _rows_of_shard(source: Source, spec: RecordSpec) -> range | None:
    if spec.shard_count == 1:
        return None
    rows = source.shard(spec.shard_index, spec.shard_count)
    if size := spec.batch_size:
        batches = even_share(math.ceil(source.total() / size), spec.shard_index, spec.shard_count)
        rows = range(batches.start * size, min(source.total(), batches.stop * size))
    if not rows:
        raise InputError(
            f"shard_count is {spec.shard_count}, but the dataset has only {source.total()} samples"
            + (f", in batches of {size}" if size else "")
        )
    return rows


def _probe(source: Source, rows: Rows) -> Arrays:
    """Return the first samples that have the very first one's shape."""
    head = source.head(_PROBE_SAMPLES, rows)
    return join_blocks([block for block in head if block.layout == head[0].layout]).arrays


def _trace_first_samples(
    runtime: Runtime, unbatched: Batching, feed: Feed, source: Source, rows: Rows, spec: RecordSpec, job: Job
) -> list[Layer]:
    if spec.shard_index > 0 or spec.layer_samples == 0:
        return []
    head = source.head(spec.layer_samples or default_layer_samples(source.description), rows)
    samples = [feed.convert(sample.arrays) for sample in single_samples(head)]
    try:
        return trace_layers(runtime, unbatched, samples, job.output)
    except ModelError as error:
        job.note(f"the layers cannot be traced: {error}")
        return []


def _resume(runtime: Runtime, sample_count: int | None, starts_over: bool, job: Job) -> tuple[PartWriter, int]:
    """Return a writer into the checkpoints, and the number of samples that an earlier attempt left there."""
    job.checkpoints.mkdir(exist_ok=True)
    writer = PartWriter(job.checkpoints, sample_count)
    resumed = 0 if starts_over else writer.resume([tensor.name for tensor in runtime.outputs])
    if resumed:
        job.note(f"resuming after {resumed:,} samples that an earlier attempt finished")
    return writer, resumed


def _usable_earlier_result(
    job: Job, runtime: Runtime, batching: Batching, threads: int, probe: Arrays
) -> LocalInput | None:
    """Return an earlier result only if running its samples again would give the very bits that it holds."""
    if not (job.earlier_result and job.earlier_result.manifest):
        return None
    earlier = job.earlier_result.manifest.summary
    rounds_alike = earlier["threads"] == threads and (
        runtime.exact_batches or earlier["batch_size"] == batching.samples
    )
    return job.earlier_result if rounds_alike and is_the_same_in_any_place(runtime, batching, probe) else None


def _without_first(count: int, blocks: Iterable[MatchedBlock]) -> Iterator[MatchedBlock]:
    for samples, earlier_rows in blocks:
        if count < len(samples):
            yield MatchedBlock(samples[count:], earlier_rows[count:])
        count = max(0, count - len(samples))


def _in_model_order(
    blocks: Iterable[Block], runtime: Runtime, done: int, sample_count: int | None, job: Job
) -> Iterator[Block]:
    """Yield the blocks with their arrays in the order of the model's outputs, and report the progress."""
    for block in blocks:
        yield replace(block, arrays={tensor.name: block.arrays[tensor.name] for tensor in runtime.outputs})
        done += len(block)
        job.progress(done, sample_count)


def _describe_outputs(runtime: Runtime, writer: PartWriter, source: Source) -> Description:
    """Describe the outputs as the model does, with their scales, but with the shapes that they turned out to have."""
    shapes = {tensor.name: tensor.shape for tensor in writer.tensors}
    tensors = [tensor.model_copy(update={"shape": shapes[tensor.name]}) for tensor in runtime.outputs]
    kept = source.description.model_dump(include={"labelled", "has_ids", "classes", "synthetic"})
    return Description(tensors=tensors, **kept)


def _note_clipping(index: RecordingIndex, job: Job) -> None:
    for name, use in index.inputs.items():
        if use.clipped > _CLIPPED_SHARE_WORTH_A_NOTE * use.values:
            job.note(f'{use.clipped / use.values:.3%} of the values of "{name}" are clipped to the model\'s range')


def _note_lists_taken_for_batches(index: RecordingIndex, job: Job) -> None:
    if names := [tensor.name for tensor in index.description.tensors if tensor.shape is None]:
        job.note(
            f"the number of axes varies between samples in {quoted(names)}, as it does when a list of one row is taken "
            "for a batch; export the model with a batch of 1, or in an .onnx give the list's axis a name of its own"
        )
