"""What a .tflite says of its operators, layers and quantisation, read from its flatbuffer without running it."""

import functools
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from airflow_plugin.core.documents.model import Structure

_OPERATORS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {number: name.lower() for name, number in vars(schema.TensorType).items() if name.isupper()}
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_WEIGHTED = ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
_CALLING = ("WHILE", "IF", "STABLEHLO_WHILE", "STABLEHLO_COMPOSITE")
_MOVING_OR_SCORING = (
    "CONCATENATION", "EXPAND_DIMS", "LOGISTIC", "PACK", "RELU", "RELU6", "RESHAPE", "SLICE", "SOFTMAX", "SPLIT",
    "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TANH", "TRANSPOSE", "UNPACK",
)  # fmt: skip
_ARRANGING = ("CONCATENATION", "EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE")
_WEIGHT_TYPES = ("float32", "float16", "int16", "int8", "uint8", "int4")
_MAIN_STEP = re.compile(r"/(convolution|conv[123]d|depthwise|matmul|conv2d_transpose)[_\d]*$", re.IGNORECASE)
"""A tensor's name lists the source model's steps that were fused into it, with ";" between. This is a weighted one."""


@dataclass(frozen=True)
class Operator:
    kind: str
    inputs: list[int]
    outputs: list[int]

    @property
    def has_weights(self) -> bool:
        return self.kind in _WEIGHTED


def _tensor_indices(values: Any) -> list[int]:
    """Return an operator's tensors. Flatbuffers gives 0 for an absent list, and -1 is an optional tensor left out."""
    return [] if isinstance(values, int) else [index for index in values.tolist() if index >= 0]


@functools.cache
def _layer_in_step(step: str) -> str:
    """Return the layer in "model/layer/Op", or in litert-torch's "package.Model/package.Conv2d_layer"."""
    parts = [part for part in step.split("/") if part and "PartitionedCall" not in part]
    if len(parts) > 1 and all("." in part for part in parts):
        return ".".join(part.rpartition(".")[2].partition("_")[2] for part in parts[1:] if "Unflattened" not in part)
    return "/".join(parts[1:-1] or parts[:-1])


def _mode_of(activation_types: set[str], reduced_types: set[str]) -> str | None:
    """Name the mode of `quantize` that gives a model with these types."""
    if "int16" in activation_types:
        return "int16"
    if activation_types & {"int8", "uint8"}:
        return "int8"
    if reduced_types - {"float16"}:
        return "dynamic"
    return "float16" if reduced_types else None


def _share_in_float(graphs: list["TfliteGraph"]) -> float | None:
    weights: dict[int, tuple[str, int]] = {}
    for graph in graphs:
        for operator in graph.operators:
            weights |= graph.weights_of(operator)
    total = sum(size for _, size in weights.values())
    return sum(size for dtype, size in weights.values() if dtype == "float32") / total if total else None


