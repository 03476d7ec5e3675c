"""Arguments of the stages that make models."""

import typing
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.documents.model import QuantizeSummary
from airflow_plugin.core.documents.recipe import Mode, Recipe
from airflow_plugin.core.specs.base import Input, OptionalInput, Role, Spec
from airflow_plugin.core.specs.limit_types import ignorable_in
from airflow_plugin.core.wording.errors import InputError

_FRAMEWORKS = ("numpy", "tensorflow", "keras", "tf-keras", "ai-edge-litert", "torch", "torchao")
_IMAGE_LIBRARIES = ("pillow", "simplejpeg", "opencv-python-headless")
"""A stage that is given a folder of images decodes them itself."""
_ExportedFormat = Literal["saved_model", "tflite", "pt2", "onnx"]
_RELATIVE_FORMATS = ("native", "auto")
_QuantizedFormat = Literal["tflite", "pt2", "onnx"]
QUANTIZED_FORMATS = typing.get_args(_QuantizedFormat)
Kernels = Literal["xnnpack", "builtin", "reference"]
KERNELS_HELP = "LiteRT's kernel set. INT8 results differ between them."
Provider = Annotated[str | None, Role.AUTHOR]
PROVIDER_HELP = "ONNX Runtime's execution provider for an .onnx, such as CUDA. Default: CPU."
Delegate = Annotated[str | None, Role.AUTHOR]
DELEGATE_HELP = "Path of an external delegate library."
DelegateOptions = Annotated[dict[str, str] | None, Role.AUTHOR]
DELEGATE_OPTIONS_HELP = "The delegate's options, as KEY=VALUE."
WEIGHTS_HELP = "A .safetensors file or state dict for a PyTorch function."
SIGNATURE_HELP = "Signature to use. Default: serving_default, or the only one."
INPUT_MAP_HELP = "Which array feeds which input, as INPUT=ARRAY, where names do not tell."


class ExportSpec(Spec):
    """Export a model in TensorFlow Serving's layout, and prove that it answers as its source does."""

    COMMAND = "export"
    STAGE = "export"
    REVISION = 5
    KIND = "model"
    LIBRARIES = (*_FRAMEWORKS, *_IMAGE_LIBRARIES)
    TOOLS = ("litert-torch",)

    model: Input = Field(description="A .keras, .h5, SavedModel, .tflite, .onnx or .pt2, or a PyTorch module:function.")
    format: Literal[_ExportedFormat, "native", "auto"] = Field(
        description="What to write. native is the model's own format, or for Keras a SavedModel. "
        "auto is the format that `quantize` writes by default."
    )
    batch_size: PositiveInt | None = Field(None, description="Fix the batch size. Default: as the model has it.")
    signature: str | None = Field(None, description=SIGNATURE_HELP)
    dataset: OptionalInput = Field(None, description="Example inputs, for warm-up requests and to trace PyTorch.")
    weights: OptionalInput = Field(None, description=WEIGHTS_HELP)
    command: Annotated[list[str] | None, Role.AUTHOR] = Field(
        None,
        min_length=1,
        description="A program and its arguments that export instead, with {model}, {output} and {batch_size}.",
    )
    ignore: Annotated[list[str] | None, ignorable_in("export")] = Field(
        None, description="different_answers skips the comparison with the source model's answers."
    )

    @model_validator(mode="after")
    def _a_command_needs_a_format(self) -> Self:
        if self.command and self.format in _RELATIVE_FORMATS:
            raise ValueError("command needs format to name the format that it writes")
        return self

    def output_formats(self) -> tuple[str, ...]:
        return typing.get_args(_ExportedFormat) if self.format in _RELATIVE_FORMATS else (self.format,)


