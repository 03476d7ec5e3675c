"""Grouping an ONNX graph's nodes into layers, so that a float graph and its quantised twin have the same ones."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx

from airflow_plugin.core.runtimes.onnx_wiring import DEQUANTIZE, QUANTIZE, Wiring, first_output

OPERATORS_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "LSTM", "GRU", "RNN", "Attention")
ACTIVATIONS = ("Relu", "Clip")
ONLY_MOVING_VALUES = {
    "Cast", "Constant", "ConstantOfShape", "Expand", "Flatten", "Identity", "Range", "Reshape", "Shape", "Slice",
    "Split", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16)

_CONVERSIONS = (QUANTIZE, DEQUANTIZE, "DynamicQuantizeLinear")
_FLOAT_FORMS = {
    "MatMulInteger": "MatMul", "MatMulNBits": "MatMul", "MatMulBnb4": "MatMul", "ConvInteger": "Conv", "QGemm": "Gemm",
    "DynamicQuantizeLSTM": "LSTM", "QAttention": "Attention", "GatherBlockQuantized": "Gather",
    "QEmbedLayerNormalization": "EmbedLayerNormalization",
}  # fmt: skip


@dataclass(frozen=True)
class OnnxLayer:
    """A node with what an optimiser or a quantiser folds into it."""

    nodes: tuple[Any, ...]
    weights: int
    is_quantized: bool

    @property
    def operator(self) -> str:
        return _float_form(self.nodes[0])

    @property
    def name(self) -> str:
        """Nodes need no names, but their outputs have them. ONNX Runtime adds a suffix to an integer operator's."""
        node = self.nodes[0]
        name = node.name if self.operator == node.op_type else node.name.removesuffix("_quant")
        name = re.sub(r"_((matmul_)?Q[48]|Bnb4)$", "", name)
        return str(name or first_output(node))

    @property
    def output(self) -> str:
        return first_output(self.nodes[-1])

    @property
    def float_output(self) -> str:
        """The name that its output has in the float model. Tools keep that where they fuse and rename the nodes."""
        last = [node for node in self.nodes if node.op_type not in _CONVERSIONS][-1]
        return first_output(last).removesuffix("_QuantizeLinear_Input")


def find_layers(wiring: Wiring) -> Iterator[OnnxLayer]:
    waiting = wiring.carrying_values()
    for node in wiring.nodes:
        weights = wiring.weights_among(node.input)
        is_no_layer = node.op_type in _CONVERSIONS or node.op_type in ONLY_MOVING_VALUES or _is_a_copy(node)
        looks_up_a_size = node.op_type == "Gather" and not weights
        if is_no_layer or looks_up_a_size or first_output(node) not in waiting or node.name.endswith("_scales_mul"):
            continue
        nodes = _with_what_is_folded_in(node, wiring)
        waiting.difference_update(map(first_output, nodes))
        has_integer_weights = any(tensor.data_type not in FLOAT_TYPES for tensor in weights)
        yield OnnxLayer(
            nodes=nodes,
            weights=sum(map(wiring.count_of, weights)),
            is_quantized=has_integer_weights if weights else _runs_on_integers(nodes, wiring),
        )


def _float_form(node: Any) -> str:
    return str(_FLOAT_FORMS.get(node.op_type, node.op_type.removeprefix("QLinear")))


def _is_a_copy(node: Any) -> bool:
    return bool(node.op_type == "Sum" and len(node.input) == 1)


def _runs_on_integers(nodes: tuple[Any, ...], wiring: Wiring) -> bool:
    source = wiring.writers.get(nodes[0].input[0]) if nodes[0].input else None
    reads_integers = source is not None and source.op_type == DEQUANTIZE
    gives_integers = any(node.op_type == QUANTIZE for node in nodes)
    return (reads_integers and gives_integers) or nodes[0].op_type.startswith(("QLinear", "MatMulInteger"))


def _with_what_is_folded_in(first: Any, wiring: Wiring) -> tuple[Any, ...]:
    nodes = [first]
    while (output := first_output(nodes[-1])) not in wiring.outputs and (readers := wiring.readers[output]):
        undoes_quantizing = nodes[-1].op_type == QUANTIZE and readers[0].op_type == DEQUANTIZE
        if not (undoes_quantizing or (len(readers) == 1 and _folds_into(nodes, readers[0], wiring))):
            break
        nodes.append(readers[0])
    return tuple(nodes)


def _folds_into(nodes: list[Any], reader: Any, wiring: Wiring) -> bool:
    first, last, operator = nodes[0].op_type, nodes[-1].op_type, _float_form(nodes[0])
    if reader.op_type in (QUANTIZE, *ACTIVATIONS):
        return True
    if first.endswith("Integer") and (last in (first, "Cast") or reader.name.endswith("_bias_add")):
        return True  # These steps turn its integer result into the float one.
    if reader.name.startswith("gemm_output_reshape"):
        return True  # ONNX Runtime made a Gemm of a MatMul and its bias, and this gives the result its axes back.
    if any(node.op_type in ACTIVATIONS for node in nodes) or operator not in OPERATORS_WITH_WEIGHTS:
        return False
    takes_a_constant = any(map(wiring.is_stored, reader.input))
    if operator.startswith("Conv") and reader.op_type in ("Add", "Mul"):
        return takes_a_constant
    if operator in ("Gemm", "MatMul") and reader.op_type == "Add":
        return takes_a_constant and not wiring.weights_among(reader.input)
    return bool(reader.op_type == "BatchNormalization")
