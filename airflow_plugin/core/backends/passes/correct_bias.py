"""Take each quantised layer's mean error out with its bias (arXiv 1906.04721)."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.passes.graph import EditableGraph, Operation, by_channel
from airflow_plugin.core.data.blocks import Array

_SAMPLES = 32


def correct_bias(quantized: EditableGraph, in_float: EditableGraph, samples: CalibrationSet) -> bool:
    """Return whether anything was changed. Each layer is measured once those before it have been corrected."""
    samples = samples.some(_SAMPLES)
    expected = _means(in_float, _with_a_bias(in_float), samples)
    steps = [step for step in _with_a_bias(quantized) if step.name in expected]
    for step in steps:
        assert step.bias is not None
        error = _means(quantized, [step], samples)[step.name] - expected[step.name]
        quantized.write(step, step.bias, quantized.read(step, step.bias) - np.nan_to_num(error, posinf=0, neginf=0))
    return bool(steps)


def _with_a_bias(graph: EditableGraph) -> list[Operation]:
    return [step for step in graph.steps if step.bias is not None and step.input_axis is not None]


def _means(graph: EditableGraph, steps: Sequence[Operation], samples: CalibrationSet) -> dict[str, Array]:
    by_sample = defaultdict(list)
    for tensors in graph.values([step.outputs[0] for step in steps], samples) if steps else ():
        for step in steps:
            by_sample[step.name].append(by_channel(tensors[step.outputs[0]], step.channel_axis or -1).mean(axis=1))
    return {name: np.mean(means, axis=0) for name, means in by_sample.items()}
