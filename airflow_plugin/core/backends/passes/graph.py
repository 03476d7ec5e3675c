"""What a pass sees of a model, and may change in it. A format implements this once, for all passes."""

import abc
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.passes.hints import QuantizerHints
from airflow_plugin.core.data.blocks import Array, Arrays

Kind = Literal[
    "weighted", "keeps", "relu", "reshape", "shift", "sum", "product", "sigmoid", "hard_sigmoid", "hard_swish", "join",
    "other",
]  # fmt: skip
"""What a step does with a factor on each channel of its input.

`weighted` can take it out with its weights, and put another on its output. `relu`, `reshape` and `sum` pass it on,
and `keeps` stands for all others that do, such as a pooling. So does `shift` once its constant has it too, and
`product` does for one of its two inputs. A `join` is a concatenation.
"""
Shape = tuple[int, ...]
_LEAST_SHARE_OF_A_LIVE_CHANNEL = 1e-5


@dataclass(eq=False)
class Operation:
    kind: Kind
    inputs: list[str]
    """The computed tensors whose values it reads."""
    outputs: list[str]
    native: Any
    name: str = ""
    """The same in a float model and in its quantised twin."""
    constant: int = 1
    """The place of the weights, or of a shift's constant, among the operator's own inputs."""
    bias: int | None = None
    channel_axis: int | None = None
    """Where it expects the channels of an activation, counted from the front or the end. None for anywhere."""
    input_axis: int | None = None
    output_axis: int | None = None
    """The weights' axes for the input's and the output's channels. None where they have no such axis."""
    clips: bool = False
    """An activation is fused into it that neither commutes with a factor nor is a ceiling, such as tanh."""
    ceiling: float | None = None
    """The value at which it caps its output, as a ReLU6 does."""
    order: Sequence[int] | None = None
    reduced: Sequence[int] = ()
    """The order into which it puts the axes, and those over which it takes a mean or a maximum."""

    @property
    def is_depthwise(self) -> bool:
        return self.input_axis == self.output_axis


class EditableGraph(abc.ABC):
    steps: list[Operation]
    """In the order in which they run, as they were before any change."""
    outputs: list[str]
    interface: set[str]
    """The tensors whose values others rely on, such as the model's inputs and outputs."""
    image_channel_axis: int
    shows_only_rounded_values: bool
    """Whether a quantised step's output can be seen only once it is rounded and cut to its range."""

    def __init__(self) -> None:
        self.hints = QuantizerHints()

    @abc.abstractmethod
    def values(self, names: Collection[str], samples: CalibrationSet) -> Iterator[Arrays]:
        """Run the model as it is now, and yield these tensors' real values for each sample."""

    def outputs_in_turn(self, steps: Sequence[Operation], samples: CalibrationSet) -> Iterator[list[Array]]:
        """Yield each step's output for all samples. The caller may change that step before it takes the next."""
        for step in steps:
            yield [tensors[step.outputs[0]] for tensors in self.values(step.outputs[:1], samples)]

    def products(self) -> dict[Operation, Array]:
        """Return the convolutions and matrix products with their weights, but for those that share theirs.

        A change to shared weights would store a copy for each step.
        """
        weights = {step: self.read(step, step.constant) for step in self.steps if step.input_axis is not None}
        keys = {step: hash(values.tobytes()) for step, values in weights.items()}
        counts = Counter(keys.values())
        return {step: values for step, values in weights.items() if counts[keys[step]] == 1}

    @abc.abstractmethod
    def read(self, step: Operation, place: int) -> Array:
        """Return the real values of one of a step's constants."""

    @abc.abstractmethod
    def write(self, step: Operation, place: int, values: Array) -> None:
        """Change a constant for this step alone. A quantised one keeps its scales."""

    @abc.abstractmethod
    def holds_integers(self, step: Operation) -> bool:
        """Tell whether a step's weights are quantised."""

    @abc.abstractmethod
    def multiply_gates_input(self, step: Operation, factors: Array) -> str:
        """Have a sigmoid, or the one within a hard swish, see its image times these factors. Return that product.

        It is a depthwise convolution, which has a scale for each channel, and which every NPU runs.
        """

    @abc.abstractmethod
    def multiply_input(self, steps: Sequence[Operation], factors: Array) -> None:
        """Have these steps, which read the same tensor, see it times these factors along its last axis."""

    @abc.abstractmethod
    def store_as_integers(self, step: Operation, integers: Array, scales: Array) -> None:
        """Replace a step's weights by integers, with a scale for each place along their `output_axis`."""

    @abc.abstractmethod
    def save(self, path: Path) -> None: ...

    def scale(self, step: Operation, place: int, axis: int, factors: Array) -> None:
        values = self.read(step, place)
        self.write(step, place, values * along(factors, axis, values.ndim))


def along(factors: Array, axis: int, rank: int) -> Array:
    """Return the factors in the shape that multiplies this axis of an array of that rank."""
    return factors.reshape(-1, *[1] * (rank - 1 - axis % rank)) if rank else factors


def by_channel(values: Array, axis: int) -> Array:
    """Return the values as [channels, all the rest]."""
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def over_the_median(peaks: Array) -> Array:
    """Return each channel's peak over that of the median live one. In a pruned model, most hold next to nothing."""
    second_widest = np.sort(peaks)[-2:][0]
    live = peaks[peaks > _LEAST_SHARE_OF_A_LIVE_CHANNEL * second_widest]
    return peaks / np.median(live) if len(live) else np.ones_like(peaks)
