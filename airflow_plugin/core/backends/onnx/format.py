"""The .onnx file, with any data files beside it. ONNX Runtime runs it, on real integer kernels."""

from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.format import TUNING_MARK, FileClues, ModelFile, ModelFormat, Quantizer, Quantizing
from airflow_plugin.core.documents.model import Recipe
from airflow_plugin.core.job import Job
from airflow_plugin.core.options.spec import ONNX_FORMAT
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.store.onnx_files import data_files_beside, starts_as_onnx

if TYPE_CHECKING:
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions


class OnnxFormat(ModelFormat):
    name = ONNX_FORMAT
    suffix = ".onnx"
    description = "an ONNX model"
    published_file = "model.onnx"
    has_providers = True
    rounds_by_threads = True
    triton_backend = "onnxruntime"
    exports_to = (ONNX_FORMAT,)
    quantizes_to = (ONNX_FORMAT,)
    quantization_modes = ("int8", "int16", "dynamic")

    def recognises(self, clues: FileClues) -> bool:
        return starts_as_onnx(clues.head)

    def files(self, path: Path) -> dict[str, Path]:
        return super().files(path) | {name: path.parent / name for name in data_files_beside(path)}

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        from airflow_plugin.core.backends.onnx.runtime import OnnxRuntime

        return OnnxRuntime(path, options)

    def runnable(self, model: ModelFile, job: Job, loop_batch_size: int | None = None) -> ModelFile:
        from airflow_plugin.core.backends.onnx.reading import read_model

        read_model(model.path)  # A fault in its data files is then named where the user keeps them, and not in a copy.
        return model

    def export(self, model: ModelFile, target: ModelFormat, spec: ExportSpec, job: Job) -> ModelFile:
        return model

    def quantizer(self, model: ModelFile, request: Quantizing) -> Quantizer:
        return _OnnxQuantizer(model, request)

    def write_tuning_mark(self, path: Path, mark: str) -> None:
        from airflow_plugin.core.backends.onnx.reading import read_model

        model = read_model(path)
        model.metadata_props.add(key=TUNING_MARK, value=mark)
        path.write_bytes(model.SerializeToString())

    def read_tuning_mark(self, path: Path) -> str:
        from airflow_plugin.core.backends.onnx.reading import read_model

        return "".join(entry.value for entry in read_model(path).metadata_props if entry.key == TUNING_MARK)


class _OnnxQuantizer(Quantizer):
    def __init__(self, model: ModelFile, request: Quantizing) -> None:
        from airflow_plugin.core.backends.onnx.quantizer import QuantizableOnnx

        self._model = model
        self._quantizable = QuantizableOnnx(model.path, request.samples, request.job.scratch / "onnx")

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        self._quantizable.save_quantized(recipe, folder / "quantized.onnx")
        return ModelFile(ONNX, folder / "quantized.onnx")

    def float_model(self) -> ModelFile:
        return self._model

    def layers(self) -> dict[str, int]:
        return self._quantizable.quantizable_layers()


ONNX = OnnxFormat()
