"""Can the load test be believed, and was the candidate fast enough in it?"""

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.gate.case import Case, Figure, Outcomes, check_limits, check_same_model
from airflow_plugin.core.specs.judging import GateSpec

_NO_TEST = "no load test was given"
_ERROR_RATE = "The share of failed requests"


def serving(case: Case) -> Outcomes:
    spec, test, evaluation = case.limits, case.load_test, case.evaluation
    if test is None:
        yield from check_limits(spec, [Figure("max_error_rate", _ERROR_RATE, None, "share"), *_speeds(None)], _NO_TEST)
        return
    reasons = "; ".join(test.figures.invalid_reasons)
    problem = f"The load test is invalid: {reasons}." if reasons else None
    yield Check.of_condition("load_test_valid", "The load test is valid", problem)
    if evaluation and evaluation.candidate and test.model_digest:
        yield check_same_model("load_test_model", "load test", test.model_digest == evaluation.candidate.digest)
    error_rate = test.figures.failed / max(1, test.figures.sent)
    yield Check.of_limit("max_error_rate", _ERROR_RATE, error_rate, spec.max_error_rate or 0, "share")
    yield from check_limits(spec, _speeds(test), "the load test did not measure it")
    if test.resources.was_disturbed and limits_speed(spec):
        yield Finding(
            code="busy_host",
            title="The load test shared its machine",
            evidence=f"Other work kept {test.resources.other_cpu_share:.0%} of the processors busy meanwhile.",
            next_step="Run it at a quiet hour, or on a worker of its own.",
        )


def limits_speed(spec: GateSpec) -> bool:
    return any(getattr(spec, figure.argument) is not None for figure in _speeds(None))


def _speeds(test: LoadTest | None) -> list[Figure]:
    p50_ms = p99_ms = throughput = latency_ratio = throughput_ratio = None
    if test:
        p50_ms, p99_ms = test.figures.latency_ms.p50, test.figures.latency_ms.p99
        throughput = test.figures.samples_per_second
    if test and test.baseline:
        latency_ratio, throughput_ratio = test.baseline.latency_ratio, test.baseline.throughput_ratio
    return [
        Figure("max_p50_ms", "The median latency", p50_ms, "ms"),
        Figure("max_p99_ms", "The p99 latency", p99_ms, "ms"),
        Figure("min_samples_per_second", "The throughput", throughput, "samples/s"),
        Figure("max_latency_ratio", "The median latency over the baseline's", latency_ratio, "ratio"),
        Figure("min_throughput_ratio", "The throughput over the baseline's", throughput_ratio, "ratio"),
    ]
