"""What an ONNX graph tells of its model: how much of it is quantised, its ranges, and what its outputs come from."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from blake3 import blake3

from airflow_plugin.core.backends.onnx.layers import (
    ACTIVATIONS,
    DEQUANTIZE,
    FLOAT_TYPES,
    ONLY_MOVING_VALUES,
    QUANTIZE,
    OnnxLayer,
    Wiring,
    branches_of,
    find_layers,
    first_output,
    with_inner_nodes,
)
from airflow_plugin.core.backends.onnx.reading import read_values
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.model import CALIBRATED_MODES, Structure

_JOINING_OR_SCORING = {"Concat", "Sigmoid", "Softmax", "Tanh", *ACTIVATIONS}
_CHOOSING_HOW_MANY = ("NonMaxSuppression", "NonZero", "Compress", "Unique")
_WIDE_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_LARGEST_SAFE_WEIGHT = 64
"""Two products of such a weight with 255 still fit into 16 bits."""


class OnnxGraph:
    def __init__(self, graph: Any, folder: Path, outer_constants: Mapping[str, Any] | None = None) -> None:
        """`folder` is where the model's data files are."""
        self._graph, self._folder = graph, folder
        self._wiring = Wiring(graph, outer_constants or {})
        self.nodes = graph.node
        self.layers = list(find_layers(self._wiring))
        """Those in branches are not among them."""
        self._branches = [OnnxGraph(branch, folder, self._wiring.constants) for branch in branches_of(self.nodes)]

    @property
    def has_attention(self) -> bool:
        return any(layer.operator in ("MatMul", "Attention") and not layer.weights for layer in self.layers)

    @property
    def quantizes_as_it_runs(self) -> bool:
        return any(node.op_type.startswith("DynamicQuantize") for node in with_inner_nodes(self.nodes))

    def structure(self, computed_in_float: Collection[str]) -> Structure:
        """`computed_in_float` are the tensors that the runtime computes in float, whatever the file asks for."""
        layers = [layer for graph in self._with_branches() for layer in graph.layers]
        mode = self._mode()
        in_float = [
            layer
            for layer in layers
            if mode == "weights"
            or not layer.is_quantized
            or any(first_output(node) in computed_in_float for node in layer.nodes)
        ]
        joining = self._joining_the_answers() if mode in CALIBRATED_MODES else set()
        in_float = [layer for layer in in_float if layer.output not in joining]
        return Structure(
            quantized=mode is not None,
            mode=mode,
            needs_vnni=self.needs_vnni(),
            content_digest=None if mode not in (None, "float16") else self._content_digest(),
            operators=len(layers),
            float_operators=[f"{layer.operator} ({layer.name})" for layer in in_float],
            float_weights=self.share_of_weights(*(_WIDE_FLOATS if mode == "float16" else FLOAT_TYPES)),
            input_limits=self._limits_by_name(
                {value.name: self.first_conversion(value.name) for value in self._graph.input}
            ),
            output_limits=self._limits_by_name({name: self.last_conversion(name) for name in self._wiring.outputs}),
        )

    def _joining_the_answers(self) -> set[str]:
        """Return the outputs of the concatenations that nothing computes with. They only arrange real values."""
        computed_with: set[str] = set()
        for node in reversed(self.nodes):
            if node.op_type not in ("Concat", *ONLY_MOVING_VALUES) or not computed_with.isdisjoint(node.output):
                computed_with.update(node.input)
        return {node.output[0] for node in self.nodes if node.op_type == "Concat"} - computed_with

    def share_of_weights(self, *data_types: int) -> float | None:
        """Return the share of the weights that is stored in one of these types, or None if there are no weights."""
        counts: Counter[int] = Counter()
        for graph in self._with_branches():
            for tensor in graph._wiring.own_weights():
                counts[tensor.data_type] += graph._wiring.count_of(tensor)
        return sum(counts[data_type] for data_type in data_types) / counts.total() if counts.total() else None

    def weights_by_type(self) -> Iterator[tuple[str, int]]:
        """Yield the type and the number of the weights in each tensor. Several may be packed into one byte."""
        for graph in self._with_branches():
            for tensor in graph._wiring.own_weights():
                name, count = onnx.TensorProto.DataType.Name(tensor.data_type), graph._wiring.count_of(tensor)
                packed = round(count / max(1, math.prod(tensor.dims)))
                yield f"UINT{8 // packed}" if packed > 1 else name, count

    @property
    def has_weights_in_branches(self) -> bool:
        return any(
            layer.weights for branch in self._branches for graph in branch._with_branches() for layer in graph.layers
        )

    def needs_vnni(self) -> bool:
        """Tell whether 8-bit activations are multiplied by signed weights that use all of their bits."""
        if self._mode() != "int8" and not self.quantizes_as_it_runs:
            return False
        for graph in self._with_branches():
            inputs = [name for layer in graph.layers if layer.operator != "Gather" for name in layer.nodes[0].input]
            for tensor in graph._wiring.weights_among(inputs):
                if tensor.data_type == onnx.TensorProto.INT8:
                    values = read_values(tensor, self._folder)
                    if max(int(values.max()), -int(values.min())) > _LARGEST_SAFE_WEIGHT:
                        return True
        return False

    def ways_out(self) -> set[str]:
        """Return the outputs, and each tensor that becomes one by being moved, joined or turned into scores."""
        names = set(self._wiring.outputs)
        for node in reversed(self.nodes):
            if node.op_type in ONLY_MOVING_VALUES | _JOINING_OR_SCORING and not names.isdisjoint(node.output):
                names.update(node.input if node.op_type == "Concat" else node.input[:1])
        return names

    def nodes_that_move(self, names: set[str]) -> list[Any]:
        """Return the nodes that only move these tensors' values, however many of them follow each other."""
        moved, nodes = set(names), []
        for node in self.nodes:
            if node.op_type in ONLY_MOVING_VALUES and not moved.isdisjoint(node.input[:1]):
                moved.update(node.output)
                nodes.append(node)
        return nodes

    def passes_zero(self, activation: Any) -> bool:
        """Tell whether a Relu or a Clip is known to leave 0 as it is."""
        low, high = [*activation.input[1:], "", ""][:2]
        if not {low, high} <= {"", *self._wiring.constants}:
            return False
        ends = [read_values(self._wiring.constants[name], self._folder).item() if name else 0 for name in (low, high)]
        return bool(ends[0] <= 0 <= ends[1])

    def sized_by_content(self) -> set[str]:
        """Return the tensors whose size may depend on the inputs' values, as that of a list of boxes does."""
        inputs = {value.name for value in self._graph.input} - set(self._wiring.constants)
        return self._wiring.past(_CHOOSING_HOW_MANY, inputs)

    @cached_property
    def comparable_layers(self) -> list[OnnxLayer]:
        """The layers before any choice of rows by computed values. A quantised twin may choose other rows there."""
        computed = [layer.output for layer in self.layers if layer.weights]
        chosen = self._wiring.past((*_CHOOSING_HOW_MANY, "TopK"), computed)
        return [layer for layer in self.layers if layer.output not in chosen]

    def is_scalar(self, name: str) -> bool:
        """Tell an input or output with no axes from one whose axes the file does not state."""
        types = [value.type.tensor_type for value in (*self._graph.input, *self._graph.output) if value.name == name]
        return bool(types[0].HasField("shape") and not types[0].shape.dim)

    def first_conversion(self, name: str) -> Any:
        """Return the node that takes an input to integers or from them, if all of its uses go through one."""
        readers = [node for node in self._wiring.readers[name] if node.op_type != "Shape"]
        return readers[0] if readers and all(node.op_type in (QUANTIZE, DEQUANTIZE) for node in readers) else None

    def last_conversion(self, name: str) -> Any:
        writer = self._wiring.writers.get(name)
        return writer if writer is not None and writer.op_type in (QUANTIZE, DEQUANTIZE) else None

    def quantization(self, conversion: Any) -> tuple[float, int, str] | None:
        """Return a conversion's scale, zero point and integer type, if it has one for the whole tensor."""
        constants = self._wiring.constants
        if conversion is None or not set(names := list(filter(None, conversion.input[1:]))) <= constants.keys():
            return None
        scale, *given = (read_values(constants[name], self._folder) for name in names)
        zero_point = given[0] if given else np.zeros((), self._integer_type(conversion))
        if scale.size != 1 or zero_point.dtype.kind not in "iu":
            return None
        return float(scale.item()), int(zero_point.item()), zero_point.dtype.name

    def _integer_type(self, conversion: Any) -> Any:
        """Return the type that a conversion with no zero point gives or takes."""
        if conversion.op_type == DEQUANTIZE:
            name = conversion.input[0]
            if (writer := self._wiring.writers.get(name)) is not None and writer.op_type == QUANTIZE:
                return found[2] if (found := self.quantization(writer)) else np.float32
            stated = [
                value.type.tensor_type.elem_type
                for value in (*self._graph.input, *self._graph.value_info)
                if value.name == name
            ]
        else:
            stated = [entry.i for entry in conversion.attribute if entry.name == "output_dtype"] + [
                onnx.TensorProto.UINT8
            ]
        return onnx.helper.tensor_dtype_to_np_dtype(next(filter(None, stated), onnx.TensorProto.FLOAT))

    def limits(self, conversion: Any) -> tuple[float, float] | None:
        if (quantization := self.quantization(conversion)) is None:
            return None
        scale, zero_point, dtype = quantization
        return (np.iinfo(dtype).min - zero_point) * scale, (np.iinfo(dtype).max - zero_point) * scale

    def _content_digest(self) -> str:
        graphs = list(self._with_branches())
        constants = (
            read_values(tensor, self._folder) for graph in graphs for tensor in graph._wiring.constants.values()
        )
        values = sorted(blake3(array.tobytes()).hexdigest() for array in constants if array.dtype != object)
        operators = [
            [node.op_type, *(str(entry) for entry in node.attribute if entry.type not in (entry.TENSOR, entry.GRAPH))]
            for graph in graphs
            for node in graph.nodes
        ]
        return digest_json([operators, values])

    def _limits_by_name(self, conversions: dict[str, Any]) -> dict[str, tuple[float, float]]:
        return {name: limits for name in sorted(conversions) if (limits := self.limits(conversions[name]))}

    def _with_branches(self) -> Iterator["OnnxGraph"]:
        yield self
        for branch in self._branches:
            yield from branch._with_branches()

    def _mode(self) -> str | None:
        graphs = list(self._with_branches())
        conversions = [graph.quantization(node) for graph in graphs for node in graph.nodes if node.op_type == QUANTIZE]
        if activation_types := {found[2] for found in conversions if found}:
            return "int16" if activation_types <= {"int16", "uint16"} else "int8"
        if conversions or any(node.op_type.startswith("QLinear") for node in with_inner_nodes(self.nodes)):
            return "int8"
        has_integer_weights = any(layer.is_quantized and layer.weights for graph in graphs for layer in graph.layers)
        if has_integer_weights:
            multiplies_integers = any(node.op_type.endswith("Integer") for node in with_inner_nodes(self.nodes))
            is_dynamic = self.quantizes_as_it_runs or multiplies_integers
            return "int4" if self._has_4_bit_weights() else "dynamic" if is_dynamic else "weights"
        return "float16" if (self.share_of_weights(onnx.TensorProto.FLOAT16) or 0) > 0.5 else None

    def _has_4_bit_weights(self) -> bool:
        for node in with_inner_nodes(self.nodes):
            bits = next((entry.i for entry in node.attribute if entry.name == "bits"), 4)
            if node.op_type in ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized") and bits <= 4:
                return True
        return bool(self.share_of_weights(onnx.TensorProto.INT4, onnx.TensorProto.UINT4))
