"""The interface of everything that runs a model."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.documents.tensor import Tensor, fixed_batch
from airflow_plugin.core.specs.models import Kernels
from airflow_plugin.core.wording.errors import InputError


class ModelError(InputError):
    """The model refused its inputs, or failed on them."""


@dataclass(frozen=True)
class Options:
    signature: str | None = None
    threads: int = 1
    kernels: Kernels = "xnnpack"
    delegate: str | None = None
    delegate_options: dict[str, str] = field(default_factory=dict)


class Layer(Value):
    name: str
    operator: str
    shape: tuple[int, ...]
    """Of one sample, with channels last."""
    has_weights: bool = False
    limits: tuple[float, float] | None = None
    """The lowest and highest value that a quantised output can hold."""


class Structure(Value):
    """What a model's graph says of its quantisation."""

    quantized: bool = False
    simulated_int8: bool = False
    """The integers are simulated in float, so the model's speed here says nothing about a device's."""
    operators: int | None = None
    float_operators: list[str] | None = None
    input_limits: dict[str, tuple[float, float]] = {}  # noqa: RUF012
    output_limits: dict[str, tuple[float, float]] = {}  # noqa: RUF012


class Runtime(abc.ABC):
    inputs: list[Tensor]
    outputs: list[Tensor]
    stateful: bool = False
    """Whether a run leaves something behind, so that each sample needs a `reset` before it."""
    exact_batches: bool = False
    """Whether a batch can be expected to give the very bits of single rows."""

    @abc.abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Raises ModelError."""

    def for_thread(self) -> "Runtime":
        """A runtime that another thread can use at the same time as this one."""
        return self

    def served_signatures(self) -> dict[str, bytes]:
        """The serialised SignatureDefs that TensorFlow Serving would find in the file."""
        return {}

    def for_signature(self, name: str) -> "Runtime":
        """A runtime for one of those signatures."""
        return self

    def reset(self) -> None:  # noqa: B027
        """Go back to the state after loading."""

    def structure(self) -> Structure:
        return Structure()

    def trace(self, inputs: Arrays) -> Iterator[tuple[Layer, Array]]:
        """Each layer's output in float, with channels last. Nothing if the runtime cannot look inside."""
        return iter(())

    @property
    def fixed_batch(self) -> int:
        return fixed_batch(self.inputs)


class SharedRuntime(Runtime):
    """One instance serves every thread, unless the model keeps state."""

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options

    def for_thread(self) -> Runtime:
        if not self.stateful:
            return self
        other = type(self)(self._path, self._options)
        other.stateful = True
        return other


def choose_signature(wanted: str | None, available: list[str]) -> str:
    names = ", ".join(f'"{name}"' for name in available) or "none"
    if wanted and wanted not in available:
        raise InputError(f'signature is "{wanted}", but the model has {names}')
    if not wanted and "serving_default" not in available and len(available) != 1:
        raise InputError(f"the model has the signatures {names}; set signature to one")
    return wanted or ("serving_default" if "serving_default" in available else available[0])
