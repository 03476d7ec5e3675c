"""Every task from an evaluation to its verdict, its report and its history."""

import csv
import html
import io
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from airflow_plugin.core.options.scoring import MAIN_METRICS
from airflow_plugin.core.tasks.language_model import NextToken
from airflow_plugin.core.tasks.table import TASKS
from tests.support.outputs import evaluate
from tests.support.running import refused
from tests.support.task_examples import evaluate_example, example

RANDOM = np.random.default_rng(0)
NEW_TASKS = [task for task in TASKS if task != "classification"]


def report_of(verdict):
    return html.unescape(Path(verdict.uri, "report.html").read_text())


def codes(verdict):
    return [warning["code"] for warning in verdict.summary["warnings"]]


def failed_checks(verdict):
    return [check["name"] for check in verdict.summary["checks"] if check["status"] == "fail"]


def test_the_argument_offers_every_task_and_knows_its_main_metric():
    tasks = TASKS | {NextToken.name: NextToken}
    assert {name: task.metrics[0].label.name for name, task in tasks.items()} == MAIN_METRICS


@pytest.mark.parametrize("task", NEW_TASKS)
def test_a_damaged_model_fails_on_its_first_metric_and_every_page_speaks_of_that(quantgate, task):
    reference, candidate, arrays = example(task, 600)
    candidate[:200] = candidate[200:400]
    evaluation = evaluate_example(quantgate, reference, candidate, arrays, task=task)
    verdict, (name, metric) = (
        quantgate.gate(evaluation=evaluation, pipeline="p"),
        next(iter(evaluation.summary["metrics"].items())),
    )
    budget = 0.01 * (1 if task == "speech" else metric["reference"])
    assert (verdict.summary["verdict"], verdict.summary["figures"]["budget"]) == ("fail", budget)
    assert verdict.summary["reason"].startswith(f"The {metric['title']} ")
    page = report_of(verdict)
    assert "Samples on which the candidate did worst" in page
    assert not any(words in page for words in ("top class", "Flipped", "Top-1"))
    assert page.count("data:image/jpeg") == (18 if task in ("segmentation", "detection") else 0)
    (night,) = csv.DictReader(io.StringIO(quantgate.main("history", "--csv")[1]))
    assert (night["metric"], float(night["candidate_value"]), night["candidate_top1"]) == (
        name,
        metric["candidate"],
        "",
    )


@pytest.mark.parametrize("task", NEW_TASKS)
def test_a_reference_that_knows_nothing_never_passes(quantgate, task):
    reference, _, arrays = example(task, 400)
    useless = np.ones_like(reference) if task == "embedding" else RANDOM.permutation(reference)
    if task == "anomaly":
        useless = RANDOM.normal(arrays["x"])
    evaluation = evaluate_example(quantgate, useless, useless * (1 + 1e-6), arrays, task=task)
    verdict = quantgate.gate(evaluation=evaluation, allow_inconclusive=True).summary
    assert not verdict["accepted"]
    assert "not clearly better than chance" in verdict["reason"]


def test_budgets_are_by_name_in_a_metrics_own_unit_or_as_a_share_of_the_reference(quantgate):
    label = RANDOM.normal(0, 100, (20_000, 1))
    errors = 10 * RANDOM.choice([-1, 1], label.shape)
    evaluation = evaluate(quantgate, label + errors, label + 1.2 * errors, label, task="regression")
    outcomes = {
        "fail": [
            {},
            {"max_drop": "rmse=1.9"},
            {"max_relative_drop": "rmse=50%,mae=19%"},
            {"max_accuracy_drop": "19%"},
            {"max_drop": "mae=2.1"},
            {"max_relative_drop": {"rmse": 0.21}, "max_accuracy_drop": 0.01},
        ],
        "pass": [{"max_drop": "mae=2.1", "ignore": "max_accuracy_drop"}, {"max_relative_drop": {"rmse": 0.21}}],
    }
    for verdict, all_limits in outcomes.items():
        assert {quantgate.gate(evaluation=evaluation, **limits).summary["verdict"] for limits in all_limits} == {
            verdict
        }
    with refused('max_drop names "auc", but the evaluation has the metrics "rmse", "mae"'):
        quantgate.gate(evaluation=evaluation, max_drop="auc=1%")


@pytest.mark.parametrize(
    ("data", "task", "parts"),
    [
        ("regression", None, ["this is no classifier: each label is float64", "--task regression"]),
        ("segmentation", None, ["this is no classifier", "--task segmentation"]),
        ("detection", "regression", ["the task regression does not fit", "--task detection"]),
        ("classification", "binary", ["needs the labels 0 and 1, but the data has 0, 1, 2", "--task classification"]),
        ("multilabel", "segmentation", ["a mask of class numbers", "--task multilabel"]),
    ],
)
def test_labels_that_do_not_fit_name_the_tasks_that_would(quantgate, data, task, parts):
    with refused(*parts):
        evaluate_example(quantgate, *example(data, 50), task=task)


