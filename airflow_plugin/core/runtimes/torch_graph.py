"""Layers and quantisation in an exported PyTorch graph."""

import re
from collections.abc import Iterator
from typing import Any

from airflow_plugin.core.documents.model import Structure
from airflow_plugin.core.documents.recording import Layer

_WEIGHTED = ("conv1d", "conv2d", "conv3d", "convolution", "conv_transpose2d", "linear", "addmm")
_FUSED_FOLLOWERS = ("batch_norm", "relu", "relu6", "hardtanh", "quantize_per_tensor", "dequantize_per_tensor")
_NO_ARITHMETIC = (
    "view", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze", "contiguous", "dropout",
    "getitem", "slice", "select", "clone", "expand", "to", "sym_size",
)  # fmt: skip


def _operator_name(node: Any) -> str:
    """Return "relu" for aten.relu_.default, for example."""
    return str(getattr(node.target, "__name__", node.target)).split(".")[0].rstrip("_")


def chains(graph: Any) -> Iterator[list[Any]]:
    """Yield each layer as a chain: an operator, with the normalisation, activation and rounding that follow it.

    Quantisation folds and adds such nodes, so only a chain's end is comparable between two graphs.
    """
    taken = set()
    for node in graph.nodes:
        is_float = getattr(getattr(node.meta.get("val"), "dtype", None), "is_floating_point", False)
        if node.op != "call_function" or node in taken or "quantize" in _operator_name(node) or not is_float:
            continue
        chain = [node]
        while len(users := list(chain[-1].users)) == 1 and _operator_name(users[0]) in _FUSED_FOLLOWERS:
            chain += users
        if _operator_name(chain[-1]) == "quantize_per_tensor":  # Each consumer dequantises for itself.
            chain += list(chain[-1].users)[:1]
        taken.update(chain)
        if _operator_name(node) not in _NO_ARITHMETIC:
            yield chain


def channels_last_inputs(graph: Any) -> set[str]:
    """Return the images that may be laid out channels last, which makes convolutions on a CPU a fifth faster.

    None may where an operator depends on strides, or where the last bits decide how a simulated integer rounds.
    """
    if any(re.search("view|strided|quantize", _operator_name(node)) for node in graph.nodes):
        return set()
    return {node.name for node in _inputs(graph) if "conv2d" in map(_operator_name, node.users)}


def _inputs(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def layer_name(node: Any) -> str:
    """Return the path of the module that the node came from, or else its operator."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0] if stack else "") or _operator_name(node)


def _limits(node: Any) -> tuple[float, float] | None:
    """Return the lowest and highest real value that a quantising or dequantising node lets through."""
    if "quantize_per_tensor" not in _operator_name(node) or not isinstance(node.args[1], float):
        return None
    scale, zero_point, low, high = node.args[1:5]
    return (low - zero_point) * scale, (high - zero_point) * scale


def describe_layer(chain: list[Any], shape: tuple[int, ...]) -> Layer:
    kind = _operator_name(chain[0])
    return Layer(
        name=layer_name(chain[0]), operator=kind, shape=shape, has_weights=kind in _WEIGHTED, limits=_limits(chain[-1])
    )


def structure(graph: Any) -> Structure:
    operators = [chain[0] for chain in chains(graph)]
    in_float = [node for node in operators if not _computes_on_integers(node)]
    quantized = any(map(_holds_integers, graph.nodes))
    input_limits = {}
    for node in _inputs(graph):
        if node.users and (limits := _limits(next(iter(node.users)))):
            input_limits[node.name] = limits
    return Structure(
        quantized=quantized,
        simulated_int8=quantized,
        operators=len(operators),
        float_operators=[f"{_operator_name(node)} ({layer_name(node)})" for node in in_float],
        input_limits=input_limits,
    )


def _holds_integers(node: Any) -> bool:
    """Tell whether the node's values are dequantised integers, which is how PyTorch simulates INT8."""
    if _operator_name(node) in _NO_ARITHMETIC:
        return any(map(_holds_integers, node.all_input_nodes))
    return _operator_name(node).startswith("dequantize")


def _computes_on_integers(node: Any) -> bool:
    deciding_inputs = node.all_input_nodes[1:2] if _operator_name(node) in _WEIGHTED else node.all_input_nodes
    return any(map(_holds_integers, deciding_inputs))
