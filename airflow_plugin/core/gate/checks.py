"""Each limit as a check with its value. A figure that is missing or NaN fails."""

import math
from collections.abc import Callable, Iterator
from typing import Literal

from airflow_plugin.core.converters.arm import Compilation
from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.evaluation.evaluation import Evaluation
from airflow_plugin.core.evaluation.intervals import Interval, lowest_plausible, mean_drop, paired_drop, samples_needed
from airflow_plugin.core.load_testing.results import LoadTest
from airflow_plugin.core.specs.judging import DEFAULT_BUDGET, GateSpec
from airflow_plugin.core.wording.numbers import Unit, show

Status = Literal["pass", "fail", "inconclusive"]


class Check(Value):
    name: str
    """The argument that sets the limit, or the name of a check that always applies."""
    title: str
    status: Status
    value: float | None
    limit: float | None
    unit: Unit = "number"
    bound: Literal["at most", "at least"] = "at most"
    interval: Interval | None = None
    samples_needed: int | None = None
    detail: str
    """One sentence that can stand as the verdict's reason."""


def limited(
    name: str, title: str, value: float | None, limit: float, unit: Unit = "number", missing: str = ""
) -> Check:
    lowest = name.startswith("min_")
    bound: Literal["at most", "at least"] = "at least" if lowest else "at most"
    if value is None or math.isnan(value):
        value, passed, detail = None, False, f"{title} is not known{missing and f': {missing}'}."
    else:
        passed = value >= limit if lowest else value <= limit
        detail = f"{title} is {show(value, unit)}, and must be {bound} {show(limit, unit)}."
    status: Status = "pass" if passed else "fail"
    return Check(name=name, title=title, status=status, value=value, limit=limit, unit=unit, bound=bound, detail=detail)


def _condition(name: str, title: str, problem: str | None) -> Check:
    return Check(
        name=name,
        title=title,
        status="fail" if problem else "pass",
        value=None,
        limit=None,
        detail=problem or f"{title}.",
    )


def _within_budget(
    name: str,
    title: str,
    interval_at: Callable[[int], Interval],
    count: int,
    budget: float,
    unit: Unit,
    confidence: float,
) -> Check:
    found = interval_at(count)
    status: Status = "pass" if found.upper <= budget else "fail" if found.lower > budget else "inconclusive"
    needed = samples_needed(interval_at, count, budget) if status == "inconclusive" else None
    ends = f"{show(found.lower, unit).removesuffix(' points')} to {show(found.upper, unit)}"
    place = {"pass": "within", "fail": "beyond", "inconclusive": "on both sides of"}[status]
    more = f" About {needed:,} samples are needed, where there are {count:,}." if needed else ""
    return Check(
        name=name,
        title=title,
        status=status,
        value=found.estimate,
        limit=budget,
        unit=unit,
        interval=found,
        samples_needed=needed,
        detail=f"{title} is {show(found.estimate, unit)}. Its {100 * confidence:g}% interval, {ends}, "
        f"lies {place} the budget of {show(budget, unit)}.{more}",
    )


def _top1_drop(
    name: str, title: str, found: Evaluation | None, budget: float, confidence: float, missing: str
) -> Check:
    if not (found and found.accuracy):
        why = missing if not found else "set scores_output in evaluate" if found.labelled else "the data has no labels"
        return limited(name, title, None, budget, "points", why)
    lost, gained, count = found.accuracy.lost, found.accuracy.gained, found.count

    def interval_at(size: int) -> Interval:
        return paired_drop(lost * size / count, gained * size / count, size, confidence)

    return _within_budget(name, title, interval_at, count, budget, "points", confidence)


