"""Converting a PyTorch program to ONNX, with PyTorch's own exporter."""

import ast
from pathlib import Path
from typing import Any

import torch
from onnx_ir.passes.common import NameFixPass

from airflow_plugin.core.backends.onnx.layers import OPERATORS_WITH_WEIGHTS, numbering
from airflow_plugin.core.backends.onnx.reading import LARGEST_SINGLE_FILE_BYTES
from airflow_plugin.core.backends.torch.exporting import explaining_torch, trace_again
from airflow_plugin.core.backends.torch.runtime import TorchRuntime
from airflow_plugin.core.data.blocks import Arrays

_OPSET = 18
"""The exporter's own, so that nothing is converted, and old enough for the servers in use."""


def export_to_onnx(runtime: TorchRuntime, sample: Arrays, batch_size: int | None, path: Path) -> None:
    program = trace_again(runtime, sample, batch_size)
    with explaining_torch("export the model to ONNX"):
        exported = torch.onnx.export(
            program,
            input_names=[tensor.name for tensor in runtime.inputs],
            output_names=[tensor.name for tensor in runtime.outputs],
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    _name_layers_after_their_modules(exported.model.graph)
    NameFixPass()(exported.model)  # An output's key may be the name of an input, or of a value within.
    _drop_notes(exported.model)
    weight_bytes = sum(value.const_value.nbytes for value in exported.model.graph.initializers.values())
    exported.save(path, external_data=weight_bytes > LARGEST_SINGLE_FILE_BYTES)


def _name_layers_after_their_modules(graph: Any) -> None:
    """A user knows "layer1.0.conv2" in a report or in keep_float, and not "node_conv2d_2"."""
    unique = numbering()
    for node in graph:
        if node.op_type in OPERATORS_WITH_WEIGHTS and (module := _module_of(node)):
            node.name = unique(module)


def _module_of(node: Any) -> str:
    """A convolution that took in its batch normalisation has that one's notes, but its weight keeps its name.

    A tied weight has the name of only one of its modules, so it counts only within the module that the notes name.
    """
    weights = [value.name for value in node.inputs if value is not None and value.is_initializer()]
    *modules, own_name = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['']"))
    module = modules[-1] if modules and "batch_norm" not in own_name else ""
    own_weights = (
        name for name in weights if name.endswith(".weight") and (not module or name.startswith(f"{module}."))
    )
    return str(next(own_weights, module).removesuffix(".weight"))


def _drop_notes(model: Any) -> None:
    """They name this machine's files and this process's addresses, and would change the bytes in every run."""
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        for part in (graph, *graph, *values):
            part.metadata_props.clear()
