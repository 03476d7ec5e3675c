"""compilation.json: a model compiled to TOSA, and what it would cost on an Arm Ethos-U NPU."""

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.base import Document, Summary

TOSA_FILE = "model.tosa"
"""The compiled model, which lies beside the document."""


class Estimates(Value):
    """The figures of Vela, Arm's compiler, from its model of the hardware. Operators on the CPU add nothing to them."""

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


class CompilationSummary(Summary):
    model_format: str
    model_digest: str
    source_digest: str | None
    tosa_bytes: int
    tosa_compressed_bytes: int
    compression_ratio: float
    estimates: Estimates | None


class Compilation(Document, CompilationSummary):
    """The file holds what the summary does."""

    FORMAT = "quantgate.compilation"
    FILE_NAME = "compilation.json"
