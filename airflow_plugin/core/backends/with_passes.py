"""A back end's own quantiser, with a recipe's passes before and after it."""

import copy
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.examples import SAMPLES_COMPARED, first_difference
from airflow_plugin.core.backends.format import ModelFile, Quantizer, Quantizing
from airflow_plugin.core.backends.passes.clip_ranges import clip_ranges
from airflow_plugin.core.backends.passes.correct_bias import correct_bias, with_a_bias
from airflow_plugin.core.backends.passes.equalize import equalize
from airflow_plugin.core.backends.passes.graph import EditableGraph
from airflow_plugin.core.backends.passes.round_weights import round_weights
from airflow_plugin.core.backends.passes.smooth import smooth
from airflow_plugin.core.backends.passes.split_outputs import split_outputs
from airflow_plugin.core.backends.passes.weights import store_weights_in_8_bits
from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.model import Pass, Recipe

_REWRITING = {"equalize": equalize, "smooth": smooth}
_BEFORE_QUANTIZING = {**_REWRITING, "split_outputs": split_outputs, "clip_ranges": clip_ranges}
"""Those that rewrite nothing only give the quantiser hints, so they need no new calibration."""


class QuantizerWithPasses:
    def __init__(self, model: ModelFile, request: Quantizing) -> None:
        self._request, self._plain = request, model.format.quantizer(model, request)
        self._after, self._rounded_weights = cache(self._apply), cache(self._round_weights)
        self.has_int16_layers = self._plain.has_int16_layers

    def float_model(self) -> ModelFile:
        return self._plain.float_model()

    def layers(self, recipe: Recipe) -> dict[str, int]:
        return self._quantizer_for(recipe).layers()

    def preview(self, recipe: Recipe, folder: Path, options: RuntimeOptions) -> Runtime:
        if recipe.mode == "weights" or not _BEFORE_QUANTIZING.keys() >= set(recipe.passes):
            return self.quantize(recipe, folder).open(options)
        return self._quantizer_for(recipe).preview(recipe.changed(passes=()), folder, options)

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        target, quantizer = self._request.target, self._quantizer_for(recipe)
        rounded = self._rounded_weights(quantizer.prepared_model()) if "round_weights" in recipe.passes else {}
        if recipe.mode == "weights":
            store_weights_in_8_bits(graph := target.editable(quantizer.prepared_model()), recipe.per_channel, rounded)
            graph.save(path := folder / f"weights{target.suffix}")
            return ModelFile(target, path)
        quantized = quantizer.quantize(recipe.changed(passes=()), folder)
        if rounded or "correct_bias" in recipe.passes:
            graph = target.editable(quantized.path)
            for step in graph.steps:
                if step.name in rounded and graph.holds_integers(step):
                    graph.write(step, step.constant, rounded[step.name])
            if "correct_bias" in recipe.passes:
                in_float = target.editable(quantizer.prepared_model())
                in_float.hints = quantizer.hints
                correct_bias(graph, in_float, self._samples)
            graph.save(quantized.path)
        return quantized

    def idle_passes(self, recipe: Recipe) -> list[Pass]:
        """Return those of the recipe's passes that find nothing to work on."""
        idle, quantizer = list[Pass](), self._plain
        for name in recipe.passes:
            if name in _BEFORE_QUANTIZING:
                earlier, quantizer = quantizer, self._after(quantizer, name)
                does_something = quantizer is not earlier
            elif name == "round_weights":
                does_something = bool(self._rounded_weights(quantizer.prepared_model()))
            else:
                does_something = bool(with_a_bias(self._request.target.editable(quantizer.prepared_model())))
            idle += [name] * (not does_something)
        return idle

    @property
    def _samples(self) -> CalibrationSet:
        assert self._request.samples
        return self._request.samples

    def _quantizer_for(self, recipe: Recipe) -> Quantizer:
        target, quantizer = self._request.target, self._plain
        if recipe.passes and recipe.mode not in target.quantizes_to[target.name]:
            raise InputError(f"passes cannot go with mode {recipe.mode} in a {target.suffix}")
        for name in filter(_BEFORE_QUANTIZING.__contains__, recipe.passes):
            quantizer = self._after(quantizer, name)
        return quantizer

    def _round_weights(self, model: Path) -> dict[str, Array]:
        return round_weights(self._request.target.editable(model), self._samples)

    def _apply(self, earlier: Quantizer, name: str) -> Quantizer:
        """Return the quantiser of the model as this pass leaves it."""
        request = self._request
        if name == "split_outputs" and request.spec.interface != "float32":  # An output of integers has one scale.
            return earlier
        graph = request.target.editable(earlier.prepared_model())
        graph.hints = copy.deepcopy(earlier.hints)
        if not _BEFORE_QUANTIZING[name](graph, self._samples):
            return earlier
        is_the_same_file = name not in _REWRITING and earlier.takes_hints
        return (earlier if is_the_same_file else self._quantizer_of(graph, earlier, name)).with_hints(graph.hints)

    def _quantizer_of(self, graph: EditableGraph, earlier: Quantizer, name: str) -> Quantizer:
        request, before = self._request, ModelFile(self._request.target, earlier.prepared_model())
        folder = Path(tempfile.mkdtemp(dir=request.job.scratch))
        graph.save(path := folder / f"{name}{request.target.suffix}")
        after, options = ModelFile(request.target, path), RuntimeOptions(request.spec.signature)
        expected, actual = before.open(options), after.open(options)
        samples = self._samples.fed_to(actual)
        for sample in samples.some(SAMPLES_COMPARED):
            if difference := first_difference(expected.run(sample), actual.run(sample)):
                raise InputError(f"the pass {name} would change the float model's answers: {difference}")
        job = request.job.model_copy(update={"scratch": folder})
        return request.target.quantizer(
            after, replace(request, runtime=actual, samples=samples, job=job, is_prepared=True)
        )
