"""The .onnx file, with any data files beside it. ONNX Runtime runs it, on real integer kernels."""

from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.format import TUNING_MARK, FileClues, ModelFile, ModelFormat, Quantizer, Quantizing
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.onnx_files import data_files_beside, starts_as_onnx

if TYPE_CHECKING:
    from airflow_plugin.core.backends.passes.graph import EditableGraph
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions


class OnnxFormat(ModelFormat):
    name = "onnx"
    suffix = ".onnx"
    description = "an ONNX model"
    published_file = "model.onnx"
    runtime_options = ("provider",)
    rounds_by_machine_with = ("onnxruntime", "onnx", "onnxscript")
    device_runtimes = ("onnxruntime",)
    exports_to = ("onnx",)
    quantizes_to = {"onnx": ("int8", "int16", "dynamic", "weights", "int4")}

    def recognises(self, clues: FileClues) -> bool:
        return starts_as_onnx(clues.head)

    def files(self, path: Path) -> dict[str, Path]:
        return super().files(path) | {name: path.parent / name for name in data_files_beside(path)}

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        from airflow_plugin.core.backends.onnx.runtime import OnnxRuntime

        return OnnxRuntime(path, options)

    def runnable(
        self, model: ModelFile, job: Job, target: ModelFormat | None = None, loop_batch_size: int | None = None
    ) -> ModelFile:
        from airflow_plugin.core.backends.onnx.reading import read_model

        read_model(model.path)  # A fault in its data files is then named where the user keeps them, and not in a copy.
        return model

    def quantizer(self, model: ModelFile, request: Quantizing) -> Quantizer:
        from airflow_plugin.core.backends.onnx.quantizer import OnnxQuantizer

        return OnnxQuantizer(model, request)

    def editable(self, path: Path) -> "EditableGraph":
        from airflow_plugin.core.backends.onnx.editable import EditableOnnx

        return EditableOnnx(path)

    def write_tuning_mark(self, path: Path, mark: str) -> None:
        from airflow_plugin.core.backends.onnx.reading import read_model

        model = read_model(path)
        model.metadata_props.add(key=TUNING_MARK, value=mark)
        path.write_bytes(model.SerializeToString())

    def read_tuning_mark(self, path: Path) -> str:
        from airflow_plugin.core.backends.onnx.reading import read_model

        return "".join(entry.value for entry in read_model(path).metadata_props if entry.key == TUNING_MARK)


ONNX = OnnxFormat()
