"""Running an .onnx through ONNX Runtime."""

import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from airflow_plugin.core.backends.model_cards import card_in
from airflow_plugin.core.backends.onnx import engine
from airflow_plugin.core.backends.onnx.graph import OnnxGraph
from airflow_plugin.core.backends.onnx.layers import DEQUANTIZE, ONLY_MOVING_VALUES, QUANTIZE, with_inner_nodes
from airflow_plugin.core.backends.onnx.reading import (
    LARGEST_SINGLE_FILE_BYTES,
    is_too_large_for_one_file,
    read_model,
    read_model_with_weights,
)
from airflow_plugin.core.backends.runtime import (
    DEFAULT_SIGNATURE,
    ModelError,
    PackedModel,
    Runtime,
    RuntimeOptions,
    engine_errors,
)
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.temporary import temporary_folder
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.dataset import TOKENIZER_FILE
from airflow_plugin.core.documents.model import Structure
from airflow_plugin.core.documents.recording import Layer
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.store.listing import EXTRA_ASSETS

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


class OnnxRuntime(Runtime):
    """One session serves every thread, since it keeps nothing between calls."""

    exact_batches = True

    def __init__(self, path: Path, options: RuntimeOptions) -> None:
        if options.signature not in (None, DEFAULT_SIGNATURE):
            raise InputError("an .onnx has no signatures; leave signature out")
        self._path, self._options = path, options
        model = read_model(path)
        self.graph = OnnxGraph(model.graph, path.parent)
        self.card = card_in({entry.key: entry.value for entry in model.metadata_props})
        if self.card and (tokenizer := path.parent / EXTRA_ASSETS / TOKENIZER_FILE).is_file():
            self.card.tokenizer_file = tokenizer
        self._session = open_session(str(path), options)
        self.inputs = [self._describe(value, self.graph.first_conversion) for value in self._session.get_inputs()]
        self.outputs = [self._describe(value, self.graph.last_conversion) for value in self._session.get_outputs()]
        # A text, such as the label that scikit-learn's converter adds, follows from the scores beside it.
        self.outputs = [tensor for tensor in self.outputs if tensor.dtype != "object"] or self.outputs
        self._output_names = [tensor.name for tensor in self.outputs]
        self.outputs_without_batch_axis = self._find_lists()
        self.takes_ranges_from_the_batch = self.graph.quantizes_as_it_runs

    def _find_lists(self) -> frozenset[str]:
        """Return the outputs whose first axis counts what the model found, and not the samples."""
        names_of_the_batch = {value.shape[0] for value in self._session.get_inputs() if value.shape} - {None}
        first_sizes = {value.name: value.shape[0] for value in self._session.get_outputs() if value.shape}
        return frozenset(
            name
            for name in self.graph.sized_by_content() & first_sizes.keys()
            if not isinstance(first_sizes[name], int) and first_sizes[name] not in names_of_the_batch
        )

    def _describe(self, value: Any, conversion_of: Any) -> Tensor:
        element = re.fullmatch(r"tensor\((\w+)\)", value.type)
        if element is None:
            raise InputError(
                f'the model\'s "{value.name}" is a {value.type}, but only tensors can be compared; '
                "export it with plain tensors, which for scikit-learn is the option zipmap=False"
            )
        dtype = _NUMPY_NAMES.get(element[1], element[1])
        quantization = self.graph.quantization(conversion_of(value.name))
        scale, zero_point = quantization[:2] if quantization and quantization[2] == dtype else (None, 0)
        shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in value.shape)
        is_known = shape or self.graph.is_scalar(value.name)
        return Tensor(
            name=value.name, dtype=dtype, shape=shape if is_known else None, scale=scale, zero_point=zero_point
        )

    def run(self, inputs: Arrays) -> Arrays:
        return run_session(self._session, self._output_names, inputs)

    def for_a_worker(self, options: RuntimeOptions) -> PackedModel:
        model = read_model_with_weights(self._path)
        if is_too_large_for_one_file(model):
            raise InputError("the model is too large to be sent to a device; run Quantgate on that machine itself")
        settings = {"provider": options.provider, "threads": options.threads, "outputs": self._output_names}
        return PackedModel(Path(engine.__file__), model.SerializeToString(), settings)

    def structure(self) -> Structure:
        return self._structure

    @cached_property
    def _structure(self) -> Structure:
        return self.graph.structure(computed_in_float=self._computed_from_dequantized_values())

    def _computed_from_dequantized_values(self) -> set[str]:
        """Return the outputs of the nodes for which the runtime has no integer kernel, as its own graph shows."""
        if not any(node.op_type == DEQUANTIZE for node in with_inner_nodes(self.graph.nodes)):
            return set()
        with temporary_folder() as folder:
            open_session(str(self._path), RuntimeOptions(), optimized=folder / "model.onnx")
            nodes = list(with_inner_nodes(read_model(folder / "model.onnx").graph.node))
        dequantized = {node.output[0] for node in nodes if node.op_type == DEQUANTIZE}
        computing = [node for node in nodes if node.op_type not in (QUANTIZE, *ONLY_MOVING_VALUES)]
        return {name for node in computing if dequantized.intersection(node.input) for name in node.output}

    def can_overflow(self) -> bool:
        runs_on_the_processor = engine.full_name_of(self._options.provider) == engine.CPU
        return runs_on_the_processor and signed_weights_overflow() and self.graph.needs_vnni()

    def trace(self, inputs: Arrays) -> Iterator[tuple[Layer, Array]]:
        layers = self.graph.comparable_layers
        outputs = run_session(self._tracer, [layer.output for layer in layers], inputs) if layers else {}
        for layer in layers:
            values = outputs[layer.output]
            if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.ndim > 1:
                has_channels_first = values.ndim > 3 or layer.operator.startswith("Conv")
                values = np.moveaxis(values, 1, -1) if has_channels_first else values
                described = Layer(
                    name=layer.name,
                    operator=layer.operator,
                    tensor=layer.float_output,
                    shape=values.shape[1:],
                    has_weights=layer.weights > 0,
                    weights=layer.weights,
                    limits=self.graph.limits(self.graph.last_conversion(layer.output)),
                )
                yield described, values

    @cached_property
    def _tracer(self) -> Any:
        """A session in which every layer's output is an output of the model."""
        if sum(layer.weights for layer in self.graph.layers) * 4 > LARGEST_SINGLE_FILE_BYTES:
            raise ModelError("the model is too large to be copied for that")
        model = read_model_with_weights(self._path)
        hidden = [layer.output for layer in self.graph.layers if layer.output not in self._output_names]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, hidden))
        return open_session(model.SerializeToString(), self._options, is_for_tracing=True)


