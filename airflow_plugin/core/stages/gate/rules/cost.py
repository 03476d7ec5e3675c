"""Is the candidate small enough and fast enough, and quantised in earnest?"""

from airflow_plugin.core.backends.torch.format import PT2
from airflow_plugin.core.backends.tosa import TOSA
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.compilation import Estimates
from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.stages.gate.rules.case import (
    Case,
    Figure,
    Latency,
    Outcomes,
    check_limits,
    check_same_model,
    if_meant,
)
from airflow_plugin.core.stages.gate.spec import GateSpec

_BARELY_ABOVE_FLOAT_WEIGHTS, _BARELY_ABOVE_SIZE_RATIO = 0.5, 0.75
_NO_TEST = "no load test was given"
_ERROR_RATE = "The share of failed requests"


def size(case: Case) -> Outcomes:
    size_bytes = size_ratio = float_operators = None
    if case.evaluation and (model := case.evaluation.candidate):
        size_bytes, size_ratio = model.size_bytes, case.evaluation.size_ratio
        if model.structure.float_operators is not None:
            float_operators = len(model.structure.float_operators)
    figures = [
        Figure("max_size_bytes", "The model's size", size_bytes, "bytes"),
        Figure("max_size_ratio", "Its size over the reference's", size_ratio, "ratio"),
        Figure("max_float_operators", "The number of float operators", float_operators, "count"),
    ]
    yield from check_limits(case.limits, figures, "the evaluation does not describe the models")


def arena(case: Case) -> Outcomes:
    figure = Figure("max_arena_bytes", "The arena in bytes", case.target.arena_bytes if case.target else None, "count")
    yield from check_limits(case.limits, [figure], "the candidate was not recorded on the target tflite-micro")


def quantized(case: Case) -> Outcomes:
    """A model that is still mostly in float loses nothing, and gains nothing either."""
    if case.evaluation is None or (model := case.evaluation.candidate) is None:
        return
    in_float, ratio = model.structure.float_weights or 0, case.evaluation.size_ratio
    if in_float <= _BARELY_ABOVE_FLOAT_WEIGHTS or (ratio or 1) <= _BARELY_ABOVE_SIZE_RATIO:
        return
    evidence = f"{in_float:.0%} of its weights are in float" + (
        f", and it has {ratio:.0%} of the float model's size." if ratio else "."
    )
    title = "The candidate is barely quantised"
    if model.settings.get("keep_float"):  # The user or a repair chose those layers.
        next_step = "Keep fewer layers in float, or ship the float model."
        yield Finding(code="barely_quantized", title=title, evidence=evidence, next_step=next_step)
    else:
        problem = f"{title}: {evidence}{_mode_that_works(model)}"
        yield Check.of_condition(
            "barely_quantized", "Most weights are quantised", problem, if_meant("ignore", "barely_quantized")
        )


def _mode_that_works(model: ModelFacts) -> str:
    """Without calibration, the quantisers also reach recurrent layers and those in branches."""
    mode = model.settings.get("mode")
    other = "int8" if mode == "dynamic" else "dynamic"
    return f" Try {option('mode', other)}, which reaches other layers." if other in model.possible_modes else ""


def real_kernels(case: Case) -> Outcomes:
    """Warn where the arithmetic that was judged is not the one that will run."""
    if case.evaluation is None or case.evaluation.candidate is None:
        return
    if case.evaluation.candidate.structure.simulated_int8:
        yield Finding(
            code="simulated_int8",
            title="INT8 is only simulated in float",
            evidence="No integer kernel ran, so a device will round otherwise, and this file is no faster than float.",
            next_step=f"Judge the file that will ship, with {option('format', 'onnx')} or tflite.",
        )
    yield from (finding for finding in case.evaluation.findings if finding.code == "integer_overflow")


