"""An .onnx as the passes see it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.onnx.layers import (
    DEQUANTIZE,
    Wiring,
    branches_of,
    first_output,
    read_by,
    with_inner_nodes,
)
from airflow_plugin.core.backends.onnx.reading import is_too_large_for_one_file, read_model_with_weights
from airflow_plugin.core.backends.onnx.runtime import open_session, run_session
from airflow_plugin.core.backends.passes.graph import EditableGraph, Kind, Operation, along
from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Arrays

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("LeakyRelu", "Identity", "Transpose", "ReduceMean", "ReduceMax"), "keeps"),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), "reshape"),
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "HardSwish": "hard_swish",
}
_POOLINGS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize")
_SLOPE_OF_A_HARD_SIGMOID = 1 / 6


def _settings(node: Any) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def _is_a_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray)


class EditableOnnx(EditableGraph):
    image_channel_axis = 1
    shows_only_rounded_values = False

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._model = read_model_with_weights(path)
        self._graph = self._model.graph
        stored = {tensor.name for tensor in self._graph.initializer}
        if self._model.ir_version >= onnx.IR_VERSION_2019_1_22:  # Before, every constant had to be an input too.
            for value in [value for value in self._graph.input if value.name in stored]:
                self._graph.input.remove(value)
        wiring = Wiring(self._graph, {})
        self._constants, self._writers = dict(wiring.constants), wiring.writers
        self._before: dict[str, list[Any]] = {}
        """The nodes to put before the one with this first output."""
        self._stored: dict[tuple[str, int | None], str] = {}
        inner = (node for branch in branches_of(self._graph.node) for node in with_inner_nodes(branch.node))
        self.outputs = [value.name for value in self._graph.output]
        self.interface = {value.name for value in (*self._graph.input, *self._graph.output)}
        self.interface |= {name for node in inner for name in node.input}
        self.steps = [self._step(node) for node in self._graph.node if node.op_type not in ("Shape", "Size")]

    def _stored_as(self, name: str) -> Any:
        """Return the constant behind a name, which may be dequantised on its way, or None."""
        writer = self._writers.get(name)
        return self._constants.get(writer.input[0] if writer is not None and writer.op_type == DEQUANTIZE else name)

    def _step(self, node: Any) -> Operation:
        computed = [name for name in node.input if name and self._stored_as(name) is None]
        step = Operation("other", computed, list(node.output), node, node.name)
        if node.domain not in ("", "ai.onnx") or len(node.output) != 1 or not computed:
            return step
        settings, operator = _settings(node), node.op_type
        if operator in ("Add", "Sub", "Mul"):
            step.kind = "product" if operator == "Mul" else "sum" if len(computed) == 2 else "shift"
            step.constant = int(node.input[0] in computed)
        elif operator == "Concat":
            step.kind = "join"
        elif operator == "Gather" and computed == node.input[1:] and not settings.get("axis"):
            if self._stored_as(node.input[0]).data_type == onnx.TensorProto.FLOAT:
                step.constant, step.output_axis = 0, 0
        elif operator in ("Conv", "Gemm", "MatMul", "LayerNormalization"):
            if computed == node.input[:1]:
                self._describe_weights(step, settings)
        elif node.input[0] in computed:
            self._describe_what_has_no_weights(step, settings)
        return step

    def _describe_weights(self, step: Operation, settings: dict[str, Any]) -> None:
        node = step.native
        weights = self._stored_as(node.input[1])
        if node.input[1] in self._constants and weights.data_type != onnx.TensorProto.FLOAT:
            return
        if node.op_type == "Conv":
            groups = settings.get("group", 1)
            is_depthwise = (groups, 1) == tuple(weights.dims[:2])
            step.input_axis, step.output_axis = 1 if groups == 1 else 0 if is_depthwise else None, 0
        elif node.op_type == "LayerNormalization" and len(weights.dims) == 1:
            step.output_axis = 0
        elif node.op_type != "LayerNormalization" and len(weights.dims) == 2 and not settings.get("transA"):
            step.input_axis, step.output_axis = (1, 0) if settings.get("transB") else (0, 1)
        else:
            return
        step.kind, step.channel_axis = "weighted", 1 if node.op_type == "Conv" else -1
        step.bias = 2 if any(node.input[2:]) else None

    def _describe_what_has_no_weights(self, step: Operation, settings: dict[str, Any]) -> None:
        node = step.native
        step.kind, step.order = _KINDS.get(node.op_type, "other"), settings.get("perm")
        if node.op_type in _POOLINGS and not settings.get("extrapolation_value"):
            step.kind, step.channel_axis = "keeps", 1
        elif node.op_type == "HardSigmoid":
            if np.allclose([settings.get("alpha", 0.2), settings.get("beta", 0.5)], [_SLOPE_OF_A_HARD_SIGMOID, 0.5]):
                step.kind = "hard_sigmoid"
        elif node.op_type == "Clip" and len(node.input) == 3 and set(node.input[1:]) <= self._constants.keys():
            if self.read(step, 1) == 0 < self.read(step, 2):
                step.kind, step.ceiling = "relu", self.read(step, 2).item()
        elif node.op_type.startswith("Reduce"):
            has_axes = len(node.input) > 1 and node.input[1] in self._constants
            step.reduced = self.read(step, 1).tolist() if has_axes else settings.get("axes", ())
        if (
            step.kind == "keeps"
            and node.op_type.startswith(("Reduce", "Transpose"))
            and not (step.reduced or step.order)
        ):
            step.kind = "other"
        if step.kind != "other":
            step.inputs = node.input[:1]

    def values(self, names: Collection[str], samples: CalibrationSet) -> Iterator[Arrays]:
        return self._computed(names, samples)

    def outputs_in_turn(self, steps: Sequence[Operation], samples: CalibrationSet) -> Iterator[list[Array]]:
        """Each run goes on from the tensors that the one before it left."""
        known, nodes = list(samples), self._nodes()
        places = {name: place for place, node in enumerate(nodes) for name in node.output}
        last_read = {name: place for place, node in enumerate(nodes) for name in read_by(node)}
        varying = Wiring(self._graph, {}).downstream_of(known[0])
        for step in steps:
            now = places[output := step.outputs[0]]
            alive = {name for name in varying if places.get(name, -1) < now <= last_read.get(name, -1)}
            runs = self._computed({output, *alive} - known[0].keys(), known)
            known = [before | new for before, new in zip(known, runs, strict=True)]
            yield [tensors[output] for tensors in known]
            kept = [name for name in known[0] if name not in places or (name in alive and _is_a_tensor(known[0][name]))]
            known = [{name: tensors[name] for name in kept} for tensors in known]

    def _computed(self, names: Collection[str], given: Iterable[Arrays]) -> Iterator[Arrays]:
        """Run only the nodes that lie between the given tensors and these."""
        session = None
        for tensors in given:
            session = session or open_session(self._part(tensors, names), RuntimeOptions(), is_for_tracing=True)
            yield run_session(session, list(names), tensors)

    def _part(self, given: Arrays, names: Collection[str]) -> bytes:
        needed, nodes = set(names), []
        for node in reversed(self._nodes()):
            if needed.intersection(node.output) - given.keys():
                nodes.append(part := onnx.NodeProto())
                part.CopyFrom(node)  # A given tensor may be one of its several outputs.
                part.output[:] = [f"{name}_again" if name in given else name for name in node.output]
                needed |= read_by(node)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
            for name, array in given.items()
        ]
        constants = [tensor for tensor in self._graph.initializer if tensor.name in needed]
        outputs = list(map(helper.make_empty_tensor_value_info, names))
        model = helper.make_model(
            helper.make_graph(nodes[::-1], "part", inputs, outputs, constants),
            ir_version=max(self._model.ir_version, onnx.IR_VERSION_2019_1_22),  # Older ones list constants as inputs.
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )
        if is_too_large_for_one_file(model):
            raise InputError("the model is too large for a pass that measures its layers")
        return bytes(model.SerializeToString())

    def read(self, step: Operation, place: int) -> Array:
        name = step.native.input[place]
        values = numpy_helper.to_array(self._stored_as(name))
        if name in self._constants:
            return np.asarray(values)
        scales, zero_points = self._quantization_of(name)
        return np.asarray((values - zero_points) * scales)

    def _quantization_of(self, name: str) -> tuple[Array, Array]:
        conversion, rank = self._writers[name], len(self._stored_as(name).dims)
        axis = _settings(conversion).get("axis", 1)
        scales, zero_points, *_ = (
            *(along(numpy_helper.to_array(self._constants[each]), axis, rank) for each in conversion.input[1:]),
            np.zeros(()),
        )
        return scales.astype(float), zero_points.astype(float)

    def write(self, step: Operation, place: int, values: Array) -> None:
        if (name := step.native.input[place]) in self._constants:
            step.native.input[place] = self._constant(name, values.astype(np.float32))
        else:
            stored, (scales, zero_points) = self._stored_as(name), self._quantization_of(name)
            limits = np.iinfo(helper.tensor_dtype_to_np_dtype(stored.data_type))
            integers = np.clip(np.rint(values / scales) + zero_points, limits.min, limits.max)
            stored.CopyFrom(numpy_helper.from_array(integers.astype(limits.dtype), stored.name))

    def holds_integers(self, step: Operation) -> bool:
        return step.native.input[step.constant] not in self._constants

    def _constant(self, name: str, values: Array) -> str:
        while name in self._constants:
            name += "_"
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        self._constants[name] = self._graph.initializer[-1]
        return name

    def _put_before(self, node: Any, operator: str, inputs: Sequence[str], role: str, **settings: Any) -> str:
        output = f"{first_output(node)}_{role}"
        added = helper.make_node(operator, inputs, [output], f"{node.name}.{role}", **settings)
        self._before.setdefault(first_output(node), []).append(added)
        return output

    def multiply_gates_input(self, step: Operation, factors: Array) -> str:
        node, source, is_hard = step.native, step.inputs[0], step.kind != "sigmoid"
        slopes = along(factors * (_SLOPE_OF_A_HARD_SIGMOID if is_hard else 1), 0, 4).astype(np.float32)
        inputs = [source, self._constant(f"{source}_slopes", slopes)]
        if is_hard:
            inputs.append(self._constant(f"{source}_halves", np.full(len(factors), 0.5, np.float32)))
        product = self._put_before(node, "Conv", inputs, "gate", group=len(factors), kernel_shape=[1, 1])
        if not is_hard:
            node.input[0] = product
            return product
        clipping = [product, *(self._constant(f"{source}_end", np.array(end, np.float32)) for end in (0, 1))]
        del node.attribute[:]
        if step.kind == "hard_sigmoid":
            node.op_type, node.input[:] = "Clip", clipping
        else:
            node.op_type, node.input[:] = "Mul", [source, self._put_before(node, "Clip", clipping, "clipped")]
        return product

    def multiply_input(self, steps: Sequence[Operation], factors: Array) -> None:
        source = steps[0].native.input[0]
        inputs = [source, self._constant(f"{source}_factors", factors.astype(np.float32))]
        product = self._put_before(steps[0].native, "Mul", inputs, "smoothed")
        for step in steps:
            step.native.input[0] = product

    def store_as_integers(self, step: Operation, integers: Array, scales: Array) -> None:
        """ONNX Runtime folds a cast and a product as it loads the file. It would run a DequantizeLinear in each call,
        or fuse it into a kernel that rounds the activations too.
        """
        node, name = step.native, step.native.input[step.constant]
        if (key := (name, step.output_axis)) not in self._stored:
            stored = self._constant(f"{name}_quantized", integers)
            scale = self._constant(f"{name}_scale", along(scales, step.output_axis or 0, integers.ndim))
            in_float = self._put_before(node, "Cast", [stored], "steps", to=onnx.TensorProto.FLOAT)
            self._stored[key] = self._put_before(node, "Mul", [in_float, scale], "weights")
        node.input[step.constant] = self._stored[key]

    def _nodes(self) -> list[Any]:
        return [each for node in self._graph.node for each in (*self._before.get(first_output(node), ()), node)]

    def _as_edited(self) -> Any:
        """Return a copy with the added nodes in their places, and without the constants that nothing reads."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        nodes = self._nodes()
        read = self.interface | {name for node in nodes for name in node.input}
        del model.graph.node[:]
        model.graph.node.extend(node for node in nodes if node.op_type != "Constant" or node.output[0] in read)
        for place in reversed(range(len(model.graph.initializer))):
            if model.graph.initializer[place].name not in read:
                del model.graph.initializer[place]
        return model

    def save(self, path: Path) -> None:
        model = self._as_edited()
        data = f"{path.name}.data"
        onnx.save_model(model, path, save_as_external_data=is_too_large_for_one_file(model), location=data)
