"""Requests built ahead of the test, so that sending one costs no more than its bytes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from airflow_plugin.core.data.blocks import Arrays, Block
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.synthetic import SyntheticSource, samples_of
from airflow_plugin.core.documents.tensor import Tensor, pair_tensors, shapes_fit
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.recording.reading import Recording
from airflow_plugin.core.runtimes.feeding import Feed
from airflow_plugin.core.runtimes.runtime import ModelError
from airflow_plugin.core.serving.client import ServedRuntime, with_scales
from airflow_plugin.core.specs.serving import LoadTestSpec
from airflow_plugin.core.wording.errors import InputError, quoted

_MOST_REQUESTS = 256
_MOST_BYTES = 32 << 20


@dataclass(frozen=True)
class Payloads:
    folder: Path
    """NUMBER.request for each request, and NUMBER.npz for its answer if there is a recording."""
    synthetic: bool
    request_bytes: int


def build_payloads(
    spec: LoadTestSpec, job: Job, runtime: ServedRuntime, recording: Recording | None, folder: Path
) -> Payloads:
    model = recording.model if recording else None
    inputs = with_scales(runtime.inputs, model.inputs) if model else runtime.inputs
    if spec.transfer_uint8 and (others := [tensor for tensor in inputs if tensor.dtype != "uint8"]):
        raise InputError(f'transfer_uint8 is set, but the model takes "{others[0].name}" as {others[0].dtype}')
    if "dataset" in job.inputs:
        source = open_dataset(job.inputs["dataset"], job.note, inputs)
    else:
        source = SyntheticSource(samples_of(inputs), 16 * spec.batch_size, spec.seed)
    offered = source.description.tensors
    if spec.transfer_uint8:
        offered = [tensor.model_copy(update={"dtype": "uint8"}) for tensor in offered]
    feed = Feed(inputs, offered, spec.input_map)
    if spec.batch_size > 1 and not all(feed.batched.values()):
        raise InputError(f"batch_size is {spec.batch_size}, but the model has an input with no batch axis")
    batches = max(1, min(_MOST_REQUESTS, _MOST_BYTES // max(1, source.head(1)[0].row_bytes * spec.batch_size)))
    samples = _rows(source.head(batches * spec.batch_size))
    answers = _answers(recording, runtime.outputs, samples, source.description.has_ids) if recording else None
    folder.mkdir()
    size = 0
    for number in range(-(-len(samples) // spec.batch_size)):
        rows = [(number * spec.batch_size + row) % len(samples) for row in range(spec.batch_size)]
        arrays = _stack([samples[row].arrays for row in rows])
        converted = feed.convert(_as_uint8(arrays) if spec.transfer_uint8 else arrays)
        call = {name: array if feed.batched[name] else array[0, ...] for name, array in converted.items()}
        size = (folder / f"{number:04d}.request").write_bytes(runtime.request(call).SerializeToString())
        if answers:
            np.savez(folder / f"{number:04d}.npz", allow_pickle=False, **_stack([answers[row] for row in rows]))
        if number == 0:
            try:
                runtime.run(call)
            except ModelError as error:
                raise InputError(
                    f"a request of batch size {spec.batch_size} is refused before the test: {error}"
                ) from None
    return Payloads(folder, source.description.synthetic, size)


def _rows(blocks: list[Block]) -> list[Block]:
    return [block[row : row + 1] for block in blocks for row in range(len(block))]


def _stack(rows: list[Arrays]) -> Arrays:
    if any(row[name].shape != array.shape for row in rows for name, array in rows[0].items()):
        raise InputError("the samples differ in shape, so they cannot share a request; use batch size 1")
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _as_uint8(arrays: Arrays) -> Arrays:
    pixels = {name: np.clip(np.nan_to_num(array), 0, 255).astype(np.uint8) for name, array in arrays.items()}
    if wrong := [name for name, array in arrays.items() if not np.array_equal(array, pixels[name])]:
        raise InputError(f"transfer_uint8 needs whole values from 0 to 255, and {quoted(wrong)} has others")
    return pixels


def _answers(recording: Recording, outputs: list[Tensor], samples: list[Block], has_ids: bool) -> list[Arrays]:
    recorded = recording.source.description.tensors
    pairs = pair_tensors(
        outputs, recorded, lambda served, kept: shapes_fit(served.shape and served.shape[1:], kept.shape)
    )
    if len(pairs) < len(recorded):
        raise InputError(
            f"recording has the outputs {quoted(t.name for t in recorded)}, but the server gives "
            f"{quoted(t.name for t in outputs)}; it is not of the served model"
        )
    rows = _rows(recording.source.head(len(samples)))
    same_ids = all(ours.ids[0] == theirs.ids[0] for ours, theirs in zip(samples, rows, strict=False))
    if len(rows) < len(samples) or (has_ids and recording.source.description.has_ids and not same_ids):
        raise InputError("recording does not hold the samples of dataset; give the dataset that it was made from")
    return [{name: row.arrays[tensor.name] for name, tensor in pairs.items()} for row in rows]
