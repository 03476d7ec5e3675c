"""The command and its results, on the demo's model."""

import datetime
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.execution.invocation import AirflowRun
from airflow_plugin.core.stages.repair.tuning import TuningData
from tests.support.faults import with_hard_keras_layer
from tests.support.running import Quantgate, bare_outputs, refused
from tests.support.zoo import spec, tflite_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hard(tmp_path_factory, digits):
    """A float .tflite that plain INT8 ruins, with the arguments of a repair that only float layers can meet."""
    quantgate = Quantgate(tmp_path_factory.mktemp("hard"))
    source = with_hard_keras_layer(digits, quantgate.folder / "model.keras")
    model = quantgate.export(model=source, format="tflite")
    data = {"calibration": digits.calibration, "dataset": digits.pool}
    return {"model": model, **data, "max_accuracy_drop": 0.02, "allow_int16": False, "max_float_operators": 3}


def test_a_healthy_model_comes_back_as_quantize_makes_it_after_one_trial(quantgate, digits):
    repair = quantgate.repair(model=digits.saved, calibration=digits.calibration, dataset=digits.pool)
    assert [repair.summary[key] for key in ("repaired", "mode", "keep_float", "trials")] == [False, "int8", [], 1]
    assert tflite_of(repair).read_bytes() == tflite_of(digits.int8).read_bytes()


def test_quantize_makes_the_same_model_from_the_recipe_and_the_gate_refuses_its_tuning_data(quantgate, digits, hard):
    repair = quantgate.repair(**hard)
    assert set(repair.summary["keep_float"]) == {"conv2", "flatten", "hidden"}
    given = {"model": hard["model"], "calibration": digits.calibration}
    for recipe in (repair, Path(repair.uri, "recipe.json")):
        again = quantgate.quantize(**given, recipe=recipe)
        assert tflite_of(again).read_bytes() == tflite_of(repair).read_bytes()
    fresh, seen = np.load(digits.data), np.load(digits.pool)
    mixed = quantgate.npz(**{name: np.concatenate([fresh[name], seen[name][:37]]) for name in fresh})
    reference = quantgate.record(model=digits.float, dataset=mixed)
    for model in (repair, again, quantgate.export(model=repair, format="tflite")):
        evaluation = quantgate.evaluate(reference=reference, candidate=quantgate.record(model=model, dataset=mixed))
        with refused("37 of its 1,037 samples are tuning data"):
            quantgate.gate(evaluation=evaluation)


def test_when_nothing_fits_the_closest_trial_is_given_with_status_1(quantgate, hard):
    options = [word for name in ("model", "calibration", "dataset") for word in (f"--{name}", hard[name])]
    status, printed = quantgate.main(
        "repair", *options, "--no-allow-int16", "--max-float-operators", 3, "--max-size-ratio", 0.5, "--json"
    )
    result = json.loads(printed.splitlines()[-1])
    summary = result["summary"]
    assert (status, summary["repaired"], summary["within_budget"]) == (1, False, False)
    assert summary["reason"].startswith("Nothing that was tried fits. The closest is int8")
    assert Path(result["uri"], "1/model.tflite").stat().st_size <= hard["model"].summary["size_bytes"] / 2


@pytest.mark.parametrize(("budget", "note"), [({"max_trials": 1}, "--max-trials 2"), ({"max_seconds": 1e-6}, "time")])
def test_a_search_ends_with_its_trials_or_its_time(quantgate, hard, budget, note):
    summary = quantgate.repair(**hard, **budget).summary
    assert (summary["trials"], summary["within_budget"]) == (1, False)
    assert note in summary["notes"][0]


def test_an_interrupted_search_resumes_and_each_attempt_calibrates_once(quantgate, hard):
    from airflow_plugin.core.backends.tflite import quantizer

    whole = Quantgate(quantgate.folder / "elsewhere").repair(**hard)
    probe, probes = TuningData.probe, []

    def probe_until_the_ninth(*arguments):
        probes.append(None)
        if len(probes) == 9:
            raise QuantgateError("the worker is gone")
        return probe(*arguments)

    with (
        mock.patch.object(TuningData, "probe", probe_until_the_ninth),
        mock.patch.object(quantizer, "calibrate_tflite", wraps=quantizer.calibrate_tflite) as calibrate,
    ):
        with pytest.raises(QuantgateError, match="gone"):
            quantgate.repair(**hard)
        resumed = quantgate.repair(**hard)
    assert resumed.summary["notes"][0].startswith("resuming after ")
    assert (resumed.summary["tried"], calibrate.call_count) == (
        whole.summary["tried"],
        3,
    )  # One is for the equalised model.
    assert len(probes) == whole.summary["probes"] + 3  # The one that broke off, and the float model's in each attempt.
    assert resumed.artifact.manifest.digest == whole.artifact.manifest.digest


