"""Changes to an ONNX model that make up for what ONNX Runtime's quantiser does to it, or leaves undone."""

import contextlib
import copy
import graphlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from airflow_plugin.core.backends.onnx.graph import OnnxGraph
from airflow_plugin.core.backends.onnx.layers import (
    DEQUANTIZE,
    FLOAT_TYPES,
    OPERATORS_WITH_WEIGHTS,
    Wiring,
    branches_of,
    first_output,
    numbering,
    read_by,
    with_inner_nodes,
)
from airflow_plugin.core.backends.onnx.reading import read_model, read_values
from airflow_plugin.core.backends.passes.graph import along
from airflow_plugin.core.data.blocks import Array

_PLACES_OF_AN_LSTMS_WEIGHTS_AND_ZERO_POINTS = (1, 2, 9, 11)
_LARGEST_BIAS = 2**30
"""The products are added to it in 32 bits."""


@contextlib.contextmanager
def editing(source: Path, destination: Path) -> Iterator[Any]:
    """Yield the model, and then write it. Its data files are not read, so both paths must be in one folder."""
    model = read_model(source)
    yield model
    destination.write_bytes(model.SerializeToString())


def name_nodes_after_their_modules(model: Any) -> None:
    """PyTorch's tracer writes "/model/blocks/blocks.0/conv/Conv" for what the model calls "blocks.0.conv"."""
    unique = numbering()
    for node in model.graph.node:
        *scopes, operator = node.name.removeprefix("/model").split("/")[1:] or [node.name]
        outer = [scope for scope, inner in itertools.pairwise([*scopes, ""]) if not inner.startswith(f"{scope}.")]
        is_the_module = outer and operator in OPERATORS_WITH_WEIGHTS
        node.name = unique(".".join(outer if is_the_module else [*outer, operator]))


def name_every_node(model: Any) -> None:
    """The quantiser knows a node only by its name, so give each the one that a report of the float model shows."""
    for node in with_inner_nodes(model.graph.node):
        node.name = node.name or first_output(node)


def restore_layer_names(graph: OnnxGraph, names_by_output: dict[str, str]) -> None:
    """Give each layer that was fused or split the name of the user's layer with the same output."""
    in_use = {node.name for node in graph.nodes} | {layer.name for layer in graph.layers}
    for layer in graph.layers:
        name = names_by_output.get(layer.float_output, layer.name)
        if name != layer.name and name not in in_use:
            layer.nodes[0].name = name
    readers = {name: node for node in graph.nodes for name in node.input}
    for node in reversed([layer.nodes[0] for layer in graph.layers]):  # Such as the hard sigmoid within a hard swish.
        reader = readers.get(first_output(node)) if node.name.startswith("_inlfunc_") else None
        if reader and (name := f"{reader.name}.{node.op_type}") not in in_use:
            node.name = name
            in_use.add(name)


def separate_shared_constants(model: Any, nodes_in_float: Collection[str]) -> None:
    """Copy a constant for each way in which it is used, since the quantiser makes only one form of it.

    A tied embedding needs its scales along another axis than the head does, and a layer in float needs none.
    """
    floats = {tensor.name: tensor for tensor in model.graph.initializer if tensor.data_type in FLOAT_TYPES}
    names_by_use: defaultdict[str, dict[object, str]] = defaultdict(dict)
    for node in model.graph.node:
        is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        for place, name in enumerate(node.input):
            if name not in floats:
                continue
            role = (node.op_type, place, is_transposed) if node.op_type in OPERATORS_WITH_WEIGHTS else None
            use, names = "in float" if node.name in nodes_in_float else role, names_by_use[name]
            if names and use not in names:
                copy = model.graph.initializer.add()
                copy.CopyFrom(floats[name])
                copy.name = names[use] = f"{name}_copy_{len(names)}"
            node.input[place] = names.setdefault(use, name)


def shield_float_layers(model: Any, graph: OnnxGraph) -> None:
    """When it loads a model, ONNX Runtime quantises any layer that lies between quantised ones, and with one scale.

    A sum of one term, put before each float layer, changes no value and is not optimised away, so it prevents that.
    """
    dequantized = {node.output[0] for node in model.graph.node if node.op_type == DEQUANTIZE}
    in_float = {first_output(layer.nodes[0]) for layer in graph.layers if layer.weights and not layer.is_quantized}
    for place in reversed(range(len(model.graph.node))):
        node = model.graph.node[place]
        if first_output(node) in in_float and node.input[0] in dequantized:
            source, node.input[0] = node.input[0], f"{first_output(node)}_input_in_float"
            model.graph.node.insert(place, onnx.helper.make_node("Sum", [source], [node.input[0]], node.input[0]))


