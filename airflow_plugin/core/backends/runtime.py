"""The interface of everything that runs a model, in this process or on a server."""

import abc
import contextlib
import queue
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from airflow_plugin.core.base.errors import InputError, QuantgateError, quoted
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.model import ModelCard, Structure
from airflow_plugin.core.documents.recording import Layer
from airflow_plugin.core.documents.target import TargetFacts, Timing
from airflow_plugin.core.documents.tensor import Tensor, fixed_batch
from airflow_plugin.core.options.models import Kernels, RuntimeSpec

DEFAULT_SIGNATURE = "serving_default"


class ModelError(InputError):
    """The model refused its inputs, or failed on them."""


class MissingVariablesError(ModelError):
    """The one failure that shows a broken model whatever it was fed."""


@dataclass(frozen=True)
class RuntimeOptions:
    signature: str | None = None
    threads: int = 1
    kernels: Kernels = "xnnpack"
    delegate: str | None = None
    delegate_options: dict[str, str] = field(default_factory=dict)
    provider: str | None = None
    for_a_few_calls: bool = False
    """Then opening quickly matters more than running quickly."""

    @classmethod
    def of(cls, spec: RuntimeSpec, signature: str | None, threads: int = 1) -> "RuntimeOptions":
        return cls(
            signature,
            threads,
            **spec.model_dump(include=RuntimeSpec.model_fields.keys() - {"target"}, exclude_none=True),
        )


class PackedModel(NamedTuple):
    """All that a worker needs to run a model. `targets/worker.py` says what an engine is."""

    engine: Path
    content: bytes
    settings: Json


@contextlib.contextmanager
def engine_errors() -> Iterator[None]:
    """An engine must run without Quantgate, so it raises Python's own errors."""
    try:
        yield
    except ValueError as error:
        raise ModelError(str(error)) from None
    except RuntimeError as error:
        raise QuantgateError(str(error)) from None


class Runtime(abc.ABC):
    inputs: list[Tensor]
    outputs: list[Tensor]
    card: ModelCard | None = None
    stateful: bool = False
    """Whether a run leaves something behind, so that each sample needs a `reset` before it."""
    exact_batches: bool = False
    """Whether a batch can be expected to give the very bits of single rows."""
    takes_ranges_from_the_batch: bool = False
    """A sample's answer then depends on the others in its batch, and on their padding."""
    outputs_without_batch_axis: frozenset[str] = frozenset()
    """Those that are known to have none, even when their first size happens to be the batch's."""
    target: TargetFacts | None = None
    """Where it runs, if not on this machine's own runtime."""
    requests_in_flight: int = 1
    """How many threads must share it, to keep it busy."""

    @abc.abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Run one batch. Raises ModelError."""

    def run_each(self, calls: Iterable[Arrays]) -> Iterator[Arrays]:
        """Run several batches, each from the state after loading."""
        for inputs in calls:
            if self.stateful:
                self.reset()
            yield self.run(inputs)

    def clock(self) -> float:
        """Return seconds by which to time its calls, without any time that they spend on the way to it."""
        return time.perf_counter()

    def take_timing(self) -> Timing | None:
        """Return what a device has measured of the calls since this was last asked."""
        return None

    def for_a_worker(self, options: RuntimeOptions) -> PackedModel:
        """Pack the model, to run in another process or on another machine with these options."""
        raise NotImplementedError

    def for_thread(self) -> "Runtime":
        """Return a runtime that another thread can use at the same time as this one."""
        return self

    def served_signatures(self) -> dict[str, bytes]:
        """Return the serialised SignatureDefs that TensorFlow Serving would find in the file."""
        return {}

    def for_signature(self, name: str) -> "Runtime":
        """Return a runtime for one of the served signatures."""
        return self

    def reset(self) -> None:  # noqa: B027
        """Go back to the state after loading."""

    def structure(self) -> Structure:
        return Structure()

    def is_quantization_aware(self) -> bool:
        """Tell whether the model learnt its ranges in training, and so needs no calibration."""
        return False

    def can_overflow(self) -> bool:
        """Tell whether this model's integer sums can overflow on this processor, though they would not on another."""
        return False

    def trace(self, inputs: Arrays) -> Iterator[tuple[Layer, Array]]:
        """Yield each layer's output in float, with channels last. A runtime that cannot look inside yields nothing."""
        return iter(())

    @property
    def fixed_batch(self) -> int:
        return fixed_batch(self.inputs)


class ThreadSafeRuntime(Runtime):
    """A runtime of which one instance serves every thread, unless the model keeps state."""

    def __init__(self, path: Path, options: RuntimeOptions) -> None:
        self._path, self._options = path, options

    def for_thread(self) -> Runtime:
        if not self.stateful:
            return self
        other = type(self)(self._path, self._options)
        other.stateful = True
        return other


class RuntimePool:
    """A runtime for each of several threads."""

    def __init__(self, runtime: Runtime, size: int) -> None:
        self._idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()
        self._idle.put(runtime)
        for _ in range(size - 1):
            self._idle.put(runtime.for_thread())

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Runtime]:
        runtime = self._idle.get()
        try:
            yield runtime
        finally:
            self._idle.put(runtime)


def lists_among(outputs: list[Tensor], inputs: list[Tensor]) -> frozenset[str]:
    """For a model that selects rows: return the outputs whose first size is open, though the batch's is not."""
    if not all(tensor.shape and tensor.shape[0] > 0 for tensor in inputs):
        return frozenset()
    return frozenset(tensor.name for tensor in outputs if tensor.shape and tensor.shape[0] < 0)


def callable_signatures(names: Iterable[str]) -> list[str]:
    """Leave out TensorFlow's own entries, such as __saved_model_init_op."""
    return sorted(name for name in names if not name.startswith("__"))


def choose_signature(requested: str | None, available: list[str]) -> str:
    """Return the requested signature, or else the default one, or else the only one."""
    names = quoted(available, len(available))
    if requested:
        if requested not in available:
            raise InputError(f'signature is "{requested}", but the model has {names}')
        return requested
    if DEFAULT_SIGNATURE in available:
        return DEFAULT_SIGNATURE
    if len(available) != 1:
        raise InputError(f"the model has the signatures {names}; set signature to one")
    return available[0]
