import os

import numpy as np
import pytest
from scipy import special, stats

from airflow_plugin.core.tasks.intervals import student_interval, tango_interval
from tests.support.running import refused, stored


def evaluate(qg, reference, candidate, label=None, **more):
    sides = [side if isinstance(side, dict) else {"y": np.asarray(side)} for side in (reference, candidate)]
    dataset = None if label is None else qg.npz("labels", x=np.arange(len(label)), label=label)
    return qg.evaluate(
        reference=qg.npz("ours", **sides[0]), candidate=qg.npz("theirs", **sides[1]), dataset=dataset, **more
    )


def paired(qg, count, lost, gained):
    label = np.arange(count) % 10
    ours, theirs = label.copy(), label.copy()
    theirs[:lost] += 1
    ours[lost : lost + gained] += 1
    return evaluate(qg, np.eye(10, dtype="f")[ours % 10], np.eye(10, dtype="f")[theirs % 10], label)


def test_the_interval_matches_a_published_example():
    """Cavo et al.'s table (59, 6, 16, 80), as worked in Fagerland, Lydersen and Laake's contingencytables."""
    found = tango_interval(6, 16, 161)
    assert [round(value, 4) for value in (found.estimate, found.lower, found.upper)] == [-0.0621, -0.1240, -0.0054]


def test_the_interval_holds_at_the_edges():
    z2 = stats.norm.ppf(0.975) ** 2
    assert tango_interval(0, 0, 50).upper == pytest.approx(z2 / (50 + z2)) == -tango_interval(0, 0, 50).lower
    assert tango_interval(5, 0, 5).upper == 1 and tango_interval(0, 5, 5).lower == -1
    drops = np.random.default_rng(0).normal(size=20)
    found = student_interval(drops.mean(), drops.std(ddof=1), 20)
    assert (found.lower, found.upper) == pytest.approx(stats.ttest_1samp(drops, 0).confidence_interval())


@pytest.mark.parametrize("count", [100, 300, 1000, 5000, 50_000])
@pytest.mark.parametrize("gain", [0, 0.005, 0.03])
def test_false_passes_stay_at_the_stated_level(count, gain):
    """The true drop equals the budget, so at most 2.5% may pass, give or take the counts' discreteness."""
    draws = np.random.default_rng(count).multinomial(count, [gain + 0.01, gain, 0.99 - 2 * gain], 10_000)[:, :2]
    outcomes, times = np.unique(draws, axis=0, return_counts=True)
    passes = np.array([tango_interval(*outcome, count).upper <= 0.01 for outcome in outcomes.tolist()])
    assert times[passes].sum() / 10_000 <= 0.03
    assert count < 5000 or times[passes].sum() / 10_000 >= 0.015


def test_every_figure_equals_its_plain_definition(qg):
    random = np.random.default_rng(0)
    ours, label = random.normal(size=(3000, 50)).astype("f"), random.integers(0, 50, 3000)
    theirs = ours + random.normal(scale=0.3, size=ours.shape).astype("f")
    summary = evaluate(qg, ours, theirs, label).summary
    a, b = ours.astype(float).ravel(), theirs.astype(float).ravel()
    expected = {
        "max_error": (a - b).max(),
        "max_absolute_error": abs(a - b).max(),
        "max_percentage_error": 100 * abs((a - b) / a).max(),
        "mean_absolute_error": abs(a - b).mean(),
        "rmse": np.sqrt(((a - b) ** 2).mean()),
        "cosine": a @ b / np.linalg.norm(a) / np.linalg.norm(b),
        "sqnr_db": 10 * np.log10((a**2).sum() / ((a - b) ** 2).sum()),
    }
    assert {name: summary["outputs"]["y"][name] for name in expected} == pytest.approx(expected, rel=1e-9)
    for side, scores in (("reference", ours), ("candidate", theirs)):
        hits = np.argsort(-scores, axis=1) == label[:, None]
        assert summary["accuracy"][side] == pytest.approx(
            {"top1": hits[:, 0].mean(), "top5": hits[:, :5].any(1).mean()}
        )
        assert summary["confidence"][side] == pytest.approx(special.softmax(scores, 1).max(1).mean(), rel=1e-5)
    assert summary["agreement"] == (ours.argmax(1) == theirs.argmax(1)).mean()
    worst = stored(evaluate(qg, ours, theirs, label), "evaluation.json")["outputs"]["y"]["worst_samples"]
    assert [sample["id"] for sample in worst] == np.argsort(-abs(ours - theirs).max(1))[:5].tolist()


