"""The main graph of a .tflite as the passes see it."""

import copy
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.feeding import dequantize
from airflow_plugin.core.backends.passes.graph import EditableGraph, Kind, Operation, along
from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.backends.tflite.edits import number_of_operator, repack, unpacked
from airflow_plugin.core.backends.tflite.graph import TfliteGraph
from airflow_plugin.core.backends.tflite.runtime import LiteRtRuntime
from airflow_plugin.core.base.temporary import temporary_folder
from airflow_plugin.core.data.blocks import Array, Arrays

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("LEAKY_RELU", "PAD", "TRANSPOSE", "MEAN", "SUM", "REDUCE_MAX"), "keeps"),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), "reshape"),
    **dict.fromkeys(("RELU", "RELU6"), "relu"),
    "LOGISTIC": "sigmoid",
    "HARD_SWISH": "hard_swish",
}
_POOLINGS = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
_AXES_OF_THE_WEIGHTS = {"CONV_2D": (3, 0), "DEPTHWISE_CONV_2D": (3, 3), "FULLY_CONNECTED": (1, 0)}
_TYPES, _FUSED = schema.TensorType, schema.ActivationFunctionType
_NUMPY_TYPES = {_TYPES.FLOAT32: np.float32, _TYPES.INT32: np.int32, _TYPES.INT64: np.int64, _TYPES.INT8: np.int8}
_VERSION_OF_DEQUANTIZING_BY_CHANNEL = 5


