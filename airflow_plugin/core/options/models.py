"""How a model is run and quantised."""

import re
import typing
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.tools import LLAMA_CPP
from airflow_plugin.core.documents.endpoint import SSH_URL, SshLogin
from airflow_plugin.core.documents.model import GGUF_TYPES, Mode, Recipe
from airflow_plugin.core.documents.target import TFLITE_MICRO
from airflow_plugin.core.options.spec import Input, OptionalInput, Role, Spec

FRAMEWORKS = ("numpy", "tensorflow", "keras", "tf-keras", "ai-edge-litert", "torch", "torchao")
IMAGE_LIBRARIES = ("pillow", "simplejpeg", "opencv-python-headless")
"""A stage that is given a folder of images decodes them itself."""
HUB_LIBRARIES = ("transformers", "sentence-transformers", "timm", "tokenizers")
_QuantizedFormat = Literal["tflite", "pt2", "onnx", "gguf"]
QUANTIZED_FORMATS = typing.get_args(_QuantizedFormat)
Kernels = Literal["xnnpack", "builtin", "reference"]
Weights = Annotated[OptionalInput, Field(description="A .safetensors file or state dict for a PyTorch function.")]
SignatureName = Annotated[str | None, Field(description="Signature to use. Default: serving_default, or the only one.")]
InputMap = Annotated[
    dict[str, str] | None, Field(description="Which array feeds which input, as INPUT=ARRAY, where names do not tell.")
]


class KernelSpec(Spec):
    """Which code runs a model, in a stage or in the embedded server."""

    kernels: Kernels = Field("xnnpack", description="LiteRT's kernel set. INT8 results differ between them.")
    provider: Annotated[str | None, Role.AUTHOR] = Field(
        None, description="ONNX Runtime's execution provider for an .onnx, such as CUDA. Default: CPU."
    )


class TargetSpec(Spec):
    """Where a candidate runs. These name hosts and code, so they are never taken from a stored result."""

    target: Annotated[str | None, Role.AUTHOR] = Field(
        None,
        description=f"Where the quantised model runs: tflite-micro, {SSH_URL}, or in a DAG the id of an SSH "
        "connection. Default: on this machine.",
    )
    delegate: Annotated[str | None, Role.AUTHOR] = Field(
        None, description="Path of an external delegate library, on the machine that runs the model."
    )
    delegate_options: Annotated[dict[str, str] | None, Role.AUTHOR] = Field(
        None, description="The delegate's options, as KEY=VALUE."
    )

    @model_validator(mode="after")
    def _target_is_well_formed(self) -> Self:
        if self.is_on_a_device and not self.connection_id:
            SshLogin.from_url(str(self.target))
        given = [name for name in ("delegate", "provider") if getattr(self, name, None)]
        given += ["kernels"] * (getattr(self, "kernels", "xnnpack") != "xnnpack")
        if self.target == TFLITE_MICRO and given:
            raise ValueError(f"TFLite Micro has kernels of its own, so leave {given[0]} out")
        return self

    @property
    def is_on_a_device(self) -> bool:
        return self.target not in (None, TFLITE_MICRO)

    @property
    def connection_id(self) -> str | None:
        return self.target if self.is_on_a_device and re.fullmatch(r"[\w.-]+", str(self.target)) else None

    def author_arguments(self) -> set[str]:
        return super().author_arguments() - (set() if self.is_on_a_device else {"target"})

    def naming_nothing_beyond_the_key(self) -> set[str]:
        """A device's identity is in the key, with the digest of its delegate."""
        return super().naming_nothing_beyond_the_key() | (
            set(TargetSpec.model_fields) if self.is_on_a_device else set()
        )


class RuntimeSpec(KernelSpec, TargetSpec):
    """How a candidate is run."""


class FeedingSpec(Spec):
    """How production feeds a model and reads its answers."""

    batch_size: PositiveInt | None = Field(
        None,
        description="Samples in each call in production. Default: one at a time, or any size that changes no answer.",
    )
    padding: str | None = Field(
        None,
        pattern=r"^(longest|[1-9]\d{0,5})$",
        description="How production pads a batch of texts: longest, or a number of tokens. Default: longest.",
    )
    pooling: Literal["mean", "cls", "max", "last"] | None = Field(
        None, description="How a vector for each token becomes one for the sample. Default: as a hub model's files say."
    )
    signature: SignatureName = None
    input_map: InputMap = None


class QuantizingSpec(Spec):
    """What to quantise and how, which `quantize` and `repair` are both told."""

    KIND = "model"
    LIBRARIES: ClassVar[tuple[str, ...]] = (*FRAMEWORKS, *IMAGE_LIBRARIES)
    TOOLS = ("litert-torch", LLAMA_CPP)

    model: Input = Field(description="A float model, or an already quantised one to take as it is.")
    calibration: OptionalInput = Field(
        None, description="Samples that set the ranges, for int8 and int16. A quantisation-aware model needs none."
    )
    mode: Mode = Field(
        "int8",
        description="Full INT8; INT8 weights with int16 activations; dynamic range; INT8 weights alone; "
        "float16 weights; int4 weights in an .onnx; or one of llama.cpp's types, such as Q4_K_M. "
        "Unless this is set, a transformer from the Hub gets dynamic, and a language model 8-bit weights.",
    )
    interface: Literal["float32", "int8", "uint8", "int16"] = Field(
        "float32", description="Type of a .tflite's inputs and outputs."
    )
    keep_float: list[str] | None = Field(None, description="Layers to leave in float, as the report names them.")
    per_channel: bool = Field(True, description="One weight scale per output channel, not per tensor.")
    format: _QuantizedFormat | None = Field(
        None,
        description="Default: tflite for TensorFlow, gguf for a language model, "
        "and onnx for PyTorch, whose pt2 only simulates INT8.",
    )
    signature: SignatureName = None
    input_map: InputMap = None
    weights: Weights = None

    @field_validator("mode", mode="before")
    @classmethod
    def _in_either_case(cls, mode: object) -> object:
        return str(mode).upper() if str(mode).upper() in GGUF_TYPES else mode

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
