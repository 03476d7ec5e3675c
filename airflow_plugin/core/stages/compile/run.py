"""Compile an INT8 model to TOSA, and estimate its cost on an Arm Ethos-U."""

import csv
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.facts import deflating, stored_facts
from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.table import find_or_build_model
from airflow_plugin.core.backends.tflite.edits import with_fixed_shapes, with_plain_constants
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.backends.torch.format import PT2
from airflow_plugin.core.backends.tosa import TOSA
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.tools import require_modules, run_program, tool_program
from airflow_plugin.core.documents.compilation import TOSA_FILE, Compilation, CompilationSummary, Estimates
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.compile.spec import CompileSpec

_AREAS_OF_WEIGHTS = ("dram", "on_chip_flash", "off_chip_flash")
_DEFAULT_SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_High_End", "u85": "Ethos_U85_SYS_DRAM_Mid"}


def _console_script(name: str) -> list[str]:
    """Return the command for a console script of this environment, wherever pip put its launcher."""
    code = "import sys, importlib.metadata as m; sys.exit(m.entry_points(group='console_scripts')[{!r}].load()())"
    return [sys.executable, "-P", "-c", code.format(name)]


def tflite_to_tosa(tflite: Path, destination: Path, job: Job) -> None:
    fixed, mlir = job.scratch / "fixed.tflite", job.scratch / "model.mlirbc"
    fixed.write_bytes(with_fixed_shapes(with_plain_constants(tflite.read_bytes())))
    converter = _console_script("tosa-converter-for-tflite")
    run_program("convert the model to TOSA", [*converter, fixed, "--bytecode", "-o", mlir], job.scratch)
    translator = tool_program(job.tools, "tosa", "tosa-translate")
    run_program("write the TOSA file", [translator, "--serialize", mlir, "-o", destination], job.scratch)


def validate_tosa(reference_model: Path, tosa: Path, job: Job) -> None:
    """Have TOSA's reference implementation check the file. It wants a test description even to run nothing."""
    description = job.scratch / "check.json"
    description.write_text('{"tosa_file": "", "ifm_name": [], "ifm_file": [], "ofm_name": [], "ofm_file": []}')
    (job.scratch / "check.tosa").symlink_to(tosa)
    command = [reference_model, "--test_desc", description, "--tosa_file", "check.tosa", "--validate_only", 1]
    run_program("validate the TOSA file", command, job.scratch)


def estimate_with_vela(model: Path, suffix: str, spec: CompileSpec, job: Job) -> Estimates:
    """Run Vela on the model, under a name that ends in `suffix`, by which Vela tells its format."""
    system_config = spec.system_config or _DEFAULT_SYSTEMS[spec.accelerator.split("-")[1]]
    log, figures = _run_vela(model, suffix, system_config, spec, job)
    operators = {unit: int(count) for unit, count in re.findall(r"^(CPU|NPU) operators = (\d+)", log, re.MULTILINE)}
    if operators["CPU"]:
        job.note(f"{operators['CPU']} operators fall back to the CPU, and the estimated cycles leave them out")
    used_kib = {area: float(figures[f"{area}_memory_used"]) for area in ("sram", *_AREAS_OF_WEIGHTS)}
    if "Changing const_mem_area from Sram to OnChipFlash" in log:  # Vela then books weights in SRAM as flash.
        used_kib["sram"] += used_kib.pop("on_chip_flash")
    return Estimates(
        accelerator=spec.accelerator,
        system_config=system_config,
        memory_mode=spec.memory_mode,
        cycles=round(float(figures["cycles_total"])) if operators["NPU"] else None,
        inference_ms=1000 * float(figures["inference_time"]) if operators["NPU"] else None,
        sram_kib=used_kib["sram"],
        flash_kib=sum(used_kib.get(area, 0) for area in _AREAS_OF_WEIGHTS),
        npu_operators=operators["NPU"],
        cpu_operators=operators["CPU"],
        cpu_tensors=re.findall(r"^\s+CPU: \w+ = ([^;\s]+)", log, re.MULTILINE),
    )


def _run_vela(model: Path, suffix: str, system_config: str, spec: CompileSpec, job: Job) -> tuple[str, dict[str, str]]:
    """Return what Vela printed, and the one row of its summary table."""
    network, config = job.scratch / f"network{suffix}", Path("Arm/vela.ini")  # Vela finds that one among its own files.
    network.symlink_to(model)
    if "vela_config" in job.inputs:
        config = job.scratch / "own.ini"
        config.symlink_to(job.inputs["vela_config"].path)
    command = [
        *_console_script("vela"),
        network,
        "--show-cpu-operations",
        f"--accelerator-config={spec.accelerator}",
        f"--config={config}",
        f"--system-config={system_config}",
        f"--memory-mode={spec.memory_mode}",
        f"--output-dir={job.scratch / 'vela'}",
    ]
    log = run_program("estimate the model with Vela", command, job.scratch)
    with next((job.scratch / "vela").glob("*_summary_*.csv")).open() as table:
        return log, next(csv.DictReader(table))


def run(spec: CompileSpec, job: Job) -> CompilationSummary:
    require_modules("ethosu", "tosa_converter_for_tflite")
    reference_model = tool_program(job.tools, "tosa", "tosa_reference_model")
    model = find_or_build_model(spec.model, job, "calibration")
    compiled = ModelFile(TOSA, job.output / TOSA_FILE)
    _compile_to_tosa(model, compiled.path, job)
    validate_tosa(reference_model, compiled.path, job)
    summary = _summarise(model, compiled, _estimate(model, compiled, spec, job), job)
    Compilation(**dict(summary)).write_into(job.output)
    return summary


def _compile_to_tosa(model: ModelFile, destination: Path, job: Job) -> None:
    if model.format is TOSA:
        shutil.copyfile(model.path, destination)
    elif model.format is TFLITE:
        structure = model.open().structure()
        if len(structure.float_operators or []) == structure.operators:
            raise InputError("the model is float, so every operator would fall back to the CPU; quantise it first")
        tflite_to_tosa(model.path, destination, job)
    elif model.format is PT2:
        runtime: Any = model.open()
        from airflow_plugin.core.backends.torch.exporting import convert_with_tool

        convert_with_tool("executorch", runtime, CalibrationSet(job, runtime), None, destination, job)
        job.note("ExecuTorch quantised the model with its own quantiser, so this is not the .pt2 that `quantize` makes")
    else:
        raise InputError(f"model is a {model.format}; quantise it to an INT8 .tflite first")


def _estimate(model: ModelFile, compiled: ModelFile, spec: CompileSpec, job: Job) -> Estimates | None:
    if model.format is TFLITE:
        return estimate_with_vela(model.path, model.format.suffix, spec, job)
    try:
        return estimate_with_vela(compiled.path, compiled.format.suffix, spec, job)
    except InputError as error:
        job.note(f"there are no estimates, since Vela takes only part of TOSA: {error}")
        return None


def _summarise(model: ModelFile, compiled: ModelFile, estimates: Estimates | None, job: Job) -> CompilationSummary:
    size, compressed_size = compiled.path.stat().st_size, deflating(compiled).result()
    facts, digest = stored_facts(job.inputs.get("model")), model.digest()
    return CompilationSummary(
        model_format=model.format.name,
        model_digest=digest,
        source_digest=facts.source_digest if facts else digest,
        tosa_bytes=size,
        tosa_compressed_bytes=compressed_size,
        compression_ratio=size / compressed_size,
        estimates=estimates,
    )
