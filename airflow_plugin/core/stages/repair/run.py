"""Search for the cheapest quantised model that stays within the gate's budgets on the tuning data."""

from typing import get_args

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.documents.model import CALIBRATED_MODES, Pass
from airflow_plugin.core.documents.repair import RepairSummary, Trial
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.packaging import is_language_model
from airflow_plugin.core.stages.quantize.run import FloatModel, summarise_quantized
from airflow_plugin.core.stages.repair.language import repair_language_model
from airflow_plugin.core.stages.repair.outcome import reason_for, store_with_recipe
from airflow_plugin.core.stages.repair.search import Choices, Search, closest
from airflow_plugin.core.stages.repair.spec import RepairSpec
from airflow_plugin.core.stages.repair.trials import SearchSpentError, TrialRunner
from airflow_plugin.core.stages.repair.tuning import TuningData
from airflow_plugin.core.targets.table import open_target
from airflow_plugin.core.targets.target import Target


def run(spec: RepairSpec, job: Job) -> RepairSummary:
    if is_language_model(job.inputs.get("model")):
        return repair_language_model(spec, job)
    if spec.tuning_share or spec.max_tokens:
        raise InputError("tuning_share and max_tokens are for a language model; give them to dataset")
    with open_target(spec, job) as target:
        return _repair(spec, job, target)


def _repair(spec: RepairSpec, job: Job, target: Target) -> RepairSummary:
    model = _open_float_model(spec, job)
    samples = model.calibration_set() if spec.calibration or spec.plain_recipe().is_calibrated else None
    quantizer = model.quantizer(samples)
    target.refuse_if_unfit(quantizer.float_model(), spec.signature)
    tuning = TuningData(quantizer.float_model(), spec, job, target)
    runner = TrialRunner(quantizer, tuning, spec, job)

    plain = runner.trial(spec.plain_recipe())
    assert plain
    found: Trial | None = plain
    if plain.broken_limit or not plain.passes_gate:
        modes = [mode for mode in model.modes if spec.allows_mode(mode) and mode in (target.modes or model.modes)]
        choices = Choices(
            modes=[mode for mode in modes if samples or mode not in CALIBRATED_MODES],
            passes=get_args(Pass) if samples and model.takes_passes else (),
            has_outliers=bool(samples and samples.has_outliers),
            float_layers=spec.gate().max_float_operators != 0,
            int16_layers=quantizer.has_int16_layers and spec.allow_int16,
        )
        found = _search(runner, plain, choices, job)
    chosen = found or closest(runner.trials)

    facts = model.package(runner.model(chosen.recipe), chosen.recipe, samples)
    store_with_recipe(facts, chosen, plain, tuning.fingerprints, job)

    def latency_over(other: ModelFile | None) -> float | None:
        is_timed = chosen is not plain and not (facts.structure.simulated_int8 or spec.target)
        return tuning.latency_ratio(runner.model(chosen.recipe), other) if is_timed else None

    return RepairSummary(
        **dict(summarise_quantized(facts)),
        repaired=found is not None and chosen is not plain,
        within_budget=found is not None,
        reason=reason_for(found, chosen, plain, job),
        recipe=chosen.recipe,
        keep_float=list(chosen.recipe.keep_float),
        trials=len(runner.trials),
        tried=runner.trials,
        steps=[] if chosen is plain else runner.steps_to(chosen.recipe),
        probes=runner.probe_count,
        tuning_samples=tuning.count,
        latency_ratio=latency_over(runner.model(plain.recipe)),
        float_latency_ratio=latency_over(None),
        float_size_bytes=tuning.float_size_bytes,
    )


def _open_float_model(spec: RepairSpec, job: Job) -> FloatModel:
    model = FloatModel(spec, job)
    if model.is_quantized_already:
        raise InputError("model is quantised already; a repair starts from the float model")
    if model.runtime.is_quantization_aware():
        raise InputError("model is quantisation-aware, so training has fixed its ranges; repair the model from before")
    model.check_recipe(spec.plain_recipe())
    return model


def _search(runner: TrialRunner, plain: Trial, choices: Choices, job: Job) -> Trial | None:
    if not plain.fits:
        runner.refuse_what_no_recipe_can_mend()
    search = Search(runner, plain, choices)
    try:
        search.run(job.context.last_recipe)
    except SearchSpentError as spent:
        job.note(f"the search ended early, since {spent}")
    return search.best