def test_an_autoencoder_and_an_embedder_are_not_taken_for_classifiers(quantgate):
    x, label = RANDOM.normal(size=(100, 640)), np.arange(100) % 2
    with refused("as an autoencoder's does", "--task anomaly"):
        evaluate_example(quantgate, x, x, {"x": x, "label": label})
    vectors = x[:, :32] / np.linalg.norm(x[:, :32], axis=1, keepdims=True)
    evaluation = evaluate(quantgate, vectors, vectors * 1.001, np.arange(100) % 5)
    assert "--task embedding" in evaluation.summary["notes"][0]
    verdict = quantgate.gate(evaluation=evaluation, min_cosine=0.999)
    assert (failed_checks(verdict), "top class" in report_of(verdict)) == (["labels_unused"], False)


def scores_that_shift():
    label = np.arange(6000) % 2
    scores = RANDOM.normal(0.3 + 0.4 * label, 0.1)[:, None].clip(0.15, 0.99)
    return scores, scores - 0.15, label


def test_a_threshold_that_moved_is_reported_with_the_one_that_restores_it(quantgate):
    reference, candidate, label = scores_that_shift()
    evaluation = evaluate(quantgate, reference, candidate, label, task="binary")
    shift = evaluation.summary["threshold"]
    assert shift["candidate"]["misses"] == np.sum(candidate[label == 1] < 0.5) > 10 * shift["reference"]["misses"]
    assert shift["restored"] == shift["reference"] | {"threshold": pytest.approx(0.35, abs=0.001)}
    verdict = quantgate.gate(evaluation=evaluation)
    assert "threshold_moved" in failed_checks(verdict)
    assert "ROC curves" in report_of(verdict)
    allowed = quantgate.gate(evaluation=evaluation, max_accuracy_drop="18%", max_class_drop="40%")
    assert f"With the threshold {shift['restored']['threshold']}" in allowed.summary["warnings"][0]["next_step"]


def test_a_loss_on_one_camera_is_caught_by_its_slice_while_the_mean_passes(quantgate):
    reference, candidate, arrays = example("classification", 20_000)
    arrays["camera"] = np.array([f"<i>{number}" for number in range(50)]).repeat(400)
    candidate[2800:2880] = candidate[:80]
    evaluation = evaluate_example(quantgate, reference, candidate, arrays, slice_by="camera,class")
    assert [(part["value"], part["samples"]) for part in evaluation.summary["slices"][:1]] == [("<i>7", 400)]
    warned = quantgate.gate(evaluation=evaluation)
    assert (warned.summary["verdict"], codes(warned)) == ("pass", ["slice_drop"])
    failed = quantgate.gate(evaluation=evaluation, max_slice_drop="5%")
    assert failed_checks(failed) == ["max_slice_drop"]
    assert failed.summary["reason"].startswith('For camera "<i>7", the top-1 went from')
    assert "<i>7" not in Path(failed.uri, "report.html").read_text()


def test_a_class_that_a_segmenter_loses_fails_by_itself(quantgate):
    label = np.kron(RANDOM.integers(40, size=(1500, 2, 2)), np.ones((2, 2), "u1"))
    evaluation = evaluate(quantgate, label, np.where(label == 17, 255, label), label, task="segmentation")
    verdict = quantgate.gate(evaluation=evaluation, max_relative_drop="miou=10%").summary
    assert verdict["reason"].startswith('For class "17", the mIoU went from 100.00% to 0.00%')


def test_a_class_that_neither_model_finds_is_not_shown_as_passing(quantgate):
    label = np.kron(RANDOM.integers(3, size=(1500, 2, 2)), np.ones((2, 2), "u1"))
    blind = np.where(label == 2, 0, label)
    page = report_of(quantgate.gate(evaluation=evaluate(quantgate, blind, blind, label, task="segmentation")))
    (row,) = re.findall(r"<tr><td>2</td><td>(.*?)</td>", page, re.DOTALL)
    assert "too little to lose" in row


def test_a_missing_column_and_a_slice_with_one_class_are_named(quantgate):
    reference, candidate, arrays = example("binary", 1200)
    arrays["site"] = np.where((arrays["label"][:, 0] == 0) & (np.arange(1200) < 50), 5, 6)
    with refused('slice_by is "camera", but the dataset has only the columns "site"'):
        evaluate_example(quantgate, reference, candidate, arrays, task="binary", slice_by="camera")
    evaluation = evaluate_example(quantgate, reference, candidate, arrays, task="binary", slice_by="site")
    assert evaluation.summary["notes"] == ['site "5" has no AUC, since its samples are all of one class']
    assert codes(quantgate.gate(evaluation=evaluation)) == ["unjudged_slice"]
    unsliced = evaluate_example(quantgate, reference, candidate, arrays, task="binary")
    assert "evaluate had no slice_by" in quantgate.gate(evaluation=unsliced, max_slice_drop=0.1).summary["reason"]


