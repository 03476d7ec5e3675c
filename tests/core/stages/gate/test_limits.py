"""Every limit of the gate, just inside and just outside. No two figures are alike, so a mix-up shows."""

import json

import pytest

from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.evaluation import Evaluation, OwnMetricResult
from airflow_plugin.core.documents.load_test import BaselineLoad, Distribution, LoadTest
from airflow_plugin.core.documents.measurements import TOP1, MetricLabel, PairedDrops
from airflow_plugin.core.stages.gate.rules.case import Case
from airflow_plugin.core.stages.gate.rules.table import judge
from airflow_plugin.core.stages.gate.spec import GateSpec
from tests.support.documents import ROOT

FIGURES = {
    "min_reference_accuracy": 0.9,
    "min_agreement": 0.97,
    "max_absolute_error": 0.71,
    "max_mean_absolute_error": 0.013,
    "min_sqnr_db": 31.0,
    "min_cosine": 0.993,
    "max_size_bytes": 4000,
    "max_size_ratio": 0.25,
    "max_float_operators": 3,
    "max_p50_ms": 2.0,
    "max_p99_ms": 9.0,
    "min_samples_per_second": 1200.0,
    "max_error_rate": 0.02,
    "max_latency_ratio": 0.6,
    "min_throughput_ratio": 1.7,
    "max_npu_cycles": 50_000,
    "max_sram_kib": 21.0,
    "max_flash_kib": 77.0,
    "max_cpu_operators": 5,
}
INTERVALS = {
    # The published interval of 16 lost and 6 gained among 161 samples, as in tests/core/tasks/test_intervals.py.
    "max_accuracy_drop": (0.0054, 0.1240),
    "min_relative_accuracy": (1 - 0.0054 / 0.9, 1 - 0.1240 / 0.9),
    # With none lost and none gained, the ends are ±z² / (n + z²), and a budget cannot be negative.
    "max_baseline_drop": (None, 1.96**2 / (100 + 1.96**2)),
    # A mean of 3 with a deviation of 2, and 1.975 as Student's t for 160 degrees of freedom.
    "max_metric_drop": (3 - 1.975 * 2 / 161**0.5, 3 + 1.975 * 2 / 161**0.5),
}
LENIENT = {"max_accuracy_drop": 0.9, "max_baseline_drop": 0.9, "max_error_rate": 0.9, "max_cpu_operators": 99}
"""For the limits that apply even when they are not set."""


def stored_document(document_class):
    """Return a document of the sample store, to be given the figures above."""
    paths = sorted(ROOT.glob(f"tests/store_v1/artifacts/*/*/*/{document_class.FILE_NAME}"))
    return document_class.model_validate(json.loads(paths[0].read_text()))


def known_evaluation(count, lost, gained):
    evaluation = stored_document(Evaluation)
    evaluation.count, evaluation.agreement = count, FIGURES["min_agreement"]
    drops = PairedDrops(count=count, mean=(lost - gained) / count, lost_and_gained=(lost, gained))
    evaluation.measurements = [TOP1.measured(0.9, 0.9 - drops.mean, drops)]
    for errors in evaluation.outputs.values():
        errors.max_absolute_error = FIGURES["max_absolute_error"]
        errors.mean_absolute_error = FIGURES["max_mean_absolute_error"]
        errors.sqnr_db, errors.cosine = FIGURES["min_sqnr_db"], FIGURES["min_cosine"]
    evaluation.metric = OwnMetricResult(name="own", reference=10, candidate=7, drop=3, deviation=2)
    evaluation.reference.size_bytes, evaluation.candidate.size_bytes = 16_000, FIGURES["max_size_bytes"]
    evaluation.candidate.structure.float_operators = ["ADD"] * FIGURES["max_float_operators"]
    return evaluation


def known_load_test(model_digest):
    test = stored_document(LoadTest)
    test.model_digest, figures = model_digest, test.figures
    figures.latency_ms = Distribution(mean=3, min=1, p50=2, p90=5, p95=6, p99=9, max=20)
    figures.samples_per_second, figures.requests_per_second = FIGURES["min_samples_per_second"], 300
    figures.sent, figures.completed, figures.failed = 1000, 980, 20
    test.baseline = BaselineLoad(latency_ratio=0.6, throughput_ratio=1.7, windows=6, figures=figures)
    return test


