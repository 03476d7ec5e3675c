"""The two ways to a quantised .tflite: from a float one, and from a SavedModel. Importing this imports TensorFlow."""

import abc
from functools import cached_property
from pathlib import Path
from typing import cast

from airflow_plugin.core.converters import tensorflow
from airflow_plugin.core.converters.calibration import CalibrationSet
from airflow_plugin.core.converters.tflite_edits import carry_over_metadata
from airflow_plugin.core.converters.tflite_quantizing import CalibratedTflite
from airflow_plugin.core.documents.recipe import Recipe
from airflow_plugin.core.formats.model_format import ModelFile, Quantizer, Quantizing
from airflow_plugin.core.formats.tflite import TFLITE
from airflow_plugin.core.runtimes.litert import LiteRtRuntime
from airflow_plugin.core.runtimes.runtime import Runtime, RuntimeOptions


class _TfliteQuantizer(Quantizer):
    has_int16_layers = True

    def __init__(self, model: ModelFile, request: Quantizing) -> None:
        self._model, self._request = model, request

    @abc.abstractmethod
    def _calibrate(self, samples: CalibrationSet) -> bytes: ...

    @cached_property
    def _calibrated(self) -> CalibratedTflite:
        samples = self._request.samples
        assert samples
        return CalibratedTflite(self._calibrate(samples), samples, self._request.job.scratch / "calibrated.tflite")

    def _from_calibrated(self, recipe: Recipe, folder: Path) -> ModelFile:
        return TFLITE.save(self._calibrated.quantize(recipe, self._request.spec.interface), folder)

    def preview(self, recipe: Recipe, folder: Path, options: RuntimeOptions) -> Runtime:
        build = self._from_calibrated if recipe.mode == "int8" else self.quantize
        return build(recipe, folder).open(options)

    def layers(self) -> dict[str, int]:
        return self._calibrated.layers()


class FloatTfliteQuantizer(_TfliteQuantizer):
    def _calibrate(self, samples: CalibrationSet) -> bytes:
        input_order = cast(LiteRtRuntime, self._request.runtime).input_order()
        return tensorflow.calibrate_tflite(self._model.path, samples, input_order)

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        quantized = self._from_calibrated(recipe, folder)
        carry_over_metadata(self._model.path, quantized.path, self._request.spec.interface, self._request.job.note)
        return quantized

    def float_model(self) -> ModelFile:
        return self._model


class SavedModelQuantizer(_TfliteQuantizer):
    def _calibrate(self, samples: CalibrationSet) -> bytes:
        return tensorflow.calibrate_saved_model(self._model.path, self._request.spec.signature, samples)

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        if recipe.is_selective:  # The converter has no setting for it, so take the two steps that its debugger takes.
            return self._from_calibrated(recipe, folder)
        spec, samples = self._request.spec, self._request.samples if recipe.is_calibrated else None
        content = tensorflow.quantize_saved_model(self._model.path, spec.signature, recipe, spec.interface, samples)
        return TFLITE.save(content, folder)

    def float_model(self) -> ModelFile:
        content = tensorflow.saved_model_to_tflite(self._model.path, self._request.spec.signature)
        return TFLITE.save(content, self._request.job.scratch)
