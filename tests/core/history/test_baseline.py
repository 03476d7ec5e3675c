"""A model must not replace a better one, however tonight's data is prepared. All limits are the defaults."""

import numpy as np
import pytest

from tests.support.pipelines import WEIGHTS, WORSE, Pipeline, samples
from tests.support.running import refused

pytestmark = pytest.mark.slow
A_LITTLE_DIFFERENT = WEIGHTS + np.random.default_rng(1).normal(0, 0.05, WEIGHTS.shape)


@pytest.fixture
def pipeline(quantgate):
    pipeline = Pipeline(quantgate)
    assert pipeline.ship(WEIGHTS)["version"] == 1
    return pipeline


def held_back_by(result):
    return {check["name"] for check in result.summary["checks"] if check["status"] in ("fail", "inconclusive")}


def test_a_worse_model_fails_and_says_how_to_ship_it_on_purpose(pipeline):
    result = pipeline.check(WORSE)
    assert (held_back_by(result), result.summary["figures"]["baseline_drop"] > 0.1) == ({"max_baseline_drop"}, True)
    budget = result.reason.partition('`max_baseline_drop="')[2].partition('"')[0]
    assert pipeline.ship(WORSE, max_baseline_drop=budget)["version"] == 2


def test_a_model_that_is_a_little_different_is_promoted_and_its_verdict_can_be_reproduced(quantgate, pipeline):
    assert pipeline.ship(A_LITTLE_DIFFERENT)["version"] == 2
    assert quantgate.main("reproduce", "p")[0] == 0


@pytest.mark.parametrize(("weights", "checks"), [(WORSE, {"max_baseline_drop"}), (A_LITTLE_DIFFERENT, set())])
@pytest.mark.parametrize("change", ["classes", "features"])
def test_a_new_preparation_neither_hides_a_loss_nor_holds_a_good_model_back(
    quantgate, pipeline, change, weights, checks
):
    """The classes or the features come in another order, and no setting tells of it."""
    files = {}
    for seed, name in enumerate(pipeline.files, 1):
        data = samples(2000, seed)
        changed = {"label": 3 - data["label"]} if change == "classes" else {"x": data["x"][:, ::-1]}
        files[name] = quantgate.npz(name, **data | changed)
    assert held_back_by(pipeline.check(weights[:, ::-1] if change == "classes" else weights[::-1], **files)) == checks


def test_a_verdict_from_outside_the_pipeline_cannot_replace_a_better_model(quantgate, pipeline):
    result = pipeline.check(WORSE, pipeline=None)
    with refused("was not held to version 1"):
        quantgate.promote(model=result.model, verdict=result.uri, pipeline="p")


def test_a_report_names_the_files_of_its_own_run_and_not_those_of_an_earlier_copy(quantgate, pipeline):
    folder = quantgate.folder
    for name in ("model.onnx", "evaluation.npz"):
        (folder / f"my_{name}").write_bytes((folder / name).read_bytes())
    page = pipeline.check(WEIGHTS, model=folder / "my_model.onnx", dataset=folder / "my_evaluation.npz").html
    assert ("my_model.onnx" in page, "my_evaluation.npz" in page) == (True, True)


def test_a_pass_is_taken_back_once_a_later_run_of_its_date_fails_before_its_gate(quantgate, pipeline):
    with refused("absent.npz"):
        pipeline.check(WEIGHTS, date="2026-03-01", dataset=quantgate.folder / "absent.npz")
    for words in (["history"], ["history", "--csv"], ["history", "--json"], ["show", "p"]):
        assert "pass" not in quantgate.main(*words)[1].lower().replace("the pass", "")
    assert pipeline.check(WEIGHTS, date="2026-03-01").accepted
    assert "PASS" in quantgate.main("show", "p")[1]


def test_a_night_of_bad_labels_does_not_lower_the_bar_and_the_way_on_leads_to_a_promotion(quantgate, pipeline):
    data = samples(2000, seed=2)
    wrong = quantgate.npz("wrong", **data | {"label": np.where(np.arange(2000) < 700, 0, data["label"])})
    assert pipeline.ship(WEIGHTS, dataset=wrong, seed=1)["version"] == 2
    with_a_fifth_class = np.column_stack([WORSE, np.zeros(32)])  # So the two cannot be compared on the same samples.
    assert held_back_by(pipeline.check(with_a_fifth_class)) == {"max_baseline_drop"}
    assert pipeline.ship(with_a_fifth_class, max_baseline_drop="30%")["version"] == 3


def test_labels_in_a_smaller_unit_do_not_hide_a_worse_regression(quantgate):
    pipeline, weights = Pipeline(quantgate), WEIGHTS[:, :1]
    x, noise = np.random.default_rng(0).normal(size=(2, 4000, 32)).astype("f")
    label = x @ weights + 5 * noise[:, :1]

    def in_unit(factor):
        return {"task": "regression", "mode": "dynamic", "dataset": quantgate.npz(x=x, label=factor * label)}

    assert pipeline.ship(weights, **in_unit(1))["published"]
    assert held_back_by(pipeline.check(0.62 * 0.5 * weights, **in_unit(0.62))) == {"max_baseline_drop"}
