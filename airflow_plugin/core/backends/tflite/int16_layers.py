"""A .tflite in which only some layers have 16-bit activations.

TensorFlow quantises a whole model to 8 bits or to 16. So the chosen layers are moved from its 16-bit model into its
8-bit one, with a conversion wherever the two meet. Every scale and every weight is still TensorFlow's own.
"""

import copy
from collections.abc import Collection
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from airflow_plugin.core.backends.tflite.edits import drop_unread_weights, number_of_operator, packed, unpacked
from airflow_plugin.core.backends.tflite.graph import Operator, TfliteGraph
from airflow_plugin.core.base.errors import InputError

_CONVERSIONS = (schema.BuiltinOperator.QUANTIZE, schema.BuiltinOperator.DEQUANTIZE)
_CONVERSION_VERSION = 2


def with_int16_layers(in_float: TfliteGraph, int8: bytes, int16: bytes, places: Collection[int]) -> bytes:
    """Return the 8-bit model with the 16-bit model's layers at these places among the float model's layers."""
    narrow, wide = TfliteGraph(int8), TfliteGraph(int16)
    if len({tuple(layer.kind for layer in graph.layers()) for graph in (in_float, narrow, wide)}) > 1:
        raise InputError("TensorFlow lays this model out differently in 8 and in 16 bits, so the two cannot be mixed")
    twins = {
        narrow.operators.index(layer): twin
        for place, (layer, twin) in enumerate(zip(narrow.layers(), wide.layers(), strict=True))
        if place in places and wide.dtype(twin.outputs[0]) == "int16"
    }
    graft = _Graft(unpacked(int8), unpacked(int16))
    for number, operator in enumerate(narrow.operators):
        if number in twins:
            graft.add_wide(number, wide.operators.index(twins[number]))
        else:
            graft.add_narrow(number, operator)
    return packed(graft.finish(), len(int8))


class _Graft:
    """Builds the main graph's operators again. Tensors keep their numbers, and the 16-bit ones are added after them."""

    def __init__(self, model: Any, donor: Any) -> None:
        self._model, self._donor = model, donor
        self._graph, self._donor_graph = model.subgraphs[0], donor.subgraphs[0]
        self._operators: list[Any] = []
        self._adopted: dict[int, int] = {}
        """The number that each of the donor's tensors has in this model."""
        self._finest: dict[int, int] = {}
        """For a tensor that is a rounded copy of another: that other one."""

    def add_narrow(self, number: int, layer: Operator) -> None:
        operator = self._graph.operators[number]
        if layer.kind == "QUANTIZE":
            self._finest[layer.outputs[0]] = self._finest.get(layer.inputs[0], layer.inputs[0])
        elif layer.kind == "DEQUANTIZE" and self._is_int16(finest := self._finest.get(layer.inputs[0])):
            operator.inputs = [finest]
        self._operators.append(operator)

    def add_wide(self, number: int, donor_number: int) -> None:
        operator, twin = self._graph.operators[number], copy.copy(self._donor_graph.operators[donor_number])
        twin.opcodeIndex = number_of_operator(self._model, self._donor.operatorCodes[twin.opcodeIndex])
        twin.inputs = [self._wide_input(*pair) for pair in zip(operator.inputs, twin.inputs, strict=True)]
        twin.outputs = list(map(self._adopt, twin.outputs))
        self._operators.append(twin)
        for own, wide in zip(operator.outputs, twin.outputs, strict=True):
            self._finest[own] = wide
            self._convert(wide, own)

    def _wide_input(self, own: int, donors: int) -> int:
        if own < 0 or donors in self._adopted:
            return self._adopted.get(donors, own)
        tensor = self._donor_graph.tensors[donors]
        if self._donor.buffers[tensor.buffer].data is not None:  # A weight or a bias.
            return self._adopt(donors)
        if tensor.type != schema.TensorType.INT16:  # Such as a shape.
            return own
        self._convert(self._finest.get(own, own), self._adopt(donors))
        return self._adopted[donors]

    def _adopt(self, donors: int) -> int:
        tensor = copy.copy(self._donor_graph.tensors[donors])
        self._model.buffers.append(self._donor.buffers[tensor.buffer])
        tensor.name, tensor.buffer = tensor.name + b"_int16", len(self._model.buffers) - 1
        self._graph.tensors.append(tensor)
        self._adopted[donors] = len(self._graph.tensors) - 1
        return self._adopted[donors]

    def _is_int16(self, index: int | None) -> bool:
        return index is not None and self._graph.tensors[index].type == schema.TensorType.INT16

    def _convert(self, source: int, target: int) -> None:
        kind = _CONVERSIONS[self._graph.tensors[target].type == schema.TensorType.FLOAT32]
        code = schema.OperatorCodeT(deprecatedBuiltinCode=kind, builtinCode=kind, version=_CONVERSION_VERSION)
        self._operators.append(
            schema.OperatorT(opcodeIndex=number_of_operator(self._model, code), inputs=[source], outputs=[target])
        )

    def finish(self) -> Any:
        """Drop the conversions that nothing reads, and the weights of the layers that were replaced."""
        needed, kept = set(self._graph.outputs), []
        for operator in reversed(self._operators):
            is_conversion = self._model.operatorCodes[operator.opcodeIndex].builtinCode in _CONVERSIONS
            if not is_conversion or operator.outputs[0] in needed:
                needed.update(operator.inputs, operator.outputs)
                kept.append(operator)
        self._graph.operators = kept[::-1]
        drop_unread_weights(self._model)
        return self._model
