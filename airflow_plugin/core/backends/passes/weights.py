"""The mode `weights`: 8-bit weights with a scale for each channel, and activations that stay in float."""

import numpy as np

from airflow_plugin.core.backends.passes.graph import EditableGraph, along, by_channel

_FEWEST_WEIGHTS = 1024
"""Fewer save less than their scales and their conversion take."""
_LARGEST_INTEGER = 127


def store_weights_in_8_bits(graph: EditableGraph, per_channel: bool) -> None:
    for step in graph.steps:
        if step.output_axis is None:
            continue
        weights = graph.read(step, step.constant)
        if weights.ndim > 1 and weights.size >= _FEWEST_WEIGHTS and np.isfinite(weights).all():
            peaks = np.abs(by_channel(weights, step.output_axis)).max(axis=1)
            peaks = peaks if per_channel else np.full_like(peaks, peaks.max())
            scales = np.maximum(peaks / _LARGEST_INTEGER, np.finfo(np.float32).tiny).astype(np.float32)
            integers = np.rint(weights / along(scales, step.output_axis, weights.ndim)).astype(np.int8)
            graph.store_as_integers(step, integers, scales)
