"""A retrained model that quantises well can still have lost what the promoted one could do."""

import numpy as np
import pytest

from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.history import OwnNight
from airflow_plugin.core.stages.gate.rules.promoted import by_stored_results
from airflow_plugin.core.stages.gate.spec import GateSpec
from tests.support.outputs import evaluate

RANDOM = np.random.default_rng(0)
LABEL = np.concatenate([np.zeros(30, int), 1 + np.arange(9000) % 3])


def scores(answers, classes=4):
    return 0.9 * np.eye(classes)[answers] + 0.1 * RANDOM.dirichlet(np.ones(classes), len(answers))


def replacing(quantgate, promoted, retrained, label, limits=None, **task):
    quantised = {name: values + 1e-6 for name, values in retrained.items()}
    evaluations = {"evaluation": evaluate(quantgate, retrained, quantised, label, **task)}
    evaluations["baseline_evaluation"] = evaluate(quantgate, promoted, quantised, label, **task)
    return quantgate.gate(**evaluations, **limits or {}).summary


@pytest.mark.parametrize(
    ("limits", "verdict"),
    [
        ({}, "fail"),
        ({"max_baseline_drop": "0.8%"}, "fail"),
        ({"max_baseline_drop": "5%"}, "pass"),
        ({"max_baseline_drop": "5%", "max_class_drop": "50%"}, "fail"),
    ],
)
def test_a_lost_class_fails_unless_the_model_is_meant_to_be_weaker(quantgate, limits, verdict):
    models = {"y": scores(LABEL)}, {"y": scores(np.maximum(LABEL, 1))}
    assert replacing(quantgate, *models, LABEL, limits)["verdict"] == verdict


def test_a_lost_class_with_too_few_samples_is_a_warning(quantgate):
    label = LABEL[24:]
    verdict = replacing(quantgate, {"y": scores(label)}, {"y": scores(np.maximum(label, 1))}, label)
    assert [warning["code"] for warning in verdict["warnings"]] == ["class_drop"]


def test_worse_decisions_fail_though_the_ranking_is_as_good(quantgate):
    label = np.arange(4000) % 2
    logits = RANDOM.normal(6 * label - 3)[:, None]
    verdict = replacing(quantgate, {"y": logits}, {"y": logits - 2}, label, task="binary")
    assert verdict["reason"].startswith("Against the promoted model: The accuracy at the threshold went from")


def test_an_output_that_no_longer_varies_fails(quantgate):
    promoted = {"y": scores(LABEL), "place": RANDOM.normal(size=(len(LABEL), 2, 2))}
    verdict = replacing(quantgate, promoted, promoted | {"place": 0 * promoted["place"]}, LABEL)
    assert verdict["reason"].startswith('The candidate\'s "place" is the same for every sample')


@pytest.mark.parametrize(("noise", "verdict"), [(0.1, "pass"), (10, "fail")])
def test_without_labels_only_an_embedder_that_finds_other_neighbours_fails(quantgate, noise, verdict):
    vectors = RANDOM.normal(size=(1500, 8))
    models = {"y": vectors}, {"y": RANDOM.normal(vectors, noise)}
    assert replacing(quantgate, *models, None, task="embedding")["verdict"] == verdict


def night(quantgate, recalls, sizes, outputs=1):
    label = np.repeat(np.arange(len(sizes)), sizes)
    is_right = np.concatenate([np.arange(size) < recall * size for recall, size in zip(recalls, sizes, strict=True)])
    answers = scores(np.where(is_right, label, (label + 1) % len(sizes)), len(sizes))
    both = {"y": answers, **({"place": np.ones((len(label), 2, 2))} if outputs == 2 else {})}
    return quantgate.store.open(evaluate(quantgate, both, both, label).uri).read_document(Evaluation)


@pytest.mark.parametrize(
    ("recalls", "sizes", "outputs", "problem"),
    [
        ([0.9, 0.6, 1], [4000, 4000, 40], 2, None),
        ([1, 0.9, 0.6], [40, 4000, 4000], 2, None),  # The classes are numbered anew.
        ([0.9, 0.6, 1, 1], [4000, 4000, 40, 8000], 2, None),
        ([0.9, 0.6, 0], [4000, 4000, 40], 2, 'For class "2", the recall went from 100.00% to 0.00%'),
        ([0.9, 0.6, 0, 1], [4000, 4000, 40, 40], 2, 'For class "2", the recall went from 100.00% to 0.00%'),
        ([0.84, 0.54, 1, 1], [4000, 4000, 40, 8000], 2, "For the classes that both models know"),
        ([0.9, 0.6, 1], [4000, 4000, 40], 1, "The promoted model has 2 outputs"),
    ],
)
def test_stored_results_show_a_lost_class_or_output_too(quantgate, recalls, sizes, outputs, problem):
    own_night = OwnNight.of(night(quantgate, [0.9, 0.6, 1], [4000, 4000, 40], outputs=2))
    checks = by_stored_results(
        GateSpec.build({"evaluation": "given"}), night(quantgate, recalls, sizes, outputs), own_night
    )
    assert [problem in check.detail for check in checks if check.status == "fail"] == [True] * bool(problem)


@pytest.mark.parametrize(("names", "fails"), [(None, False), (["a", "b"], True)])
def test_only_classes_without_names_can_have_been_numbered_anew(quantgate, names, fails):
    own_night, tonight = (
        OwnNight.of(night(quantgate, [0.99, 0.5], [999, 999])),
        night(quantgate, [0.5, 0.99], [999, 999]),
    )
    tonight.classes = names
    checks = by_stored_results(GateSpec.build({"evaluation": "given"}), tonight, own_night)
    assert any(check.status == "fail" for check in checks) == fails


def test_classes_that_an_older_evaluation_left_out_are_not_taken_for_new(quantgate):
    own_night = OwnNight.of(night(quantgate, [0.95] * 3, [3000] * 3))
    own_night.parts = own_night.parts[:1]
    tonight = night(quantgate, [0.9, 0.98, 0.98], [3000] * 3)
    assert "fail" not in [
        check.status for check in by_stored_results(GateSpec.build({"evaluation": "given"}), tonight, own_night)
    ]


@pytest.mark.parametrize(
    ("spread", "error", "fails"), [(9, 1, False), (14, 1.3, True), (1000, 100, False), (6.2, 0.8, True)]
)
def test_labels_that_spread_a_little_otherwise_are_not_in_another_unit(quantgate, spread, error, fails):
    values, noise = RANDOM.normal(size=(2, 5000, 1))

    def regression(spread, error):
        outputs = spread * values + error * noise
        result = evaluate(quantgate, outputs, outputs, spread * values, task="regression")
        return quantgate.store.open(result.uri).read_document(Evaluation)

    own_night = OwnNight.of(regression(10, 1))
    (check,) = by_stored_results(GateSpec.build({"evaluation": "given"}), regression(spread, error), own_night)
    assert (check.status == "fail") == fails
