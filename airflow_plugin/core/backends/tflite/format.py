"""The .tflite file, which LiteRT runs on devices. It is what a TensorFlow model ships as."""

from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.format import TUNING_MARK, FileClues, ModelFile, ModelFormat, Quantizer, Quantizing
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.export.spec import ExportSpec

if TYPE_CHECKING:
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions


class TfliteFormat(ModelFormat):
    name = "tflite"
    suffix = ".tflite"
    published_file = "model.tflite"
    has_kernel_choice = True
    exports_to = ("tflite",)
    quantizes_to = ("tflite",)
    has_integer_interfaces = True
    needs_fixed_batch_in_loops = True
    is_read_by_vela = True
    reports_failures_as_internal = True

    def recognises(self, clues: FileClues) -> bool:
        return clues.head[4:8] == b"TFL3"

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        from airflow_plugin.core.backends.tflite.runtime import LiteRtRuntime

        return LiteRtRuntime(path, options)

    def export(self, model: ModelFile, target: ModelFormat, spec: ExportSpec, job: Job) -> ModelFile:
        return model

    def quantizer(self, model: ModelFile, request: Quantizing) -> Quantizer:
        from airflow_plugin.core.backends.tflite.quantizer import FloatTfliteQuantizer

        return FloatTfliteQuantizer(model, request)

    def keep_metadata(self, source: Path, quantized: Path) -> None:
        from airflow_plugin.core.backends.model_cards import copy_appended_metadata

        if source.is_file():
            copy_appended_metadata(source, quantized)

    def write_tuning_mark(self, path: Path, mark: str) -> None:
        from airflow_plugin.core.backends.tflite.edits import add_metadata

        add_metadata(path, TUNING_MARK, mark.encode())

    def read_tuning_mark(self, path: Path) -> str:
        from airflow_plugin.core.backends.tflite.edits import read_metadata

        return (read_metadata(path, TUNING_MARK) or b"").decode("latin-1")

    def save(self, content: bytes, folder: Path) -> ModelFile:
        """Write a converter's result into the folder."""
        path = folder / "model.tflite"
        path.write_bytes(content)
        return ModelFile(self, path)

    def compile_to_tosa(self, model: ModelFile, destination: Path, job: Job) -> None:
        from airflow_plugin.core.stages.compile.run import tflite_to_tosa

        structure = model.open().structure()
        if len(structure.float_operators or []) == structure.operators:
            raise InputError("the model is float, so every operator would fall back to the CPU; quantise it first")
        tflite_to_tosa(model.path, destination, job)

    def tensorflow_serving_reaches(self, signature: str | None = None) -> bool:
        return signature in (None, "serving_default")

    def adapt_for_tensorflow_serving(self, copy: ModelFile) -> None:
        """Store a signature where the server would lose outputs: with none, it cuts their names at the colon."""
        from airflow_plugin.core.backends.runtime import DEFAULT_SIGNATURE
        from airflow_plugin.core.backends.tflite.edits import add_legacy_signature, collide_when_cut, default_signature

        try:
            runtime = copy.open()
        except InputError:  # It needs a delegate, or the choice of a signature, and so is not for that server.
            return
        names = [[str(tensor.tensor_name) for tensor in side] for side in (runtime.inputs, runtime.outputs)]
        if any(map(collide_when_cut, names)) and not runtime.served_signatures():
            signature = default_signature(runtime.inputs, runtime.outputs)
            add_legacy_signature(copy.path, DEFAULT_SIGNATURE, signature.SerializeToString(deterministic=True))

    def tensorflow_serving_flags(self, workers: int) -> dict[str, object]:
        return {"prefer_tflite_model": "true", "num_tflite_pools": workers}


TFLITE = TfliteFormat()
