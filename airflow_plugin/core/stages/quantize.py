"""Quantise a model after training, or take one that is quantised already."""

from airflow_plugin.core.converters.calibration import CalibrationSet
from airflow_plugin.core.documents.model import ModelFacts, ModelSummary, QuantizeSummary, Structure
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.formats.finding import find_or_build_model
from airflow_plugin.core.formats.model_format import ModelFile, ModelFormat, Quantizing
from airflow_plugin.core.formats.table import format_named
from airflow_plugin.core.runtimes.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.serving.packaging import package_model
from airflow_plugin.core.specs.models import QuantizeSpec
from airflow_plugin.core.wording.errors import InputError, quoted

_CALIBRATED_MODES = ("int8", "int16")
_FLOAT_WEIGHTS_WORTH_A_NOTE = 0.1


def run(spec: QuantizeSpec, job: Job) -> QuantizeSummary:
    source = find_or_build_model(spec.model, job, "calibration")
    model = source.format.runnable(source, job, loop_batch_size=1)
    runtime = model.open(RuntimeOptions(spec.signature))
    target = format_named(spec.format or model.format.default_quantized_format)
    is_quantized_already = runtime.structure().quantized and target is model.format
    if is_quantized_already:
        facts = _take_as_it_is(model, source, spec, job)
    else:
        facts = _quantize(model, source, runtime, target, spec, job)
    facts.write_into(job.output)
    return _summarise(facts, is_quantized_already)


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
    samples = CalibrationSet(job, runtime, spec.input_map) if _needs_calibration(model, spec, job) else None
    quantized = model.format.quantize(model, Quantizing(runtime, target, samples, spec, job))
    facts = package_model(quantized, source, spec.signature, job)
    _check_what_was_quantized(facts.structure, spec, job)
    facts.settings = spec.model_dump(include={"mode", "interface", "keep_float", "per_channel"}, exclude_none=True)
    facts.possible_modes = list(model.format.quantization_modes)
    facts.calibration = samples.facts if samples else None
    return facts


def _needs_calibration(model: ModelFile, spec: QuantizeSpec, job: Job) -> bool:
    if not model.format.is_quantization_aware(model):
        return spec.mode in _CALIBRATED_MODES
    if spec.mode != "int8":
        job.note(
            f"the model is quantisation-aware, so the layers that were trained as INT8 stay so in mode {spec.mode}"
        )
        return spec.mode in _CALIBRATED_MODES
    if "calibration" in job.inputs or spec.keep_float:
        job.note("the model is quantisation-aware, so calibration sets only the ranges that training did not")
        return True
    job.note("the model is quantisation-aware, so it has its ranges from training, and needs no calibration set")
    return False


def _check_what_was_quantized(structure: Structure, spec: QuantizeSpec, job: Job) -> None:
    if not structure.quantized:
        cause = f"the quantiser has no INT8 form of {quoted(structure.float_operators or [])}"
        if spec.keep_float:
            cause = "keep_float names every layer that could be"
        elif spec.mode not in _CALIBRATED_MODES:
            cause = f"mode {spec.mode} changes only weights, and the model has none that are large enough"
        raise InputError(f"nothing was quantised: {cause}")
    if (structure.float_weights or 0) > _FLOAT_WEIGHTS_WORTH_A_NOTE:
        job.note(f"{structure.float_weights:.0%} of the weights stay in float")


def _summarise(facts: ModelFacts, taken_as_it_is: bool) -> QuantizeSummary:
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
    )
