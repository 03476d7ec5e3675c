"""A sample of every layer's output, kept with a recording so that evaluation needs no model."""

from pathlib import Path

import numpy as np

from airflow_plugin.core.data.array_files import open_npz
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.runtimes.batching import Batching
from airflow_plugin.core.runtimes.runtime import Layer, Runtime

LAYER_VALUES = "layers.npz"
_VALUES_PER_SAMPLE = 2048
_STRIDE = 1_000_003
"""A prime, so that the kept positions spread over the whole tensor."""


def default_layer_samples(row_bytes: int) -> int:
    return max(4, min(32, (4 << 20) // max(1, row_bytes)))


def trace_layers(runtime: Runtime, single: Batching, samples: list[Arrays], folder: Path) -> list[Layer]:
    """Store the same positions of each layer for each sample, as [positions, channels]."""
    layers: list[Layer] = []
    kept: list[list[Array]] = []
    for inputs in samples:
        if runtime.stateful:
            runtime.reset()
        traced = list(runtime.trace(single.call_inputs(inputs, 0)))
        if not kept:
            layers, kept = [layer for layer, _ in traced], [[] for _ in traced]
        if [layer.name for layer, _ in traced] == [layer.name for layer in layers]:
            for values, (_, array) in zip(kept, traced, strict=True):
                rows = _thin(array[:1] if array.shape[:1] == (single.rows,) else array)
                if not values or rows.shape[1] == values[0].shape[1]:
                    values.append(rows)
    if layers:
        arrays = {f"layer_{number}": np.concatenate(values) for number, values in enumerate(kept)}
        np.savez(folder / LAYER_VALUES, allow_pickle=False, **arrays)
    return layers


def _thin(array: Array) -> Array:
    rows = array.reshape(-1, array.shape[-1]) if array.ndim and array.size else array.reshape(-1, 1)
    rows = rows[:, :: -(-rows.shape[1] // _VALUES_PER_SAMPLE)]
    count = min(len(rows), max(2, _VALUES_PER_SAMPLE // rows.shape[1]))
    return rows[np.arange(count) * _STRIDE % max(1, len(rows))].astype(np.float32)


def read_layer_values(folder: Path) -> list[Array]:
    return [member.whole() for member in open_npz(folder / LAYER_VALUES).values()]
