"""Quantise a model after training, or take one that is quantised already."""

import shutil

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.format import ModelFile, Quantizing
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.backends.table import find_or_build_model, format_named
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.backends.with_passes import QuantizerWithPasses
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.documents.model import (
    CALIBRATED_MODES,
    GGUF_TYPES,
    ModelFacts,
    ModelSummary,
    QuantizeSummary,
    Recipe,
    RecipeFile,
    Structure,
)
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.packaging import export_language_model, facts_of, is_language_model
from airflow_plugin.core.language.quantizing import LanguageQuantizer
from airflow_plugin.core.options.models import QuantizingSpec
from airflow_plugin.core.stages.export.run import package_model
from airflow_plugin.core.stages.quantize.spec import QuantizeSpec

_FLOAT_WEIGHTS_WORTH_A_NOTE = 0.1


class FloatModel:
    def __init__(self, spec: QuantizingSpec, job: Job) -> None:
        self._spec, self._job = spec, job
        self.source = find_or_build_model(spec.model, job, "calibration")
        self.file = self.source.format.runnable(
            self.source, job, format_named(spec.format) if spec.format else None, loop_batch_size=1
        )
        self.runtime = self.file.open(RuntimeOptions(spec.signature, for_a_few_calls=True))
        own, structure = self.file.format, self.runtime.structure()
        wants_integers = not getattr(spec, "already_quantized", None) and (spec.calibration or spec.mode != "int8")
        # An .onnx in half precision can be a candidate. As a source, its quantiser says why it will not do.
        is_a_source = structure.mode == "float16" and own is ONNX and wants_integers
        is_quantized = structure.quantized and not is_a_source
        stays = is_quantized and own.name in own.quantizes_to
        self._target = format_named(spec.format or (own.name if stays else [*own.quantizes_to, own.name][0]))
        self.is_quantized_already = is_quantized and self._target is own
        self.takes_passes = self._target in (ONNX, TFLITE)
        self.modes = own.quantizes_to.get(self._target.name, ())

    def check_recipe(self, recipe: Recipe) -> None:
        if misfit := self._spec.why_interface_rules_out(recipe.mode):
            raise InputError(misfit)
        own, target, interface = self.file.format, self._target, self._spec.interface
        own.refuse_unless_among(own.quantizes_to, target)
        if interface != "float32" and target is not TFLITE:
            raise InputError(f"interface is {interface}, but a {target.suffix} takes and gives float")
        if (recipe.passes or recipe.mode == "weights") and self.runtime.is_quantization_aware():
            raise InputError("model is quantisation-aware, so it takes neither passes nor the mode weights")
        if recipe.mode in GGUF_TYPES:
            raise InputError(f"mode {recipe.mode} is for a causal language model, from the Hub or in a .gguf")
        if recipe.mode not in self.modes:
            other = "" if recipe.mode == "float16" else ", or the format onnx"
            raise InputError(
                f"mode {recipe.mode} needs a Keras model or a SavedModel{other}; "
                f"{own.description} takes only {' or '.join(self.modes)}"
            )

    def calibration_set(self) -> CalibrationSet:
        return CalibrationSet(self._job, self.runtime, self._spec.input_map)

    def quantizer(self, samples: CalibrationSet | None) -> QuantizerWithPasses:
        request = Quantizing(self.runtime, self._target, samples, self._spec, self._job)
        return QuantizerWithPasses(self.file, request)

    def package(self, quantized: ModelFile, recipe: Recipe, samples: CalibrationSet | None) -> ModelFacts:
        """Write the quantised model into the job's output, and return its facts."""
        if self.runtime.card and self.runtime.card.tokenizer_file:
            quantized.extra_assets.mkdir(exist_ok=True)
            shutil.copy(self.runtime.card.tokenizer_file, quantized.extra_assets)
        facts = package_model(quantized, self.source, self._spec.signature, self._job)
        refuse_if_nothing_is_quantized(facts.structure, recipe)
        if (facts.structure.float_weights or 0) > _FLOAT_WEIGHTS_WORTH_A_NOTE:
            self._job.note(f"{facts.structure.float_weights:.0%} of the weights stay in float")
        kept = {"keep_float": list(recipe.keep_float)} if recipe.keep_float else {}
        facts.settings = {"mode": recipe.mode, "interface": self._spec.interface, **kept}
        facts.settings["per_channel"] = recipe.per_channel
        facts.possible_modes = list(self.modes)
        facts.calibration = samples.facts_under(recipe) if samples and recipe.is_calibrated else None
        return facts


