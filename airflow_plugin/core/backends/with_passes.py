"""A back end's own quantiser, with a recipe's passes before and after it."""

import tempfile
from dataclasses import replace
from pathlib import Path

from airflow_plugin.core.backends.examples import first_difference
from airflow_plugin.core.backends.format import ModelFile, Quantizer, Quantizing
from airflow_plugin.core.backends.passes.correct_bias import correct_bias
from airflow_plugin.core.backends.passes.equalize import equalize
from airflow_plugin.core.backends.passes.smooth import smooth
from airflow_plugin.core.backends.passes.weights import store_weights_in_8_bits
from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.documents.model import Recipe

_FLOAT_PASSES = {"equalize": equalize, "smooth": smooth}
_SAMPLES_COMPARED = 4


class QuantizerWithPasses:
    def __init__(self, model: ModelFile, request: Quantizing) -> None:
        self._request, self._plain = request, model.format.quantizer(model, request)
        self._after: dict[tuple[str, ...], Quantizer] = {(): self._plain}
        """The quantiser of the model as these float passes leave it."""
        self.has_int16_layers = self._plain.has_int16_layers

    def float_model(self) -> ModelFile:
        return self._plain.float_model()

    def layers(self, recipe: Recipe) -> dict[str, int]:
        return self._quantizer_for(recipe).layers()

    def preview(self, recipe: Recipe, folder: Path, options: RuntimeOptions) -> Runtime:
        """Correcting the biases takes too long for a glance, and is left out."""
        if recipe.mode == "weights":
            return self.quantize(recipe, folder).open(options)
        return self._quantizer_for(recipe).preview(recipe.changed(passes=()), folder, options)

    def quantize(self, recipe: Recipe, folder: Path) -> ModelFile:
        target = self._request.target
        if recipe.mode == "weights":
            store_weights_in_8_bits(graph := target.editable(self._plain.prepared_model()), recipe.per_channel)
            graph.save(path := folder / f"weights{target.suffix}")
            return ModelFile(target, path)
        quantizer = self._quantizer_for(recipe)
        quantized = quantizer.quantize(recipe.changed(passes=()), folder)
        idle = [name for name in recipe.passes if name in _FLOAT_PASSES and self._was_idle(name, recipe)]
        if "correct_bias" in recipe.passes:
            assert self._request.samples
            graph = target.editable(quantized.path)
            if correct_bias(graph, target.editable(quantizer.prepared_model()), self._request.samples):
                graph.save(quantized.path)
            else:
                idle.append("correct_bias")
        for name in idle:
            self._request.job.note(f"the pass {name} finds nothing that it can mend, and leaves the model as it is")
        return quantized

    def _was_idle(self, name: str, recipe: Recipe) -> bool:
        until = recipe.passes[: recipe.passes.index(name) + 1]
        return self._after[until] is self._after[until[:-1]]

    def _quantizer_for(self, recipe: Recipe) -> Quantizer:
        target, done = self._request.target, tuple[str, ...]()
        if recipe.passes and recipe.mode not in target.quantizes_to[target.name]:
            raise InputError(f"passes cannot go with mode {recipe.mode} in a {target.suffix}")
        for name in filter(_FLOAT_PASSES.__contains__, recipe.passes):
            earlier, done = self._after[done], (*done, name)
            if done not in self._after:
                self._after[done] = self._rewritten(name, earlier)
        return self._after[done]

    def _rewritten(self, name: str, earlier: Quantizer) -> Quantizer:
        request, before = self._request, ModelFile(self._request.target, earlier.prepared_model())
        assert request.samples
        graph = request.target.editable(before.path)
        if not _FLOAT_PASSES[name](graph, request.samples):
            return earlier
        folder = Path(tempfile.mkdtemp(dir=request.job.scratch))
        graph.save(path := folder / f"{name}{request.target.suffix}")
        after, options = ModelFile(request.target, path), RuntimeOptions(request.spec.signature)
        expected, actual = before.open(options), after.open(options)
        samples = request.samples.fed_to(actual)
        for sample in samples.some(_SAMPLES_COMPARED):
            if difference := first_difference(expected.run(sample), actual.run(sample)):
                raise InputError(f"the pass {name} would change the float model's answers: {difference}")
        job, limits = request.job.model_copy(update={"scratch": folder}), {**earlier.range_limits, **graph.range_limits}
        return request.target.quantizer(
            after, replace(request, runtime=actual, samples=samples, job=job, range_limits=limits)
        )
