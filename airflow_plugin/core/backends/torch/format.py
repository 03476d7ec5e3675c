"""PyTorch's .pt2 file, a program from `torch.export`. A model given as `module:function` becomes one first."""

import posixpath
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from airflow_plugin.core.backends.format import TUNING_MARK, FileClues, ModelFile, ModelFormat, Quantizer, Quantizing
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.tools import require_modules
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.inputs import LocalInput

if TYPE_CHECKING:
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
    from airflow_plugin.core.backends.torch.runtime import TorchRuntime
    from airflow_plugin.core.data.blocks import Arrays


class Pt2Format(ModelFormat):
    name = "pt2"
    suffix = ".pt2"
    description = "a PyTorch model"
    published_file = "model.pt2"
    exports_to = ("pt2", "tflite", "onnx")
    quantizes_to = {**ONNX.quantizes_to, **TFLITE.quantizes_to, "pt2": ("int8",)}  # A .pt2 only simulates INT8.

    def code_within(self, path: Path) -> str | None:
        return "loading a .pt2 runs code"

    def recognises(self, clues: FileClues) -> bool:
        names = set(map(posixpath.basename, clues.zip_members))
        return "archive_format" in names or "serialized_exported_program.json" in names

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        _require_torch()
        from airflow_plugin.core.backends.torch.runtime import TorchRuntime

        return TorchRuntime(path, options)

    def from_function(self, function: str, examples: LocalInput | None, batch_size: int | None, job: Job) -> ModelFile:
        """Export the module that the user's function returns, with the job's `weights`."""
        _require_torch()
        from airflow_plugin.core.backends.torch.exporting import export_function

        path = job.scratch / "function.pt2"
        original = export_function(function, job.inputs.get("weights"), examples, batch_size, path)
        return ModelFile(self, path, original)

    def export(
        self, model: ModelFile, target: ModelFormat, signature: str | None, batch_size: int | None, job: Job
    ) -> ModelFile:
        needs_new_batch_size = batch_size and "model" in job.inputs  # A function was traced at that size already.
        if target is self and not needs_new_batch_size:
            return model
        runtime = cast("TorchRuntime", model.open())
        from airflow_plugin.core.backends.examples import example_inputs
        from airflow_plugin.core.backends.torch.exporting import convert_with_tool, export_again

        example, path = example_inputs(runtime, job), job.scratch / f"exported{target.suffix}"
        if example is None:
            raise InputError("the model's inputs have no fixed size, so a dataset is needed to trace it")
        if target is self:
            export_again(runtime, example, batch_size, path)
        elif target is ONNX:
            return _as_onnx(runtime, example, batch_size, job)
        else:
            convert_with_tool("litert-torch", runtime, [example], batch_size, path, job)
        return ModelFile(target, path)

    def quantizer(self, model: ModelFile, request: Quantizing) -> Quantizer:
        from airflow_plugin.core.backends.torch.exporting import convert_with_tool
        from airflow_plugin.core.backends.torch.quantizer import Pt2Quantizer

        if request.target is self:
            return Pt2Quantizer(model, request)
        # For another format the model is converted in float, and then quantised as any other.
        runtime, job = cast("TorchRuntime", request.runtime), request.job
        if request.target is ONNX:
            in_float = _as_onnx(runtime, _example_for(request), None, job)
            return ONNX.quantizer(in_float, replace(request, runtime=in_float.open()))
        in_float = ModelFile(TFLITE, job.scratch / "float.tflite")
        convert_with_tool("litert-torch", runtime, [_example_for(request)], None, in_float.path, job)
        return TFLITE.quantizer(in_float, replace(request, runtime=in_float.open()))

    def write_tuning_mark(self, path: Path, mark: str) -> None:
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = f"{TUNING_MARK} {mark}".encode()

    def read_tuning_mark(self, path: Path) -> str:
        with zipfile.ZipFile(path) as archive:
            return archive.comment.decode("latin-1").partition(TUNING_MARK)[2]


def _example_for(request: Quantizing) -> "Arrays":
    """A mode that needs no calibration has no samples, and tracing needs only their shapes."""
    from airflow_plugin.core.backends.examples import likely_inputs

    return request.samples.first_sample if request.samples else likely_inputs(request.runtime)


def _as_onnx(runtime: "TorchRuntime", example: "Arrays", batch_size: int | None, job: Job) -> ModelFile:
    require_modules("onnx", "onnxscript")
    from airflow_plugin.core.backends.torch.to_onnx import export_to_onnx

    export_to_onnx(runtime, example, batch_size, job.scratch / "model.onnx")
    return ModelFile(ONNX, job.scratch / "model.onnx")


def _require_torch() -> None:
    require_modules("torch", "torchao")


PT2 = Pt2Format()
