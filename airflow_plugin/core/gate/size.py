"""Is the candidate small enough, and quantised in earnest?"""

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.gate.case import Case, Figure, Outcomes, check_limits, if_meant
from airflow_plugin.core.wording.options import option

_BARELY_ABOVE_FLOAT_WEIGHTS, _BARELY_ABOVE_SIZE_RATIO = 0.5, 0.75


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
