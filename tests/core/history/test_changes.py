import csv
import datetime
import io
import json
from pathlib import Path

import keras
import numpy as np
import pytest

from airflow_plugin.core.base.host import describe_host
from airflow_plugin.core.documents.history import Provenance
from airflow_plugin.core.execution.invocation import AirflowRun
from airflow_plugin.core.history import nights
from airflow_plugin.core.history.changes import what_changed
from airflow_plugin.core.store.locations import Location
from tests.support.nights import night, ship
from tests.support.outputs import evaluate

pytestmark = pytest.mark.slow


def test_each_kind_of_change_in_a_week_is_named_on_its_own_night_and_again_in_a_backfill(quantgate, digits):
    """The model changes on the 3rd and the data on the 5th. On the 6th alone, the pool is not scaled."""
    pool, data = dict(np.load(digits.pool)), dict(np.load(digits.data))
    retrained = keras.saving.load_model(digits.keras)
    retrained.fit(pool["image"], pool["label"], epochs=1, shuffle=False, verbose=0)
    retrained.save(quantgate.folder / "retrained.keras")

    def run_night(day, **limits):
        run = AirflowRun("week", f"run{day}", datetime.date(2026, 3, day), backfill=True)
        arrays = {name: array[: 1000 if day < 5 else 950] for name, array in data.items()}
        dataset = quantgate.dataset(source=quantgate.npz(**arrays))
        samples = quantgate.npz("pool", image=pool["image"] * (255 if day == 6 else 1), label=pool["label"])
        calibration = quantgate.sample(dataset=samples, count=200, like=dataset, exclude=dataset)
        saved = quantgate.export(
            model=digits.keras if day < 3 else quantgate.folder / "retrained.keras", format="saved_model"
        )
        models = (
            quantgate.export(model=saved, format="tflite"),
            quantgate.quantize(model=saved, calibration=calibration),
        )
        reference, candidate = (quantgate.record(model=model, dataset=dataset) for model in models)
        evaluation = quantgate.evaluate(reference=reference, candidate=candidate, dataset=dataset)
        baseline = quantgate.baseline(candidate=candidate, dataset=dataset, airflow_run=run)
        verdict = quantgate.gate(evaluation=evaluation, baseline_evaluation=baseline.uri, airflow_run=run, **limits)
        if verdict.summary["accepted"]:
            quantgate.promote(model=models[1], verdict=verdict, airflow_run=run)
        derived = [dataset, calibration, saved, *models, reference, candidate, evaluation]
        return verdict.summary, all(result.reused for result in derived)

    verdicts = [run_night(day)[0] for day in range(1, 8)]
    assert [verdict["verdict"] for verdict in verdicts] == ["pass"] * 5 + ["fail", "pass"]
    changes = [[change["what"] for change in verdict["changes"]] for verdict in verdicts]
    assert changes == [[], [], ["model"], [], ["data"], ["calibration"], []]
    assert [day for day, verdict in enumerate(verdicts, 1) if verdict["figures"]["baseline_drop"] is not None] == [3, 6]
    listed = json.loads(quantgate.main("history", "--json")[1])["nights"]
    assert [item["version"] for item in listed] == [1, 1, 2, 2, 2, None, 2]
    for limits, sixth in (
        ({}, "fail"),
        ({"max_accuracy_drop": "99%", "ignore": "max_class_drop,max_baseline_drop"}, "pass"),
    ):
        again = [run_night(day, **limits) for day in range(1, 8)]
        assert all(all_reused for _, all_reused in again)
        assert again[5][0]["verdict"] == sixth
    assert sorted(path.name for path in (quantgate.root / "promoted" / "week").iterdir()) == ["1", "2"]


def test_a_model_that_is_not_known_is_not_called_unchanged(quantgate):
    for noise in (0, 1):
        evaluation = evaluate(quantgate, np.eye(4), np.eye(4) + noise)
        verdict = quantgate.gate(evaluation=evaluation, min_sqnr_db=20, pipeline="files")
    assert "the model is not known" in quantgate.main("show", "files")[1]
    assert "those of the last good run" not in Path(verdict.uri, "report.html").read_text()


