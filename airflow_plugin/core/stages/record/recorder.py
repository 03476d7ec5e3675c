"""Recording one open model on one dataset, or on one shard of it."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from airflow_plugin.core.backends.feeding import Batching, Feed, one_at_a_time
from airflow_plugin.core.backends.runtime import ModelError, Runtime
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array, Arrays, Block, join_blocks, single_samples
from airflow_plugin.core.data.checksums import Checksum, hash_arrays
from airflow_plugin.core.data.parts import PartsSource, PartWriter
from airflow_plugin.core.data.source import Rows, Source
from airflow_plugin.core.documents.dataset import Description
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.recording import (
    FedPart,
    FedParts,
    InputUse,
    Layer,
    OutputsSummary,
    RecordingIndex,
    RecordSummary,
)
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.record.batch_plan import is_the_same_in_any_place, plan_batches
from airflow_plugin.core.stages.record.engine import infer, plan_cores
from airflow_plugin.core.stages.record.inputs import (
    HASHES_FILE,
    EarlierRecording,
    InputMeter,
    MatchedBlock,
    content_hashes,
)
from airflow_plugin.core.stages.record.reading import default_layer_samples, trace_layers
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.store.inputs import LocalInput
from airflow_plugin.core.store.shards import part_name

DescribeModel = Callable[[], ModelFacts | None]
"""It is called once all samples have run. A served model has no facts."""
_PROBE_SAMPLES = 32
_CLIPPED_SHARE_WORTH_A_NOTE = 1e-5


class InputReader:
    def __init__(self, meter: InputMeter, feed: Feed, earlier_result: EarlierRecording) -> None:
        self._meter, self._earlier_result = meter, earlier_result
        self._fed_names = [feed.array_names[name] for name in sorted(feed.array_names)]
        self.uses = meter.nothing_used()
        self.checksum = Checksum()
        self._hashes: list[Array] = []
        self._parts: list[FedPart] = []

    def read(self, dataset: LocalInput, source: Source, rows: range | None) -> Iterator[MatchedBlock]:
        """Yield the samples. `uses` and `checksum` are whole once the last has passed."""
        if isinstance(source, PartsSource) and dataset.manifest and (numbers := source.whole_parts_of(rows)):
            file_digests = {name: file.digest for name, file in dataset.manifest.files.items()}
            return self._read_parts(source, numbers, file_digests)
        return self._read_blocks(source.read(rows), self.uses, self.checksum)

    def write_into(self, folder: Path) -> None:
        """Keep what a later recording needs to take this one's samples over."""
        np.save(folder / HASHES_FILE, np.concatenate(self._hashes))
        FedParts(parts=self._parts).write_into(folder)

    def _read_parts(self, source: PartsSource, numbers: range, file_digests: dict[str, str]) -> Iterator[MatchedBlock]:
        """A part that an earlier result has read is not opened at all."""
        names = [tensor.name for tensor in source.description.tensors]
        fed_places = [names.index(name) for name in self._fed_names]
        for number in numbers:
            path, size = source.parts[number]
            digest = f"{file_digests[path.name][:32]} {fed_places}"
            first_row = source.first_rows[number] - source.first_rows[numbers.start]
            if known := self._earlier_result.parts.get(digest):
                uses, checksum = known.inputs, Checksum(known.checksum)
                earlier_rows = np.arange(known.first_row, known.first_row + size)
                self._hashes.append(self._earlier_result.hashes[earlier_rows])
                yield MatchedBlock(source.catalog_of_part(number), earlier_rows)
            else:
                uses, checksum = self._meter.nothing_used(), Checksum()
                yield from self._read_blocks(source.read_part(number), uses, checksum)
            self._parts.append(FedPart(digest=digest, first_row=first_row, inputs=uses, checksum=str(checksum)))
            self.checksum.merge(checksum)
            for name, use in uses.items():
                self.uses[name].merge(use)

    def _read_blocks(
        self, blocks: Iterable[Block], uses: dict[str, InputUse], checksum: Checksum
    ) -> Iterator[MatchedBlock]:
        for block in blocks:
            self._meter.add(block, uses)
            hashes = hash_arrays(block)
            checksum.add(hashes)
            self._hashes.append(content_hashes(hashes[name] for name in self._fed_names))
            if block.fingerprints is None:
                block = replace(block, fingerprints=np.sum([each.fingerprints for each in hashes.values()], axis=0))
            yield MatchedBlock(block, self._earlier_result.rows_of(self._hashes[-1]))


