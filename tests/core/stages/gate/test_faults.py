"""Every fault is planted in every task where it can occur, beside a healthy twin. All limits are the defaults."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from airflow_plugin.core.tasks.table import TASKS
from tests.support.task_examples import dataset_of, example

COUNT = 2400


class Cannot(NamedTuple):
    why: str


def everywhere(check, **exceptions):
    """A new task's name must be added here, and so gets every fault that it does not explain away."""
    tasks = "classification", "binary", "multilabel", "regression", "anomaly", "embedding", "segmentation", "detection"
    return dict.fromkeys((*tasks, "speech", "tagging", "retrieval"), check) | exceptions


class Models(NamedTuple):
    reference: np.ndarray
    candidate: np.ndarray
    arrays: dict
    beside: tuple = ()
    """Each model's second output."""
    promoted: np.ndarray | None = None


@cache
def healthy(task):
    reference, candidate, arrays = example(task, COUNT)
    random = np.random.default_rng(1)
    second = random.normal(size=(*reference.shape[:2], 10) if task == "detection" else (COUNT, 2, 2, 2, 2))
    retrained = with_rows_mixed_up(reference, slice(COUNT - 4, None))
    arrays["camera"] = np.arange(COUNT) // 300
    return Models(reference, candidate, arrays, (second, 1.001 * second), promoted=retrained)


def with_rows_mixed_up(outputs, rows):
    mixed = outputs.copy()
    mixed[rows] = np.roll(outputs[rows], 1, axis=0)
    return mixed


def dead_class(task, models):
    candidate = models.candidate.copy()
    is_struck = np.equal(models.arrays["label"].reshape(COUNT, -1)[:, 0].astype(object), 1)
    if task == "anomaly":
        candidate[is_struck] = models.arrays["x"][is_struck]
    elif task == "embedding":
        candidate[is_struck] = np.random.default_rng(0).normal(size=candidate[is_struck].shape)
    elif task == "detection":
        candidate[candidate[..., 5] == 0, 4] = 0.001
    else:
        candidate[..., 0] = candidate.min()
    return models._replace(candidate=candidate)


def dead_slice(task, models):
    return models._replace(candidate=with_rows_mixed_up(models.candidate, slice(300)))


def dead_output(task, models):
    return models._replace(beside=(models.beside[0], 0 * models.beside[1]))


def shrunken_scores(task, models):
    origin = models.arrays["x"] if task == "anomaly" else 0
    factor = [1, 1, 1, 1, 0.3, 1] if task == "detection" else 0.4
    return models._replace(candidate=origin + factor * (models.candidate - origin))


def weak_reference(task, models):
    useless = with_rows_mixed_up(models.reference, slice(None))
    if task == "anomaly":
        useless = np.random.default_rng(0).normal(models.arrays["x"])
    elif task == "embedding":
        useless = np.ones_like(useless)
    return models._replace(reference=useless, candidate=useless * (1 + 1e-6), promoted=None)


def copies(task, models):
    rows = np.arange(COUNT) % 40
    arrays = {name: values[rows] for name, values in models.arrays.items()}
    return Models(models.reference[rows], models.candidate[rows], arrays, tuple(side[rows] for side in models.beside))


def swapped_sides(task, models):
    return models._replace(reference=with_rows_mixed_up(models.reference, slice(None, None, 4)))


def worse_retrained_model(task, models):
    rows = slice(None, None, 4)
    reference, candidate = (with_rows_mixed_up(side, rows) for side in (models.reference, models.candidate))
    return models._replace(reference=reference, candidate=candidate, promoted=models.reference)


_ONLY_THE_ORDER_COUNTS = Cannot("the answer is the highest score, whatever its size")
_NO_CLASSES = Cannot("it has no classes")
CAUGHT_BY = {
    dead_class: everywhere(
        "max_class_drop",
        regression=_NO_CLASSES,
        speech=_NO_CLASSES,
        retrieval=_NO_CLASSES,
        embedding="max_accuracy_drop",
    ),
    dead_slice: everywhere("max_slice_drop"),
    dead_output: everywhere("collapsed_output"),
    shrunken_scores: everywhere(
        "max_class_drop",
        regression="max_accuracy_drop",
        classification=_ONLY_THE_ORDER_COUNTS,
        segmentation=_ONLY_THE_ORDER_COUNTS,
        speech=_ONLY_THE_ORDER_COUNTS,
        tagging=_ONLY_THE_ORDER_COUNTS,
        retrieval=Cannot("only the order of the scores counts"),
        embedding=Cannot("a cosine does not depend on the vectors' lengths"),
    ),
    weak_reference: everywhere("reference_near_chance"),
    copies: everywhere("max_accuracy_drop"),
    swapped_sides: everywhere("swapped_models", embedding="max_accuracy_drop"),
    worse_retrained_model: everywhere("max_baseline_drop"),
}


def verdict_on(quantgate, task, models, sliced=False):
    dataset = dataset_of(quantgate, task, models.arrays)

    def against(reference, **more):
        sides = zip(("reference", "candidate"), (reference, models.candidate), models.beside, strict=True)
        files = {side: quantgate.npz(side, y=outputs, second=second) for side, outputs, second in sides}
        return quantgate.evaluate(**files, dataset=dataset, task=task, scores_output="y", **more)

    evaluation = against(models.reference, slice_by="camera" if sliced else None)
    baseline = None if models.promoted is None else against(models.promoted)
    return quantgate.gate(evaluation=evaluation, baseline_evaluation=baseline).summary


def test_every_task_has_its_column():
    assert all(row.keys() == TASKS.keys() for row in CAUGHT_BY.values())


@pytest.mark.parametrize("task", TASKS)
def test_a_healthy_model_that_differs_a_little_from_the_promoted_one_passes_cleanly(quantgate, task):
    verdict = verdict_on(quantgate, task, healthy(task), sliced=True)
    assert verdict["headline"] == "Pass: good enough to ship", verdict


@pytest.mark.parametrize(
    ("fault", "task"),
    [(fault, task) for fault, row in CAUGHT_BY.items() for task, check in row.items() if not isinstance(check, Cannot)],
)
def test_a_fault_is_caught_by_its_own_check(quantgate, fault, task):
    models = fault(task, healthy(task)._replace(promoted=None))
    verdict = verdict_on(quantgate, task, models, sliced=fault is dead_slice)
    held_back_by = [check["name"] for check in verdict["checks"] if check["status"] in ("fail", "inconclusive")]
    assert CAUGHT_BY[fault][task] in held_back_by, verdict["reason"]
    assert not verdict["accepted"]