class EditableTflite(EditableGraph):
    """A tensor goes by its number."""

    image_channel_axis = 3
    shows_only_rounded_values = True

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._content = path.read_bytes()
        self._model, view = unpacked(self._content), TfliteGraph(self._content)
        self._graph = self._model.subgraphs[0]
        self._signature = next((name for name, number in view.signatures().items() if number == 0), None)
        self.outputs = list(map(str, self._graph.outputs))
        self.interface = set(map(str, (*self._graph.inputs, *self._graph.outputs)))
        self._stored: dict[object, int] = {}
        self.steps = []
        for operator, seen in zip(self._graph.operators, view.operators, strict=True):
            operator.inputs = [] if operator.inputs is None else list(operator.inputs)
            if seen.kind != "SHAPE":
                computed = [str(index) for index in seen.inputs if not self._is_constant(index)]
                self.steps.append(step := Operation("other", computed, list(map(str, seen.outputs)), operator))
                if computed:
                    self._describe(step, seen.kind)
        for number, step in enumerate(step for step in self.steps if step.input_axis is not None):
            step.name = f"{number} {list(self._tensor(step, 1).shape)}"

    def _tensor(self, step: Operation, place: int) -> Any:
        return self._graph.tensors[step.native.inputs[place]]

    def _is_constant(self, index: int) -> bool:
        return self._model.buffers[self._graph.tensors[index].buffer].data is not None

    def _describe(self, step: Operation, kind: str) -> None:
        inputs = step.native.inputs
        fused = getattr(step.native.builtinOptions, "fusedActivationFunction", _FUSED.NONE)
        step.clips = fused not in (_FUSED.NONE, _FUSED.RELU, _FUSED.RELU6)
        step.ceiling = 6 if kind == "RELU6" or fused == _FUSED.RELU6 else None
        reads_only_the_first = step.inputs == [str(inputs[0])]
        if kind in ("ADD", "SUB", "MUL"):
            step.kind = "product" if kind == "MUL" else "sum" if len(step.inputs) == 2 else "shift"
            step.constant = int(not self._is_constant(inputs[0]))
        elif kind == "CONCATENATION":
            step.kind = "join"
        elif kind == "GATHER" and self._is_constant(inputs[0]) and self._tensor(step, 0).type == _TYPES.FLOAT32:
            step.constant, step.output_axis = 0, 0
        elif kind in _AXES_OF_THE_WEIGHTS and reads_only_the_first and self._tensor(step, 1).sparsity is None:
            step.kind, step.channel_axis, (axis, step.output_axis) = "weighted", -1, _AXES_OF_THE_WEIGHTS[kind]
            is_grouped = self._tensor(step, 1).shape[axis] != self._tensor(step, 0).shape[-1]
            step.input_axis = None if is_grouped else axis
            step.bias = 2 if len(inputs) > 2 and inputs[2] >= 0 else None
        elif kind in _POOLINGS and reads_only_the_first:
            step.kind, step.channel_axis = "keeps", -1
        elif kind in _KINDS and (reads_only_the_first or _KINDS[kind] == "reshape"):
            step.kind, step.inputs = _KINDS[kind], [str(inputs[0])]
            if kind == "TRANSPOSE":
                step.order = self.read(step, 1).tolist()
            elif kind in ("MEAN", "SUM", "REDUCE_MAX"):
                step.reduced = self.read(step, 1).ravel().tolist()

    def values(self, names: Collection[str], samples: CalibrationSet) -> Iterator[Arrays]:
        with temporary_folder() as folder:
            self.save(folder / "model.tflite")
            runtime = LiteRtRuntime(folder / "model.tflite", RuntimeOptions(self._signature))
        for sample in samples.fed_to(runtime):
            yield {
                str(index): dequantize(values, *(runtime.graph.quantization(index) or (None, 0)))
                for index, values in runtime.tensors_after(sample, map(int, names))
            }

    def read(self, step: Operation, place: int) -> Array:
        tensor = self._tensor(step, place)
        content = self._model.buffers[tensor.buffer].data
        values = np.frombuffer(content, _NUMPY_TYPES[tensor.type]).reshape(() if tensor.shape is None else tensor.shape)
        return values if (scales := _scales_of(tensor)) is None else values * scales

    def holds_integers(self, step: Operation) -> bool:
        return _scales_of(self._tensor(step, step.constant)) is not None

    def write(self, step: Operation, place: int, values: Array) -> None:
        tensor = self._tensor(step, place)
        dtype: Any = _NUMPY_TYPES[tensor.type]
        if (scales := _scales_of(tensor)) is not None:
            limits = np.iinfo(dtype)
            values = np.clip(np.rint(values / scales), limits.min, limits.max)
        if sum(list(operator.inputs).count(step.native.inputs[place]) for operator in self._graph.operators) > 1:
            step.native.inputs[place] = self._add_tensor(tensor := copy.copy(tensor))
        self._fill(tensor, values.astype(dtype))

    def _add_tensor(self, tensor: Any) -> int:
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def _fill(self, tensor: Any, values: Array) -> None:
        self._model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        tensor.buffer, tensor.shape = len(self._model.buffers) - 1, list(values.shape)

    def _constant(self, step: Operation, role: str, values: Array) -> int:
        tensor = schema.TensorT(name=self._name_for(step, role), type=_TYPES.FLOAT32)
        self._fill(tensor, values.astype(np.float32))
        return self._add_tensor(tensor)

    def _name_for(self, step: Operation, role: str) -> bytes:
        """The part before the last slash names the layer that a tensor belongs to."""
        return (self._graph.tensors[step.native.outputs[0]].name or b"").rstrip(b";") + f"_{role}".encode()

    def _put_before(self, step: Operation, operator: Any, role: str) -> int:
        """Add an operator whose output has the shape of its first input, and return that output."""
        output = copy.copy(self._graph.tensors[operator.inputs[0]])
        output.name, output.buffer, output.type, output.quantization = (
            self._name_for(step, role),
            0,
            _TYPES.FLOAT32,
            None,
        )
        operator.outputs = [self._add_tensor(output)]
        place = next(place for place, other in enumerate(self._graph.operators) if other is step.native)
        self._graph.operators.insert(place, operator)
        return int(operator.outputs[0])

    def _operator(self, kind: str, inputs: list[int], options: Any = None, version: int = 1) -> Any:
        code = getattr(schema.BuiltinOperator, kind)
        return schema.OperatorT(
            opcodeIndex=number_of_operator(self._model, schema.OperatorCodeT(code, None, version, code)),
            inputs=inputs,
            builtinOptionsType=getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0,
            builtinOptions=options,
        )

    def _product(self, first: int, second: int) -> Any:
        return self._operator("MUL", [first, second], schema.MulOptionsT())

    def multiply_gates_input(self, step: Operation, factors: Array) -> str:
        source, is_hard = step.native.inputs[0], step.kind != "sigmoid"
        options = schema.DepthwiseConv2DOptionsT(
            schema.Padding.VALID, 1, 1, 1, _FUSED.RELU6 if is_hard else _FUSED.NONE
        )
        slopes = self._constant(step, "slopes", factors.reshape(1, 1, 1, -1))
        bias = self._constant(step, "offsets", np.full(len(factors), 3 * is_hard))
        product = self._put_before(step, self._operator("DEPTHWISE_CONV_2D", [source, slopes, bias], options), "gate")
        if is_hard:  # A hard swish is x · relu6(x + 3) / 6.
            sixth = self._constant(step, "sixth", np.array([1 / 6]))
            gated = self._product(source, self._put_before(step, self._product(product, sixth), "share"))
            vars(step.native).update(vars(gated), outputs=step.native.outputs)
        else:
            step.native.inputs[0] = product
        return str(product)

    def multiply_input(self, steps: Sequence[Operation], factors: Array) -> None:
        operator = self._product(steps[0].native.inputs[0], self._constant(steps[0], "factors", factors))
        product = self._put_before(steps[0], operator, "smoothed")
        for step in steps:
            step.native.inputs[0] = product

    def store_as_integers(self, step: Operation, integers: Array, scales: Array) -> None:
        weights = self._tensor(step, step.constant)
        if (key := (weights.buffer, integers.shape, step.output_axis)) not in self._stored:
            self._stored[key] = self._dequantized(step, weights.name, integers, scales)
        step.native.inputs[step.constant] = self._stored[key]

    def _dequantized(self, step: Operation, name: bytes, integers: Array, scales: Array) -> int:
        parameters = schema.QuantizationParametersT(
            scale=scales, zeroPoint=np.zeros(len(scales), np.int64), quantizedDimension=step.output_axis
        )
        self._fill(stored := schema.TensorT(name=name + b"_int8", type=_TYPES.INT8, quantization=parameters), integers)
        conversion = self._operator("DEQUANTIZE", [self._add_tensor(stored)], None, _VERSION_OF_DEQUANTIZING_BY_CHANNEL)
        self._graph.tensors[index := self._put_before(step, conversion, "weights")].name = name
        return index

    def save(self, path: Path) -> None:
        repack(self._model, self._content, path)


def _scales_of(tensor: Any) -> Array | None:
    scales = tensor.quantization and tensor.quantization.scale
    if scales is None or tensor.type == _TYPES.FLOAT32:
        return None
    rank = 0 if tensor.shape is None else len(tensor.shape)
    return along(np.asarray(scales, np.float64), tensor.quantization.quantizedDimension, rank)
