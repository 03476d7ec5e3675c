"""A comparison that shows nothing never passes by default, and its reason names the way on."""

import numpy as np
import pytest

from tests.support.outputs import evaluate
from tests.support.pipelines import WEIGHTS, WORSE, Pipeline, linear_model, samples
from tests.support.running import evaluate_models, refused

RANDOM = np.random.default_rng(0)
LABEL = np.arange(3000) % 10
SCORES = RANDOM.normal(5 * np.eye(10)[LABEL])


def status_of(verdict, name):
    return next(check["status"] for check in verdict["checks"] if check["name"] == name)


def one_model_on_both_sides(quantgate):
    return evaluate(quantgate, SCORES, SCORES, LABEL)


def swapped_sides(quantgate):
    return evaluate(quantgate, RANDOM.normal(SCORES), SCORES, LABEL)


def classes_in_another_order(quantgate):
    return evaluate(quantgate, SCORES, SCORES + 1e-4, np.array([1, 0, *range(2, 10)])[LABEL])


def weak_classifier(quantgate):
    scores = RANDOM.normal(size=SCORES.shape)
    return evaluate(quantgate, scores, scores + 1e-6, LABEL)


def labels_that_nothing_judges(quantgate):
    vectors = SCORES / np.linalg.norm(SCORES, axis=1, keepdims=True)
    return evaluate(quantgate, np.tile(vectors, 4) / 2, np.tile(vectors, 4) / 2.001, LABEL)


def recorded_on(quantgate, data):
    model = linear_model(quantgate.folder / "model.onnx", WEIGHTS)
    candidate = quantgate.quantize(model=model, calibration=quantgate.npz("pool", **samples(500, seed=1)))
    return evaluate_models(
        quantgate,
        model,
        candidate,
        data or quantgate.dataset(synthetic="uniform", value_range="-3,3", count=500, model=model),
    )


def synthetic_samples(quantgate):
    return recorded_on(quantgate, None)


def calibration_samples(quantgate):
    return recorded_on(quantgate, quantgate.npz(**samples(500, seed=1)))


@pytest.mark.parametrize(
    ("make", "code", "limits"),
    [
        (one_model_on_both_sides, "same_recording", {}),
        (swapped_sides, "swapped_models", {}),
        (classes_in_another_order, "class_order", {}),
        (weak_classifier, "reference_near_chance", {}),
        (labels_that_nothing_judges, "labels_unused", {"min_cosine": 0.99}),
        (synthetic_samples, "synthetic_data", {"min_sqnr_db": 3, "max_absolute_error": 100}),
        (calibration_samples, "calibration_overlap", {}),
    ],
)
def test_it_fails_until_it_is_allowed_by_name(quantgate, make, code, limits):
    evaluation = make(quantgate)
    verdict = quantgate.gate(evaluation=evaluation, **limits).summary
    assert (verdict["verdict"], f"`--ignore {code}`" in verdict["reason"]) == ("fail", True)
    assert quantgate.gate(evaluation=evaluation, ignore=code, **limits).summary["verdict"] == "pass"


def test_the_samples_that_were_calibrated_on_are_left_out_and_counted(quantgate):
    seen, unseen = samples(500, seed=1), samples(100, seed=2)
    both = quantgate.npz(**{name: np.concatenate([seen[name], unseen[name]]) for name in seen})
    verdict = quantgate.gate(evaluation=recorded_on(quantgate, both)).summary
    assert verdict["verdict"] == "inconclusive"
    assert "Of the 600 samples, 100 were not calibrated on" in verdict["reason"]


def test_a_check_that_could_not_tell_is_not_shown_as_passed(quantgate):
    label = np.concatenate([np.zeros(3000, int), np.arange(1, 9)])
    scores = RANDOM.normal(9 * np.eye(9)[label])
    verdict = quantgate.gate(evaluation=evaluate(quantgate, scores, scores + 1e-4, label)).summary
    assert (verdict["verdict"], status_of(verdict, "max_class_drop")) == ("pass", "unjudged")


@pytest.mark.slow
def test_verdicts_of_two_float_models_are_not_compared_and_two_trials_get_two_names(quantgate):
    pipeline = Pipeline(quantgate)
    good, other, worse = (
        pipeline.check(weights, pipeline=None, seed=seed).uri
        for weights, seed in ((WEIGHTS, 0), (WEIGHTS, 1), (WORSE, 0))
    )
    with refused("different float models"):
        quantgate.compare(verdicts=[good, worse])
    assert len({model["name"] for model in quantgate.compare(verdicts=[good, other]).summary["models"]}) == 2
