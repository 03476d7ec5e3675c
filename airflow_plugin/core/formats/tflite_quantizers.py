"""The two ways to a quantised .tflite: from a float one, and from a SavedModel. Importing this imports TensorFlow."""

import abc
import tempfile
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
        return CalibratedTflite(self._keep(self._calibrate(samples)).path, samples)

    def _keep(self, content: bytes) -> ModelFile:
        return TFLITE.save(content, Path(tempfile.mkdtemp(dir=self._request.job.scratch)))

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        return TFLITE.save(self._calibrated.quantize(recipe, self._request.spec.interface), folder)

    def layers(self) -> dict[str, int]:
        return self._calibrated.layers()


class FloatTfliteQuantizer(_TfliteQuantizer):
    def _calibrate(self, samples: CalibrationSet) -> bytes:
        input_order = cast(LiteRtRuntime, self._request.runtime).input_order()
        return tensorflow.calibrate_tflite(self._model.path, samples, input_order)

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        quantized = super().quantize(recipe, folder)
        carry_over_metadata(self._model.path, quantized.path, self._request.spec.interface, self._request.job.note)
        return quantized

    def float_model(self) -> ModelFile:
        return self._model


class SavedModelQuantizer(_TfliteQuantizer):
    def _calibrate(self, samples: CalibrationSet) -> bytes:
        return tensorflow.calibrate_saved_model(self._model.path, self._request.spec.signature, samples)

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        if recipe.is_selective:  # The converter has no setting for it, so take the two steps that its debugger takes.
            return super().quantize(recipe, folder)
        spec, samples = self._request.spec, self._request.samples if recipe.is_calibrated else None
        content = tensorflow.quantize_saved_model(self._model.path, spec.signature, recipe, spec.interface, samples)
        return TFLITE.save(content, folder)

    def float_model(self) -> ModelFile:
        return self._keep(tensorflow.saved_model_to_tflite(self._model.path, self._request.spec.signature))
