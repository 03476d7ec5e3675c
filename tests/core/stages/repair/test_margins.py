import numpy as np
import pytest

from airflow_plugin.core.backends.effects import effect_on_outputs
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.model import ModelFacts, Recipe, Structure
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.repair.trials import judge_trial
from tests.support.running import stored

SIZES = {"size_bytes": 100, "compressed_bytes": 100}
MODEL = ModelFacts(model_format="tflite", digest="", inputs=[], outputs=[], structure=Structure(), **SIZES)


def trial_of(quantgate, reference, candidate, labels=None, **limits):
    data = quantgate.npz(x=np.arange(len(reference), dtype="f"), **({} if labels is None else {"label": labels}))
    result = quantgate.evaluate(
        reference=quantgate.npz("float", y=reference), candidate=quantgate.npz("int8", y=candidate), dataset=data
    )
    evaluation = Evaluation.model_validate(stored(result, "evaluation.json") | {"candidate": MODEL})
    return judge_trial(Recipe(), GateSpec.build({"evaluation": "trial", **limits}), evaluation)


def losing(quantgate, lost, count, **limits):
    labels = np.arange(count) % 10
    return trial_of(
        quantgate, np.eye(10)[labels], np.eye(10)[(labels + (np.arange(count) < lost)) % 10], labels, **limits
    )


@pytest.mark.parametrize(
    ("lost", "count", "passes_gate", "is_good_enough"),
    [(120, 10_000, False, False), (78, 10_000, True, False), (65, 10_000, True, True), (1, 200, False, False)],
)
def test_a_trial_must_pass_with_room_to_spare(quantgate, lost, count, passes_gate, is_good_enough):
    trial = losing(quantgate, lost, count)
    assert (trial.passes_gate, trial.is_good_enough) == (passes_gate, is_good_enough)


def test_too_few_samples_do_not_condemn_a_model_that_loses_nothing(quantgate):
    trial = losing(quantgate, 0, 200)
    assert (trial.passes_gate, trial.is_good_enough, trial.budget_used) == (False, True, pytest.approx(2 / 3))


def test_limits_without_an_interval_get_a_margin_too_and_size_is_judged_apart(quantgate):
    values = np.random.default_rng(0).normal(size=(500, 4))
    tight, roomy = (trial_of(quantgate, values, values * 1.01, min_sqnr_db=db, max_size_bytes=99) for db in (39.5, 38))
    assert (tight.passes_gate, tight.is_good_enough, roomy.is_good_enough) == (True, False, True)
    assert (roomy.fits, roomy.broken_limit) == (False, "The model's size is 100 B, and must be at most 99 B.")
    assert not losing(quantgate, 18, 1000, min_agreement=0.98, max_accuracy_drop=0.1).is_good_enough


def test_an_effect_sees_a_small_channel_that_collapsed_and_outputs_of_changing_shape():
    values = np.random.default_rng(0).normal(size=(50, 2)) * [1000, 0.1]
    expected, flattened = ([{"y": row} for row in rows] for rows in (values, values * [1, 0]))
    assert effect_on_outputs(expected, flattened, {}) < 1e-6
    assert effect_on_outputs(expected, flattened, {"y": [1]}) == pytest.approx(1, abs=0.05)
    boxes = [{"y": np.ones((count, 6))} for count in (1, 2)]
    assert effect_on_outputs(boxes, [boxes[0], boxes[0]], {}) == 0.5
