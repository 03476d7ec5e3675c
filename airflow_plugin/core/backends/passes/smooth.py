"""Move the outliers of a transformer's activations into its weights, as SmoothQuant does (arXiv 2211.10438)."""

from collections import defaultdict

import numpy as np

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.passes.graph import EditableGraph, Operation, by_channel, over_the_median
from airflow_plugin.core.data.blocks import Array

_SAMPLES = 64
_WORTH_SMOOTHING = 3
"""A tensor is left alone unless its widest channel has this many times the range of its median one."""
_LEAST_SHARE_OF_THE_MEDIAN = 0.1


def smooth(graph: EditableGraph, samples: CalibrationSet) -> bool:
    """Return whether anything was changed."""
    products: defaultdict[str, list[Operation]] = defaultdict(list)
    for step, matrix in graph.products().items():
        if matrix.ndim == 2:
            products[step.inputs[0]].append(step)
    peaks: dict[str, Array] = {}
    for tensors in graph.values(products, samples.some(_SAMPLES)) if products else ():
        for name, values in tensors.items():
            peaks[name] = np.maximum(np.abs(by_channel(values, -1)).max(axis=1), peaks.get(name, 0))
    has_changed = False
    for name, steps in products.items():
        weights = [by_channel(graph.read(step, step.constant), step.input_axis or 0) for step in steps]
        activations, weight_peaks = _widths(peaks[name]), _widths(np.abs(np.hstack(weights)).max(axis=1))
        if activations.shape != weight_peaks.shape or not _WORTH_SMOOTHING <= activations.max() < np.inf:
            continue
        has_changed, factors = True, np.sqrt(weight_peaks / activations)  # Each side takes half of the spread.
        graph.multiply_input(steps, factors)
        for step in steps:
            graph.scale(step, step.constant, step.input_axis or 0, 1 / factors)
    return has_changed


def _widths(peaks: Array) -> Array:
    return np.maximum(over_the_median(peaks), _LEAST_SHARE_OF_THE_MEDIAN)