def refuse_if_nothing_is_quantized(structure: Structure, recipe: Recipe) -> None:
    if not structure.quantized:
        cause = f"the quantiser has no INT8 form of {quoted(structure.float_operators or [])}"
        if recipe.keep_float:
            cause = "keep_float names every layer that could be"
        elif recipe.mode not in CALIBRATED_MODES:
            cause = (
                f"mode {recipe.mode} changes only weights, and the layers that it takes have none that are large enough"
            )
        raise InputError(f"nothing was quantised: {cause}")


def summarise_quantized(facts: ModelFacts, taken_as_it_is: bool = False) -> QuantizeSummary:
    real_valued = [tensor for tensor in (*facts.inputs, *facts.outputs) if tensor.scale or tensor.dtype == "float32"]
    return QuantizeSummary(
        **dict(ModelSummary.of(facts)),
        mode=facts.settings.get("mode"),
        found_mode=facts.structure.mode if taken_as_it_is else None,
        interface=sorted({tensor.dtype for tensor in real_valued}),
        calibration_samples=facts.calibration.count if facts.calibration else None,
        operators=facts.structure.operators,
        float_operators=facts.structure.float_operators,
        float_weights=facts.structure.float_weights,
        simulated_int8=facts.structure.simulated_int8,
        tensor_types=facts.structure.tensor_types,
        bits_per_weight=facts.structure.bits_per_weight,
    )


def run(spec: QuantizeSpec, job: Job) -> QuantizeSummary:
    given = job.inputs["recipe"].read_document(RecipeFile, within="model") if spec.recipe else None
    is_for_language = is_language_model(job.inputs.get("model"))
    facts, is_as_given = (_quantize_language_model if is_for_language else _quantize_or_take)(spec, given, job)
    if given:
        facts.recipe, facts.tuning_fingerprints = given.recipe, given.tuning_fingerprints
        given.write_into(job.output)
    facts.write_into(job.output)
    return summarise_quantized(facts, is_as_given)


def _quantize_language_model(spec: QuantizeSpec, given: RecipeFile | None, job: Job) -> tuple[ModelFacts, bool]:
    is_quantized = facts_of(job.inputs["model"], job).structure.mode not in (None, "float16")
    if spec.already_quantized or (
        is_quantized and spec.already_quantized is None and spec.mode == "int8" and not given
    ):
        return export_language_model(None, False, job), True
    quantizer = LanguageQuantizer(spec, job)
    recipe = given.recipe if given else quantizer.plain_recipe()
    return quantizer.package(quantizer.quantize(recipe, job.scratch), recipe), False


def _quantize_or_take(spec: QuantizeSpec, given: RecipeFile | None, job: Job) -> tuple[ModelFacts, bool]:
    model = FloatModel(spec, job)
    if spec.already_quantized and not model.is_quantized_already:
        raise InputError("model is not quantised; to have it quantised, give calibration in its place")
    if model.is_quantized_already and spec.already_quantized is False:
        raise InputError("model is quantised already; give it as candidate, and its float model as model")
    if model.is_quantized_already:
        return _take_as_it_is(model, spec, job), True
    return _quantize(model, given or RecipeFile(recipe=spec.plain_recipe()), job), False


def _take_as_it_is(model: FloatModel, spec: QuantizeSpec, job: Job) -> ModelFacts:
    for argument in ("keep_float", "recipe"):
        if getattr(spec, argument):
            raise InputError(f"the model is quantised already, so {argument} cannot apply; give the float model")
    job.note("the model is quantised already, and is taken as it is")
    return package_model(model.file, model.source, spec.signature, job)


def _quantize(model: FloatModel, chosen: RecipeFile, job: Job) -> ModelFacts:
    recipe = chosen.recipe
    model.check_recipe(recipe)
    samples = model.calibration_set() if _needs_calibration(model, recipe, job) else None
    quantizer = model.quantizer(samples)
    quantized = quantizer.quantize(recipe, job.scratch)
    for name in quantizer.idle_passes(recipe):
        job.note(f"the pass {name} finds nothing that it can mend, and leaves the model as it is")
    quantized.mark_as_tuned_on(chosen.tuning_fingerprints, recipe)
    return model.package(quantized, recipe, samples)


def _needs_calibration(model: FloatModel, recipe: Recipe, job: Job) -> bool:
    if not model.runtime.is_quantization_aware():
        return recipe.is_calibrated
    if recipe.mode != "int8":
        job.note(
            f"the model is quantisation-aware, so the layers that were trained as INT8 stay so in mode {recipe.mode}"
        )
        return recipe.is_calibrated
    is_given = "calibration" in job.inputs and not open_dataset(job.inputs["calibration"]).description.set_aside
    if is_given or recipe.is_selective:
        job.note("the model is quantisation-aware, so calibration sets only the ranges that training did not")
        return True
    job.note("the model is quantisation-aware, so it has its ranges from training, and needs no calibration set")
    return False
