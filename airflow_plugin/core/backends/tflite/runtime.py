"""Running a .tflite through LiteRT, the interpreter that was called TensorFlow Lite."""

import copy
import ctypes
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate

from airflow_plugin.core.backends.feeding import dequantize
from airflow_plugin.core.backends.model_cards import card_after
from airflow_plugin.core.backends.runtime import ModelError, Runtime, RuntimeOptions, choose_signature, lists_among
from airflow_plugin.core.backends.tflite.graph import TfliteGraph
from airflow_plugin.core.base.errors import InputError, first_line, quoted
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.model import Structure
from airflow_plugin.core.documents.recording import Layer
from airflow_plugin.core.documents.tensor import Tensor

_RESOLVERS_BY_KERNELS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}


class LiteRtRuntime(Runtime):
    exact_batches = True

    def __init__(self, path: Path, options: RuntimeOptions) -> None:
        self._content, self._options = path.read_bytes(), options
        self.card = card_after(path)
        self._keep_tensors = False
        self._tracer: LiteRtRuntime | None = None
        self._signature, self._subgraph = None, 0
        self._new_interpreter()
        self.graph = TfliteGraph(self._content)
        if flex := [name for name in self.graph.custom_operators if name.startswith("Flex")]:
            raise InputError(
                f"the model has the Flex operators {quoted(flex)}, which LiteRT cannot run; "
                "convert it with built-in operators only"
            )
        if (signatures := self.graph.signatures()) or options.signature:
            self._signature = choose_signature(options.signature, list(signatures))
            self._subgraph = signatures[self._signature]
            self.graph = TfliteGraph(self._content, self._subgraph)
        inputs, outputs = self._tensor_details()
        self._input_indices = {name: detail["index"] for name, detail in inputs.items()}
        self._output_indices = {name: detail["index"] for name, detail in outputs.items()}
        self.inputs = [_describe(name, detail) for name, detail in inputs.items()]
        self.outputs = [_describe(name, detail) for name, detail in outputs.items()]
        if self.graph.selects_rows:
            self.outputs_without_batch_axis = lists_among(self.outputs, self.inputs)
        self.stateful = self.graph.has_resources or self.graph.has_variables
        # A free size is stored as 1, which a convolution may refuse, so such a model waits for its first input.
        if self._subgraph == 0 and not any(-1 in (tensor.shape or ())[1:] for tensor in self.inputs):
            try:
                self._interpreter.allocate_tensors()
            except RuntimeError as error:
                raise self._explain(error) from None
            self._allocated_shapes = {name: tuple(detail["shape"]) for name, detail in inputs.items()}

    def _new_interpreter(self) -> None:
        options = self._options
        delegates = [_load_delegate(options.delegate, options.delegate_options)] if options.delegate else None
        # XNNPACK and other delegates hide the tensors between their operators, which a trace needs.
        kernels = "builtin" if self._keep_tensors and options.kernels == "xnnpack" else options.kernels
        try:
            with warnings.catch_warnings(action="ignore"):
                self._interpreter = Interpreter(
                    model_content=self._content,
                    num_threads=options.threads,
                    experimental_delegates=None if self._keep_tensors else delegates,
                    experimental_op_resolver_type=_RESOLVERS_BY_KERNELS[kernels],
                    experimental_preserve_all_tensors=self._keep_tensors,
                )
        except (ValueError, RuntimeError) as error:
            raise InputError(f"LiteRT cannot load the model, which may be damaged: {first_line(error)}") from None
        self._allocated_shapes = {}

    def _tensor_details(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return LiteRT's descriptions of the inputs and of the outputs, by signature key or else by tensor name."""
        if self._signature:
            runner = self._interpreter.get_signature_runner(self._signature)
            return dict(sorted(runner.get_input_details().items())), dict(sorted(runner.get_output_details().items()))
        return _by_name(self._interpreter.get_input_details()), _by_name(self._interpreter.get_output_details())

    def _explain(self, error: Exception) -> ModelError:
        text = first_line(error)
        if "custom op" in text:
            names = quoted(self.graph.custom_operators)
            return ModelError(f"the model has the custom operators {names}, which need their delegate: {text}")
        hint = '; try kernels="builtin"' if "delegate" in str(error).lower() or "XNNPACK" in str(error) else ""
        return ModelError(f"LiteRT cannot run the model: {text}{hint}")

    def for_thread(self) -> "LiteRtRuntime":
        other = copy.copy(self)
        other._new_interpreter()
        return other

    def served_signatures(self) -> dict[str, bytes]:
        return self.graph.legacy_signatures()

    def reset(self) -> None:
        if self.graph.has_resources or self._subgraph:
            self._new_interpreter()
        elif self._allocated_shapes:
            self._interpreter.reset_all_variables()

    def run(self, inputs: Arrays) -> Arrays:
        interpreter = self._interpreter
        try:
            if self._subgraph:  # Only the signature runner reaches these, and it allocates on every call.
                return dict(interpreter.get_signature_runner(self._signature)(**inputs))
            shapes = {name: array.shape for name, array in inputs.items()}
            if shapes != self._allocated_shapes:
                for name, shape in shapes.items():
                    interpreter.resize_tensor_input(self._input_indices[name], shape)
                interpreter.allocate_tensors()
                self._allocated_shapes = shapes
            for name, array in inputs.items():
                interpreter.set_tensor(self._input_indices[name], array)
            interpreter.invoke()
            return {name: interpreter.get_tensor(index) for name, index in self._output_indices.items()}
        except (RuntimeError, ValueError) as error:
            self._new_interpreter()  # A failed resize leaves the interpreter unusable.
            raise self._explain(error) from None

    def input_order(self) -> list[str]:
        """Return the inputs' names in the order of the main graph, in which the calibrator takes them."""
        if self._subgraph:
            raise InputError("only the first signature of a .tflite can be quantised; give its source model")
        names = {index: name for name, index in self._input_indices.items()}
        return [names[detail["index"]] for detail in self._interpreter.get_input_details()]

    def structure(self) -> Structure:
        return self.graph.structure(self._input_indices, self._output_indices)

    def trace(self, inputs: Arrays) -> Iterator[tuple[Layer, Array]]:
        if self._subgraph:
            return
        layers = {operator.outputs[0]: operator for operator in self.graph.layers()}
        for index, values in self.tensors_after(inputs, layers):
            operator = layers[index]
            layer = Layer(
                name=self.graph.layer_names(operator)[0],
                operator=operator.kind,
                shape=values.shape[1:],
                has_weights=operator.has_weights,
                weights=self.graph.weight_count(operator),
                limits=self.graph.limits(index),
            )
            yield layer, dequantize(values, *(self.graph.quantization(index) or (None, 0)))

    def tensors_after(self, inputs: Arrays, indices: Iterable[int]) -> Iterator[tuple[int, Array]]:
        """Run the main graph, and yield the values of these tensors."""
        if self._tracer is None or self.stateful:
            self._tracer = copy.copy(self)
            self._tracer._keep_tensors = True
            self._tracer._new_interpreter()
        self._tracer.run(inputs)
        for index in indices:
            try:
                values = self._tracer._interpreter.get_tensor(index)
            except ValueError:  # An empty tensor has no buffer.
                continue
            yield index, values


def _by_name(details: list[dict[str, Any]]) -> dict[str, Any]:
    named = {detail["name"] or f"tensor_{detail['index']}": detail for detail in details}
    if len(named) != len(details):
        raise InputError("the model gives one name to several inputs or outputs; convert it with a signature")
    return named


def _load_delegate(library: str, options: dict[str, str]) -> Any:
    try:
        # LiteRT's wrapper raises a second error in its finaliser if the library or its entry point is missing.
        ctypes.CDLL(library)["tflite_plugin_create_delegate"]
        return load_delegate(library, options)
    except (OSError, ValueError, AttributeError) as error:
        reason = str(error).strip().rpartition("\n")[2]  # The delegate's own words follow LiteRT's.
        raise InputError(f'cannot load the delegate "{library}": {reason}') from None


def _describe(name: str, detail: dict[str, Any]) -> Tensor:
    dtype = np.dtype(detail["dtype"])
    scale, zero_point = detail["quantization"] if dtype.kind in "iu" else (0, 0)
    return Tensor(
        name=name,
        tensor_name=detail["name"],
        dtype="object" if dtype.kind in "SO" else dtype.name,
        shape=tuple(detail["shape_signature"].tolist()),
        scale=scale or None,
        zero_point=zero_point,
    )
