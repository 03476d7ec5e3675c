"""Join the shards of a recording. The result names them, and copies nothing."""

from airflow_plugin.core.data.parts import merge_shapes
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.recording.reading import RECORDING_INDEX, RecordingIndex, read_index
from airflow_plugin.core.specs.recording import JoinSpec
from airflow_plugin.core.wording.errors import InputError


def run(spec: JoinSpec, job: Job) -> Json:
    shards = []
    for name in spec.members():
        item = job.inputs[name]
        item.expect("recording")
        if item.origin.artifact is None or item.members:
            raise InputError(f"{name}: {item.origin.uri} is not a shard that `record` made in this store")
        shards.append(read_index(item.path))
    order = sorted(range(len(shards)), key=lambda place: shards[place].shard_index)
    joined = shards[order[0]].model_copy(deep=True)
    if any(_origin(shard) != _origin(joined) for shard in shards):
        raise InputError("the shards come from different models, datasets or settings")
    if (found := [shards[place].shard_index for place in order]) != list(range(joined.shard_count)):
        raise InputError(f"shards must hold each of the {joined.shard_count} shards once, but holds {found}")
    for shard in (shards[place] for place in order[1:]):
        joined.parts += shard.parts
        joined.description.tensors = merge_shapes(joined.description.tensors, shard.description.tensors)
        for name, use in shard.inputs.items():
            total = joined.inputs[name]
            total.values += use.values
            total.clipped += use.clipped
            total.range.non_finite += use.range.non_finite
            if use.range.min is not None and use.range.max is not None:
                total.range.include(use.range.min, use.range.max)
    joined.members, joined.shard_count = order, 1
    (job.output / RECORDING_INDEX).write_bytes(joined.to_bytes())
    return joined.summary() | {"shards": len(shards)}


def _origin(shard: RecordingIndex) -> object:
    return shard.dataset_digest, shard.model and shard.model.digest, shard.settings, shard.shard_count