def quality_checks(spec: GateSpec, found: Evaluation | None) -> Iterator[Check]:
    missing = "no evaluation was given"
    accuracy = found.accuracy if found else None
    outputs = list(found.outputs.values()) if found else []
    if found:
        bad = sum(errors.non_finite + errors.non_finite_references for errors in outputs)
        yield limited("finite_outputs", "The number of NaN and infinite outputs", bad, 0, "count")
    if spec.min_reference_accuracy is not None:
        top1 = accuracy.reference.top1 if accuracy else None
        yield limited("min_reference_accuracy", "The reference's top-1", top1, spec.min_reference_accuracy, "share")
    if found and accuracy:
        yield from _label_checks(spec, found)
    judged = list(_error_checks(spec, found, missing))
    budget = spec.max_accuracy_drop
    if budget is None and found and found.labelled and spec.min_relative_accuracy is None and (accuracy or not judged):
        budget = DEFAULT_BUDGET
    if budget is not None:
        yield _top1_drop("max_accuracy_drop", "The top-1 drop", found, budget, spec.confidence, missing)
    if (share := spec.min_relative_accuracy) is not None:
        allowed = (1 - share) * (accuracy.reference.top1 if accuracy else 1)
        title = f"The top-1 drop, to keep {100 * share:g}% of the reference,"
        yield _top1_drop("min_relative_accuracy", title, found, allowed, spec.confidence, missing)
    if found and budget is None and share is None and not judged:
        problem = (
            "The data has no labels, and no limit is set on the errors; set min_agreement or min_sqnr_db, for example."
        )
        yield _condition("quality_limit", "A limit on quality is set", problem)
    yield from judged


def _label_checks(spec: GateSpec, found: Evaluation) -> Iterator[Check]:
    assert found.accuracy
    accuracy = found.accuracy
    if spec.min_reference_accuracy is None:
        top1, chance, floor = accuracy.reference.top1, accuracy.chance, accuracy.above_chance
        passed = top1 >= floor and (
            found.count < 30 or lowest_plausible(round(top1 * found.count), found.count, 0.95) > chance
        )
        check = limited("min_reference_accuracy", "The reference's top-1", top1, floor, "share")
        if not passed:
            check.status = "fail"
            check.detail = f"The reference's top-1 of {top1:.1%} is near chance ({chance:.1%}), so no drop could show."
        yield check
    if accuracy.labels_out_of_range:
        yield limited(
            "labels_in_range",
            "The number of labels beyond the model's classes",
            accuracy.labels_out_of_range,
            0,
            "count",
        )


def _error_checks(spec: GateSpec, found: Evaluation | None, missing: str) -> Iterator[Check]:
    if spec.min_agreement is not None:
        why = "no output holds class scores" if found else missing
        yield limited(
            "min_agreement", "Agreement on the top class", found and found.agreement, spec.min_agreement, "share", why
        )
    figures: list[tuple[str, str, str, Unit]] = [
        ("max_absolute_error", "max_absolute_error", "The largest error", "number"),
        ("max_mean_absolute_error", "mean_absolute_error", "The mean absolute error", "number"),
        ("min_sqnr_db", "sqnr_db", "The SQNR", "dB"),
        ("min_cosine", "cosine", "The cosine similarity", "number"),
    ]
    for name, figure, title, unit in figures:
        if (limit := getattr(spec, name)) is not None:
            if not found:
                yield limited(name, title, None, limit, unit, missing)
            for output, errors in found.outputs.items() if found else ():
                yield limited(name, f'{title} of "{output}"', getattr(errors, figure), limit, unit)
    if (budget := spec.max_metric_drop) is not None:
        metric, title = found and found.metric, "The drop in your metric"
        if not (found and metric) or (mean := metric.drop) is None or (deviation := metric.deviation) is None:
            yield limited("max_metric_drop", title, None, budget, missing="evaluate had no metric, or it gave NaN")
        else:

            def interval_at(size: int) -> Interval:
                if counts := metric.lost_and_gained:
                    lost, gained = (number * size / found.count for number in counts)
                    return paired_drop(lost, gained, size, spec.confidence)
                return mean_drop(mean, deviation, size, spec.confidence)

            yield _within_budget("max_metric_drop", title, interval_at, found.count, budget, "number", spec.confidence)


def baseline_checks(spec: GateSpec, found: Evaluation | None, expected: bool) -> Iterator[Check]:
    """Nothing is `expected` where a pipeline has promoted no other model yet."""
    if spec.max_baseline_drop is not None and (found or expected):
        title, missing = "The top-1 drop from the promoted model", "the two were not compared"
        yield _top1_drop("max_baseline_drop", title, found, spec.max_baseline_drop, spec.confidence, missing)


