import numpy as np
import pytest

from tests.support.outputs import evaluate


def paired(quantgate, count, lost, gained):
    label = np.arange(count) % 10
    reference, candidate = label.copy(), label.copy()
    candidate[:lost] += 1
    reference[lost : lost + gained] += 1
    return evaluate(quantgate, np.eye(10, dtype="f")[reference % 10], np.eye(10, dtype="f")[candidate % 10], label)


def test_too_few_samples_are_inconclusive(quantgate):
    evaluation = paired(quantgate, 300, 5, 2)
    verdict = quantgate.gate(evaluation=evaluation, max_accuracy_drop=0.01).summary
    assert (verdict["verdict"], verdict["accepted"]) == ("inconclusive", False)
    needed = next(check["samples_needed"] for check in verdict["checks"] if check["name"] == "max_accuracy_drop")
    assert needed == pytest.approx(1.96**2 * (7 / 300) / 0.005**2, rel=0.2)
    assert f"{needed:,} samples" in verdict["reason"]
    assert quantgate.main("gate", "--evaluation", evaluation)[0] == 1
    assert quantgate.main("gate", "--evaluation", evaluation, "--allow-inconclusive")[0] == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_outputs_are_counted_and_never_pass(quantgate, bad):
    reference = np.eye(10, dtype="f")[np.arange(2000) % 10]
    candidate = reference.copy()
    candidate[0, 0] = bad
    evaluation = evaluate(quantgate, reference, candidate, np.arange(2000) % 10)
    assert evaluation.summary["outputs"]["y"]["non_finite"] == 1
    assert (
        quantgate.gate(evaluation=evaluation, max_accuracy_drop=0.9, allow_inconclusive=True).summary["verdict"]
        == "fail"
    )
    assert evaluate(quantgate, [[1.0]], [[bad]]).summary["outputs"]["y"]["sqnr_db"] is None


@pytest.mark.parametrize(
    ("lost", "limits", "verdict"),
    [
        (10, {}, "pass"),
        (100, {}, "fail"),
        (100, {"max_accuracy_drop": 0.03}, "pass"),
        (100, {"min_relative_accuracy": 0.97}, "pass"),
        (100, {"min_relative_accuracy": 0.99}, "fail"),
        (42, {}, "inconclusive"),
        (42, {"confidence": 0.5}, "pass"),
        (10, {"min_agreement": 0.999}, "fail"),
        (
            10,
            {"min_sqnr_db": 20, "min_cosine": 0.99, "max_absolute_error": 1, "max_mean_absolute_error": 0.001},
            "pass",
        ),
        (10, {"max_absolute_error": 0.5}, "fail"),
        (10, {"min_reference_accuracy": 1}, "fail"),
        *(
            (10, {name: 10**9}, "fail")
            for name in ("max_size_bytes", "max_p99_ms", "max_npu_cycles", "max_metric_drop", "max_cpu_operators")
        ),
    ],
)
def test_the_gate_applies_each_limit_and_a_missing_figure_fails(quantgate, lost, limits, verdict):
    assert quantgate.gate(evaluation=paired(quantgate, 5000, lost, 2), **limits).summary["verdict"] == verdict


def test_without_labels_a_limit_is_needed_to_pass(quantgate):
    evaluation = evaluate(quantgate, np.eye(4), np.eye(4))
    assert "no labels" in quantgate.gate(evaluation=evaluation).summary["reason"]
    assert quantgate.gate(evaluation=evaluation, min_agreement=0.99).summary["verdict"] == "pass"
    assert (
        quantgate.gate(evaluation=evaluation, min_agreement=0.99, max_accuracy_drop=0.01).summary["verdict"] == "fail"
    )


@pytest.mark.parametrize("limit", ["max_error_rate", "max_baseline_drop"])
def test_a_limit_with_nothing_to_judge_fails(quantgate, limit):
    assert quantgate.gate(evaluation=paired(quantgate, 5000, 0, 0), **{limit: 0.5}).summary["verdict"] == "fail"