def make_lstm_weights_unsigned(model: Any, folder: Path) -> None:
    """The quantiser gives an LSTM signed weights whatever is asked. Add 128 to them and to their zero points."""
    lstms = [node for node in with_inner_nodes(model.graph.node) if node.op_type == "DynamicQuantizeLSTM"]
    names = {node.input[place] for node in lstms for place in _PLACES_OF_AN_LSTMS_WEIGHTS_AND_ZERO_POINTS}
    for graph in (model.graph, *branches_of(with_inner_nodes(model.graph.node))):
        for tensor in graph.initializer:
            if tensor.name in names and tensor.data_type == onnx.TensorProto.INT8:
                shifted = read_values(tensor, folder).astype(np.int16) + 128
                tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(shifted, np.uint8), tensor.name))


def put_nodes_in_order(model: Any) -> None:
    """The quantiser can put an If before a node whose output only its branches read, which is not valid."""
    nodes = list(model.graph.node)
    if branches_of(nodes):
        places = {name: place for place, node in enumerate(nodes) for name in node.output}
        needs = {
            place: sorted(places[name] for name in read_by(node) & places.keys()) for place, node in enumerate(nodes)
        }
        ordered = [copy.copy(nodes[place]) for place in graphlib.TopologicalSorter(needs).static_order()]
        del model.graph.node[:]
        model.graph.node.extend(ordered)


def flatten_biases(model: Any) -> None:
    """The quantiser gives a Gemm's bias of [1, N] its scales along the wrong axis."""
    wiring = Wiring(model.graph, {})
    for name, bias in wiring.constants.items():
        uses = {(node.op_type, node.input[2:] == [name]) for node in wiring.readers[name]}
        if uses == {("Gemm", True)} and len(bias.dims) == 2 and bias.dims[0] == 1:
            del bias.dims[0]
            for stated in [value for value in model.graph.value_info if value.name == name]:
                model.graph.value_info.remove(stated)


def drop_unused_opsets(model: Any) -> None:
    """The optimiser imports the newest version of every domain, and an older ONNX Runtime refuses the file for that."""
    nodes = with_inner_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])
    used = {"", "ai.onnx", *(node.domain for node in nodes)}
    for unused in [entry for entry in model.opset_import if entry.domain not in used]:
        model.opset_import.remove(unused)


def oldest_ir_version(model: Any, of_the_source: int) -> int:
    return max(of_the_source, int(onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)))


def make_room_for_biases(model: Any, in_float: Mapping[str, Array]) -> None:
    """Widen the scale of each channel whose weights are so small that its bias does not fit into 32 bits.

    A bias has the scale of the weights times that of the input. With unsigned weights, the quantiser just cuts it off.
    """
    wiring = Wiring(model.graph, {})

    def read(name: str) -> Array:
        return np.asarray(onnx.numpy_helper.to_array(wiring.constants[name]))

    def write(name: str, values: Array) -> None:
        wiring.constants[name].CopyFrom(onnx.numpy_helper.from_array(np.asarray(values, read(name).dtype), name))

    for node in model.graph.node:
        writers = [wiring.writers[name] for name in node.input[1:] if name in wiring.writers]
        conversions = [writer for writer in writers if writer.op_type == DEQUANTIZE]
        if node.op_type not in ("Conv", "Gemm") or len(conversions) != 2:
            continue
        weights, bias = conversions
        wanted = in_float.get(bias.input[0].removesuffix("_quantized"))
        if wanted is None or len(wiring.readers[weights.output[0]]) > 1:
            continue
        factors = np.maximum(1, np.abs(wanted) / (read(bias.input[1]).astype(float) * _LARGEST_BIAS))
        if factors.max() == 1:
            continue
        integers, scales, zero_points = map(read, weights.input)
        axis = next((entry.i for entry in weights.attribute if entry.name == "axis"), 0)
        factors = factors if scales.size > 1 else np.array(factors.max())
        offsets, divisors = (along(each, axis, integers.ndim).astype(float) for each in (zero_points, factors))
        write(weights.input[0], np.rint((integers - offsets) / divisors) + offsets)
        write(weights.input[1], scales * factors)
        write(bias.input[1], read(bias.input[1]) * factors)
        write(bias.input[0], np.rint(wanted / read(bias.input[1]).astype(float)))
