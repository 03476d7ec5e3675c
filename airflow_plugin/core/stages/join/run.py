"""Join the shards of a recording. The result names them as its members, and copies nothing."""

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.checksums import Checksum
from airflow_plugin.core.data.parts import merge_shapes
from airflow_plugin.core.documents.recording import OutputsSummary, RecordingIndex
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.join.spec import JoinSpec
from airflow_plugin.core.store.inputs import LocalInput


class JoinSummary(OutputsSummary):
    shards: int


def run(spec: JoinSpec, job: Job) -> JoinSummary:
    shards = [_read_shard(job.inputs[name]) for name in spec.members()]
    order = sorted(range(len(shards)), key=lambda place: shards[place].shard_index)
    joined = _merge([shards[place] for place in order])
    joined.members = order
    joined.write_into(job.output)
    return JoinSummary(**dict(OutputsSummary.of(joined)), shards=len(shards))


def _read_shard(item: LocalInput) -> RecordingIndex:
    item.expect("recording")
    if item.origin.artifact is None or item.members:
        raise InputError(f"{item.argument}: {item.origin.uri} is not a shard that `record` made in this store")
    return RecordingIndex.read_from(item.path)


def _merge(shards: list[RecordingIndex]) -> RecordingIndex:
    """Return the index of the whole recording, from its shards' indexes in order."""
    first = shards[0]
    if any(_made_from(shard) != _made_from(first) for shard in shards):
        raise InputError("the shards come from different models, datasets, settings or devices")
    numbers = [shard.shard_index for shard in shards]
    if numbers != list(range(first.shard_count)):
        raise InputError(f"shards must hold each of the {first.shard_count} shards once, but holds {numbers}")
    joined = first.model_copy(deep=True, update={"shard_count": 1})
    for shard in shards[1:]:
        joined.parts += shard.parts
        joined.description.tensors = merge_shapes(joined.description.tensors, shard.description.tensors)
        for name, use in shard.inputs.items():
            joined.inputs[name].merge(use)
    joined.can_overflow = any(shard.can_overflow for shard in shards)
    joined.fed_checksum = _joined_checksum(shards)
    return joined


def _joined_checksum(shards: list[RecordingIndex]) -> str | None:
    total = Checksum()
    for shard in shards:
        if shard.fed_checksum is None:  # The first release recorded it.
            return None
        total.merge(Checksum(shard.fed_checksum))
    return str(total)


def _made_from(shard: RecordingIndex) -> object:
    model_digest = shard.model.digest if shard.model else None
    return shard.dataset_digest, model_digest, shard.settings, shard.target, shard.shard_count
