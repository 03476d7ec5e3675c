"""Quantise a model after training, or take one that is quantised already."""

from typing import TYPE_CHECKING, cast

from airflow_plugin.core.converters.calibration import CalibrationSet
from airflow_plugin.core.converters.factories import load_model
from airflow_plugin.core.converters.packaging import package
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.facts import Calibration
from airflow_plugin.core.runtimes.model_files import ModelFile
from airflow_plugin.core.runtimes.opening import open_runtime
from airflow_plugin.core.runtimes.runtime import Options, Runtime
from airflow_plugin.core.specs.models import QuantizeSpec
from airflow_plugin.core.wording.errors import InputError

if TYPE_CHECKING:
    from airflow_plugin.core.runtimes.litert import LiteRtRuntime
    from airflow_plugin.core.runtimes.pytorch import TorchRuntime


def run(spec: QuantizeSpec, job: Job) -> Json:
    source = model = load_model(spec.model, job, "calibration")
    if source.format in ("keras", "h5"):
        from airflow_plugin.core.converters.tensorflow import to_saved_model

        model = to_saved_model(source, job.scratch / "saved")
    runtime = open_runtime(model, Options(spec.signature))
    target = spec.format or ("pt2" if model.format == "pt2" else "tflite")
    if runtime.structure().quantized and target == model.format:
        if spec.keep_float:
            raise InputError("the model is quantised already, so keep_float cannot apply; give the float model")
        job.note("the model is quantised already, and is taken as it is")
        facts = package(model, source, spec.signature, job)
    else:
        _check_support(spec, model, target)
        model, calibration = _quantize(spec, job, model, runtime, target)
        settings = spec.model_dump(include={"mode", "interface", "keep_float", "per_channel"}, exclude_none=True)
        facts = package(model, source, spec.signature, job, settings=settings, calibration=calibration)
    return facts.summary() | {
        "mode": facts.settings.get("mode"),
        "calibration_samples": facts.calibration and facts.calibration.count,
        "operators": facts.structure.operators,
        "float_operators": facts.structure.float_operators,
        "simulated_int8": facts.structure.simulated_int8,
    }


def _check_support(spec: QuantizeSpec, model: ModelFile, target: str) -> None:
    if target == "pt2" and model.format != "pt2":
        raise InputError("format is pt2, which only a PyTorch model can become")
    if target == "pt2" and spec.interface != "float32":
        raise InputError(f"interface is {spec.interface}, but a .pt2 takes and gives float")
    if spec.mode != "int8" and model.format != "saved_model":
        raise InputError(f"mode {spec.mode} needs a Keras model or a SavedModel; a {model.format} takes int8 only")
    if spec.mode != "int8" and spec.keep_float:
        raise InputError(f"keep_float is for mode int8, not {spec.mode}")


def _quantize(
    spec: QuantizeSpec, job: Job, model: ModelFile, runtime: Runtime, target: str
) -> tuple[ModelFile, Calibration | None]:
    samples = CalibrationSet(job, runtime, spec.input_map) if spec.mode in ("int8", "int16") else None
    path = job.scratch / f"quantized.{target}"
    if samples and target == "pt2":
        from airflow_plugin.core.converters.pytorch import quantize

        quantize(cast("TorchRuntime", runtime), spec, samples, path)
        return ModelFile("pt2", path), samples.facts
    if samples and model.format == "pt2":
        from airflow_plugin.core.converters.isolated_torch import convert_with_tool

        model = convert_with_tool("tflite", cast("TorchRuntime", runtime), [next(iter(samples))], None, job)
        runtime = open_runtime(model)
    from airflow_plugin.core.converters.tensorflow import quantize_saved_model, quantize_tflite

    if samples and model.format == "tflite":
        path.write_bytes(quantize_tflite(model, spec, samples, cast("LiteRtRuntime", runtime).input_order()))
    else:
        path.write_bytes(quantize_saved_model(model, spec, samples))
    return ModelFile("tflite", path), samples.facts if samples else None
