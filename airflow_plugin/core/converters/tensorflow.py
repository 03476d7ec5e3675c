"""Keras and SavedModel to SavedModel and .tflite."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.lite.python import convert
from tensorflow.lite.python.optimize import calibrator

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.runtimes.model_files import ModelFile, keras_major_version, with_plain_constants
from airflow_plugin.core.runtimes.runtime import choose_signature
from airflow_plugin.core.runtimes.tflite_graph import Graph
from airflow_plugin.core.specs.models import QuantizeSpec
from airflow_plugin.core.wording.errors import InputError, QuantgateError, first_line, quoted


@contextlib.contextmanager
def _explaining(action: str) -> Iterator[None]:
    """TensorFlow raises many types, each with pages of text, for a model that it cannot handle."""
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    except (QuantgateError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, tf.errors.ResourceExhaustedError) or getattr(error, "errno", None):
            raise QuantgateError(f"cannot {action}: {first_line(error)}") from None
        if names := sorted(set(re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", str(error)))):
            raise InputError(f"cannot {action}: LiteRT has no built-in operator for {quoted(names)}") from None
        raise InputError(f"cannot {action}: {first_line(error)}") from None


def to_saved_model(
    model: ModelFile, folder: Path, batch_size: int | None = None, signature: str | None = None
) -> ModelFile:
    """The model as a SavedModel, which is written to `folder` unless it is one already."""
    if model.format in ("keras", "h5"):
        plain = folder.with_name(f"{folder.name}-keras")
        _export_keras(model, plain)
        model = ModelFile("saved_model", plain)
    if batch_size is None:
        return model
    with _explaining(f"fix the batch size at {batch_size}"):
        loaded = tf.saved_model.load(str(model.path))
        function = loaded.signatures[choose_signature(signature, list(loaded.signatures))]
        specs = {
            name: tf.TensorSpec([batch_size, *spec.shape[1:]] if spec.shape.rank else spec.shape, spec.dtype, name)
            for name, spec in function.structured_input_signature[1].items()
        }
        fixed = tf.function(lambda **inputs: function(**inputs), autograph=False).get_concrete_function(**specs)
        tf.saved_model.save(loaded, str(folder), signatures={"serving_default": fixed})
    return ModelFile("saved_model", folder)


def _export_keras(model: ModelFile, folder: Path) -> None:
    with _explaining("load the Keras model"):
        named = folder.with_suffix(f".{model.format}")  # Keras goes by the extension.
        named.symlink_to(model.path)
        if keras_major_version(model) >= 3:
            import keras

            loaded = keras.saving.load_model(named, compile=False, safe_mode=True)
            loaded.export(str(folder), format="tf_saved_model", verbose=False)
        else:
            import tf_keras

            tf.saved_model.save(tf_keras.models.load_model(str(named), compile=False, safe_mode=True), str(folder))


def _converter(model: ModelFile, signature: str | None) -> Any:
    from tensorflow.python.saved_model import loader_impl

    graphs = loader_impl.parse_saved_model(str(model.path)).meta_graphs
    names = sorted({name for graph in graphs for name in graph.signature_def if not name.startswith("__")})
    return tf.lite.TFLiteConverter.from_saved_model(str(model.path), [choose_signature(signature, names)])


def to_tflite(model: ModelFile, signature: str | None) -> bytes:
    with _explaining("convert the model to .tflite"):
        return bytes(_converter(model, signature).convert())


def quantize_saved_model(model: ModelFile, spec: QuantizeSpec, samples: Iterable[Arrays] | None) -> bytes:
    with _explaining("quantise the model"):
        converter = _converter(model, spec.signature)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter._experimental_disable_per_channel = not spec.per_channel
        if spec.mode == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if spec.mode == "int16":
            sets = tf.lite.OpsSet
            converter.target_spec.supported_ops = [
                sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
                sets.TFLITE_BUILTINS,
            ]
        if samples is not None:
            converter.representative_dataset = lambda: iter(samples)
        if spec.keep_float:  # The converter has no setting for it, so take the two steps that its debugger takes.
            converter._experimental_calibrate_only = True
            return _quantize_calibrated(converter.convert(), spec)
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(spec.interface)
        return bytes(converter.convert())


def quantize_tflite(model: ModelFile, spec: QuantizeSpec, samples: Iterable[Arrays], names: list[str]) -> bytes:
    """`names` are the inputs in the order of the model's main graph."""
    with _explaining("quantise the model"):
        content = calibrator.add_intermediate_tensors(with_plain_constants(model.path.read_bytes()))
        calibrated = calibrator.Calibrator(content).calibrate(lambda: ([s[n] for n in names] for s in samples))
        return _quantize_calibrated(calibrated, spec)


def _quantize_calibrated(content: bytes, spec: QuantizeSpec) -> bytes:
    graph = Graph(content)
    kept = []
    for wanted in spec.keep_float or []:
        layers = [
            operator
            for operator in graph.layers()
            if any(name == wanted or name.startswith(f"{wanted}/") for name in graph.layer_names(operator))
        ]
        if not layers:
            names = dict.fromkeys(graph.layer_names(operator)[0] for operator in graph.layers())
            raise InputError(f'keep_float names "{wanted}", but the layers are {quoted(names, 60)}')
        kept += [graph.tensor_name(operator.outputs[0]) for operator in layers]
    interface = tf.as_dtype(spec.interface)
    return bytes(
        convert.mlir_quantize(
            content,
            disable_per_channel=not spec.per_channel,
            input_data_type=interface,
            output_data_type=interface,
            denylisted_nodes=kept,
        )
    )