def test_e1_identical_outputs_with_zeros(qg):
    found = evaluate(qg, [[0.0, 1], [0, 0]], [[0.0, 1], [0, 0]]).summary["outputs"]["y"]
    names = ("max_error", "max_absolute_error", "max_percentage_error", "zero_references", "sqnr_db", "cosine")
    assert [found[name] for name in names] == [0, 0, 0, 3, 200, 1]


def test_e2_absolute_and_percentage_errors(qg):
    found = evaluate(qg, [[1.0, 2]], [[101.0, 2]]).summary["outputs"]["y"]
    assert (found["max_absolute_error"], found["max_percentage_error"], found["max_error"]) == (100, 10_000, 0)


def test_e3_nothing_is_broadcast_or_cut(qg):
    y = np.ones((2, 1), "f")
    with refused('"z"', "no clear partner"):
        evaluate(qg, {"y": y, "z": y}, {"y": y})
    with refused("lacks the samples", '"1"'):
        evaluate(qg, y, y[:1])
    with refused("[1]", "[]", "broadcast"):
        evaluate(qg, y, y[:, 0])
    with refused("dataset has 3 samples"):
        evaluate(qg, y, y, [0, 1, 0])


def test_e4_integers_do_not_wrap_and_raw_values_are_not_compared_with_floats(qg):
    assert evaluate(qg, np.array([[1]], "u1"), np.array([[2]], "u1")).summary["outputs"]["y"]["max_absolute_error"] == 1
    with refused("raw int8", "--dequantize"):
        evaluate(qg, [[0.5]], np.array([[64]], "i1"))


def test_e5_few_classes_one_sigmoid_ties_and_several_outputs(qg):
    tied = np.array([[0.4, 0.4, 0.2]] * 2)
    assert evaluate(qg, tied, tied, [0, 1]).summary["accuracy"]["reference"] == {"top1": 0.5, "top5": 1}
    flat = np.zeros((2, 8))
    assert evaluate(qg, flat, flat, [4, 5]).summary["accuracy"]["candidate"] == {"top1": 0, "top5": 0.5}
    for scores in ([[0.9], [0.2], [0.5], [0.7]], [2.0, -1, 0, 0.3]):
        assert evaluate(qg, scores, scores, [1, 0, 0, 0]).summary["accuracy"]["reference"]["top1"] == 0.75
    outputs = {"head.boxes": np.ones((2, 5, 4)), "head.logits": np.eye(2, 3), "embedding": np.eye(2, 9)[::-1]}
    summary = evaluate(qg, outputs, outputs, [0, 1]).summary
    assert set(summary["outputs"]) == set(outputs) and summary["accuracy"]["reference"]["top1"] == 1


def test_outputs_and_samples_are_paired_by_name_and_id(qg):
    a, ids = np.random.default_rng(0).normal(size=(5, 3)), np.array(list("vwxyz"))
    order = [3, 0, 4, 1, 2]
    summary = evaluate(
        qg, {"z": a, "a": -a, "sample_id": ids}, {"a": -a[order], "z": a[order], "sample_id": ids[order]}
    ).summary
    assert [errors["max_absolute_error"] for errors in summary["outputs"].values()] == [0, 0]
    with refused("output_map"):
        evaluate(qg, {"z": a, "a": -a}, {"out0": -a, "out1": a})
    assert (
        evaluate(qg, {"z": a, "a": -a}, {"out0": -a, "out1": a}, output_map="z=out1").summary["outputs"]["a"]["rmse"]
        == 0
    )


def test_e6_labels_off_by_one_never_pass(qg):
    label = np.arange(2000) % 9
    scores = np.eye(10, dtype="f")[label + 1]
    verdict = qg.gate(evaluation=evaluate(qg, scores, scores, label)).summary
    assert (verdict["verdict"], verdict["figures"]["drop"]) == ("fail", 0) and "near chance" in verdict["reason"]
    assert "label_offset changed by +1" in verdict["findings"][0]["next_step"]