@cache
def signed_weights_overflow() -> bool:
    """Have the runtime multiply the largest activations by the largest weights, and check its sums.

    On x86 without VNNI, it adds two products of an unsigned activation and a signed weight in 16 bits.
    """
    activations, weights = np.full((16, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMulInteger", ["activations", "weights"], ["sums"])],
        "largest_products",
        [onnx.helper.make_tensor_value_info("activations", onnx.TensorProto.UINT8, activations.shape)],
        [onnx.helper.make_tensor_value_info("sums", onnx.TensorProto.INT32, activations.shape)],
        [onnx.numpy_helper.from_array(weights, "weights")],
    )
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 13)])
    session = open_session(model.SerializeToString(), RuntimeOptions())
    sums = run_session(session, ["sums"], {"activations": activations})["sums"]
    return not np.array_equal(sums, activations.astype(np.int32) @ weights)


def open_session(
    model: str | bytes, options: RuntimeOptions, is_for_tracing: bool = False, optimized: Path | None = None
) -> Any:
    settings = onnxruntime.SessionOptions()
    if is_for_tracing:  # The higher levels move a layer's range back to an earlier one, even if that is an output.
        settings.enable_cpu_mem_arena = False  # An arena would keep the memory of all layers for good.
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    if optimized:  # The highest level changes only layouts, and those depend on the processor.
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        settings.optimized_model_filepath = str(optimized)
        settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with engine_errors():
        return engine.new_session(model, options.provider, options.threads, settings)


def run_session(session: Any, names: list[str], inputs: Arrays) -> Arrays:
    try:
        return engine.outputs_of(session, names, inputs)
    except ValueError as error:
        raise ModelError(str(error)) from None
