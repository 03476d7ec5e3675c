"""The arguments of `export`."""

import typing
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from airflow_plugin.core.base.tools import LLAMA_CPP
from airflow_plugin.core.options.limits import ignorable_in
from airflow_plugin.core.options.models import (
    FRAMEWORKS,
    HUB_LIBRARIES,
    IMAGE_LIBRARIES,
    SignatureName,
    Weights,
)
from airflow_plugin.core.options.spec import Input, OptionalInput, Role, Spec

_ExportedFormat = Literal["saved_model", "tflite", "pt2", "onnx", "gguf"]
_RELATIVE_FORMATS = ("native", "auto")


class ExportSpec(Spec):
    """Export a model in TensorFlow Serving's layout, and prove that it answers as its source does."""

    COMMAND = "export"
    REVISION = 6
    KIND = "model"
    LIBRARIES = (*FRAMEWORKS, *IMAGE_LIBRARIES, *HUB_LIBRARIES)
    TOOLS = ("litert-torch", "timm", LLAMA_CPP)

    model: Input = Field(
        description="A .keras, .h5, SavedModel, .tflite, .onnx, .gguf or .pt2, hf://ORG/NAME or a folder of that "
        "layout, or a PyTorch module:function."
    )
    format: Literal[_ExportedFormat, "native", "auto"] = Field(
        description="What to write. native is the model's own format, or for Keras a SavedModel. "
        "auto is the format that `quantize` writes by default."
    )
    headed_for: Literal[_ExportedFormat] | None = Field(
        None, description="With format native: the format that the export is to be quantised in."
    )
    batch_size: PositiveInt | None = Field(None, description="Fix the batch size. Default: as the model has it.")
    signature: SignatureName = None
    dataset: OptionalInput = Field(None, description="Example inputs, for warm-up requests and to trace PyTorch.")
    weights: Weights = None
    task: Literal["language_model"] | None = Field(None, description="Says that an .onnx is a causal language model.")
    tokenizer: OptionalInput = Field(None, description="For such an .onnx: its tokenizer's folder, or hf://ORG/NAME.")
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