class QuantizingSpec(Spec):
    """What to quantise and how, which `quantize` and `repair` are both told."""

    KIND = "model"
    LIBRARIES: ClassVar[tuple[str, ...]] = (*_FRAMEWORKS, *_IMAGE_LIBRARIES)
    TOOLS = ("litert-torch",)

    model: Input = Field(description="A float model, or an already quantised one to take as it is.")
    calibration: OptionalInput = Field(
        None, description="Samples that set the ranges, for int8 and int16. A quantisation-aware model needs none."
    )
    mode: Mode = Field(
        "int8", description="Full INT8; INT8 weights with int16 activations; dynamic range; or float16 weights."
    )
    interface: Literal["float32", "int8", "uint8", "int16"] = Field(
        "float32", description="Type of a .tflite's inputs and outputs."
    )
    keep_float: list[str] | None = Field(None, description="Layers to leave in float, as the report names them.")
    per_channel: bool = Field(True, description="One weight scale per output channel, not per tensor.")
    format: _QuantizedFormat | None = Field(
        None, description="Default: tflite for TensorFlow and onnx for PyTorch, whose pt2 only simulates INT8."
    )
    signature: str | None = Field(None, description=SIGNATURE_HELP)
    input_map: dict[str, str] | None = Field(None, description=INPUT_MAP_HELP)
    weights: OptionalInput = Field(None, description=WEIGHTS_HELP)

    @model_validator(mode="after")
    def _interface_suits_mode(self) -> Self:
        if not getattr(self, "recipe", None) and (misfit := self.why_interface_rules_out(self.mode)):
            raise ValueError(misfit)
        return self

    def why_interface_rules_out(self, mode: str) -> str | None:
        allowed = ("float32", *{"int8": ("int8", "uint8"), "int16": ("int16",)}.get(mode, ()))
        if self.interface in allowed:
            return None
        return f"mode {mode} has no {self.interface} interface; use {' or '.join(allowed)}"

    def plain_recipe(self) -> Recipe:
        """Return the recipe that the arguments themselves state."""
        if self.keep_float and self.mode != "int8":
            raise InputError(f"keep_float is for mode int8, not {self.mode}")
        return Recipe(mode=self.mode, per_channel=self.per_channel, keep_float=tuple(self.keep_float or ()))

    def output_formats(self) -> tuple[str, ...]:
        return QUANTIZED_FORMATS


class QuantizeSpec(QuantizingSpec):
    """Quantise a model after training."""

    COMMAND = "quantize"
    STAGE = "quantize"
    REVISION = 6

    recipe: OptionalInput = Field(
        None, description="A repaired model's URI, or its recipe.json, in place of mode, keep_float and per_channel."
    )
    already_quantized: bool | None = Field(
        None, description="Refuse a float model, or if turned off one that is quantised. Default: take either."
    )

    @model_validator(mode="after")
    def _recipe_stands_alone(self) -> Self:
        if self.recipe and (self.mode != "int8" or self.keep_float or not self.per_channel):
            raise ValueError("recipe sets mode, keep_float and per_channel, so leave those out")
        return self

    def check_result(self, summary: Json) -> None:
        """Hold the result to a mode or an interface that was given. Their defaults take any quantised model."""
        result = QuantizeSummary.model_validate(summary)
        was_taken_as_it_is = result.found_mode is not None
        remedy = "give the float model, or leave {} out to take this one as it is"
        if "mode" in self.model_fields_set and was_taken_as_it_is and result.found_mode != self.mode:
            raise InputError(
                f"mode is {self.mode}, but the model is quantised already, as {result.found_mode}; "
                + remedy.format("mode")
            )
        if "interface" in self.model_fields_set and set(result.interface) - {self.interface}:
            found = f"takes and gives {' and '.join(result.interface)}"
            if was_taken_as_it_is:
                raise InputError(
                    f"interface is {self.interface}, but the model is quantised already, and {found}; "
                    + remedy.format("interface")
                )
            raise InputError(f"interface is {self.interface}, but the quantised model still {found}")


class CompileSpec(Spec):
    """Compile an INT8 model to TOSA, and estimate its cost on an Arm Ethos-U."""

    COMMAND = "compile"
    STAGE = "compile"
    REVISION = 2
    KIND = "compilation"
    LIBRARIES = ("numpy", "ethos-u-vela", "tosa-converter-for-tflite", "torch", *_IMAGE_LIBRARIES)
    TOOLS = ("tosa", "executorch")
    OUTPUT_SUFFIXES = (".tosa", ".json")

    model: Input = Field(description="An INT8 .tflite, a float PyTorch model, or a .tosa file.")
    calibration: OptionalInput = Field(None, description="Samples with which a PyTorch model is quantised.")
    weights: OptionalInput = Field(None, description=WEIGHTS_HELP)
    accelerator: Literal[
        "ethos-u55-32", "ethos-u55-64", "ethos-u55-128", "ethos-u55-256", "ethos-u65-256", "ethos-u65-512",
        "ethos-u85-128", "ethos-u85-256", "ethos-u85-512", "ethos-u85-1024", "ethos-u85-2048",
    ] = Field("ethos-u55-128", description="The NPU to estimate for.")  # fmt: skip
    system_config: str | None = Field(
        None, pattern=r"^\w+$", description="Vela system configuration. Default: Arm's high-end one for the NPU."
    )
    memory_mode: str = Field("Shared_Sram", pattern=r"^\w+$", description="Vela memory mode.")
    vela_config: OptionalInput = Field(None, description="Your own Vela .ini file. Default: Arm's.")
