"""Opening a recording: an artifact of `record` or `join`, or a plain file of outputs that were captured elsewhere."""

from dataclasses import dataclass
from pathlib import Path

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.opening import open_outputs
from airflow_plugin.core.data.parts import PartsSource, list_parts
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.recording import RecordingIndex


@dataclass(frozen=True)
class Recording:
    source: Source
    """The outputs."""
    index: RecordingIndex | None = None
    """None for a plain file."""
    folder: Path | None = None
    """Where the traced layers' values are."""

    @property
    def model(self) -> ModelFacts | None:
        return self.index.model if self.index else None

    @property
    def knows_its_inputs(self) -> bool:
        """Whether the catalog's fingerprints are those of the samples that the model was fed."""
        return self.index is not None and self.index.fed_checksum is not None


def open_recording(item: LocalInput) -> Recording:
    item.expect("recording")
    if item.manifest is None:
        return Recording(open_outputs(item))
    index = RecordingIndex.read_from(item.path)
    folders = [item.members[place] for place in index.members] or [item.path]  # Joined shards keep their own parts.
    parts = []
    for folder in folders:
        parts += list_parts(folder, RecordingIndex.read_from(folder))
    return Recording(PartsSource(index.description, parts), index, folders[0])
