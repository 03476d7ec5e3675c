"""TensorFlow's converters: from a SavedModel to a float or a quantised .tflite, and from one .tflite to the other."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.lite.python import convert
from tensorflow.lite.python.optimize import calibrator
from tensorflow.python.saved_model import loader_impl

from airflow_plugin.core.converters.tensorflow_errors import explaining
from airflow_plugin.core.converters.tflite_edits import with_plain_constants
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.runtimes.runtime import DEFAULT_SIGNATURE, callable_signatures, choose_signature
from airflow_plugin.core.runtimes.tflite_graph import TfliteGraph
from airflow_plugin.core.specs.models import QuantizeSpec
from airflow_plugin.core.wording.errors import InputError, quoted
from airflow_plugin.core.wording.options import option


def fix_batch_size(saved_model: Path, batch_size: int, signature: str | None, folder: Path) -> None:
    """Write a SavedModel whose only signature, the default one, is the chosen one at this batch size."""
    with explaining(f"fix the batch size at {batch_size}"):
        loaded = tf.saved_model.load(str(saved_model))
        function = loaded.signatures[choose_signature(signature, list(loaded.signatures))]
        specs = {
            name: tf.TensorSpec([batch_size, *spec.shape[1:]] if spec.shape.rank else spec.shape, spec.dtype, name)
            for name, spec in function.structured_input_signature[1].items()
        }
        fixed = tf.function(lambda **inputs: function(**inputs), autograph=False).get_concrete_function(**specs)
        tf.saved_model.save(loaded, str(folder), signatures={DEFAULT_SIGNATURE: fixed})


def operators_in(saved_model: Path) -> set[str]:
    graphs = loader_impl.parse_saved_model(str(saved_model)).meta_graphs
    bodies = [graph.graph_def.node for graph in graphs]
    bodies += [function.node_def for graph in graphs for function in graph.graph_def.library.function]
    return {node.op for body in bodies for node in body}


def _converter(saved_model: Path, signature: str | None) -> Any:
    names: set[str] = set()
    for graph in loader_impl.parse_saved_model(str(saved_model)).meta_graphs:
        names.update(graph.signature_def)
    chosen = choose_signature(signature, callable_signatures(names))
    return tf.lite.TFLiteConverter.from_saved_model(str(saved_model), [chosen])


def saved_model_to_tflite(saved_model: Path, signature: str | None) -> bytes:
    with explaining("convert the model to .tflite"):
        return bytes(_converter(saved_model, signature).convert())


def quantize_saved_model(saved_model: Path, spec: QuantizeSpec, samples: Iterable[Arrays] | None) -> bytes:
    with explaining("quantise the model"):
        if samples is not None and any("While" in name for name in operators_in(saved_model)):
            _refuse_loop(_converter(saved_model, spec.signature).convert())
        converter = _converter(saved_model, spec.signature)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter._experimental_disable_per_channel = not spec.per_channel
        if spec.mode == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if spec.mode == "int16":
            operator_sets = tf.lite.OpsSet
            converter.target_spec.supported_ops = [
                operator_sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
                operator_sets.TFLITE_BUILTINS,
            ]
        if samples is not None:
            converter.representative_dataset = lambda: iter(samples)
        if spec.keep_float:  # The converter has no setting for it, so take the two steps that its debugger takes.
            converter._experimental_calibrate_only = True
            return _quantize_calibrated(converter.convert(), spec)
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(spec.interface)
        return bytes(converter.convert())


def quantize_tflite(tflite: Path, spec: QuantizeSpec, samples: Iterable[Arrays], input_order: list[str]) -> bytes:
    def samples_as_lists() -> Iterator[list[Array]]:
        for sample in samples:
            yield [sample[name] for name in input_order]

    with explaining("quantise the model"):
        _refuse_loop(tflite.read_bytes())
        content = calibrator.add_intermediate_tensors(with_plain_constants(tflite.read_bytes()))
        return _quantize_calibrated(calibrator.Calibrator(content).calibrate(samples_as_lists), spec)


def _refuse_loop(float_tflite: bytes) -> None:
    """TensorFlow's calibrator crashes its process on a loop."""
    if TfliteGraph(float_tflite).has_loop:
        raise InputError(
            "the model has a loop, such as an LSTM's or a GRU's, and TensorFlow cannot calibrate one. Give a .keras "
            "or .h5 file whose input has a fixed length, which is then unrolled, or quantise its source with "
            f"{option('mode', 'dynamic')}"
        )


def _outputs_of_layer(graph: TfliteGraph, layer_name: str) -> list[str]:
    """Return the names of the tensors that a layer computes, with those of the layers within it."""
    outputs = []
    for operator in graph.layers():
        if any(name == layer_name or name.startswith(f"{layer_name}/") for name in graph.layer_names(operator)):
            outputs.append(graph.tensor_name(operator.outputs[0]))
    if not outputs:
        names = dict.fromkeys(graph.layer_names(operator)[0] for operator in graph.layers())
        raise InputError(f'keep_float names "{layer_name}", but the layers are {quoted(names, 60)}')
    return outputs


def _quantize_calibrated(content: bytes, spec: QuantizeSpec) -> bytes:
    """Quantise a float .tflite whose tensors carry the ranges that calibration saw."""
    graph = TfliteGraph(content)
    kept_in_float = []
    for layer in spec.keep_float or []:
        kept_in_float += _outputs_of_layer(graph, layer)
    interface = tf.as_dtype(spec.interface)
    return bytes(
        convert.mlir_quantize(
            content,
            disable_per_channel=not spec.per_channel,
            input_data_type=interface,
            output_data_type=interface,
            denylisted_nodes=kept_in_float,
        )
    )