def _each(spec: GateSpec, missing: str, figures: list[tuple[str, str, float | None, Unit]]) -> Iterator[Check]:
    for name, title, value, unit in figures:
        if (limit := getattr(spec, name)) is not None:
            yield limited(name, title, value, limit, unit, missing)


def model_checks(spec: GateSpec, found: Evaluation | None) -> Iterator[Check]:
    model = found.candidate if found else None
    floats = model.structure.float_operators if model else None
    yield from _each(
        spec,
        "the evaluation does not describe the models",
        [
            ("max_size_bytes", "The model's size", model and model.size_bytes, "bytes"),
            ("max_size_ratio", "Its size over the reference's", found and found.size_ratio, "ratio"),
            ("max_float_operators", "The number of float operators", None if floats is None else len(floats), "count"),
        ],
    )


def _same_model(name: str, what: str, same: bool) -> Check:
    problem = None if same else f"The {what} is of another model than the evaluation."
    return _condition(name, f"The {what} is of the evaluated model", problem)


def load_checks(spec: GateSpec, test: LoadTest | None, found: Evaluation | None) -> Iterator[Check]:
    figures = test.figures if test else None
    if test and figures:
        reasons = "; ".join(figures.invalid_reasons)
        yield _condition(
            "load_test_valid", "The load test is valid", reasons and f"The load test is invalid: {reasons}."
        )
        if found and found.candidate and test.model_digest:
            yield _same_model("load_test_model", "load test", test.model_digest == found.candidate.digest)
    if figures or spec.max_error_rate is not None:
        rate, title = figures and figures.failed / max(1, figures.sent), "The share of failed requests"
        yield limited("max_error_rate", title, rate, spec.max_error_rate or 0, "share", "no load test was given")
    ratios = test.baseline if test else None
    yield from _each(
        spec,
        "the load test did not measure it" if test else "no load test was given",
        [
            ("max_p50_ms", "The median latency", figures and figures.latency_ms["p50"], "ms"),
            ("max_p99_ms", "The p99 latency", figures and figures.latency_ms["p99"], "ms"),
            ("min_samples_per_second", "The throughput", figures and figures.samples_per_second, "samples/s"),
            ("max_latency_ratio", "The median latency over the baseline's", ratios and ratios.latency_ratio, "ratio"),
            ("min_throughput_ratio", "The throughput over the baseline's", ratios and ratios.throughput_ratio, "ratio"),
        ],
    )


def npu_checks(spec: GateSpec, compiled: Compilation | None, found: Evaluation | None) -> Iterator[Check]:
    estimates = compiled.estimates if compiled else None
    limits = (spec.max_npu_cycles, spec.max_sram_kib, spec.max_flash_kib, spec.max_cpu_operators)
    missing = "Vela gave no estimate" if compiled else "no compilation was given"
    if compiled and compiled.model_format != "tosa" and found and (model := found.candidate):
        # ExecuTorch starts from the float model, so there it is the source that must be the same.
        same_source = compiled.model_format == "pt2" and compiled.source_digest == model.source_digest
        yield _same_model("compilation_model", "compilation", same_source or compiled.model_digest == model.digest)
    if estimates or any(limit is not None for limit in limits) or (compiled and not found):
        fallbacks = estimates and estimates.cpu_operators
        yield limited(
            "max_cpu_operators",
            "The number of operators on the CPU",
            fallbacks,
            spec.max_cpu_operators or 0,
            "count",
            missing,
        )
    yield from _each(
        spec,
        "nothing runs on the NPU" if estimates else missing,
        [
            ("max_npu_cycles", "The estimate of NPU cycles", estimates and estimates.cycles, "count"),
            ("max_sram_kib", "The estimate of SRAM", estimates and estimates.sram_kib, "KiB"),
            ("max_flash_kib", "The estimate of flash", estimates and estimates.flash_kib, "KiB"),
        ],
    )
