"""TensorFlow's converters: from a SavedModel to a float or a quantised .tflite, and the calibration of either."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import DEFAULT_SIGNATURE, callable_signatures, choose_signature
from airflow_plugin.core.backends.tensorflow.runtime import operators_in
from airflow_plugin.core.backends.tflite.converter_errors import explaining
from airflow_plugin.core.backends.tflite.quantizer import (
    TfliteQuantizer,
    refuse_loop,
)
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.documents.model import Recipe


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


def _converter(saved_model: Path, signature: str | None) -> Any:
    names: set[str] = set()
    for graph in loader_impl.parse_saved_model(str(saved_model)).meta_graphs:
        names.update(graph.signature_def)
    chosen = choose_signature(signature, callable_signatures(names))
    return tf.lite.TFLiteConverter.from_saved_model(str(saved_model), [chosen])


def saved_model_to_tflite(saved_model: Path, signature: str | None) -> bytes:
    with explaining("convert the model to .tflite"):
        return bytes(_converter(saved_model, signature).convert())


def quantize_saved_model(
    saved_model: Path, signature: str | None, recipe: Recipe, interface: str, samples: Iterable[Arrays] | None
) -> bytes:
    """Quantise in the converter's one step, which treats every layer alike."""
    with explaining("quantise the model"):
        converter = _quantizing_converter(saved_model, signature, samples)
        converter._experimental_disable_per_channel = not recipe.per_channel
        if recipe.mode == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if recipe.mode == "int16":
            operator_sets = tf.lite.OpsSet
            converter.target_spec.supported_ops = [
                operator_sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
                operator_sets.TFLITE_BUILTINS,
            ]
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(interface)
        return bytes(converter.convert())


def calibrate_saved_model(saved_model: Path, signature: str | None, samples: Iterable[Arrays]) -> bytes:
    """Return a float .tflite whose tensors carry the ranges that the samples gave them."""
    with explaining("quantise the model"):
        converter = _quantizing_converter(saved_model, signature, samples)
        converter._experimental_calibrate_only = True
        return bytes(converter.convert())


def _quantizing_converter(saved_model: Path, signature: str | None, samples: Iterable[Arrays] | None) -> Any:
    converter = _converter(saved_model, signature)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if samples is not None:
        if any("While" in name for name in operators_in(saved_model)):
            refuse_loop(_converter(saved_model, signature).convert())
        converter.representative_dataset = lambda: iter(samples)
    return converter


class SavedModelQuantizer(TfliteQuantizer):
    takes_hints = False

    def _calibrate(self, samples: CalibrationSet) -> bytes:
        return calibrate_saved_model(self._model.path, self._request.spec.signature, samples)

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        if recipe.is_selective:  # The converter has no setting for it, so take the two steps that its debugger takes.
            return self._from_calibrated(recipe, folder)
        spec, samples = self._request.spec, self._request.samples if recipe.is_calibrated else None
        content = quantize_saved_model(self._model.path, spec.signature, recipe, spec.interface, samples)
        return ModelFile.written(self._request.target, content, folder)

    def float_model(self) -> ModelFile:
        return self._float_model

    @cached_property
    def _float_model(self) -> ModelFile:
        content = saved_model_to_tflite(self._model.path, self._request.spec.signature)
        (folder := self._request.job.scratch / "in_float").mkdir()
        return ModelFile.written(self._request.target, content, folder)