def test_each_kind_of_change_is_named():
    host = {"name": "a", "system": "Linux", "processor": "x", "cores": 2}
    before = Provenance(
        model="m", data="d", calibration="c", settings={"mode": "int8"}, libraries={"numpy": "1"}, host=host
    )
    changes = {
        "model": "n",
        "data": "e",
        "calibration": "k",
        "settings": {},
        "libraries": {"numpy": "2"},
        "host": host | {"cores": 4},
    }
    for kind, value in changes.items():
        assert [change.what for change in what_changed(before, Provenance(**dict(before) | {kind: value}))] == [kind]
    assert what_changed(before, Provenance(**dict(before) | {"host": host | {"name": "b"}})) == []


def test_history_show_and_diff_name_the_verdicts_and_their_causes(quantgate, digits, variants, monkeypatch):
    ship(quantgate, digits, variants[0], 1)
    night(quantgate, digits, variants[1], 2, min_sqnr_db=100)
    rows = json.loads(quantgate.main("history", "--json")[1])["nights"]
    assert [(r["date"], r["verdict"], r["version"], r["changed"]) for r in rows] == [
        ("2026-03-01", "pass", 1, []),
        ("2026-03-02", "fail", None, ["model", "settings"]),
    ]
    assert "2026-03-02  fail" in quantgate.main("history")[1]
    assert "FAIL" in quantgate.main("show", "p")[1]
    causes = json.loads(quantgate.main("diff", "p@2026-03-01", "p@2026-03-02", "--json")[1])["causes"]
    assert any("min_sqnr_db" in line for line in causes)
    assert any(str(variants[1]) in line for line in causes)
    assert not any("setting date" in line for line in causes)
    quantgate.gate(evaluation=digits.evaluate(quantgate, digits.int8), airflow_run=AirflowRun("p", "=1+1"))
    assert list(csv.DictReader(io.StringIO(quantgate.main("history", "--csv")[1])))[-1]["run_id"] == "'=1+1"
    nights._read_night.cache_clear()
    read, opened = Location.read, []
    monkeypatch.setattr(Location, "read", lambda place: opened.append(place) or read(place))
    assert nights.History(quantgate.store, "p").last_good("2026-03-02", lambda night: True).date == "2026-03-01"
    assert len(opened) == 1


@pytest.mark.parametrize(("release", "note", "is_doubted"), [("2", "9", True), ("1", "9", False), ("2", "8", False)])
def test_a_new_digest_of_like_data_may_be_due_to_a_new_release(release, note, is_doubted):
    shared = {"settings": {}, "host": describe_host()}
    before = Provenance(data="a", data_note="9", libraries={"quantgate": "1"}, **shared)
    after = Provenance(data="b", data_note=note, libraries={"quantgate": release}, **shared)
    assert ("the same samples otherwise" in what_changed(before, after)[0].detail) == is_doubted


def test_a_change_is_named_without_what_follows_from_it():
    def changes(before, after):
        common = {"model": "m", "data": "d", "settings": {}, "libraries": {}, "host": describe_host()}
        return [
            (change.what, change.detail)
            for change in what_changed(*(Provenance(**common | side) for side in (before, after)))
        ]

    as_onnx = {"model_format": "onnx", "candidate": "a", "settings": {"provider": "cpu"}}
    as_pt2 = {"model_format": "pt2", "candidate": "b", "settings": {"kernels": "xnnpack"}}
    assert changes(as_onnx, as_pt2) == [("settings", "format from onnx to pt2")]
    # A benchmark has only the quantised file, which was calibrated on the data.
    first, second = ({"reference": "r", "model": name, "data": name} for name in "ab")
    assert [what for what, _ in changes(first, second)] == ["data"]
