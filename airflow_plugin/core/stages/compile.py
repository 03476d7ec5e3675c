"""Compile an INT8 model to TOSA, and estimate its cost on an Arm Ethos-U."""

import shutil
from typing import TYPE_CHECKING, cast

from airflow_plugin.core.converters import arm
from airflow_plugin.core.converters.calibration import CalibrationSet
from airflow_plugin.core.converters.factories import load_model
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.environment.tools import require_extra, tool_program
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.facts import deflated_size, stored_facts
from airflow_plugin.core.runtimes.model_files import ModelFile
from airflow_plugin.core.runtimes.opening import open_runtime
from airflow_plugin.core.specs.models import CompileSpec
from airflow_plugin.core.wording.errors import InputError

if TYPE_CHECKING:
    from airflow_plugin.core.runtimes.pytorch import TorchRuntime


def run(spec: CompileSpec, job: Job) -> Json:
    require_extra("arm", "ethosu", "tosa_converter_for_tflite")
    checker = tool_program(job.tools, "tosa", "tosa_reference_model")
    model = load_model(spec.model, job, "calibration")
    tosa = ModelFile("tosa", job.output / "model.tosa")
    if model.format == "tflite":
        structure = open_runtime(model).structure()
        if len(structure.float_operators or []) == structure.operators:
            raise InputError("the model is float, so every operator would fall back to the CPU; quantise it first")
        arm.tflite_to_tosa(model, tosa.path, job)
    elif model.format == "pt2":
        runtime = cast("TorchRuntime", open_runtime(model))
        from airflow_plugin.core.converters.isolated_torch import convert_with_tool

        shutil.copyfile(convert_with_tool("tosa", runtime, CalibrationSet(job, runtime), None, job).path, tosa.path)
        job.note("ExecuTorch quantised the model with its own quantiser, so this is not the .pt2 that `quantize` makes")
    elif model.format == "tosa":
        shutil.copyfile(model.path, tosa.path)
    else:
        raise InputError(f"model is a {model.format}; quantise it to an INT8 .tflite first")
    arm.validate_tosa(checker, tosa.path, job)
    size, compressed = tosa.path.stat().st_size, deflated_size(tosa)
    facts = stored_facts(job.inputs.get("model"))
    result = arm.Compilation(
        model_format=model.format,
        model_digest=model.digest(),
        source_digest=facts.source_digest if facts else model.digest(),
        tosa_bytes=size,
        tosa_compressed_bytes=compressed,
        compression_ratio=size / compressed,
        estimates=arm.estimate(model if model.format == "tflite" else tosa, spec, job),
    )
    (job.output / arm.COMPILATION).write_bytes(result.to_bytes())
    return result.model_dump(mode="json")
