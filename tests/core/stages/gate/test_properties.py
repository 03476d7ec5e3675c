"""What must not change a verdict. The models lie near their budgets, where a small difference would show."""

import itertools

import numpy as np
import pytest

from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.stages.gate.rules.case import Case
from airflow_plugin.core.stages.gate.rules.table import judge
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.tasks.table import TASKS
from tests.support.task_examples import evaluate_example, example

COUNT = 600
BUDGETS = [None, "0.5%", "2%", "3%", "5%", "8%", "12%"]


def damaged(task, seed):
    reference, candidate, arrays = example(task, COUNT)
    rows = np.random.default_rng(seed).choice(COUNT, 8 * seed, replace=False)
    candidate[rows] = np.roll(candidate[rows], 1, axis=0)
    return reference, candidate, arrays


def evaluated(quantgate, task, *data, **more):
    return quantgate.store.open(evaluate_example(quantgate, *data, task=task, **more).uri).read_document(Evaluation)


def decide(evaluation, **limits):
    return judge(Case(GateSpec.build({"evaluation": "given", **limits}), evaluation))


def outcomes(evaluation):
    decisions = [decide(evaluation, max_accuracy_drop=budget) for budget in BUDGETS]
    return [
        ([(check.name, check.status) for check in decision.checks], [warning.code for warning in decision.warnings])
        for decision in decisions
    ]


def main_interval(evaluation):
    interval = next(check.interval for check in decide(evaluation).checks if check.name == "max_accuracy_drop")
    return np.array([interval.lower, interval.upper])


@pytest.mark.parametrize("seed", [1, 4])
@pytest.mark.parametrize("task", TASKS)
def test_the_order_of_the_samples_does_not_matter(quantgate, task, seed):
    reference, candidate, arrays = damaged(task, seed)
    rows = np.random.default_rng(seed).permutation(COUNT)
    shuffled = reference[rows], candidate[rows], {name: values[rows] for name, values in arrays.items()}
    one, other = (evaluated(quantgate, task, *data) for data in ((reference, candidate, arrays), shuffled))
    assert outcomes(one) == outcomes(other)
    assert main_interval(one) == pytest.approx(main_interval(other))


def renumbered(task, reference, candidate, arrays):
    """Each class gets the next one's number."""
    label = arrays["label"].copy()
    if task == "detection":
        reference, candidate = reference.copy(), candidate.copy()
        for classes in (label[..., 0], reference[..., 5], candidate[..., 5]):
            classes[classes >= 0] = (classes[classes >= 0] + 1) % 3
        return reference, candidate, arrays | {"label": label}
    label = np.roll(label, 1, axis=-1) if task == "multilabel" else (label + 1) % reference.shape[-1]
    axis_is_of_classes = task != "embedding"
    return *(np.roll(side, axis_is_of_classes, axis=-1) for side in (reference, candidate)), arrays | {"label": label}


@pytest.mark.parametrize("seed", [1, 4])
@pytest.mark.parametrize("task", ["classification", "multilabel", "embedding", "segmentation", "detection"])
def test_the_numbers_of_the_classes_do_not_matter(quantgate, task, seed):
    data = damaged(task, seed)
    one, other = evaluated(quantgate, task, *data), evaluated(quantgate, task, *renumbered(task, *data))
    assert outcomes(one) == outcomes(other)
    assert main_interval(one) == pytest.approx(main_interval(other))


@pytest.mark.parametrize(("factor", "offset"), [(100, 0), (1e-4, 0), (1.8, 32)])
@pytest.mark.parametrize("noise", [(0.01, 0.01), (0.01, 0.5), (0.2, 0.2)])
def test_the_unit_of_a_regression_does_not_matter(quantgate, noise, factor, offset):
    random = np.random.default_rng(0)
    label = random.normal(0, [10, 1], (3000, 2))
    reference = random.normal(label, [1, 0.1])
    candidate = random.normal(reference, np.multiply(noise, [1, 0.1]))

    def in_unit(factor, offset):
        sides = (factor * values + offset for values in (reference, candidate))
        return evaluated(quantgate, "regression", *sides, {"x": np.arange(3000), "label": factor * label + offset})

    one, other = in_unit(1, 0), in_unit(factor, offset)
    assert outcomes(one) == outcomes(other)
    assert decide(one, max_drop="rmse=2%").status == decide(other, max_drop="rmse=2%").status
    assert factor * main_interval(one) == pytest.approx(main_interval(other), rel=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_a_limit_on_one_figure_never_lets_another_pass(quantgate, task):
    reference, candidate, arrays = damaged(task, 25)
    evaluation = evaluated(
        quantgate, task, reference, candidate, arrays | {"site": np.arange(COUNT) % 2}, slice_by="site"
    )
    loose = [
        *(
            {name: {metric.name: "90%"}}
            for metric in evaluation.metrics[1:]
            for name in ("max_drop", "max_relative_drop")
        ),
        {"max_slice_drop": "90%"},
        {"max_baseline_drop": "90%", "pipeline": "p"},
        {"min_sqnr_db": -200},
        {"max_absolute_error": 1e9},
        {"max_size_bytes": 10**9},
    ]
    failed = {check.name for check in decide(evaluation).checks if check.status == "fail"}
    assert "max_accuracy_drop" in failed
    for one, other in itertools.combinations_with_replacement(loose, 2):
        still_failed = {check.name for check in decide(evaluation, **one | other).checks if check.status == "fail"}
        assert failed - {*one, *other} <= still_failed, (one, other)


def two_classes(fault):
    random = np.random.default_rng(0)
    label = (random.random(20_000) < (0.005 if fault == "a rare class is lost" else 0.3)).astype(int)
    logits = random.normal((0.1 if fault == "a weak reference" else 5) * (label - 0.5) - 2 * (label.mean() < 0.1))
    shifted = logits - 20 if fault == "a rare class is lost" else logits
    before, after = (
        1 / (1 + np.exp(-side)) for side in (logits, random.normal(shifted, 2 if fault == "noise" else 1e-3))
    )
    return before, after / 2 if fault == "scores are halved" else after, label


@pytest.mark.parametrize("limits", [{}, {"max_class_drop": "5%"}])
@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("none", "pass", None),
        ("scores are halved", "fail", "max_class_drop"),
        ("a rare class is lost", "fail", "max_class_drop"),
        ("noise", "fail", "max_accuracy_drop"),
        ("a weak reference", "fail", "reference_near_chance"),
    ],
)
def test_a_model_of_two_classes_has_one_outcome_under_all_three_names(quantgate, fault, status, cause, limits):
    *sides, label = two_classes(fault)
    both = [np.column_stack([1 - side, side]) for side in sides]
    forms = {"classification": label, "binary": label, "multilabel": np.eye(2)[label]}
    for task, labels in forms.items():
        decision = decide(evaluated(quantgate, task, *both, {"x": np.arange(len(label)), "label": labels}), **limits)
        assert decision.status == status, (task, decision.reason)
        assert cause in [None, *(check.name for check in decision.checks if check.status == "fail")], task
