"""TensorFlow's SavedModel folder. Every Keras model passes through it on its way to a .tflite."""

from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.artifacts.listing import list_files
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.formats.model_format import FileClues, ModelFile, ModelFormat, Quantizer, Quantizing
from airflow_plugin.core.formats.tflite import TFLITE
from airflow_plugin.core.specs.models import ExportSpec
from airflow_plugin.core.wording.errors import quoted

if TYPE_CHECKING:
    from airflow_plugin.core.runtimes.runtime import Runtime, RuntimeOptions


class SavedModelFormat(ModelFormat):
    name = "saved_model"
    suffix = ""
    title = "SavedModel"
    published_file = "saved_model.pb"
    exports_to = ("saved_model", "tflite")
    quantizes_to = ("tflite",)
    quantization_modes = ("int8", "int16", "dynamic", "float16")

    def recognises(self, clues: FileClues) -> bool:
        return (clues.path / self.published_file).is_file()

    def files(self, path: Path) -> dict[str, Path]:
        """Leave out warm-up requests, and TensorFlow's fingerprint file, which differs on every save."""
        _, names = list_files(path)
        model_files = [
            name for name in names if name == self.published_file or name.startswith(("variables/", "assets/"))
        ]
        return {name: path / name for name in model_files}

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        from airflow_plugin.core.runtimes.tensorflow_session import SavedModelRuntime

        return SavedModelRuntime(path, options)

    def export(self, model: ModelFile, target: ModelFormat, spec: ExportSpec, job: Job) -> ModelFile:
        from airflow_plugin.core.converters.tensorflow import fix_batch_size, saved_model_to_tflite

        signature = spec.signature
        if spec.batch_size:
            fix_batch_size(model.path, spec.batch_size, signature, job.scratch / "fixed")
            model, signature = ModelFile(self, job.scratch / "fixed"), None
        if target is self:
            return model
        return TFLITE.save(saved_model_to_tflite(model.path, signature), job.scratch)

    def is_quantization_aware(self, model: ModelFile) -> bool:
        from airflow_plugin.core.converters.tensorflow import operators_in

        return any(name.startswith(("FakeQuant", "QuantizeAndDequantize")) for name in operators_in(model.path))

    def quantizer(self, model: ModelFile, request: Quantizing) -> Quantizer:
        from airflow_plugin.core.formats.tflite_quantizers import SavedModelQuantizer

        return SavedModelQuantizer(model, request)

    def code_within(self, path: Path) -> str | None:
        from airflow_plugin.core.converters.saved_model_effects import operators_with_effects

        operators = sorted(operators_with_effects(path))
        return f"a model with the operators {quoted(operators)} can reach files" if operators else None

    def tensorflow_serving_reaches(self, signature: str | None = None) -> bool:
        return True


SAVED_MODEL = SavedModelFormat()