def record(runtime: Runtime, describe: DescribeModel, source: Source, spec: RecordSpec, job: Job) -> RecordSummary:
    """Write the outputs and their index into the job's output."""
    feed = _feed_for(runtime, source, spec, job)
    rows = _rows_of_shard(source, spec)
    sample_count = source.count if rows is None else len(rows)
    unbatched = one_at_a_time(runtime, feed.has_batch_axis)
    probe = feed.convert(_probe(source, rows))
    cores = plan_cores(spec.workers, spec.threads, sample_count)
    batches = plan_batches(runtime, unbatched, probe, spec.batch_size, sample_count, cores.workers, job.note)
    layers = _trace_first_samples(runtime, unbatched, feed, source, rows, spec, job)

    writer, resumed = _resume(runtime, sample_count, job)
    earlier_result = EarlierRecording(_usable_earlier_result(job, runtime, batches.batching, cores.threads, probe))
    meter = InputMeter(runtime, feed)
    reader = InputReader(meter, feed, earlier_result)  # It sees the resumed samples too, which are read but not run.
    remaining = _without_first(resumed, reader.read(job.inputs["dataset"], source, rows))
    outputs = earlier_result.fill_in(
        remaining, lambda new: infer(runtime, feed, batches, cores.workers, new, sample_count)
    )
    started = time.monotonic()
    writer.write(_in_model_order(outputs, runtime, resumed, sample_count, job))
    seconds = time.monotonic() - started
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
        settings=spec.model_dump(
            include={"kernels", "delegate", "provider", "signature", "input_map"}, exclude_none=True
        ),
        inputs=reader.uses,
        can_overflow=runtime.can_overflow(),
        layers=layers,
        shard_index=spec.shard_index,
        shard_count=spec.shard_count,
    )
    index.write_into(job.output)
    _note_clipping(index, job)
    _note_lists_taken_for_batches(index, job)
    return RecordSummary(
        **dict(OutputsSummary.of(index)),
        workers=cores.workers,
        threads=cores.threads,
        batch_size=batches.batching.samples,
        reason=f"{cores.reason}; {batches.reason}",
        resumed=resumed,
        reused_samples=earlier_result.reused_count,
        samples_per_second=(sum(index.parts) - resumed - earlier_result.reused_count) / seconds,
    )


def _feed_for(runtime: Runtime, source: Source, spec: RecordSpec, job: Job) -> Feed:
    feed = Feed(runtime.inputs, source.description.tensors, spec.input_map)
    if unused := sorted({tensor.name for tensor in source.description.tensors} - set(feed.array_names.values())):
        job.note(f"the model does not use {quoted(unused)}")
    if texts := [tensor.name for tensor in runtime.outputs if tensor.dtype == "object"]:
        raise InputError(f"the model's outputs {quoted(texts)} are text, which cannot be recorded")
    return feed


def _rows_of_shard(source: Source, spec: RecordSpec) -> range | None:
    if spec.shard_count == 1:
        return None
    rows = source.shard(spec.shard_index, spec.shard_count)
    if not rows:
        raise InputError(f"shard_count is {spec.shard_count}, but the dataset has only {source.total()} samples")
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
    head = source.head(spec.layer_samples or default_layer_samples(source.description.tensors), rows)
    samples = [feed.convert(sample.arrays) for sample in single_samples(head)]
    try:
        return trace_layers(runtime, unbatched, samples, job.output)
    except ModelError as error:
        job.note(f"the layers cannot be traced: {error}")
        return []


def _resume(runtime: Runtime, sample_count: int | None, job: Job) -> tuple[PartWriter, int]:
    """Return a writer into the checkpoints, and the number of samples that an earlier attempt left there."""
    job.checkpoints.mkdir(exist_ok=True)
    writer = PartWriter(job.checkpoints, sample_count)
    resumed = writer.resume([tensor.name for tensor in runtime.outputs])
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