@pytest.mark.parametrize(("videos", "reason"), [(20, "groups are needed, where there are 20"), (3, "of the 3 groups")])
def test_the_frames_of_a_few_videos_are_little_evidence(quantgate, videos, reason):
    reference, candidate, arrays = example("classification", 1200)
    arrays["video"] = np.arange(1200) % videos
    alone, grouped = (evaluate_example(quantgate, reference, candidate, arrays, group_by=by) for by in (None, "video"))
    assert quantgate.gate(evaluation=alone).summary["verdict"] == "pass"
    verdict = quantgate.gate(evaluation=grouped).summary
    assert (verdict["verdict"], reason in verdict["reason"]) == ("inconclusive", True)


def scaled_scores(task):
    reference, _, arrays = example(task, 1500)
    if task == "anomaly":
        return reference, arrays["x"] + 3 * (reference - arrays["x"]), arrays
    if task == "detection":
        return reference, reference * [1, 1, 1, 1, 0.05, 1], arrays
    return reference, 0.4 * reference, arrays


def false_tag():
    reference, _, arrays = example("multilabel", 1500)
    arrays["label"][:, 2], reference[:, 2] = 0, 0.01
    return reference, np.maximum(reference, [0, 0, 0.9]), arrays


def blind_camera():
    reference, candidate, arrays = example("binary", 20_000)
    candidate[:100] *= 0.45
    return reference, candidate, arrays | {"camera": np.arange(20_000) < 100}


@pytest.mark.parametrize(
    ("task", "make", "more"),
    [
        *((task, partial(scaled_scores, task), {}) for task in ("multilabel", "detection", "anomaly")),
        ("multilabel", false_tag, {}),
        ("binary", blind_camera, {"slice_by": "camera"}),
    ],
)
def test_lost_decisions_that_leave_the_ranking_whole_fail_unless_the_threshold_is_chosen_afresh(
    quantgate, task, make, more
):
    evaluation, budget = evaluate_example(quantgate, *make(), task=task, **more), {"max_accuracy_drop": "10%"}
    failed = quantgate.gate(evaluation=evaluation, **budget).summary
    assert (failed["verdict"], "at the threshold" in failed["reason"]) == ("fail", True)
    assert quantgate.gate(evaluation=evaluation, ignore="threshold_moved", **budget).summary["verdict"] == "pass"


def test_a_large_value_does_not_hide_the_loss_of_a_small_one(quantgate):
    label = RANDOM.normal(0, [1e5, 1], (6000, 2))
    reference = RANDOM.normal(label, [1e4, 0.05])
    evaluation = evaluate(quantgate, reference, RANDOM.normal(reference, [0, 0.45]), label, task="regression")
    assert quantgate.gate(evaluation=evaluation).summary["reason"].startswith('For value "1", the RMSE went from 0.0')


def test_labels_whose_order_makes_normal_the_positive_class_are_pointed_out(quantgate):
    reference, candidate, arrays = example("anomaly", 400)
    arrays["label"] = np.array(["normal", "anomaly"])[arrays["label"]]
    evaluation = evaluate_example(quantgate, reference, candidate, arrays, task="anomaly")
    assert '"normal" is the positive class' in evaluation.summary["notes"][0]
    assert "class were swapped" in quantgate.gate(evaluation=evaluation).summary["reason"]


def test_labels_of_minus_one_and_one_are_told_to_start_at_zero(quantgate):
    scores = quantgate.npz("scores", y=np.linspace(0, 1, 20, dtype="f")[:, None])
    dataset = quantgate.npz(x=np.arange(20, dtype="f")[:, None], label=np.resize([-1.0, 1.0], 20))
    with refused("the labels are -1 and 1; write 0 for -1"):
        quantgate.evaluate(reference=scores, candidate=scores, dataset=dataset, task="binary")


def test_a_slices_decisions_are_held_to_the_budget_of_a_class(quantgate):
    reference, candidate, arrays = example("binary", 20_000)
    candidate[:1000] *= 0.7
    arrays["camera"] = np.arange(20_000) < 1000
    evaluation = evaluate_example(quantgate, reference, candidate, arrays, task="binary", slice_by="camera")
    assert failed_checks(quantgate.gate(evaluation=evaluation)) == []
    assert failed_checks(quantgate.gate(evaluation=evaluation, max_class_drop="2%")) == ["max_slice_drop"]
