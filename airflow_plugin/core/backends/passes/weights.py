"""The mode `weights`: 8-bit weights with a scale for each channel, and activations that stay in float."""

from collections.abc import Mapping

import numpy as np

from airflow_plugin.core.backends.passes.graph import EditableGraph, Operation, along, by_channel
from airflow_plugin.core.data.blocks import Array

_FEWEST_WEIGHTS = 1024
"""Fewer save less than their scales and their conversion take."""
LARGEST_INTEGER = 127


def store_weights_in_8_bits(graph: EditableGraph, per_channel: bool, rounded: Mapping[str, Array]) -> None:
    """`rounded` has the weights of those steps that are not to be rounded to the nearest integer."""
    for step in graph.steps:
        if step.output_axis is None:
            continue
        weights = graph.read(step, step.constant)
        if weights.ndim > 1 and weights.size >= _FEWEST_WEIGHTS and np.isfinite(weights).all():
            scales = scales_for(step, weights)
            scales = scales if per_channel else np.full_like(scales, scales.max())
            integers = np.rint(rounded.get(step.name, weights) / along(scales, step.output_axis, weights.ndim))
            graph.store_as_integers(step, integers.astype(np.int8), scales)


def scales_for(step: Operation, weights: Array) -> Array:
    """Return each output channel's scale, as the quantisers of both formats choose it."""
    peaks = np.abs(by_channel(weights, step.output_axis or 0)).max(axis=1)
    return np.asarray(np.maximum(peaks / LARGEST_INTEGER, np.finfo(np.float32).tiny), np.float32)
