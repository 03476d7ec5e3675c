"""Quantise a model after training, or take one that is quantised already."""

from airflow_plugin.core.converters.calibration import CalibrationSet
from airflow_plugin.core.documents.model import ModelFacts, ModelSummary, QuantizeSummary
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.formats.finding import find_or_build_model
from airflow_plugin.core.formats.model_format import ModelFile, ModelFormat, Quantizing
from airflow_plugin.core.formats.table import format_named
from airflow_plugin.core.runtimes.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.serving.packaging import package_model
from airflow_plugin.core.specs.models import QuantizeSpec
from airflow_plugin.core.wording.errors import InputError

_CALIBRATED_MODES = ("int8", "int16")


def run(spec: QuantizeSpec, job: Job) -> QuantizeSummary:
    source = find_or_build_model(spec.model, job, "calibration")
    model = source.format.runnable(source, job)
    runtime = model.open(RuntimeOptions(spec.signature))
    target = format_named(spec.format or model.format.default_quantized_format)
    if runtime.structure().quantized and target is model.format:
        facts = _take_as_it_is(model, source, spec, job)
    else:
        facts = _quantize(model, source, runtime, target, spec, job)
    facts.write_into(job.output)
    return _summarise(facts)


def _take_as_it_is(model: ModelFile, source: ModelFile, spec: QuantizeSpec, job: Job) -> ModelFacts:
    if spec.keep_float:
        raise InputError("the model is quantised already, so keep_float cannot apply; give the float model")
    job.note("the model is quantised already, and is taken as it is")
    return package_model(model, source, spec.signature, job)


def _quantize(
    model: ModelFile, source: ModelFile, runtime: Runtime, target: ModelFormat, spec: QuantizeSpec, job: Job
) -> ModelFacts:
    model.format.check_quantization(target, spec)
    if spec.keep_float and spec.mode != "int8":
        raise InputError(f"keep_float is for mode int8, not {spec.mode}")
    samples = CalibrationSet(job, runtime, spec.input_map) if spec.mode in _CALIBRATED_MODES else None
    quantized = model.format.quantize(model, Quantizing(runtime, target, samples, spec, job))
    facts = package_model(quantized, source, spec.signature, job)
    facts.settings = spec.model_dump(include={"mode", "interface", "keep_float", "per_channel"}, exclude_none=True)
    facts.possible_modes = list(model.format.quantization_modes)
    facts.calibration = samples.facts if samples else None
    return facts


def _summarise(facts: ModelFacts) -> QuantizeSummary:
    return QuantizeSummary(
        **dict(ModelSummary.of(facts)),
        mode=facts.settings.get("mode"),
        calibration_samples=facts.calibration.count if facts.calibration else None,
        operators=facts.structure.operators,
        float_operators=facts.structure.float_operators,
        float_weights=facts.structure.float_weights,
        simulated_int8=facts.structure.simulated_int8,
    )
