"""Does the candidate fit the NPU that it was compiled for?"""

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.compilation import Estimates
from airflow_plugin.core.formats.table import format_named
from airflow_plugin.core.gate.case import Case, Figure, Outcomes, check_limits, check_same_model


def npu(case: Case) -> Outcomes:
    spec, compilation, evaluation = case.limits, case.compilation, case.evaluation
    if compilation and evaluation and evaluation.candidate:
        is_same = format_named(compilation.model_format).is_compilation_of(compilation, evaluation.candidate)
        if is_same is not None:  # Not every format can tell.
            yield check_same_model("compilation_model", "compilation", is_same)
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
