"""Reading an ONNX graph: its layers, their weights, and how much of it is quantised."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from airflow_plugin.core.artifacts.onnx_files import data_files_beside, stays_inside
from airflow_plugin.core.documents.model import Structure
from airflow_plugin.core.wording.errors import InputError

LARGEST_SINGLE_FILE_BYTES = 1_500_000_000
"""Protobuf cannot hold 2 GB, so a model near that size keeps its weights in a data file."""
OPERATORS_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "LSTM", "GRU", "RNN", "Attention")

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_CONVERSIONS = (_QUANTIZE, _DEQUANTIZE, "DynamicQuantizeLinear")
_ACTIVATIONS = ("Relu", "Clip")
_FLOAT_FORMS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv", "DynamicQuantizeLSTM": "LSTM", "QGemm": "Gemm"}
_ONLY_MOVING_VALUES = {
    "Cast", "Constant", "ConstantOfShape", "Expand", "Flatten", "Identity", "Range", "Reshape", "Shape", "Slice",
    "Split", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip
_JOINING_OR_SCORING = {"Concat", "Sigmoid", "Softmax", "Tanh", *_ACTIVATIONS}
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16)
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)


def read_model(path: Path) -> Any:
    """Parse the file without its data files, after checking that each of them is where it may be."""
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
    except DecodeError:
        model = None
    if model is None or not (model.graph.output and model.opset_import):
        raise InputError(f"{path} begins as an ONNX model does, but it is damaged or cut short")
    present: set[str] | None = None
    for tensor in filter(onnx.external_data_helper.uses_external_data, _stored_tensors(model)):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name = entries.get("location", "")
        present = set(data_files_beside(path)) if present is None else present
        if os.path.normpath(name) not in present or not stays_inside(name):
            is_missing = stays_inside(name) and not os.path.lexists(path.parent / name)
            fault = "is missing; put it beside the model" if is_missing else "must be a file inside the model's folder"
            raise InputError(f'{path} keeps its weights in "{name}", which {fault}')
        if int(entries.get("offset", 0)) + int(entries.get("length", 0)) > (path.parent / name).stat().st_size:
            raise InputError(f'{path} keeps its weights in "{name}", which is cut short')
    return model


def read_model_with_weights(path: Path) -> Any:
    model = read_model(path)
    for tensor in filter(onnx.external_data_helper.uses_external_data, _stored_tensors(model)):
        _read_data_file(tensor, path.parent)
    return model


def _read_data_file(tensor: Any, folder: Path) -> None:
    """The library's own reader refuses every link, and a download cache holds nothing else."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    with (folder / entries["location"]).open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        tensor.raw_data = file.read(int(entries.get("length", -1)))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _stored_tensors(message: Any) -> Iterator[Any]:
    """Yield every tensor, wherever it is: among the initialisers, in an attribute, a branch or a function."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name not in ("ValueInfoProto", "StringStringEntryProto"):
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from [part] if isinstance(part, onnx.TensorProto) else _stored_tensors(part)


def layer_name(node: Any) -> str:
    """Nodes need no names, but their outputs have them. ONNX Runtime's quantiser adds a suffix to some."""
    return str(node.name.removesuffix("_quant") or node.output[0])


@dataclass(frozen=True)
class OnnxLayer:
    """A node with what a quantiser folds into it, so that a float graph and its quantised twin have the same layers."""

    name: str
    operator: str
    nodes: tuple[Any, ...]
    weights: int
    is_quantized: bool

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])


