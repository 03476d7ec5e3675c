"""Take each quantised layer's mean error out with its bias (arXiv 1906.04721)."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from airflow_plugin.core.backends.calibration import CalibrationSet, Range
from airflow_plugin.core.backends.effects import effect_on_outputs
from airflow_plugin.core.backends.passes.graph import EditableGraph, Operation, by_channel
from airflow_plugin.core.data.blocks import Array, Arrays

_SAMPLES, _JUDGING_SAMPLES = 32, 24
_PLACES_TO_STOP = 4


def correct_bias(quantized: EditableGraph, in_float: EditableGraph, samples: CalibrationSet) -> None:
    """Measure each layer once those before it have been corrected, and go only as deep as helps the outputs.

    Noise before a ReLU raises the mean after it. Taking that out weakens the signal, and in a deep network the loss
    can grow from layer to layer.
    """
    measured, judging = samples.some(_SAMPLES), samples.some(_JUDGING_SAMPLES)
    limits = in_float.hints.range_limits if quantized.shows_only_rounded_values else {}
    expected = _means(in_float, with_a_bias(in_float), measured, limits)
    steps = [step for step in with_a_bias(quantized) if step.name in expected]
    answers = _answers(in_float, judging)

    def error_of_the_outputs() -> float:
        return effect_on_outputs(answers, _answers(quantized, judging), {})

    stops = {len(steps) * place // _PLACES_TO_STOP for place in range(1, _PLACES_TO_STOP + 1)}
    errors, biases = {0: error_of_the_outputs()}, []
    for step, outputs in zip(steps, quantized.outputs_in_turn(steps, measured), strict=True):
        assert step.bias is not None
        error = np.mean([_mean_of_each_channel(step, values) for values in outputs], axis=0) - expected[step.name]
        biases.append((step, step.bias, before := quantized.read(step, step.bias)))
        quantized.write(step, step.bias, before - np.nan_to_num(error, posinf=0, neginf=0))
        if len(biases) in stops:
            errors[len(biases)] = error_of_the_outputs()
    for original in biases[min(reversed(errors), key=errors.__getitem__) :]:  # Class numbers show no error at all.
        quantized.write(*original)


def with_a_bias(graph: EditableGraph) -> list[Operation]:
    return [step for step in graph.steps if step.bias is not None and step.input_axis is not None]


def _means(
    graph: EditableGraph, steps: Sequence[Operation], samples: CalibrationSet, limits: Mapping[str, Range]
) -> dict[str, Array]:
    """What is cut off on purpose, beyond the limits, is no error of the layer's."""
    by_sample = defaultdict(list)
    for tensors in graph.values([step.outputs[0] for step in steps], samples) if steps else ():
        for step in steps:
            values = tensors[step.outputs[0]].clip(*limits.get(step.outputs[0], (-np.inf, np.inf)))
            by_sample[step.name].append(_mean_of_each_channel(step, values))
    return {name: np.mean(means, axis=0) for name, means in by_sample.items()}


def _mean_of_each_channel(step: Operation, values: Array) -> Array:
    return np.asarray(by_channel(values, step.channel_axis or -1).mean(axis=1))


def _answers(graph: EditableGraph, samples: CalibrationSet) -> list[Arrays]:
    """A .tflite's outputs get new names as it is quantised, so they go by their places."""
    return [
        {
            str(place): tensors[name]
            for place, name in enumerate(graph.outputs)
            if np.asarray(tensors.get(name)).dtype.kind == "f"
        }
        for tensors in graph.values(graph.outputs, samples)
    ]