class TfliteGraph:
    """One subgraph of a model that the interpreter has verified."""

    def __init__(self, content: bytes | bytearray, subgraph: int = 0) -> None:
        self._content, self.model = content, schema.Model.GetRootAs(content)
        self._graph = self.model.Subgraphs(subgraph)
        codes = map(self.model.OperatorCodes, range(self.model.OperatorCodesLength()))
        self._kinds = [
            (code.CustomCode() or b"").decode(errors="replace")
            or _OPERATORS.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "UNKNOWN")
            for code in codes
        ]

    @cached_property
    def operator_kinds(self) -> list[str]:
        """Those of every subgraph, each once. A file may list more than it uses."""
        graphs = [TfliteGraph(self._content, index) for index in range(self.model.SubgraphsLength())]
        return sorted({operator.kind for graph in graphs for operator in graph.operators})

    @property
    def custom_operators(self) -> list[str]:
        return sorted(set(self._kinds) - set(_OPERATORS.values()))

    @property
    def has_resources(self) -> bool:
        """Whether the model has state that only a new interpreter clears."""
        return bool({"ASSIGN_VARIABLE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"} & {*self._kinds})

    @property
    def selects_rows(self) -> bool:
        """Whether a tensor's size can depend on values, as that of a list of boxes does."""
        return any(kind.startswith(("NON_MAX_SUPPRESSION", "WHERE", "UNIQUE")) for kind in self._kinds)

    @property
    def has_loop(self) -> bool:
        return "WHILE" in self._kinds

    @cached_property
    def has_variables(self) -> bool:
        return any(self._graph.Tensors(index).IsVariable() for index in range(self._graph.TensorsLength()))

    @cached_property
    def operators(self) -> list[Operator]:
        return [
            Operator(
                self._kinds[operator.OpcodeIndex()],
                _tensor_indices(operator.InputsAsNumpy()),
                _tensor_indices(operator.OutputsAsNumpy()),
            )
            for operator in map(self._graph.Operators, range(self._graph.OperatorsLength()))
        ]

    def tensor_name(self, index: int) -> str:
        return str((self._graph.Tensors(index).Name() or b"").decode(errors="replace"))

    def dtype(self, index: int) -> str:
        return str(_TYPES.get(self._graph.Tensors(index).Type(), "unknown"))

    def quantization(self, index: int) -> tuple[float, int] | None:
        """Return the scale and the zero point of a quantised tensor."""
        parameters = self._graph.Tensors(index).Quantization()
        if not parameters or not parameters.ScaleLength() or self.dtype(index) not in ("int8", "uint8", "int16"):
            return None
        return parameters.Scale(0), parameters.ZeroPoint(0) if parameters.ZeroPointLength() else 0

    def limits(self, index: int) -> tuple[float, float] | None:
        """Return the lowest and highest real value that a quantised tensor can hold."""
        quantization = self.quantization(index)
        if quantization is None:
            return None
        scale, zero_point = quantization
        integers = np.iinfo(self.dtype(index))
        return (integers.min - zero_point) * scale, (integers.max - zero_point) * scale

    def ways_out(self) -> set[int]:
        """Return the outputs, and each tensor that becomes one by being moved, joined or turned into scores."""
        indices = set(_tensor_indices(self._graph.OutputsAsNumpy()))
        for operator in reversed(self.operators):
            if operator.kind in _MOVING_OR_SCORING and not indices.isdisjoint(operator.outputs):
                indices.update(operator.inputs)
        return indices

    def layers(self) -> list[Operator]:
        """Return the operators that compute on activations: no conversions, and no arithmetic on shapes."""
        return [
            operator
            for operator in self.operators
            if operator.outputs
            and operator.kind not in _CONVERSIONS
            and (self.dtype(operator.outputs[0]).startswith("float") or self.quantization(operator.outputs[0]))
        ]

    def layer_names(self, operator: Operator) -> list[str]:
        """Return the source model's layers that were fused into the operator, the main one first."""
        steps = self.tensor_name(operator.outputs[0]).split(";")
        # A model's last tensor is renamed, but its weights keep the layer's name.
        if operator.has_weights and len(operator.inputs) > 1:
            steps = self.tensor_name(operator.inputs[1]).split(";") + steps
        steps.sort(key=lambda step: not (operator.has_weights and _MAIN_STEP.search(step)))
        # Merged constants bring the names of other layers' main steps along.
        steps[1:] = [step for step in steps[1:] if not _MAIN_STEP.search(step)]
        names = [name for name in map(_layer_in_step, steps) if name]
        if not names:
            return [self._numbered_name(operator)]
        return list(dict.fromkeys(names))  # Without repeats, and in order.

    def _numbered_name(self, operator: Operator) -> str:
        earlier = self.operators[: self.operators.index(operator)]
        count = sum(other.kind == operator.kind for other in earlier)
        return operator.kind.lower() + (f"_{count}" if count else "")

    def structure(self, inputs: dict[str, int], outputs: dict[str, int]) -> Structure:
        """Describe the quantisation. `inputs` and `outputs` give each one's tensor."""
        graphs = self._with_called_graphs()
        layers = [(graph, operator) for graph in graphs for operator in graph.layers()]
        in_float = [(graph, operator) for graph, operator in layers if not graph.quantization(operator.outputs[0])]
        joining = self._joining_the_answers()
        in_float = [(graph, operator) for graph, operator in in_float if graph is not self or operator not in joining]
        reduced_types = {kind for graph in graphs for kind in graph._reduced_types()}
        conversions = [operator for operator in self.operators if operator.kind in _CONVERSIONS]
        mode = _mode_of({graph.dtype(operator.outputs[0]) for graph, operator in layers}, reduced_types)
        reads_integers = any(graph.quantization(index) for graph, operator in layers for index in operator.inputs)
        return Structure(
            quantized=bool(reduced_types),
            mode="weights" if mode == "dynamic" and not reads_integers else mode,
            operators=len(layers),
            float_operators=[f"{operator.kind} ({graph.layer_names(operator)[0]})" for graph, operator in in_float],
            float_weights=_share_in_float(graphs),
            input_limits=self._interface_limits(inputs, {step.inputs[0]: step.outputs[0] for step in conversions}),
            output_limits=self._interface_limits(outputs, {step.outputs[0]: step.inputs[0] for step in conversions}),
        )

    def _joining_the_answers(self) -> list[Operator]:
        """Return the operators that only arrange values after their last conversion to float, and compute nothing."""
        converted = {step.outputs[0] for step in self.operators if step.kind == "DEQUANTIZE"}
        computed = {index for step in self.operators for index in step.outputs}
        read_by_others = {index for step in self.operators if step.kind not in _ARRANGING for index in step.inputs}
        arranging = []
        for step in self.operators:
            if step.kind in _ARRANGING and converted >= (sources := computed.intersection(step.inputs)) and sources:
                converted.update(step.outputs)
                arranging.append(step)
        for step in reversed(self.operators):
            if not read_by_others.isdisjoint(step.outputs):
                read_by_others.update(step.inputs)
        return [step for step in arranging if read_by_others.isdisjoint(step.outputs)]

    def _with_called_graphs(self) -> list["TfliteGraph"]:
        """Return this graph with the bodies of the loops and branches, which are those that no signature names."""
        if not any(operator.kind in _CALLING for operator in self.operators):
            return [self]
        bodies = set(range(1, self.model.SubgraphsLength())) - set(self.signatures().values())
        return [self, *(TfliteGraph(self._content, index) for index in sorted(bodies))]

    def _reduced_types(self) -> set[str]:
        read = {index for operator in self.operators for index in operator.inputs}
        return {self.dtype(index) for index in read if self.quantization(index) or self.dtype(index) == "float16"}

    def weights_of(self, operator: Operator) -> dict[int, tuple[str, int]]:
        """Return the type and the size of each constant matrix or kernel that the operator reads, by its buffer."""
        weights = {}
        for index in operator.inputs:
            tensor = self._graph.Tensors(index)
            is_constant = self.model.Buffers(tensor.Buffer()).DataLength() or self.model.Buffers(tensor.Buffer()).Size()
            if is_constant and tensor.ShapeLength() > 1 and self.dtype(index) in _WEIGHT_TYPES:
                weights[tensor.Buffer()] = self.dtype(index), int(tensor.ShapeAsNumpy().prod(dtype=np.int64))
        return weights

    def weight_count(self, operator: Operator) -> int:
        return sum(size for _, size in self.weights_of(operator).values())

    def _interface_limits(self, tensors: dict[str, int], converted: dict[int, int]) -> dict[str, tuple[float, float]]:
        """Return the range that each tensor can hold. `converted` maps a float input or output to its integer twin."""
        all_limits = {}
        for name, index in tensors.items():
            if limits := self.limits(index) or self.limits(converted.get(index, index)):
                all_limits[name] = limits
        return all_limits

    def signatures(self) -> dict[str, int]:
        """Return the subgraph of each signature."""
        definitions = map(self.model.SignatureDefs, range(self.model.SignatureDefsLength()))
        return {signature.SignatureKey().decode(): signature.SubgraphIndex() for signature in definitions}

    def legacy_signatures(self) -> dict[str, bytes]:
        """Return the serialised SignatureDefs of old converters, which are the only ones TensorFlow Serving reads."""
        from flatbuffers import flexbuffers

        for entry in map(self.model.Metadata, range(self.model.MetadataLength())):
            if entry.Name() == b"signature_defs_metadata":
                content = self.model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()
                signatures = flexbuffers.GetRoot(content).AsMap
                return {key.AsKey: bytes(signatures[key.AsKey].AsStringBytes) for key in signatures.Keys}
        return {}
