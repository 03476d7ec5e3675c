"""Quantise a model after training, or take one that is quantised already."""

from airflow_plugin.core.documents.model import ModelFacts, QuantizeSummary
from airflow_plugin.core.documents.recipe import Recipe, RecipeFile
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.quantizing.float_model import FloatModel, summarise_quantized
from airflow_plugin.core.serving.packaging import package_model
from airflow_plugin.core.specs.models import QuantizeSpec
from airflow_plugin.core.wording.errors import InputError


def run(spec: QuantizeSpec, job: Job) -> QuantizeSummary:
    given = job.inputs["recipe"].read_document(RecipeFile, within="model") if spec.recipe else None
    model = FloatModel(spec, job)
    if spec.already_quantized and not model.is_quantized_already:
        raise InputError("model is not quantised; to have it quantised, give calibration in its place")
    if model.is_quantized_already and spec.already_quantized is False:
        raise InputError("model is quantised already; give it as candidate, and its float model as model")
    if model.is_quantized_already:
        facts = _take_as_it_is(model, spec, job)
    else:
        facts = _quantize(model, given or RecipeFile(recipe=spec.plain_recipe()), job)
    if given:
        facts.recipe, facts.tuning_fingerprints = given.recipe, given.tuning_fingerprints
        given.write_into(job.output)
    facts.write_into(job.output)
    return summarise_quantized(facts, model.is_quantized_already)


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
    quantized = model.quantizer(samples).quantize(recipe, job.scratch)
    quantized.mark_as_tuned_on(chosen.tuning_fingerprints, recipe)
    return model.package(quantized, recipe, samples)


def _needs_calibration(model: FloatModel, recipe: Recipe, job: Job) -> bool:
    if not model.file.format.is_quantization_aware(model.file):
        return recipe.is_calibrated
    if recipe.mode != "int8":
        job.note(
            f"the model is quantisation-aware, so the layers that were trained as INT8 stay so in mode {recipe.mode}"
        )
        return recipe.is_calibrated
    if "calibration" in job.inputs or recipe.is_selective:
        job.note("the model is quantisation-aware, so calibration sets only the ranges that training did not")
        return True
    job.note("the model is quantisation-aware, so it has its ranges from training, and needs no calibration set")
    return False
