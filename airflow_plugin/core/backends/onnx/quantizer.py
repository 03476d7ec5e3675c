"""Quantising an .onnx with ONNX Runtime's own quantiser, by any number of recipes from one calibration."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import calibrate, quant_utils, registry

from airflow_plugin.core.backends.format import ModelFile, Quantizer, Quantizing
from airflow_plugin.core.backends.onnx.graph import OnnxGraph
from airflow_plugin.core.backends.onnx.layers import (
    ACTIVATIONS,
    DEQUANTIZE,
    FLOAT_TYPES,
    OPERATORS_WITH_WEIGHTS,
    branches_of,
    first_output,
    with_inner_nodes,
)
from airflow_plugin.core.backends.onnx.reading import (
    LARGEST_SINGLE_FILE_BYTES,
    read_model,
    read_model_with_weights,
    read_values,
)
from airflow_plugin.core.base.errors import InputError, QuantgateError, first_line, quoted
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.model import Recipe

_PLACES_OF_AN_LSTMS_WEIGHTS_AND_ZERO_POINTS = (1, 2, 9, 11)
_OPSET_OF_PER_CHANNEL_WEIGHTS = 13
_HEAVY_OPERATORS = ["Conv", "Gemm", "MatMul", "Gather"]
_OTHER_FLOAT_TYPES = {
    "float16": onnx.TensorProto.FLOAT16,
    "bfloat16": onnx.TensorProto.BFLOAT16,
    "float64": onnx.TensorProto.DOUBLE,
}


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


def drop_unused_opsets(model: Any) -> None:
    """The optimiser imports the newest version of every domain, and an older ONNX Runtime refuses the file for that."""
    nodes = with_inner_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])
    used = {"", "ai.onnx", *(node.domain for node in nodes)}
    for unused in [entry for entry in model.opset_import if entry.domain not in used]:
        model.opset_import.remove(unused)


def oldest_ir_version(model: Any, of_the_source: int) -> int:
    return max(of_the_source, int(onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)))


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    logging.disable(logging.WARNING)  # The quantiser warns of each tensor that it leaves alone.
    try:
        yield
    except (QuantgateError, MemoryError, OSError):
        raise
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot quantise the model: {first_line(error)}") from None
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def _editing(source: Path, destination: Path) -> Iterator[Any]:
    """Yield the model, and then write it. Its data files are not read, so both paths must be in one folder."""
    model = read_model(source)
    yield model
    destination.write_bytes(model.SerializeToString())


class OnnxQuantizer(Quantizer):
    def __init__(self, source: ModelFile, request: Quantizing) -> None:
        super().__init__(source, request)
        folder = request.job.scratch / "onnx"
        self._samples, self._folder, self._prepared = request.samples, folder, folder / "prepared.onnx"
        self._known_ranges: dict[object, dict[str, Any]] = {}
        folder.mkdir()
        # PyTorch has folded the constants of a transformer from the Hub, which has no batch normalisation either.
        is_prepared = request.runtime.card is not None and request.runtime.card.mode == "dynamic"
        with _explaining_failure():
            model = read_model_with_weights(source.path)
            self._ir_version = model.ir_version
            name_every_node(model)
            self._layer_names = {layer.float_output: layer.name for layer in OnnxGraph(model.graph, folder).layers}
            self._is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGEST_SINGLE_FILE_BYTES
            if is_prepared:
                onnx.save_model(model, self._prepared, save_as_external_data=self._is_large)
            else:
                self._prepare(model)
        with contextlib.nullcontext(model) if is_prepared else _editing(self._prepared, self._prepared) as prepared:
            name_every_node(prepared)
            self._graph = OnnxGraph(prepared.graph, folder)
            restore_layer_names(self._graph, self._layer_names)
        self._refuse_other_floats()
        # Between a transformer's products lie masks and residuals whose ranges 8 bits cannot hold.
        every_operator = sorted({*registry.QLinearOpsRegistry, *registry.QDQRegistry})
        self._operators = _HEAVY_OPERATORS if self._graph.has_attention else every_operator

    def layers(self) -> dict[str, int]:
        """Those without weights count too: a detector's last Concat gives its boxes and its scores one scale."""
        layers = [layer for layer in self._graph.layers if layer.operator in self._operators]
        return {layer.name: layer.weights for layer in layers if layer.weights or not self._graph.has_attention}

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        path = folder / "quantized.onnx"
        if recipe.int16_layers:
            raise InputError("the recipe has layers with 16-bit activations, which only a .tflite can have")
        # With 8-bit activations, the sums of signed weights overflow on an x86 processor without VNNI.
        needs_unsigned_weights = recipe.mode != "int16"
        weights = quantization.QuantType.QUInt8 if needs_unsigned_weights else quantization.QuantType.QInt8
        with _explaining_failure():
            if recipe.mode == "dynamic":
                # No type is inferred for what ONNX Runtime's own fused operators give.
                options = {"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
                quantization.quantize_dynamic(
                    self._file_for([]),
                    path,
                    per_channel=recipe.per_channel,
                    weight_type=weights,
                    use_external_data_format=self._is_large,
                    extra_options=options,
                )
            else:
                self._quantize_statically(recipe, path, weights)
        with _editing(path, path) as model:
            graph = OnnxGraph(model.graph, path.parent)
            restore_layer_names(graph, self._layer_names)
            if recipe.keep_float:
                shield_float_layers(model, graph)
            drop_unused_opsets(model)
            model.ir_version = oldest_ir_version(model, self._ir_version)
            if needs_unsigned_weights:
                make_lstm_weights_unsigned(model, path.parent)
        return ModelFile(self._request.target, path)

    def _quantize_statically(self, recipe: Recipe, path: Path, weights: Any) -> None:
        if self._graph.has_weights_in_branches and not any(layer.weights for layer in self._graph.layers):
            raise InputError(
                f"the model's layers lie inside an If or a Loop, where mode {recipe.mode} cannot reach them; "
                f"{option('mode', 'dynamic')} does"
            )
        nodes_in_float = self._nodes_left_in_float(recipe)
        # With signed activations, ONNX Runtime leaves a residual network's convolutions in float on x86.
        activations = quantization.QuantType.QUInt16 if recipe.mode == "int16" else quantization.QuantType.QUInt8
        # The function quantize_static would raise a model with 16-bit activations to an opset that few runtimes load.
        quantizer = quantization.QDQQuantizer(
            quant_utils.load_model_with_shape_infer(self._file_for(nodes_in_float)),
            per_channel=recipe.per_channel,
            reduce_range=False,
            weight_qType=weights,
            activation_qType=activations,
            tensors_range=self._ranges(recipe),
            nodes_to_quantize=[],
            nodes_to_exclude=nodes_in_float,
            op_types_to_quantize=self._operators,
            extra_options={"WeightSymmetric": True, **self._options_for_attention()},
        )
        quantizer.quantize_model()
        quantizer.model.save_model_to_file(path, self._is_large)

    def _file_for(self, nodes_in_float: list[str]) -> Path:
        path = self._folder / "separated.onnx"
        with _editing(self._prepared, path) as model:
            separate_shared_constants(model, set(nodes_in_float))
        return path

    def _prepare(self, model: Any) -> None:
        """Fold each batch normalisation into its weights, and bring the model to an opset with per-channel scales."""
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
        if opset is None:  # A model from scikit-learn may use no standard operator.
            model.opset_import.append(onnx.helper.make_opsetid("", _OPSET_OF_PER_CHANNEL_WEIGHTS))
        elif opset < _OPSET_OF_PER_CHANNEL_WEIGHTS:
            model = onnx.version_converter.convert_version(model, _OPSET_OF_PER_CHANNEL_WEIGHTS)
        onnx.save_model(model, self._folder / "source.onnx", save_as_external_data=self._is_large)
        quantization.quant_pre_process(
            self._folder / "source.onnx",
            self._prepared,
            skip_symbolic_shape=True,
            skip_optimization=self._is_large,
            save_as_external_data=self._is_large,
            all_tensors_to_one_file=True,
        )

    def _refuse_other_floats(self) -> None:
        """The quantiser would leave such weights in the file, and round them afresh in each call."""
        for name, data_type in _OTHER_FLOAT_TYPES.items():
            if (self._graph.share_of_weights(data_type) or 0) > 0.5:
                raise InputError(f"the model's weights are {name}; export it in float32 to have it quantised")

    def _options_for_attention(self) -> dict[str, Any]:
        if not self._graph.has_attention:
            return {}
        return {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]}

    def _nodes_left_in_float(self, recipe: Recipe) -> list[str]:
        layers = self._graph.layers
        nodes = []
        for name in recipe.keep_float:
            kept = [layer for layer in layers if layer.name == name or layer.name.startswith((f"{name}.", f"{name}#"))]
            if not kept:
                names = quoted((layer.name for layer in layers if layer.weights), 60)
                raise InputError(f'keep_float names "{name}", but the layers with weights are {names}')
            nodes += [node for layer in kept for node in layer.nodes]
        unbounded = {name for name, extremes in self._extremes.items() if not np.isfinite(extremes).all()}
        nodes += [node for node in self._graph.nodes if unbounded & {*node.input, *node.output}]
        in_float = {name for node in nodes for name in node.output}
        # A Split is no layer, but unlike other nodes that only move values, it would quantise what it reads.
        nodes += [node for node in self._graph.nodes_that_move(in_float) if node.op_type == "Split"]
        return [node.name for node in (*nodes, *self._activations_that_must_stay())]

    def _activations_that_must_stay(self) -> list[Any]:
        """The quantiser replaces a Relu or a Clip by a range, which always holds 0, and does not rewire branches."""
        branches = branches_of(self._graph.nodes)
        read = {name for branch in branches for node in with_inner_nodes(branch.node) for name in node.input}
        activations = [node for node in self._graph.nodes if node.op_type in ACTIVATIONS]
        return [
            node for node in activations if read & {node.input[0], node.output[0]} or not self._graph.passes_zero(node)
        ]

    def _ranges(self, recipe: Recipe) -> Any:
        """Find each activation's range once for all the recipes that differ only in their layers."""
        assert self._samples
        if (key := (recipe.range_percentile, recipe.without_outliers)) not in self._known_ranges:
            unclipped, ways_out = recipe.changed(range_percentile=100), self._graph.ways_out()
            self._known_ranges[key] = {
                # The highest scores would become ties if they were clipped.
                name: self._samples.range_under(unclipped if name in ways_out else recipe, np.nan_to_num(extremes))
                for name, extremes in self._extremes.items()
            }
        ranges = {
            name: tuple(np.array([end], np.float32) for end in ends) for name, ends in self._known_ranges[key].items()
        }
        return calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, ranges)

    @cached_property
    def _extremes(self) -> dict[str, Array]:
        """Each activation's lowest and highest value for each sample, from which every recipe's ranges follow."""
        assert self._samples
        calibrator = calibrate.create_calibrator(
            self._prepared,
            self._operators,
            str(self._folder / "watched.onnx"),
            use_external_data_format=self._is_large,
        )
        by_sample = []
        for sample in self._samples:
            calibrator.calibrate_tensors_range = None
            calibrator.collect_data(_OneSample(sample))
            ranges = calibrator.compute_data()
            by_sample.append({name: np.ravel(ranges[name].range_value) for name in ranges})
        return {name: np.array([extremes[name] for extremes in by_sample]) for name in by_sample[0]}


class _OneSample:
    def __init__(self, sample: Arrays) -> None:
        self._waiting = [sample]

    def get_next(self) -> Arrays | None:
        return self._waiting.pop() if self._waiting else None