def known_compilation(model_digest):
    compilation = stored_document(Compilation)
    compilation.model_digest, estimates = model_digest, compilation.estimates
    estimates.cycles, estimates.cpu_operators = FIGURES["max_npu_cycles"], FIGURES["max_cpu_operators"]
    estimates.sram_kib, estimates.flash_kib = FIGURES["max_sram_kib"], FIGURES["max_flash_kib"]
    return compilation


@pytest.fixture(scope="module")
def results():
    evaluation = known_evaluation(count=161, lost=16, gained=6)
    return {
        "evaluation": evaluation,
        "baseline_evaluation": known_evaluation(count=100, lost=0, gained=0),
        "load_test": known_load_test(evaluation.candidate.digest),
        "compilation": known_compilation(evaluation.candidate.digest),
    }


def decide(results, **limits):
    """Return the verdict, and the names of the checks that did not pass."""
    decision = judge(Case(GateSpec.build({"evaluation": "given", **LENIENT, **limits}), **results))
    return decision.status, {check.name for check in decision.checks if check.status != "pass"}


def test_every_limit_is_listed_here():
    with_files_of_their_own = {"max_class_drop", "max_drop", "max_relative_drop", "max_slice_drop"}
    with_files_of_their_own |= {"max_arena_bytes", "max_memory_bytes"}
    assert {*FIGURES, *INTERVALS, *with_files_of_their_own} == {
        name for name in GateSpec.model_fields if name.startswith(("min_", "max_"))
    }


@pytest.mark.parametrize(("limit", "figure"), FIGURES.items())
def test_a_figure_passes_at_its_limit_and_fails_just_beyond(results, limit, figure):
    step = 1 if isinstance(figure, int) else figure / 1000
    stricter = step if limit.startswith("min_") else -step
    assert decide(results, **{limit: figure - stricter}) == ("pass", set())
    assert decide(results, **{limit: figure}) == ("pass", set())
    assert decide(results, **{limit: figure + stricter}) == ("fail", {limit})


@pytest.mark.parametrize("limit", INTERVALS)
def test_a_drop_is_judged_by_the_ends_of_its_interval(results, limit):
    fails_beyond, passes_from = INTERVALS[limit]
    stricter = 0.0002 if limit.startswith("min_") else -0.0002
    assert decide(results, **{limit: passes_from - stricter}) == ("pass", set())
    assert decide(results, **{limit: passes_from + stricter}) == ("inconclusive", {limit})
    if fails_beyond is not None:
        assert decide(results, **{limit: fails_beyond - stricter}) == ("inconclusive", {limit})
        assert decide(results, **{limit: fails_beyond + stricter}) == ("fail", {limit})


@pytest.mark.parametrize("limit", [*FIGURES, *INTERVALS, "max_class_drop"])
def test_a_limit_with_no_figure_to_judge_fails(limit):
    decision = judge(Case(GateSpec.build({"evaluation": "given", limit: FIGURES.get(limit, 0.1)})))
    assert decision.status == "fail"
    assert limit in [check.name for check in decision.checks if check.status == "fail"]


@pytest.mark.parametrize("limit", ["max_error_rate", "max_cpu_operators"])
def test_failed_requests_and_operators_on_the_cpu_are_refused_unless_allowed(results, limit):
    assert decide(results, **{limit: None}) == ("fail", {limit})


@pytest.mark.parametrize(
    ("limit", "written"),
    [
        ("max_drop", lambda drop: {"rmse": drop}),
        ("max_drop", lambda drop: {"rmse": f"{100 * drop / 20}%"}),
        ("max_relative_drop", lambda drop: {"rmse": drop / 20}),
        ("max_accuracy_drop", lambda drop: drop / 20),
    ],
)
def test_another_tasks_budget_is_in_its_own_unit_or_a_share_of_the_reference(limit, written):
    evaluation = known_evaluation(count=161, lost=0, gained=0)
    error = MetricLabel(name="rmse", title="RMSE", higher_is_better=False)
    evaluation.measurements = [error.measured(20, 23, PairedDrops(count=161, mean=3, deviation=2))]
    evaluation.task, evaluation.accuracy = "regression", None
    lower, upper = INTERVALS["max_metric_drop"]
    expected = {
        lower - 0.002: "fail",
        lower + 0.002: "inconclusive",
        upper - 0.002: "inconclusive",
        upper + 0.002: "pass",
    }
    for drop, status in expected.items():
        assert judge(Case(GateSpec.build({"evaluation": "given", limit: written(drop)}), evaluation)).status == status
