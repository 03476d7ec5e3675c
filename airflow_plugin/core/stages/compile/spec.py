"""The arguments of `compile`."""

from typing import Literal

from pydantic import Field

from airflow_plugin.core.options.models import (
    IMAGE_LIBRARIES,
    Weights,
)
from airflow_plugin.core.options.spec import Input, OptionalInput, Spec


class CompileSpec(Spec):
    """Compile an INT8 model to TOSA, and estimate its cost on an Arm Ethos-U."""

    COMMAND = "compile"
    REVISION = 2
    KIND = "compilation"
    LIBRARIES = ("numpy", "ethos-u-vela", "tosa-converter-for-tflite", "torch", *IMAGE_LIBRARIES)
    TOOLS = ("tosa", "executorch")
    OUTPUT_SUFFIXES = (".tosa", ".json")

    model: Input = Field(description="An INT8 .tflite, a float PyTorch model, or a .tosa file.")
    calibration: OptionalInput = Field(None, description="Samples with which a PyTorch model is quantised.")
    weights: Weights = None
    accelerator: Literal[
        "ethos-u55-32", "ethos-u55-64", "ethos-u55-128", "ethos-u55-256", "ethos-u65-256", "ethos-u65-512",
        "ethos-u85-128", "ethos-u85-256", "ethos-u85-512", "ethos-u85-1024", "ethos-u85-2048",
    ] = Field("ethos-u55-128", description="The NPU to estimate for.")  # fmt: skip
    system_config: str | None = Field(
        None, pattern=r"^\w+$", description="Vela system configuration. Default: Arm's high-end one for the NPU."
    )
    memory_mode: str = Field("Shared_Sram", pattern=r"^\w+$", description="Vela memory mode.")
    vela_config: OptionalInput = Field(None, description="Your own Vela .ini file. Default: Arm's.")