def npu(case: Case) -> Outcomes:
    spec, compilation, evaluation = case.limits, case.compilation, case.evaluation
    # A .tosa does not say what it was compiled from, and ExecuTorch starts from the float model.
    if compilation and evaluation and (model := evaluation.candidate) and compilation.model_format != TOSA.name:
        has_its_source = compilation.model_format == PT2.name and compilation.source_digest == model.source_digest
        yield check_same_model(
            "compilation_model", "compilation", has_its_source or compilation.model_digest == model.digest
        )
    estimates = compilation.estimates if compilation else None
    why_missing = "Vela gave no estimate" if compilation else "no compilation was given"
    limits = (spec.max_npu_cycles, spec.max_sram_kib, spec.max_flash_kib, spec.max_cpu_operators)
    is_judged_by_compilation_alone = compilation is not None and evaluation is None
    # Operators on the CPU cost no NPU cycles, so a model that falls back would otherwise pass as a cheap one.
    # Without estimates this check fails, so it is then made only if the verdict depends on them.
    if estimates or is_judged_by_compilation_alone or any(limit is not None for limit in limits):
        title, on_cpu = "The number of operators on the CPU", estimates.cpu_operators if estimates else None
        yield Check.of_limit("max_cpu_operators", title, on_cpu, spec.max_cpu_operators or 0, "count", why_missing)
    yield from check_limits(spec, _costs(estimates), "nothing runs on the NPU" if estimates else why_missing)


def _costs(estimates: Estimates | None) -> list[Figure]:
    return [
        Figure("max_npu_cycles", "The estimate of NPU cycles", estimates.cycles if estimates else None, "count"),
        Figure("max_sram_kib", "The estimate of SRAM", estimates.sram_kib if estimates else None, "KiB"),
        Figure("max_flash_kib", "The estimate of flash", estimates.flash_kib if estimates else None, "KiB"),
    ]


def serving(case: Case) -> Outcomes:
    spec, test, evaluation = case.limits, case.load_test, case.evaluation
    if case.speed and case.candidate_digest not in (None, case.speed.model_digest):
        yield check_same_model("speed_model", "timing", False)
    if test is None:
        yield from check_limits(spec, [Figure("max_error_rate", _ERROR_RATE, None, "share")], _NO_TEST)
        return
    reasons = "; ".join(test.figures.invalid_reasons)
    problem = f"The load test is invalid: {reasons}." if reasons else None
    yield Check.of_condition("load_test_valid", "The load test is valid", problem)
    if evaluation and evaluation.candidate and test.model_digest:
        yield check_same_model("load_test_model", "load test", test.model_digest == evaluation.candidate.digest)
    error_rate = test.figures.failed / max(1, test.figures.sent)
    yield Check.of_limit("max_error_rate", _ERROR_RATE, error_rate, spec.max_error_rate or 0, "share")
    if test.resources.was_disturbed and limits_speed(spec) and not case.target:
        yield Finding(
            code="busy_host",
            title="The load test shared its machine",
            evidence=f"Other work kept {test.resources.other_cpu_share:.0%} of the processors busy meanwhile.",
            next_step="Run it at a quiet hour, or on a worker of its own.",
        )


def speed(case: Case) -> Outcomes:
    why_missing = "the load test did not measure it" if case.load_test else _NO_TEST
    if target := case.target:
        why_missing = "the float model was not timed there" if target.timing else "that very device was not timed"
        why_missing = why_missing if target.is_a_device else "a microcontroller cannot be timed on the host"
    figures = _speeds(case.latency, " on the target" if target else "")
    yield from check_limits(case.limits, figures, why_missing)
    memory = Figure("max_memory_bytes", "The peak memory on the device", case.latency.peak_memory_bytes, "bytes")
    yield from check_limits(case.limits, [memory], "the model was not timed on a device")


def limits_speed(spec: GateSpec) -> bool:
    return any(getattr(spec, figure.argument) is not None for figure in _speeds(Latency()))


def _speeds(latency: Latency, where: str = "") -> list[Figure]:
    return [
        Figure("max_p50_ms", f"The median latency{where}", latency.p50_ms, "ms"),
        Figure("max_p99_ms", f"The p99 latency{where}", latency.p99_ms, "ms"),
        Figure("min_samples_per_second", f"The throughput{where}", latency.samples_per_second, "samples/s"),
        Figure("max_latency_ratio", f"The median latency over the baseline's{where}", latency.ratio, "ratio"),
        Figure("min_throughput_ratio", f"The throughput over the baseline's{where}", latency.throughput_ratio, "ratio"),
    ]
