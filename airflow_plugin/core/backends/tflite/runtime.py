"""Running a .tflite through LiteRT, the interpreter that was called TensorFlow Lite."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from airflow_plugin.core.backends.feeding import dequantize
from airflow_plugin.core.backends.model_cards import card_after
from airflow_plugin.core.backends.runtime import (
    ModelError,
    PackedModel,
    Runtime,
    RuntimeOptions,
    choose_signature,
    engine_errors,
    lists_among,
)
from airflow_plugin.core.backends.tflite import engine
from airflow_plugin.core.backends.tflite.engine import LiteRtEngine
from airflow_plugin.core.backends.tflite.graph import TfliteGraph
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.model import Structure
from airflow_plugin.core.documents.recording import Layer
from airflow_plugin.core.documents.tensor import Tensor


class LiteRtRuntime(Runtime):
    exact_batches = True

    def __init__(self, path: Path, options: RuntimeOptions) -> None:
        self._content, self._options = path.read_bytes(), options
        self.card = card_after(path)
        self._tracer: LiteRtEngine | None = None
        self._signature, self._subgraph = None, 0
        with engine_errors():
            describer = engine.new_interpreter(self._content, "builtin")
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
        inputs, outputs = self._tensor_details(describer)
        self._input_indices = {name: detail["index"] for name, detail in inputs.items()}
        self._output_indices = {name: detail["index"] for name, detail in outputs.items()}
        self.inputs = [_describe(name, detail) for name, detail in inputs.items()]
        self.outputs = [_describe(name, detail) for name, detail in outputs.items()]
        if self.graph.selects_rows:
            self.outputs_without_batch_axis = lists_among(self.outputs, self.inputs)
        self.stateful = self.graph.has_resources or self.graph.has_variables
        self._engine = self._new_engine(options)

    def _settings(self, options: RuntimeOptions) -> Json:
        # A free size is stored as 1, which a convolution may refuse, so such a model waits for its first input.
        has_free_sizes = any(-1 in (tensor.shape or ())[1:] for tensor in self.inputs)
        # A model that only a target or its delegate can run must still open here, to be described and stored.
        may_run_elsewhere = bool(self.graph.custom_operators) and not options.delegate
        return asdict(options) | {
            "signature": self._signature,
            "subgraph": self._subgraph,
            "inputs": self._input_indices,
            "outputs": self._output_indices,
            "has_resources": self.graph.has_resources,
            "custom_operators": quoted(self.graph.custom_operators),
            "allocates_at_once": not (self._subgraph or has_free_sizes or may_run_elsewhere),
            "keeps_tensors": False,
        }

    def _new_engine(self, options: RuntimeOptions, **settings: bool) -> LiteRtEngine:
        with engine_errors():
            return LiteRtEngine(self._content, self._settings(options) | settings)

    def for_a_worker(self, options: RuntimeOptions) -> PackedModel:
        return PackedModel(Path(engine.__file__), self._content, self._settings(options))

    def _tensor_details(self, interpreter: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return LiteRT's descriptions of the inputs and of the outputs, by signature key or else by tensor name."""
        if self._signature:
            runner = interpreter.get_signature_runner(self._signature)
            return dict(sorted(runner.get_input_details().items())), dict(sorted(runner.get_output_details().items()))
        return _by_name(interpreter.get_input_details()), _by_name(interpreter.get_output_details())

    def for_thread(self) -> "LiteRtRuntime":
        other = copy.copy(self)
        other._engine = self._new_engine(self._options)
        return other

    def served_signatures(self) -> dict[str, bytes]:
        return self.graph.legacy_signatures()

    def reset(self) -> None:
        self._engine.reset()

    def run(self, inputs: Arrays) -> Arrays:
        try:
            return self._engine.run(inputs)
        except ValueError as error:
            raise ModelError(str(error)) from None

    def input_order(self) -> list[str]:
        """Return the inputs' names in the order of the main graph, in which the calibrator takes them."""
        return list(self.places()["inputs"])

    def places(self) -> dict[str, dict[str, int]]:
        """Return the place of each of the "inputs" and the "outputs" among those of the main graph, in that order."""
        if self._subgraph:
            raise InputError("only the first signature of a .tflite can be used for that; give its source model")
        interpreter = self._engine.interpreter

        def by_name(indices: dict[str, int], details: list[dict[str, Any]]) -> dict[str, int]:
            order = [detail["index"] for detail in details]
            return dict(sorted(((name, order.index(index)) for name, index in indices.items()), key=itemgetter(1)))

        return {
            "inputs": by_name(self._input_indices, interpreter.get_input_details()),
            "outputs": by_name(self._output_indices, interpreter.get_output_details()),
        }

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
            # XNNPACK and other delegates hide the tensors between their operators.
            kernels = "builtin" if self._options.kernels == "xnnpack" else self._options.kernels
            options = replace(self._options, kernels=kernels, delegate=None)
            self._tracer = self._new_engine(options, keeps_tensors=True, allocates_at_once=False)
        with engine_errors():
            self._tracer.run(inputs)
        for index in indices:
            try:
                values = self._tracer.interpreter.get_tensor(index)
            except ValueError:  # An empty tensor has no buffer.
                continue
            yield index, values


def _by_name(details: list[dict[str, Any]]) -> dict[str, Any]:
    named = {detail["name"] or f"tensor_{detail['index']}": detail for detail in details}
    if len(named) != len(details):
        raise InputError("the model gives one name to several inputs or outputs; convert it with a signature")
    return named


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
