"""Quantising a .pt2 program to static INT8 with torchao, by any number of recipes from one calibration."""

import dataclasses
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from airflow_plugin.core.backends.format import ModelFile, Quantizer, Quantizing
from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.backends.torch import graph as torch_graph
from airflow_plugin.core.backends.torch.exporting import as_arguments, explaining_torch, export_again
from airflow_plugin.core.backends.torch.runtime import (
    ModuleRuntime,
    TorchRuntime,
    eval_module,
    with_weights_dequantized,
)
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.documents.model import Recipe

_Watched = tuple[str, ...]
"""The names of the nodes that one observer watches. Operators such as pooling share one between input and output."""


class _ActivationObserver(HistogramObserver):  # type: ignore[misc]
    """torchao's own observer, which also keeps each sample's extremes, and searches its histogram only once."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.extremes: list[list[float]] = []
        self._chosen: Any = None

    def forward(self, values: Any) -> Any:
        finite = values.nan_to_num(posinf=0, neginf=0)
        self.extremes.append([float(end) for end in finite.aminmax()] if values.numel() else [0, 0])
        return super().forward(values)

    def calculate_qparams(self) -> Any:
        self._chosen = self._chosen or super().calculate_qparams()
        return self._chosen


class Pt2Quantizer(Quantizer):
    def __init__(self, model: ModelFile, request: Quantizing) -> None:
        super().__init__(model, request)
        assert request.samples
        self._runtime, self._samples = cast(TorchRuntime, request.runtime), request.samples
        self._observers: dict[_Watched, _ActivationObserver] = {}
        self._layers = [chain[0] for chain in torch_graph.chains(eval_module(self._runtime.program).graph)]

    def layers(self) -> dict[str, int]:
        """Leave out a layer that is no module, since the quantiser knows layers only by their modules."""
        weights: Counter[str] = Counter()
        for node in self._layers:
            if torch_graph.has_weights(node) and (name := torch_graph.module_path(node)):
                weights[name] += torch_graph.weight_count(node)
        return weights

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        export_again(self._runtime, self._samples.first_sample, None, folder / "quantized.pt2", self._quantized(recipe))
        return ModelFile(self._request.target, folder / "quantized.pt2")

    def preview(self, recipe: Recipe, folder: Path, options: RuntimeOptions) -> Runtime:
        return ModuleRuntime(with_weights_dequantized(self._quantized(recipe)), self._runtime.program)

    def _quantized(self, recipe: Recipe) -> Any:
        if recipe.int16_layers:
            raise InputError("the recipe has layers with 16-bit activations, which only a .tflite can have")
        with explaining_torch("quantise the model"), torch.no_grad():
            prepared = prepare_pt2e(eval_module(self._runtime.program), self._quantizer(recipe))
            places = _places_of_observers(prepared)
            self._calibrate_what_is_new(prepared, places)
            for watched, attributes in places.items():
                _set_all(prepared, attributes, self._observer_under(recipe, self._observers[watched]))
            converted = convert_pt2e(prepared)
        _drop_unused_tensors(converted)
        return converted

    def _calibrate_what_is_new(self, prepared: Any, places: dict[_Watched, list[str]]) -> None:
        """Observers pass their values on unchanged, so what one of them saw holds under every recipe."""
        new = {watched: getattr(prepared, places[watched][0]) for watched in places if watched not in self._observers}
        for watched in places.keys() - new.keys():
            _set_all(prepared, places[watched], torch.nn.Identity())
        for sample in self._samples if new else [self._samples.first_sample]:  # One call shows the weights.
            positional, keywords = as_arguments(self._runtime, sample)
            prepared(*positional, **keywords)
        self._observers |= new

    def _observer_under(self, recipe: Recipe, observer: _ActivationObserver) -> Any:
        if not recipe.changes_ranges:
            return observer
        calls = np.reshape(observer.extremes, (self._samples.facts.count, -1))  # A shared one is called several times.
        extremes = np.column_stack([calls.min(axis=1), calls.max(axis=1)])
        settings = {name: getattr(observer, name) for name in ("dtype", "qscheme", "quant_min", "quant_max")}
        chosen = MinMaxObserver(**settings, eps=float(observer.eps))
        chosen(torch.tensor(self._samples.range_under(recipe, extremes)))
        return chosen

    def _quantizer(self, recipe: Recipe) -> Any:
        config = x86.get_default_x86_inductor_quantization_config()
        settings = config.input_activation.observer_or_fake_quant_ctr.p.keywords
        activation = dataclasses.replace(
            config.input_activation, observer_or_fake_quant_ctr=_ActivationObserver.with_args(**settings)
        )
        weight = config.weight
        if not recipe.per_channel:
            weight = dataclasses.replace(
                weight, qscheme=torch.per_tensor_symmetric, ch_axis=None, observer_or_fake_quant_ctr=MinMaxObserver
            )
        config = dataclasses.replace(config, input_activation=activation, output_activation=activation, weight=weight)
        quantizer = x86.X86InductorQuantizer().set_global(config)
        layers = list(dict.fromkeys(map(torch_graph.layer_name, self._layers)))
        for name in recipe.keep_float:
            if not any(layer == name or layer.startswith(f"{name}.") for layer in layers):
                raise InputError(f'keep_float names "{name}", but the layers are {quoted(layers, 60)}')
            quantizer.set_module_name_qconfig(name, None)
        return quantizer


def _places_of_observers(prepared: Any) -> dict[_Watched, list[str]]:
    """Return the module's attributes that hold each observer of activations."""
    calls = defaultdict(list)
    for node in prepared.graph.find_nodes(op="call_module"):
        if isinstance(observer := prepared.get_submodule(node.target), _ActivationObserver):
            calls[observer].append(node)
    return {tuple(map(_watched_by, nodes)): [node.target for node in nodes] for nodes in calls.values()}


def _watched_by(node: Any) -> str:
    """Skip other observers, since their numbers depend on the recipe. The step keeps two on one node apart."""
    source = node.args[0]
    return f"{_watched_by(source)} again" if source.op == "call_module" else str(source.name)


def _set_all(module: Any, attributes: list[str], value: Any) -> None:
    for attribute in attributes:
        setattr(module, attribute, value)


def _drop_unused_tensors(module: Any) -> None:
    """PT2E leaves the float weights in the module, beside the integer ones that replace them."""
    module.graph.eliminate_dead_code()
    module.recompile()
    used = {node.target for node in module.graph.nodes if node.op == "get_attr"}
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    for name, _ in tensors:
        if name not in used:
            owner, _, attribute = name.rpartition(".")
            delattr(module.get_submodule(owner), attribute)
