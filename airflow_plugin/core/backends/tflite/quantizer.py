"""Quantising a float .tflite by any number of recipes from one calibration. It imports TensorFlow."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import cast

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import convert
from tensorflow.lite.python.optimize import calibrator

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.format import ModelFile, Quantizer, Quantizing
from airflow_plugin.core.backends.passes.hints import QuantizerHints
from airflow_plugin.core.backends.runtime import (
    Runtime,
    RuntimeOptions,
)
from airflow_plugin.core.backends.tflite.converter_errors import explaining
from airflow_plugin.core.backends.tflite.edits import carry_over_metadata, with_plain_constants, with_tensors_renamed
from airflow_plugin.core.backends.tflite.graph import TfliteGraph
from airflow_plugin.core.backends.tflite.int16_layers import with_int16_layers
from airflow_plugin.core.backends.tflite.runtime import LiteRtRuntime
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.model import Recipe

_AS_GOOD_AS_MINUS_INFINITY = -1e30
"""TensorFlow's converter writes the lowest float32 in its place."""


class CalibratedTflite:
    def __init__(self, calibrated: bytes, samples: CalibrationSet, path: Path) -> None:
        """`path` is where it may keep a copy to run."""
        self._path, self._samples = path, samples
        self._content = _with_finite_padding(calibrated)
        path.write_bytes(self._content)
        self._graph = TfliteGraph(self._content)
        self._layers = self._graph.layers()
        self._layer_names = list(map(self._graph.layer_names, self._layers))
        for operator, names in zip(self._layers, self._layer_names, strict=True):
            if not all(np.isfinite(ends).all() for ends in _range_of(self._graph, operator.outputs[0])):
                # TensorFlow's quantiser would crash its process.
                raise InputError(
                    f'the layer "{names[0]}" gives infinite values, which no integer range can hold; '
                    "use a large finite number in the model in their place"
                )

    def layers(self) -> dict[str, int]:
        """A name that other layers carry too, as a residual block's is, gets its operator added: "layer1.0:ADD"."""
        shared = {name for names in self._layer_names for name in names[1:]}
        weights: Counter[str] = Counter()
        for operator, (name, *_) in zip(self._layers, self._layer_names, strict=True):
            weights[f"{name}:{operator.kind}" if name in shared else name] += self._graph.weight_count(operator)
        return weights

    def quantize(self, recipe: Recipe, hints: QuantizerHints, interface: str) -> bytes:
        in_float = [self._layers[place] for place in self._places_of(recipe.keep_float, "keep_float")]
        in_float += [layer for layer in self._layers if str(layer.outputs[0]) in hints.joined_in_float]
        in_int16 = self._places_of(recipe.int16_layers, "int16_layers")
        with explaining("quantise the model"):
            content = (
                self._with_ranges_of(recipe, hints) if recipe.changes_ranges or hints.range_limits else self._content
            )
            names = [self._graph.tensor_name(operator.outputs[0]) for operator in in_float]
            quantized = _all_in_int8_but(names, content, recipe, interface)
            if in_int16:
                quantized = with_int16_layers(self._graph, quantized, _all_in_int16(content, recipe), in_int16)
        return bytes(quantized)

    def _places_of(self, wanted: tuple[str, ...], argument: str) -> list[int]:
        """Return the places among the layers of those with these names, and of the layers within them."""
        places = []
        for layer in wanted:
            own = [
                place
                for place, names in enumerate(self._layer_names)
                if any(name == layer or name.startswith(f"{layer}/") for name in names)
                or layer == f"{names[0]}:{self._layers[place].kind}"
            ]
            if not own:
                raise InputError(f'{argument} names "{layer}", but the layers are {quoted(self.layers(), 60)}')
            places += own
        return places

    def _with_ranges_of(self, recipe: Recipe, hints: QuantizerHints) -> bytes:
        content = bytearray(self._content)
        graph = TfliteGraph(content)
        extremes, ways_out = (
            {str(index): pairs for index, pairs in self._extremes.items()},
            set(map(str, graph.ways_out())),
        )
        for name, ends in self._samples.ranges_under(recipe, extremes, ways_out, hints.range_limits).items():
            low, high = _range_of(graph, int(name))
            low[0], high[0] = ends
        return bytes(content)

    @cached_property
    def _extremes(self) -> dict[int, Array]:
        """Each activation's lowest and highest value for each sample. TensorFlow keeps only those over all samples."""
        inputs = self._graph.model.Subgraphs(0).InputsAsNumpy().tolist()
        computed = [index for operator in self._graph.operators for index in operator.outputs]
        extremes = {
            index: np.zeros((self._samples.facts.count, 2))
            for index in [*inputs, *computed]
            if _range_of(self._graph, index)
        }
        main_signature = next((name for name, number in self._graph.signatures().items() if number == 0), None)
        runtime = LiteRtRuntime(self._path, RuntimeOptions(main_signature))
        for row, sample in enumerate(self._samples):
            for index, values in runtime.tensors_after(sample, extremes):
                extremes[index][row] = (values.min(), values.max()) if values.size else 0
        return extremes


