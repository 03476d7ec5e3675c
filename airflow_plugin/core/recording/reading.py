"""The stored form of a recording."""

from dataclasses import dataclass
from pathlib import Path

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.opening import open_outputs
from airflow_plugin.core.data.parts import Index, StoredSource, part_paths
from airflow_plugin.core.data.source import Description, Source
from airflow_plugin.core.data.survey import ValueRange
from airflow_plugin.core.documents.base import Json, Value
from airflow_plugin.core.runtimes.facts import ModelFacts
from airflow_plugin.core.runtimes.runtime import Layer

RECORDING_INDEX = "recording.json"


class InputUse(Value):
    """What one of the model's inputs was fed."""

    range: ValueRange = ValueRange()
    values: int = 0
    clipped: int = 0


class RecordingIndex(Index):
    FORMAT = "quantgate.recording"

    dataset_digest: str
    dataset: Description
    model: ModelFacts | None
    """None for a server's answers."""
    settings: Json
    inputs: dict[str, InputUse]
    layers: list[Layer] = []  # noqa: RUF012
    shard_index: int = 0
    shard_count: int = 1
    members: list[int] = []  # noqa: RUF012
    """For joined shards: the place of each among the manifest's members, in the order of the samples."""

    def summary(self) -> Json:
        return {
            "count": sum(self.parts),
            "outputs": {
                tensor.name: tensor.model_dump(include={"dtype", "shape", "scale", "zero_point"})
                for tensor in self.description.tensors
            },
            "clipped_inputs": {name: use.clipped / max(1, use.values) for name, use in self.inputs.items()},
            "synthetic": self.description.synthetic,
        }


def read_index(folder: Path) -> RecordingIndex:
    return RecordingIndex.parse((folder / RECORDING_INDEX).read_bytes(), folder / RECORDING_INDEX)


@dataclass(frozen=True)
class Recording:
    source: Source
    index: RecordingIndex | None = None
    """None for outputs that were captured elsewhere."""
    folder: Path | None = None
    """Where the layers' values are."""

    @property
    def model(self) -> ModelFacts | None:
        return self.index.model if self.index else None


def open_recording(item: LocalInput) -> Recording:
    item.expect("recording")
    if item.manifest is None:
        return Recording(open_outputs(item))
    index = read_index(item.path)
    folders = [item.members[place] for place in index.members] or [item.path]
    parts = [part for folder in folders for part in part_paths(folder, read_index(folder))]
    return Recording(StoredSource(index.description, parts), index, folders[0])
