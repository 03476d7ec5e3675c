"""Layers and quantisation in an exported PyTorch graph."""

import re
from collections.abc import Iterator
from typing import Any

from airflow_plugin.core.documents.model import Structure
from airflow_plugin.core.documents.recording import Layer

_OPERATORS_WITH_WEIGHTS = ("conv1d", "conv2d", "conv3d", "convolution", "conv_transpose2d", "linear", "addmm")
_OPERATORS_FUSED_INTO_THE_PREVIOUS = (
    "batch_norm",
    "relu",
    "relu6",
    "hardtanh",
    "quantize_per_tensor",
    "dequantize_per_tensor",
)
_OPERATORS_WITHOUT_ARITHMETIC = (
    "view", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze", "contiguous", "dropout",
    "getitem", "slice", "select", "clone", "expand", "to", "sym_size", "split", "split_with_sizes", "chunk", "unbind",
    "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like",
)  # fmt: skip


def _operator_name(node: Any) -> str:
    """Return "relu" for aten.relu_.default, for example."""
    return str(getattr(node.target, "__name__", node.target)).split(".")[0].rstrip("_")


def chains(graph: Any) -> Iterator[list[Any]]:
    """Yield each layer as a chain: an operator, with the normalisation, activation and rounding that follow it.

    Quantisation folds and adds such nodes, so only a chain's end is comparable between two graphs.
    """
    nodes_in_a_chain: set[Any] = set()
    for node in graph.nodes:
        if node in nodes_in_a_chain or not _starts_a_layer(node):
            continue
        chain = [node]
        while follower := _fused_follower(chain[-1]):
            chain.append(follower)
        if _operator_name(chain[-1]) == "quantize_per_tensor":
            # Each consumer then has a dequantising node of its own. They give the same values, so the first will do.
            chain += list(chain[-1].users)[:1]
        nodes_in_a_chain.update(chain)
        if _operator_name(node) not in _OPERATORS_WITHOUT_ARITHMETIC:
            yield chain


def _starts_a_layer(node: Any) -> bool:
    return node.op == "call_function" and _gives_floats(node) and "quantize" not in _operator_name(node)


def _gives_floats(node: Any) -> bool:
    result = node.meta.get("val")
    tensors = result if isinstance(result, tuple | list) else [result]  # A GRU, for one, gives several.
    return any(hasattr(tensor, "dtype") and tensor.dtype.is_floating_point for tensor in tensors)


def _fused_follower(node: Any) -> Any:
    """Return the node's only consumer if that belongs to the same layer, or else None."""
    consumers = list(node.users)
    if len(consumers) == 1 and _operator_name(consumers[0]) in _OPERATORS_FUSED_INTO_THE_PREVIOUS:
        return consumers[0]
    return None


def channels_last_inputs(graph: Any) -> set[str]:
    """Return the names of the inputs that may be laid out channels last, which makes convolutions a fifth faster.

    The set is empty if an operator depends on the layout, or if the model simulates INT8, whose rounding could change.
    """
    if any(re.search("view|strided|quantize", _operator_name(node)) for node in graph.nodes):
        return set()
    return {node.name for node in _inputs(graph) if "conv2d" in map(_operator_name, node.users)}


def _inputs(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def layer_name(node: Any) -> str:
    """Return the path of the module that the node came from, or else its operator."""
    return module_path(node) or _operator_name(node)


def module_path(node: Any) -> str:
    """Return the path of the innermost module that the node came from, which is empty for the model itself."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return str(paths[-1]) if paths else ""


def has_weights(node: Any) -> bool:
    return _operator_name(node) in _OPERATORS_WITH_WEIGHTS


def _representable_range(node: Any) -> tuple[float, float] | None:
    """Return the lowest and highest real value that a quantising or dequantising node lets through."""
    if "quantize_per_tensor" not in _operator_name(node):
        return None
    scale, zero_point, low, high = node.args[1:5]
    if not isinstance(scale, float):  # It is computed while the model runs.
        return None
    return (low - zero_point) * scale, (high - zero_point) * scale


def describe_layer(chain: list[Any], shape: tuple[int, ...]) -> Layer:
    return Layer(
        name=layer_name(chain[0]),
        operator=_operator_name(chain[0]),
        shape=shape,
        has_weights=has_weights(chain[0]),
        weights=weight_count(chain[0]),
        limits=_representable_range(chain[-1]),
    )


def weight_dequantizations(graph: Any) -> list[Any]:
    """Return the nodes that turn stored integers into float, and so give the same in every call."""
    dequantizing = [node for node in graph.nodes if node.op == "call_function" and "dequantize" in _operator_name(node)]
    return [node for node in dequantizing if all(source.op == "get_attr" for source in node.all_input_nodes)]


def weight_count(node: Any) -> int:
    return sum(weight.meta["val"].numel() for weight in _weights_of(node))


def _weights_of(node: Any) -> list[Any]:
    """Return the stored matrices and kernels that the node reads, directly or once they are dequantised or reshaped."""
    weights = []
    for source in node.all_input_nodes:
        if source.op == "get_attr" and getattr(source.meta.get("val"), "ndim", 0) > 1:
            weights.append(source)
        elif _operator_name(source).startswith("dequantize") or _operator_name(source) in _OPERATORS_WITHOUT_ARITHMETIC:
            weights += _weights_of(source) if source.op == "call_function" else []
    return weights


def _share_in_float(operators: list[Any]) -> float | None:
    weights = {weight for node in operators for weight in _weights_of(node)}
    total = sum(weight.meta["val"].numel() for weight in weights)
    return sum(weight.meta["val"].numel() for weight in weights if _gives_floats(weight)) / total if total else None


def structure(graph: Any) -> Structure:
    operators = [chain[0] for chain in chains(graph)]
    in_float = [node for node in operators if not _computes_on_integers(node)]
    quantized = any(map(_holds_integers, graph.nodes))
    input_limits = {}
    for node in _inputs(graph):
        first_consumer = next(iter(node.users), None)
        limits = _representable_range(first_consumer) if first_consumer else None
        if limits:
            input_limits[node.name] = limits
    return Structure(
        quantized=quantized,
        mode="int8" if quantized else None,
        simulated_int8=quantized,
        operators=len(operators),
        float_operators=[f"{_operator_name(node)} ({layer_name(node)})" for node in in_float],
        float_weights=_share_in_float(operators),
        input_limits=input_limits,
    )


def _holds_integers(node: Any) -> bool:
    """Tell whether the node's values are dequantised integers, which is how PyTorch simulates INT8."""
    if _operator_name(node) in _OPERATORS_WITHOUT_ARITHMETIC:
        return any(map(_holds_integers, node.all_input_nodes))
    return _operator_name(node).startswith("dequantize")


def _computes_on_integers(node: Any) -> bool:
    """A layer with weights counts as INT8 if its weights are, and any other if every activation that it reads is."""
    if has_weights(node):
        return any(map(_holds_integers, node.all_input_nodes[1:2]))
    if any(map(_gives_floats, _weights_of(node))):
        return False
    activations = [source for source in node.all_input_nodes if _gives_floats(source) and source.op != "get_attr"]
    return bool(activations) and all(map(_holds_integers, activations))