class OnnxGraph:
    def __init__(self, model: Any, folder: Path) -> None:
        """`folder` is where the model's data files are."""
        self._graph, self._folder = model.graph, folder
        self._constants = {tensor.name: tensor for tensor in self._graph.initializer}
        self._writers = {name: node for node in self._graph.node for name in node.output}
        self._readers: defaultdict[str, list[Any]] = defaultdict(list)
        self.outputs = {value.name for value in self._graph.output}
        for node in self._graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._constants[node.output[0]] = node.attribute[0].t
            for name in node.input:
                self._readers[name].append(node)
        self.nodes = self._graph.node
        self.layers = list(self._find_layers())

    @property
    def has_attention(self) -> bool:
        return any(layer.operator in ("MatMul", "Attention") and not layer.weights for layer in self.layers)

    @property
    def quantizes_as_it_runs(self) -> bool:
        return any(node.op_type.startswith("DynamicQuantize") for node in self._graph.node)

    def structure(self) -> Structure:
        weights = [tensor for tensor in self._constants.values() if _is_weight(tensor)]
        float_weights = sum(math.prod(tensor.dims) for tensor in weights if tensor.data_type in _FLOAT_TYPES)
        mode = self._mode()
        return Structure(
            quantized=mode is not None,
            mode=mode,
            operators=len(self.layers),
            float_operators=[f"{layer.operator} ({layer.name})" for layer in self.layers if not layer.is_quantized],
            float_weights=float_weights / sum(math.prod(tensor.dims) for tensor in weights) if weights else None,
            input_limits=self._limits_by_name(
                {value.name: self.first_conversion(value.name) for value in self._graph.input}
            ),
            output_limits=self._limits_by_name({name: self.last_conversion(name) for name in self.outputs}),
        )

    def largest_signed_weight(self) -> int:
        """Return the largest magnitude among the INT8 weights that are multiplied by 8-bit activations."""
        if self._mode() != "int8" and not self.quantizes_as_it_runs:
            return 0
        products = [layer.nodes[0] for layer in self.layers if layer.weights and layer.operator != "Gather"]
        stored = filter(None, (self._stored(name) for node in products for name in node.input))
        signed = (tensor for tensor in stored if _is_weight(tensor) and tensor.data_type == onnx.TensorProto.INT8)
        return max((max(int(values.max()), -int(values.min())) for values in map(self._values, signed)), default=0)

    def ways_out(self) -> set[str]:
        """Return the outputs, and each tensor that becomes one by being moved, joined or turned into scores."""
        names = set(self.outputs)
        for node in reversed(self.nodes):
            if node.op_type in _ONLY_MOVING_VALUES | _JOINING_OR_SCORING and not names.isdisjoint(node.output):
                names.update(node.input if node.op_type == "Concat" else node.input[:1])
        return names

    def nodes_that_move(self, names: set[str]) -> list[Any]:
        """Return the nodes that only move these tensors' values, however many of them follow each other."""
        moved, nodes = set(names), []
        for node in self.nodes:
            if node.op_type in _ONLY_MOVING_VALUES and not moved.isdisjoint(node.input[:1]):
                moved.update(node.output)
                nodes.append(node)
        return nodes

    def is_scalar(self, name: str) -> bool:
        """Tell an input or output with no axes from one whose axes the file does not state."""
        types = [value.type.tensor_type for value in (*self._graph.input, *self._graph.output) if value.name == name]
        return bool(types[0].HasField("shape") and not types[0].shape.dim)

    def first_conversion(self, name: str) -> Any:
        """Return the node that takes an input to integers or from them, if all of its uses go through one."""
        readers = [node for node in self._readers[name] if node.op_type != "Shape"]
        return readers[0] if readers and all(node.op_type in _CONVERSIONS[:2] for node in readers) else None

    def last_conversion(self, name: str) -> Any:
        writer = self._writers.get(name)
        return writer if writer is not None and writer.op_type in _CONVERSIONS[:2] else None

    def quantization(self, conversion: Any) -> tuple[float, int, str] | None:
        """Return a conversion's scale, zero point and integer type, if it has one for the whole tensor."""
        if conversion is None or len(conversion.input) < 3 or not set(conversion.input[1:]) <= set(self._constants):
            return None
        scale, zero_point = (self._values(self._constants[name]) for name in conversion.input[1:])
        if scale.size != 1 or zero_point.dtype.kind not in "iu":
            return None
        return float(scale.item()), int(zero_point.item()), zero_point.dtype.name

    def limits(self, conversion: Any) -> tuple[float, float] | None:
        if (quantization := self.quantization(conversion)) is None:
            return None
        scale, zero_point, dtype = quantization
        return (np.iinfo(dtype).min - zero_point) * scale, (np.iinfo(dtype).max - zero_point) * scale

    def _limits_by_name(self, conversions: dict[str, Any]) -> dict[str, tuple[float, float]]:
        return {name: limits for name in sorted(conversions) if (limits := self.limits(conversions[name]))}

    def _values(self, stored: Any) -> Any:
        tensor = onnx.TensorProto()
        tensor.CopyFrom(stored)
        if onnx.external_data_helper.uses_external_data(tensor):
            _read_data_file(tensor, self._folder)
        return onnx.numpy_helper.to_array(tensor)

    def _mode(self) -> str | None:
        conversions = [self.quantization(node) for node in self._graph.node if node.op_type == _QUANTIZE]
        if activation_types := {found[2] for found in conversions if found}:
            return "int16" if activation_types <= {"int16", "uint16"} else "int8"
        if any(node.op_type == _QUANTIZE or node.op_type.startswith("QLinear") for node in self._graph.node):
            return "int8"
        return "dynamic" if any(layer.is_quantized and layer.weights for layer in self.layers) else None

    def _find_layers(self) -> Iterator[OnnxLayer]:
        taken: set[str] = set()
        for node in self._graph.node:
            weights = [tensor for tensor in map(self._stored, node.input) if tensor is not None and _is_weight(tensor)]
            is_no_layer = node.op_type in _CONVERSIONS or node.op_type in _ONLY_MOVING_VALUES or _is_a_copy(node)
            looks_up_a_size = node.op_type == "Gather" and not weights
            if is_no_layer or looks_up_a_size or node.output[0] in taken or node.name.endswith("_scales_mul"):
                continue
            nodes = self._with_what_is_folded_in(node)
            taken.update(later.output[0] for later in nodes)
            has_integer_weights = any(tensor.data_type not in _FLOAT_TYPES for tensor in weights)
            yield OnnxLayer(
                name=layer_name(node),
                operator=_FLOAT_FORMS.get(node.op_type, node.op_type.removeprefix("QLinear")),
                nodes=nodes,
                weights=sum(math.prod(tensor.dims) for tensor in weights),
                is_quantized=has_integer_weights if weights else self._runs_on_integers(nodes),
            )

    def _stored(self, name: str) -> Any:
        """Return the constant behind an input, also where it is dequantised first."""
        writer = self._writers.get(name)
        if writer is not None and writer.op_type == _DEQUANTIZE:
            return self._constants.get(writer.input[0])
        return self._constants.get(name)

    def _runs_on_integers(self, nodes: tuple[Any, ...]) -> bool:
        source = self._writers.get(nodes[0].input[0]) if nodes[0].input else None
        reads_integers = source is not None and source.op_type == _DEQUANTIZE
        gives_integers = any(node.op_type == _QUANTIZE for node in nodes)
        return (reads_integers and gives_integers) or nodes[0].op_type.startswith(("QLinear", "MatMulInteger"))

    def _with_what_is_folded_in(self, first: Any) -> tuple[Any, ...]:
        nodes = [first]
        while nodes[-1].output[0] not in self.outputs and (readers := self._readers[nodes[-1].output[0]]):
            undoes_quantizing = nodes[-1].op_type == _QUANTIZE and readers[0].op_type == _DEQUANTIZE
            if not (undoes_quantizing or (len(readers) == 1 and self._folds_into(nodes, readers[0]))):
                break
            nodes.append(readers[0])
        return tuple(nodes)

    def _folds_into(self, nodes: list[Any], reader: Any) -> bool:
        first, last = nodes[0].op_type, nodes[-1].op_type
        if reader.op_type in (_QUANTIZE, *_ACTIVATIONS):
            return True
        if first.endswith("Integer") and (last in (first, "Cast") or reader.name.endswith("_bias_add")):
            return True  # These steps turn its integer result into the float one.
        scales_or_shifts = reader.op_type in ("Add", "Mul") and self._stored(reader.input[1]) is not None
        is_linear_so_far = not any(node.op_type in _ACTIVATIONS for node in nodes)
        if is_linear_so_far and first.startswith("Conv") and scales_or_shifts:
            return True
        return is_linear_so_far and first in OPERATORS_WITH_WEIGHTS and reader.op_type == "BatchNormalization"


def _is_weight(tensor: Any) -> bool:
    """A matrix or a kernel, and not a bias, a scale or a table of positions."""
    return sum(size > 1 for size in tensor.dims) > 1 and tensor.data_type not in _INDEX_TYPES


def _is_a_copy(node: Any) -> bool:
    return bool(node.op_type == "Sum" and len(node.input) == 1)
