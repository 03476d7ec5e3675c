"""Quantising an .onnx with ONNX Runtime's own quantiser, by any number of recipes from one calibration."""

import contextlib
import logging
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import calibrate, quant_utils, registry

from airflow_plugin.core.backends.format import ModelFile, Quantizer, Quantizing
from airflow_plugin.core.backends.onnx.edits import (
    drop_unused_opsets,
    editing,
    flatten_biases,
    make_lstm_weights_unsigned,
    make_room_for_biases,
    name_every_node,
    oldest_ir_version,
    put_nodes_in_order,
    restore_layer_names,
    separate_shared_constants,
    shield_float_layers,
)
from airflow_plugin.core.backends.onnx.graph import OnnxGraph
from airflow_plugin.core.backends.onnx.layers import (
    ACTIVATIONS,
    branches_of,
    with_inner_nodes,
)
from airflow_plugin.core.backends.onnx.reading import (
    is_too_large_for_one_file,
    read_model_with_weights,
)
from airflow_plugin.core.base.errors import InputError, QuantgateError, first_line, quoted
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.model import Recipe

_OPSET_OF_PER_CHANNEL_WEIGHTS = 13
_HEAVY_OPERATORS = ["Conv", "Gemm", "MatMul", "Gather"]
_OTHER_FLOAT_TYPES = {
    "float16": onnx.TensorProto.FLOAT16,
    "bfloat16": onnx.TensorProto.BFLOAT16,
    "float64": onnx.TensorProto.DOUBLE,
}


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


class OnnxQuantizer(Quantizer):
    def __init__(self, source: ModelFile, request: Quantizing) -> None:
        super().__init__(source, request)
        folder = request.job.scratch / "onnx"
        self._samples, self._folder, self._prepared = request.samples, folder, folder / "prepared.onnx"
        self._extremes = cache(self._measure_extremes)
        folder.mkdir()
        # PyTorch has folded the constants of a transformer from the Hub, which has no batch normalisation either.
        is_prepared = request.runtime.card is not None and request.runtime.card.mode == "dynamic"
        is_prepared |= request.is_prepared
        with _explaining_failure():
            model = read_model_with_weights(source.path)
            self._ir_version = model.ir_version
            name_every_node(model)
            self._layer_names = {layer.float_output: layer.name for layer in OnnxGraph(model.graph, folder).layers}
            self._is_large = is_too_large_for_one_file(model)
            if is_prepared:
                onnx.save_model(model, self._prepared, save_as_external_data=self._is_large)
            else:
                self._prepare(model)
        with contextlib.nullcontext(model) if is_prepared else editing(self._prepared, self._prepared) as prepared:
            name_every_node(prepared)
            flatten_biases(prepared)
            self._graph = OnnxGraph(prepared.graph, folder)
            restore_layer_names(self._graph, self._layer_names)
            drop_unused_opsets(prepared)
            prepared.ir_version = oldest_ir_version(prepared, self._ir_version)
        self._refuse_other_floats()
        # Between a transformer's products lie masks and residuals whose ranges 8 bits cannot hold.
        every_operator = sorted({*registry.QLinearOpsRegistry, *registry.QDQRegistry})
        self._operators = _HEAVY_OPERATORS if self._graph.has_attention else every_operator

    def prepared_model(self) -> Path:
        return self._prepared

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
            if recipe.mode == "int4":
                from airflow_plugin.core.backends.onnx.blocks import quantize_in_blocks  # It takes a second to import.

                quantize_in_blocks(self._file_for([]), path, bits=4)
                return ModelFile(self._request.target, path)
            if recipe.mode == "dynamic":
                # No type is inferred for what ONNX Runtime's own fused operators give.
                options = {"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
                quantization.quantize_dynamic(
                    self._file_for([]),
                    path,
                    per_channel=recipe.per_channel,
                    weight_type=weights,
                    nodes_to_exclude=self._convolutions_of_sound(),
                    use_external_data_format=self._is_large,
                    extra_options=options,
                )
            else:
                self._quantize_statically(recipe, path, weights)
        with editing(path, path) as model:
            graph = OnnxGraph(model.graph, path.parent)
            restore_layer_names(graph, self._layer_names)
            if recipe.keep_float:
                shield_float_layers(model, graph)
            put_nodes_in_order(model)
            drop_unused_opsets(model)
            model.ir_version = oldest_ir_version(model, self._ir_version)
            if needs_unsigned_weights:
                make_lstm_weights_unsigned(model, path.parent)
        return ModelFile(self._request.target, path)

    def _convolutions_of_sound(self) -> list[str]:
        """One range for a whole recording drowns its quiet parts. In wav2vec 2.0, that triples the wrong frames."""
        card = self._request.runtime.card
        return [node.name for node in self._graph.nodes if node.op_type == "Conv" and card and card.sound]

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
        biases = {tensor.name: tensor for tensor in quantizer.model.initializer() if len(tensor.dims) == 1}
        biases = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in biases.items()}
        quantizer.quantize_model()
        make_room_for_biases(quantizer.model.model, biases)
        quantizer.model.save_model_to_file(path, self._is_large)

    def _file_for(self, nodes_in_float: list[str]) -> Path:
        path = self._folder / "separated.onnx"
        with editing(self._prepared, path) as model:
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
        unbounded = {name for name, extremes in self._extremes().items() if not np.isfinite(extremes).all()}
        nodes += [node for node in self._graph.nodes if unbounded & {*node.input, *node.output}]
        nodes += [node for node in self._graph.nodes if not self.hints.joined_in_float.isdisjoint(node.output)]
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
        assert self._samples
        ends = self._samples.ranges_under(recipe, self._extremes(), self._graph.ways_out(), self.hints.range_limits)
        ranges = {name: tuple(np.array([end], np.float32) for end in pair) for name, pair in ends.items()}
        return calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, ranges)

    def _measure_extremes(self) -> dict[str, Array]:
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
