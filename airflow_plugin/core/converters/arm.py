"""TOSA files, and Vela's estimates for an Ethos-U."""

import csv
import re
import sys
from pathlib import Path

from airflow_plugin.core.documents.base import Document, Value
from airflow_plugin.core.environment.tools import run_program, tool_program
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.model_files import ModelFile, with_plain_constants
from airflow_plugin.core.specs.models import CompileSpec
from airflow_plugin.core.wording.errors import InputError

COMPILATION = "compilation.json"
_SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_High_End", "u85": "Ethos_U85_SYS_DRAM_Mid"}


class Estimates(Value):
    """From Vela's model of the hardware. Operators on the CPU add nothing to them."""

    accelerator: str
    system_config: str
    memory_mode: str
    cycles: int | None
    """None if nothing runs on the NPU."""
    inference_ms: float | None
    sram_kib: float
    flash_kib: float
    npu_operators: int
    cpu_operators: int
    cpu_tensors: list[str]
    """What the operators on the CPU compute."""


class Compilation(Document):
    FORMAT = "quantgate.compilation"

    model_format: str
    model_digest: str
    source_digest: str | None
    tosa_bytes: int
    tosa_compressed_bytes: int
    compression_ratio: float
    estimates: Estimates | None


def _entry_point(name: str) -> list[str]:
    """A console script of this environment, wherever pip put its launcher."""
    code = "import sys, importlib.metadata as m; sys.exit(m.entry_points(group='console_scripts')[{!r}].load()())"
    return [sys.executable, "-P", "-c", code.format(name)]


def tflite_to_tosa(model: ModelFile, path: Path, job: Job) -> None:
    fixed, mlir = job.scratch / "fixed.tflite", job.scratch / "model.mlirbc"
    fixed.write_bytes(_with_fixed_shapes(with_plain_constants(model.path.read_bytes())))
    run_program(
        "convert the model to TOSA",
        [*_entry_point("tosa-converter-for-tflite"), fixed, "--bytecode", "-o", mlir],
        job.scratch,
    )
    translate = tool_program(job.tools, "tosa", "tosa-translate")
    run_program("write the TOSA file", [translate, "--serialize", mlir, "-o", path], job.scratch)


def _with_fixed_shapes(content: bytes) -> bytes:
    """A dynamic batch serialises, but is not valid TOSA. Each tensor's stored shape is that of one sample."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(content)
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        tensor.shapeSignature = None
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def validate_tosa(checker: Path, path: Path, job: Job) -> None:
    descriptor = job.scratch / "check.json"
    descriptor.write_text('{"tosa_file": "", "ifm_name": [], "ifm_file": [], "ofm_name": [], "ofm_file": []}')
    (job.scratch / "check.tosa").symlink_to(path)
    command = [checker, "--test_desc", descriptor, "--tosa_file", "check.tosa", "--validate_only", 1]
    run_program("validate the TOSA file", command, job.scratch)


def estimate(model: ModelFile, spec: CompileSpec, job: Job) -> Estimates | None:
    system = spec.system_config or _SYSTEMS[spec.accelerator.split("-")[1]]
    source, config = job.scratch / f"network.{model.format}", "Arm/vela.ini"
    source.symlink_to(model.path)
    if "vela_config" in job.inputs:
        config = str(job.scratch / "own.ini")
        Path(config).symlink_to(job.inputs["vela_config"].path)
    options = {
        "accelerator-config": spec.accelerator,
        "config": config,
        "system-config": system,
        "memory-mode": spec.memory_mode,
        "output-dir": job.scratch / "vela",
    }
    command = [*_entry_point("vela"), source, "--show-cpu-operations", *(f"--{k}={v}" for k, v in options.items())]
    try:
        log = run_program("estimate the model with Vela", command, job.scratch)
    except InputError as error:
        if model.format != "tosa":
            raise
        job.note(f"there are no estimates, since Vela takes only part of TOSA: {error}")
        return None
    with next((job.scratch / "vela").glob("*_summary_*.csv")).open() as file:
        row = next(csv.DictReader(file))
    counts = {unit: int(count) for unit, count in re.findall(r"^(CPU|NPU) operators = (\d+)", log, re.MULTILINE)}
    if counts["CPU"]:
        job.note(f"{counts['CPU']} operators fall back to the CPU, and the estimated cycles leave them out")
    return Estimates(
        accelerator=spec.accelerator,
        system_config=system,
        memory_mode=spec.memory_mode,
        cycles=round(float(row["cycles_total"])) if counts["NPU"] else None,
        inference_ms=1000 * float(row["inference_time"]) if counts["NPU"] else None,
        sram_kib=float(row["sram_memory_used"]),
        flash_kib=sum(float(row[f"{area}_memory_used"]) for area in ("dram", "on_chip_flash", "off_chip_flash")),
        npu_operators=counts["NPU"],
        cpu_operators=counts["CPU"],
        cpu_tensors=re.findall(r"^\s+CPU: \w+ = ([^;\s]+)", log, re.MULTILINE),
    )
