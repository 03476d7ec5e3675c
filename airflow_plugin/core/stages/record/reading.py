"""Opening a recording, and the values of the layers that it traced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from airflow_plugin.core.backends.feeding import Batching
from airflow_plugin.core.backends.runtime import Runtime
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.opening import open_outputs
from airflow_plugin.core.data.parts import PartsSource, list_parts, write_npz
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.sources.arrays import open_npz
from airflow_plugin.core.documents.dataset import SPEECH, Description
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.recording import Layer, RecordingIndex
from airflow_plugin.core.store.inputs import LocalInput

IN_BATCHES = "in-batches"
"""A second recording within one, of a model whose answers depend on a batch size that the user did not state."""
_VALUES_FILE = "layers.npz"
_VALUES_PER_SAMPLE = 2048
_TRACED_RECORDINGS = 2
_MIN_TRACED_SAMPLES, _MAX_TRACED_SAMPLES = 4, 32
_TRACED_INPUT_BYTES = 4 << 20
_FLOAT32_BYTES = 4
_STRIDE = 1_000_003
"""A prime, so that the kept positions spread over the whole tensor."""


@dataclass(frozen=True)
class Recording:
    source: Source
    """The outputs."""
    index: RecordingIndex | None = None
    """None for a plain file."""
    folder: Path | None = None
    """Where the traced layers' values are."""
    in_batches: "Recording | None" = None

    @property
    def model(self) -> ModelFacts | None:
        return self.index.model if self.index else None

    @property
    def knows_its_inputs(self) -> bool:
        """Whether the catalog's fingerprints are those of the samples that the model was fed."""
        return self.index is not None and self.index.fed_checksum is not None


def open_recording(item: LocalInput) -> Recording:
    item.expect("recording")
    return recording_in(item.path, item.members) if item.manifest else Recording(open_outputs(item))


def recording_in(folder: Path, members: Sequence[Path] = ()) -> Recording:
    index = RecordingIndex.read_from(folder)
    folders = [members[place] for place in index.members] or [folder]  # Joined shards keep their own parts.

    def outputs_in(name: str) -> PartsSource:
        parts = [list_parts(each / name, RecordingIndex.read_from(each / name)) for each in folders]
        return PartsSource(index.description, list(chain.from_iterable(parts)))

    in_batches = None
    if all((each / IN_BATCHES).is_dir() for each in folders):
        how = RecordingIndex.read_from(folders[0] / IN_BATCHES).batches
        in_batches = Recording(outputs_in(IN_BATCHES), index.model_copy(update={"batches": how}), folders[0])
    return Recording(outputs_in(""), index, folders[0], in_batches)


def default_layer_samples(samples: Description) -> int:
    """Return how many of these samples to trace. The larger they are, the fewer."""
    if samples.task == SPEECH:  # One recording has hundreds of frames, whose layers can take a gigabyte.
        return _TRACED_RECORDINGS
    sample_bytes = sum(_FLOAT32_BYTES * abs(math.prod(tensor.shape or ())) for tensor in samples.tensors)
    samples_that_fit = _TRACED_INPUT_BYTES // max(1, sample_bytes)
    return max(_MIN_TRACED_SAMPLES, min(_MAX_TRACED_SAMPLES, samples_that_fit))


def trace_layers(runtime: Runtime, unbatched: Batching, samples: list[Arrays], folder: Path) -> list[Layer]:
    """Write the same positions of each layer for each sample, as [positions, channels], and return the layers."""
    layers: list[Layer] = []
    values_by_layer: list[list[Array]] = []
    for inputs in samples:
        if runtime.stateful:
            runtime.reset()
        traced = [
            (layer, _thin_out(output[:1] if output.shape[:1] == (unbatched.rows,) else output))
            for layer, output in runtime.trace(unbatched.call_inputs(inputs, 0))
        ]
        if not layers:
            layers, values_by_layer = [layer for layer, _ in traced], [[] for _ in traced]
        if [layer.name for layer, _ in traced] != [layer.name for layer in layers]:
            continue  # This sample took another way through the model.
        for layer_values, (_, rows) in zip(values_by_layer, traced, strict=True):
            if not layer_values or rows.shape[1] == layer_values[0].shape[1]:
                layer_values.append(rows)
    if layers:
        arrays = {
            f"layer_{number}": np.concatenate(layer_values) for number, layer_values in enumerate(values_by_layer)
        }
        write_npz(folder / _VALUES_FILE, arrays)
    return layers


def _thin_out(output: Array) -> Array:
    """Return about `_VALUES_PER_SAMPLE` of the values, at places that depend only on the shape."""
    rows = output.reshape(-1, output.shape[-1]) if output.ndim and output.size else output.reshape(-1, 1)
    rows = rows[:, :: math.ceil(rows.shape[1] / _VALUES_PER_SAMPLE)]
    count = min(len(rows), max(2, _VALUES_PER_SAMPLE // rows.shape[1]))
    return rows[np.arange(count) * _STRIDE % max(1, len(rows))].astype(np.float32)


def read_layer_values(folder: Path) -> list[Array]:
    return [member.whole() for member in open_npz(folder / _VALUES_FILE).values()]