def test_a_night_starts_from_the_last_recipe_names_a_new_one_and_drops_it_when_it_can(quantgate, digits, hard):
    def night(day, **changes):
        run = AirflowRun("nightly", "run", datetime.date(2026, 3, day))
        repair = quantgate.repair(**hard | changes, airflow_run=run)
        verdict = quantgate.gate(evaluation=digits.evaluate(quantgate, repair), max_accuracy_drop=0.02, airflow_run=run)
        settings = [change["detail"] for change in verdict.summary["changes"] if change["what"] == "settings"]
        return repair, settings, Path(verdict.uri, "report.html").read_text()

    assert "The model needs no repair" in night(1, model=digits.float)[2]
    searched, (change,), report = night(2)
    assert change.startswith("a new recipe (int8, ")
    assert re.search(r"Latency.*× the plain model.*s, .*× the float model", report)
    assert "What each step won" in report
    assert "let a repair search" not in report
    assert "The share of the budget that each trial used" in report
    assert night(3)[0].reused
    kept, changes, _ = night(4, dataset=quantgate.sample(dataset=digits.pool, count=700))
    assert (kept.summary["tried"][1]["recipe"], changes) == (searched.summary["recipe"], [])
    assert (kept.summary["trials"], kept.summary["probes"] < searched.summary["probes"] / 2) == (2, True)
    assert night(5, model=digits.float)[1][0].startswith("the recipe is dropped")


def test_a_regression_model_is_repaired_by_its_own_metric(quantgate, zoo):
    """Its inputs' sizes differ so much that one 8-bit range loses the small ones."""
    random = np.random.default_rng(0)
    sizes = np.float32([100, *[1] * 63])
    weights = random.normal(size=(64, 32)).astype("f") * np.float32([[0], *[[1]] * 63])
    model = zoo.saved("uneven_inputs", lambda x: {"y": x @ weights}, spec("x", None, 64))
    x = random.normal(size=(400, 64)).astype("f") * sizes
    tuning = quantgate.npz(x=x[100:], label=x[100:] @ weights + random.normal(size=(300, 32)))
    given = {"model": model, "calibration": quantgate.npz("calibration", x=x[:100]), "dataset": tuning}
    summary = quantgate.repair(**given, task="regression", max_relative_drop="rmse=5%", allow_int16=False).summary
    assert (summary["repaired"], summary["tried"][0]["passes_gate"]) == (True, False)
    assert "RMSE" in summary["reason"]


def test_a_model_in_which_nothing_is_quantised_is_no_repair(quantgate, zoo):
    """Its weights are too few for mode dynamic, which would pass by leaving the model as it is."""
    model = zoo.saved("few_weights", lambda x: {"y": x @ np.float32([[0.1, 0.7], [0.3, 0.2]])}, spec("x", None, 2))
    data = quantgate.npz(x=np.random.default_rng(0).normal(size=(50, 2)).astype("f"))
    summary = quantgate.repair(model=model, calibration=data, dataset=data, min_sqnr_db=120, allow_int16=False).summary
    assert (summary["within_budget"], "dynamic could not be tried" in str(summary["notes"])) == (False, True)


def test_what_no_repair_can_help_is_refused_by_its_cause(quantgate, digits, hard):
    pool = dict(np.load(digits.pool))
    with refused("quantised already", "float model"):
        quantgate.repair(**hard | {"model": digits.int8})
    with refused("even the float model fails", "has no labels"):
        quantgate.repair(**hard | {"dataset": quantgate.npz(image=pool["image"])})
    with refused("even the float model fails", "better than chance"):
        quantgate.repair(**hard | {"dataset": quantgate.npz(image=pool["image"], label=np.roll(pool["label"], 1))})


def test_a_recipe_that_cannot_apply_is_refused(quantgate, digits):
    given = {"model": digits.float, "calibration": digits.calibration}
    with refused("keep_floats", "Extra inputs"):
        quantgate.quantize(**given, recipe=quantgate.recipe_file(keep_floats=["conv2"]))
    with refused('int16_layers names "conv9"', "conv2"):
        quantgate.quantize(**given, recipe=quantgate.recipe_file(int16_layers=["conv9"]))
    with refused("recipe sets mode"):
        quantgate.quantize(**given, recipe=quantgate.recipe_file(), keep_float="conv2")
    with refused("holds no recipe.json"):
        quantgate.quantize(**given, recipe=digits.int8)


def test_clipped_ranges_make_no_ties_where_scores_are_joined_and_moved_on_their_way_out(quantgate, tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    image = keras.Input((8, 8, 3), name="x")
    heads = [keras.layers.Conv2D(2, 8, activation="sigmoid")(image) for _ in range(2)]
    keras.Model(image, keras.layers.Reshape((2, 2))(keras.layers.Concatenate()(heads))).save(tmp_path / "head.keras")
    images = np.random.default_rng(0).normal(size=(64, 8, 8, 3)).astype("f")
    given = {"model": tmp_path / "head.keras", "calibration": quantgate.npz(x=images)}
    quantgate.quantize(**given, recipe=quantgate.recipe_file(range_percentile=50), output=tmp_path / "head.tflite")
    highest = bare_outputs(tmp_path / "head.tflite", images).reshape(64, -1).max(axis=1)
    assert np.count_nonzero(highest == highest.max()) <= 2