def test_e11_too_few_samples_are_inconclusive(qg):
    evaluation = paired(qg, 300, 5, 2)
    verdict = qg.gate(evaluation=evaluation, max_accuracy_drop=0.01).summary
    assert (verdict["verdict"], verdict["accepted"]) == ("inconclusive", False)
    needed = verdict["checks"][-1]["samples_needed"]
    assert (
        needed == pytest.approx(1.96**2 * (7 / 300) / 0.005**2, rel=0.2) and f"{needed:,} samples" in verdict["reason"]
    )
    assert qg.main("gate", "--evaluation", evaluation)[0] == 1
    assert qg.main("gate", "--evaluation", evaluation, "--allow-inconclusive")[0] == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_e12_non_finite_outputs_are_counted_and_never_pass(qg, bad):
    ours = np.eye(10, dtype="f")[np.arange(2000) % 10]
    theirs = ours.copy()
    theirs[0, 0] = bad
    evaluation = evaluate(qg, ours, theirs, np.arange(2000) % 10)
    assert evaluation.summary["outputs"]["y"]["non_finite"] == 1
    assert qg.gate(evaluation=evaluation, max_accuracy_drop=1, allow_inconclusive=True).summary["verdict"] == "fail"
    assert evaluate(qg, [[1.0]], [[bad]]).summary["outputs"]["y"]["sqnr_db"] is None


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
def test_the_gate_applies_each_limit_and_a_missing_figure_fails(qg, lost, limits, verdict):
    assert qg.gate(evaluation=paired(qg, 5000, lost, 2), **limits).summary["verdict"] == verdict


def test_without_labels_a_limit_is_needed_to_pass(qg):
    evaluation = evaluate(qg, np.eye(4), np.eye(4))
    assert "no labels" in qg.gate(evaluation=evaluation).summary["reason"]
    assert qg.gate(evaluation=evaluation, min_agreement=0.99).summary["verdict"] == "pass"
    assert qg.gate(evaluation=evaluation, min_agreement=0.99, max_accuracy_drop=0.01).summary["verdict"] == "fail"


@pytest.mark.parametrize("limit", ["max_error_rate", "max_baseline_drop"])
def test_a_limit_with_nothing_to_judge_fails(qg, limit):
    assert qg.gate(evaluation=paired(qg, 5000, 0, 0), **{limit: 0.5}).summary["verdict"] == "fail"


def test_a_reference_that_always_names_the_commonest_class_is_at_chance(qg):
    label = (np.arange(2000) % 10 == 0).astype(int)
    for scores, verdict in ((np.tile([0.9, 0.1], (2000, 1)), "fail"), (np.eye(2)[label], "pass")):
        assert qg.gate(evaluation=evaluate(qg, scores, scores, label)).summary["verdict"] == verdict


def test_an_output_named_label_is_an_output_and_shuffled_row_numbers_are_not_guessed_at(qg):
    outputs = {"label": np.arange(3), "scores": np.eye(3)}
    summary = evaluate(qg, outputs, outputs).summary
    assert (set(summary["outputs"]), summary["accuracy"]) == ({"label", "scores"}, None)
    with refused("order is unclear"):
        evaluate(qg, outputs | {"sample_id": [2, 0, 1]}, outputs)


def hit(outputs, inputs, label):
    return outputs["y"].argmax() == label


def test_an_own_metric_of_hits_and_misses_needs_enough_samples_too(qg):
    evaluation = evaluate(qg, np.eye(20), np.eye(20), np.arange(20), metric=f"{__name__}:hit")
    assert (
        qg.gate(evaluation=evaluation, max_accuracy_drop=1, max_metric_drop=0.01).summary["verdict"] == "inconclusive"
    )


def closeness(outputs, inputs, label):
    return -abs(outputs["y"][0] - inputs["x"] - label)


def test_an_own_metric_is_averaged_and_gated(qg):
    x = np.arange(50.0)[:, None]
    values = (x + 7, x + 7 + np.where(np.arange(50) % 2, 0.5, 0.3)[:, None], [7] * 50)
    evaluation = evaluate(qg, *values, metric=f"{__name__}:closeness")
    assert evaluation.summary["metric"]["drop"] == pytest.approx(0.4)
    assert not evaluate(qg, *values, metric=f"{__name__}:closeness").reused
    assert [qg.gate(evaluation=evaluation, max_metric_drop=b).summary["verdict"] for b in (0.3, 0.41, 0.5)] == [
        "fail",
        "inconclusive",
        "pass",
    ]


def test_evaluation_imports_no_framework(qg):
    for name in ("tensorflow", "torch", "ai_edge_litert", "airflow"):
        (qg.folder / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    scores = qg.npz(y=np.eye(3))
    done = qg.command(
        "evaluate", "--reference", scores, "--candidate", scores, env=os.environ | {"PYTHONPATH": str(qg.folder)}
    )
    assert done.returncode == 0 and "agreement  100.00%" in done.stdout, done.stderr
