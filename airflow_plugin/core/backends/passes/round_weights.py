"""Round each weight so that it makes up for those rounded before it, as GPTQ does (arXiv 2210.17323)."""

import math
from collections import defaultdict

import numpy as np

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.passes.graph import EditableGraph, Operation, along
from airflow_plugin.core.backends.passes.weights import LARGEST_INTEGER, scales_for
from airflow_plugin.core.data.blocks import Array

_SAMPLES, _PATCHES_OF_A_SAMPLE = 64, 64
_MOST_WEIGHTS_OF_AN_OUTPUT = 5000
"""Memory grows with their square."""
_DAMPING, _MOST_DOUBT = 0.01, 0.3
_BLOCK = 128


def round_weights(graph: EditableGraph, samples: CalibrationSet) -> dict[str, Array]:
    """Return, by the name of their step, real weights that 8 bits hold exactly. The graph is left as it is."""
    weights = {
        step: values
        for step, values in graph.products().items()
        if 1 < _by_group(step, values).shape[-1] <= _MOST_WEIGHTS_OF_AN_OUTPUT and np.isfinite(values).all()
    }
    patches, random = defaultdict(list), np.random.default_rng(0)
    for tensors in graph.values({step.inputs[0] for step in weights}, samples.some(_SAMPLES)) if weights else ():
        for step, values in weights.items():
            patches[step].append(_some_patches(step, values, tensors[step.inputs[0]], random))
    rounded = {}
    for step, values in weights.items():
        seen = np.concatenate(patches.pop(step), axis=1)
        if seen.size and np.isfinite(seen).all():
            scales = along(scales_for(step, values), step.output_axis or 0, values.ndim)
            integers = _rounded(_by_group(step, values / scales), seen)
            shape = np.moveaxis(values, *_axes(step)).shape
            rounded[step.name] = np.moveaxis(integers.reshape(shape), *_axes(step)[::-1]) * scales
    return rounded


def _axes(step: Operation) -> tuple[list[int], list[int]]:
    """Return the axes of the outputs and the inputs, which in a depthwise layer are one, and the first places."""
    axes = list(dict.fromkeys((step.output_axis or 0, step.input_axis or 0)))
    return axes, list(range(len(axes)))


def _by_group(step: Operation, weights: Array) -> Array:
    """Return [groups, outputs, the weights of an output]. Each channel of a depthwise layer is a group."""
    outputs = np.moveaxis(weights, *_axes(step)).reshape(weights.shape[step.output_axis or 0], -1)
    return outputs[:, np.newaxis] if step.is_depthwise else outputs[np.newaxis]


def _some_patches(step: Operation, weights: Array, values: Array, random: np.random.Generator) -> Array:
    """Return [groups, patches, the inputs of an output]. Only their correlations count, so strides can be left out."""
    kernel = weights.shape[2:] if step.channel_axis == 1 else weights.shape[1:-1]
    values = np.moveaxis(values, step.channel_axis or -1, -1)
    if math.prod(kernel) == 1:
        kernel, values = (), values.reshape(-1, weights.shape[step.input_axis or 0])
    sizes = values.shape[:-1]
    chosen = random.choice(math.prod(sizes), min(math.prod(sizes), _PATCHES_OF_A_SAMPLE), replace=False)
    centres = np.array(np.unravel_index(chosen, sizes))[:, :, np.newaxis]
    offsets = np.indices((1, *kernel)).reshape(len(sizes), 1, -1) - np.array([1, *kernel])[:, None, None] // 2
    patches = values[tuple((centres + offsets).clip(0, np.array(sizes)[:, None, None] - 1))].mT
    groups, _, inputs = _by_group(step, weights).shape
    return np.asarray(patches.reshape(-1, groups, inputs).swapaxes(0, 1))


def _rounded(steps: Array, patches: Array) -> Array:
    """Round weights that are given in steps of their scale, and pass each error on to inputs that correlate."""
    moments = (patches.mT @ patches).astype(np.float64)
    powers, count = np.einsum("gii->gi", moments), steps.shape[-1]
    doubt = _MOST_DOUBT * count / (count + patches.shape[1])  # Few patches show correlations by chance.
    powers += doubt * powers + _DAMPING * powers.mean(axis=1, keepdims=True) + np.finfo(np.float32).tiny
    upper = np.linalg.cholesky(moments[:, ::-1, ::-1])[:, ::-1, ::-1]
    shares = (upper / np.einsum("gii->gi", upper)[:, np.newaxis]).mT.astype(np.float32, order="C")
    wanted = np.ascontiguousarray(steps.mT, np.float32)
    errors = np.zeros_like(wanted)
    for start in range(0, count, _BLOCK):
        owed = shares[:, start : start + _BLOCK, :start] @ errors[:, :start]
        for place in range(start, min(count, start + _BLOCK)):
            more = (shares[:, place : place + 1, start:place] @ errors[:, start:place])[:, 0]
            integers = np.rint(wanted[:, place] + owed[:, place - start] + more)
            errors[:, place] = wanted[:, place] - np.clip(integers, -LARGEST_INTEGER, LARGEST_INTEGER)
    return np.asarray(np.rint(wanted - errors).mT)
