"""Grouping an ONNX graph's nodes into layers, so that a float graph and its quantised twin have the same ones."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
_PLACE_OF_THE_WEIGHT = {
    "Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "MatMulInteger": 1,
    "QGemm": 3, "QLinearConv": 3, "QLinearMatMul": 3, "MatMulNBits": 1, "MatMulBnb4": 1,
}  # fmt: skip
_PLACE_OF_THE_SCALES = {DEQUANTIZE: 1, "MatMulNBits": 2, "MatMulBnb4": 2, "GatherBlockQuantized": 2}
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


def branches_of(nodes: Iterable[Any]) -> list[Any]:
    """Return the graphs inside the nodes, such as the two of an If or the body of a Loop."""
    return [attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")]


def with_inner_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yield the nodes, and those in their branches at any depth."""
    for node in nodes:
        yield node
        for branch in branches_of([node]):
            yield from with_inner_nodes(branch.node)


def read_by(node: Any) -> set[str]:
    """Return the tensors that a node reads, itself or in its branches."""
    return {name for inner in with_inner_nodes([node]) for name in inner.input if name}


def first_output(node: Any) -> str:
    """An optional output that is not wanted has an empty name, as an LSTM's first one often does."""
    return str(next(filter(None, node.output), ""))


def numbering() -> Callable[[str], str]:
    """Return a function that gives a name back, or "name#2" and so on once it has seen it."""
    times_seen: Counter[str] = Counter()

    def unique(name: str) -> str:
        times_seen[name] += 1
        return name if times_seen[name] == 1 else f"{name}#{times_seen[name]}"

    return unique


class Wiring:
    def __init__(self, graph: Any, outer_constants: Mapping[str, Any]) -> None:
        """A branch also sees the constants of the graphs around it."""
        self.nodes = graph.node
        self.outputs = {value.name for value in graph.output}
        self.writers = {name: node for node in self.nodes for name in node.output if name}
        self.readers: defaultdict[str, list[Any]] = defaultdict(list)
        self._own_constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in self.nodes:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._own_constants[node.output[0]] = node.attribute[0].t
            for name in node.input:
                self.readers[name].append(node)
        self.constants = {**outer_constants, **self._own_constants}
        self._scales = {
            name
            for node in with_inner_nodes(self.nodes)
            for name in node.input[_PLACE_OF_THE_SCALES.get(node.op_type, 99) :]
        }
        """With a scale and a zero point for each block of weights, those are matrices too."""
        products = (node for node in with_inner_nodes(self.nodes) if node.op_type in _PLACE_OF_THE_WEIGHT)
        self._multiplied = {self._source_of(node.input[_PLACE_OF_THE_WEIGHT[node.op_type]]) for node in products}

    def is_stored(self, name: str) -> bool:
        return self._source_of(name) in self.constants

    def weights_among(self, names: Iterable[str]) -> list[Any]:
        """Return the matrices and kernels behind these names, and no bias, scale or table of positions."""
        sources = [source for source in map(self._source_of, names) if source in self.constants]
        return [self.constants[source] for source in sources if self._is_weight(source)]

    def count_of(self, weight: Any) -> int:
        """Some operators pack several weights into each byte."""
        for node in self.readers[weight.name]:
            sizes = {entry.name: entry.i for entry in node.attribute}
            if {"K", "N"} <= sizes.keys():
                return int(sizes["K"] * sizes["N"])
        return int(math.prod(weight.dims))

    def own_weights(self) -> list[Any]:
        return self.weights_among(self._own_constants)

    def downstream_of(self, names: Iterable[str]) -> set[str]:
        """Return these tensors, and all whose values depend on theirs."""
        reached = set(names)
        for node in self.nodes:
            if node.op_type not in ("Shape", "Size") and _reads_any(node, reached):
                reached.update(filter(None, node.output))
        return reached

    def carrying_values(self) -> set[str]:
        """Return the tensors that come from the values of inputs or of weights, and not only from sizes."""
        given = [name for node in with_inner_nodes(self.nodes) for name in node.input if name not in self.writers]
        weights = filter(self._is_weight, self.constants)
        return self.downstream_of([*(name for name in given if name and name not in self.constants), *weights])

    def past(self, operators: Collection[str], sources: Iterable[str]) -> set[str]:
        """Return the tensors that the sources reach by way of one of these operators."""
        reached = self.downstream_of(sources)
        on_the_way = [node for node in self.nodes if _reads_any(node, reached)]
        gates = [node for node in on_the_way if any(inner.op_type in operators for inner in with_inner_nodes([node]))]
        return self.downstream_of(name for node in gates for name in node.output if name)

    def _is_weight(self, name: str) -> bool:
        tensor = self.constants[name]
        is_a_matrix = sum(size > 1 for size in tensor.dims) > 1
        return (
            (is_a_matrix or name in self._multiplied)
            and name not in self._scales
            and tensor.data_type not in _INDEX_TYPES
        )

    def _source_of(self, name: str) -> str:
        """Return the name of a tensor before it was dequantised, cast or merely renamed."""
        while (writer := self.writers.get(name)) is not None and (
            writer.op_type in (DEQUANTIZE, "Identity", "Cast") or self.scales_stored_integers(writer)
        ):
            name = writer.input[0]
        return name

    def scales_stored_integers(self, node: Any) -> bool:
        """Tell whether it is the product that turns 8-bit weights back into float ones, as in the mode `weights`."""
        cast = self.writers.get(node.input[0]) if node.op_type == "Mul" and node.input[1] in self.constants else None
        stored = self.constants.get(cast.input[0]) if cast is not None and cast.op_type == "Cast" else None
        return stored is not None and stored.data_type == onnx.TensorProto.INT8


def _reads_any(node: Any, names: set[str]) -> bool:
    return not names.isdisjoint(read_by(node))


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
        is_no_layer = is_no_layer or wiring.scales_stored_integers(node)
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