def _range_of(graph: TfliteGraph, index: int) -> tuple[Array, ...]:
    """Return views of a tensor's calibrated lowest and highest value, or nothing if it has none."""
    ranges = graph.model.Subgraphs(0).Tensors(index).Quantization()
    return (ranges.MinAsNumpy(), ranges.MaxAsNumpy()) if ranges and ranges.MinLength() == 1 else ()


def _with_finite_padding(calibrated: bytes) -> bytes:
    """A max pooling may be padded with minus infinity. Its input's lowest value does as well, and can be quantised."""
    content = bytearray(calibrated)
    graph = TfliteGraph(content)
    for operator in graph.operators:
        padded = _range_of(graph, operator.outputs[0]) if operator.kind == "PADV2" else ()
        if padded and padded[0][0] < _AS_GOOD_AS_MINUS_INFINITY and (source := _range_of(graph, operator.inputs[0])):
            buffer = graph.model.Buffers(graph.model.Subgraphs(0).Tensors(operator.inputs[2]).Buffer())
            if buffer.DataLength():
                padding = buffer.DataAsNumpy().view(np.float32)  # Several poolings may share it.
                padding[:] = min(source[0][0], padding[0]) if padding[0] > _AS_GOOD_AS_MINUS_INFINITY else source[0][0]
                padded[0][0] = source[0][0]
    return bytes(content)


def _all_in_int8_but(names: list[str], calibrated: bytes, recipe: Recipe, interface: str) -> bytes:
    """TensorFlow passes over many of litert-torch's tensor names in silence, so those get plain ones meanwhile."""
    encoded = [name.encode() for name in names]
    stand_ins = {name: f"kept{number}".encode().ljust(len(name), b"_") for number, name in enumerate(encoded)}
    stand_ins = {name: other for name, other in stand_ins.items() if b";;" in name and len(other) == len(name)}
    quantized = convert.mlir_quantize(
        with_tensors_renamed(calibrated, stand_ins),
        disable_per_channel=not recipe.per_channel,
        input_data_type=tf.as_dtype(interface),
        output_data_type=tf.as_dtype(interface),
        denylisted_nodes=[stand_ins.get(name, name).decode() for name in encoded],
    )
    return with_tensors_renamed(bytes(quantized), {stand_in: name for name, stand_in in stand_ins.items()})


def _all_in_int16(calibrated: bytes, recipe: Recipe) -> bytes:
    """Given no samples, TensorFlow's quantiser keeps the ranges that the tensors carry."""
    return bytes(
        calibrator.Calibrator(calibrated).calibrate_and_quantize(
            list,
            tf.float32,
            tf.float32,
            allow_float=True,
            activations_type=tf.int16,
            bias_type=tf.int64,
            resize_input=False,
            disable_per_channel=not recipe.per_channel,
        )
    )


def calibrate_tflite(tflite: Path, samples: Iterable[Arrays], input_order: list[str]) -> bytes:
    def samples_as_lists() -> Iterator[list[Array]]:
        for sample in samples:
            yield [sample[name] for name in input_order]

    with explaining("quantise the model"):
        refuse_loop(tflite.read_bytes())
        content = calibrator.add_intermediate_tensors(with_plain_constants(tflite.read_bytes()))
        return bytes(calibrator.Calibrator(content).calibrate(samples_as_lists))


def refuse_loop(float_tflite: bytes) -> None:
    """TensorFlow's calibrator crashes its process on a loop."""
    if TfliteGraph(float_tflite).has_loop:
        raise InputError(
            "the model has a loop, such as an LSTM's or a GRU's, and TensorFlow cannot calibrate one. Give a .keras "
            "or .h5 file whose input has a fixed length, which is then unrolled, or quantise its source with "
            f"{option('mode', 'dynamic')}"
        )


class TfliteQuantizer(Quantizer):
    has_int16_layers = True

    def __init__(self, model: ModelFile, request: Quantizing) -> None:
        super().__init__(model, request)
        self._calibrated = cache(self._calibrated_model)

    def _calibrate(self, samples: CalibrationSet) -> bytes:
        return calibrate_tflite(self._model.path, samples, cast(LiteRtRuntime, self._request.runtime).input_order())

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        quantized = self._from_calibrated(recipe, folder)
        carry_over_metadata(self._model.path, quantized.path, self._request.spec.interface, self._request.job.note)
        return quantized

    def _calibrated_model(self) -> CalibratedTflite:
        samples = self._request.samples
        assert samples
        return CalibratedTflite(self._calibrate(samples), samples, self._request.job.scratch / "calibrated.tflite")

    def _from_calibrated(self, recipe: Recipe, folder: Path) -> ModelFile:
        return ModelFile.written(
            self._request.target, self._calibrated().quantize(recipe, self.hints, self._request.spec.interface), folder
        )

    def preview(self, recipe: Recipe, folder: Path, options: RuntimeOptions) -> Runtime:
        build = self._from_calibrated if recipe.mode == "int8" else self.quantize
        return build(recipe, folder).open(options)

    def layers(self) -> dict[str, int]:
        return self._calibrated().layers()
