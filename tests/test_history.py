import csv
import datetime
import io
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.documents.night import Provenance
from airflow_plugin.core.execution.invocation import AirflowRun
from airflow_plugin.core.history import nights
from airflow_plugin.core.history.changes import what_changed
from tests.support.running import Quantgate, refused
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def variants(digits):
    return [
        tflite_of(
            digits.qg.quantize(model=digits.float, calibration=digits.qg.sample(dataset=digits.pool, count=100, seed=n))
        )
        for n in range(3)
    ]


def night(qg, digits, file, day, backfill=False, **limits):
    airflow_run = AirflowRun("p", f"run{day}", datetime.date(2026, 3, day), backfill)
    model = qg.quantize(model=file)
    recording = qg.record(model=model, dataset=digits.data)
    evaluation = qg.evaluate(reference=digits.reference, candidate=recording, dataset=digits.data)
    baseline = qg.baseline(candidate=recording, dataset=digits.data, airflow_run=airflow_run)
    limits = {"max_accuracy_drop": 0.05} | limits
    return model, qg.gate(evaluation=evaluation, baseline_evaluation=baseline.uri, airflow_run=airflow_run, **limits)


def ship(qg, digits, file, day, **more):
    model, verdict = night(qg, digits, file, day, **more)
    return qg.promote(model=model, verdict=verdict).summary


def served(qg):
    return {int(path.parent.name): path.read_bytes() for path in qg.root.glob("promoted/p/*/model.tflite")}


def test_only_a_passing_verdict_for_that_very_model_promotes(qg, digits, variants):
    model, failed = night(qg, digits, variants[0], 1, min_sqnr_db=100)
    with refused("verdict is fail"):
        qg.promote(model=model, verdict=failed)
    with refused("not about the model"):
        qg.promote(model=model, verdict=night(qg, digits, variants[1], 1)[1])
    forged = Path(failed.uri, "verdict.json")
    forged.write_text(forged.read_text().replace('"accepted": false', '"accepted": true', 1))
    with refused("damaged"):
        qg.promote(model=model, verdict=failed)
    assert not served(qg)


def test_promotion_is_safe_to_repeat_and_a_backfill_never_replaces_a_newer_version(qg, digits, variants):
    outcomes = [ship(qg, digits, variants[number], day) for number, day in [(0, 1), (0, 1), (0, 7), (1, 3), (1, 8)]]
    assert [(o["version"], o["published"]) for o in outcomes] == [
        (1, True),
        (1, False),
        (1, False),
        (1, False),
        (2, True),
    ]
    assert served(qg) == {1: variants[0].read_bytes(), 2: variants[1].read_bytes()}
    assert (qg.root / "promoted/p/2/assets.extra/tf_serving_warmup_requests").is_file()


def test_a_backfill_compares_with_earlier_dates_only(qg, digits, variants):
    ship(qg, digits, variants[0], 2), ship(qg, digits, variants[1], 5)
    for day, version, last_good in [(2, None, None), (5, 1, "2026-03-02"), (6, 2, "2026-03-05")]:
        verdict = night(qg, digits, variants[2], day, backfill=True, max_baseline_drop=0.05)[1]
        found = json.loads(Path(verdict.uri, "verdict.json").read_text())
        assert (found["promoted"] and found["promoted"]["version"], verdict.summary["last_good_date"]) == (
            version,
            last_good,
        )
        assert ("max_baseline_drop" in [check["name"] for check in found["checks"]]) == bool(version)


def test_racing_promotions_take_turns(qg, digits, variants):
    pairs = [night(qg, digits, variants[number % 3], number % 3 + 1) for number in range(6)]
    commands = [qg.start("promote", "--model", model, "--verdict", verdict) for model, verdict in pairs]
    assert [command.wait() for command in commands] == [0] * 6
    versions = served(qg)
    assert sorted(versions) == list(range(1, len(versions) + 1)) and len(set(versions.values())) == len(versions)
    assert versions[max(versions)] == variants[2].read_bytes()


def test_a_promotion_that_died_before_its_folder_is_finished_by_the_next(qg, digits, variants):
    ship(qg, digits, variants[0], 1)
    shutil.rmtree(qg.root / "promoted")
    ship(qg, digits, variants[0], 1)
    assert served(qg) == {1: variants[0].read_bytes()}


def test_a_rollback_publishes_the_earlier_model_and_the_next_night_does_not_undo_it(qg, digits, variants):
    ship(qg, digits, variants[0], 1)
    assert qg.main("rollback", "--pipeline", "p")[0] == 2
    ship(qg, digits, variants[1], 2)
    assert qg.main("rollback", "--pipeline", "p")[0] == 0 and served(qg)[3] == variants[0].read_bytes()
    assert [night["rolled_back"] for night in json.loads(qg.main("history", "--json")[1])["nights"]] == [False, True]
    assert "2, rolled back" in (table := qg.main("history")[1]) and "version 3 stands, and restores version 1" in table
    assert "rolled back" in ship(qg, digits, variants[1], 3)["reason"]
    assert (
        qg.main("rollback", "--pipeline", "p", "--to-version", 2)[0] == 0 and served(qg)[4] == variants[1].read_bytes()
    )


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


def test_history_show_and_diff(qg, digits, variants, monkeypatch):
    ship(qg, digits, variants[0], 1)
    night(qg, digits, variants[1], 2, min_sqnr_db=100)
    rows = json.loads(qg.main("history", "--json")[1])["nights"]
    assert [(r["date"], r["verdict"], r["version"], r["changed"]) for r in rows] == [
        ("2026-03-01", "pass", 1, []),
        ("2026-03-02", "fail", None, ["model", "settings"]),
    ]
    assert "2026-03-02  fail" in qg.main("history")[1] and "FAIL" in qg.main("show", "p")[1]
    causes = json.loads(qg.main("diff", "p@2026-03-01", "p@2026-03-02", "--json")[1])["causes"]
    assert any("min_sqnr_db" in line for line in causes) and any(str(variants[1]) in line for line in causes)
    assert not any("setting date" in line for line in causes)
    qg.gate(evaluation=digits.evaluate(qg, digits.int8), airflow_run=AirflowRun("p", "=1+1"))
    assert list(csv.DictReader(io.StringIO(qg.main("history", "--csv")[1])))[-1]["run_id"] == "'=1+1"
    nights._read_night.cache_clear()
    read, opened = Location.read, []
    monkeypatch.setattr(Location, "read", lambda place: opened.append(place) or read(place))
    assert nights.History(qg.store, "p").last_good("2026-03-02").date == "2026-03-01" and len(opened) == 1


def test_reproduce_says_identical_or_what_differs(qg, digits):
    pool = shutil.copy(digits.pool, qg.folder)
    model = qg.quantize(model=tflite_of(digits.float), calibration=qg.sample(dataset=pool, count=50))
    verdict = qg.gate(evaluation=digits.evaluate(qg, model))
    assert qg.main("reproduce", model)[0] == 0
    qg.npz("pool", image=np.load(pool)["image"] * 2)
    status, printed = qg.main("reproduce", model)
    assert status == 1 and "1/model.tflite" in printed and f"sample: dataset from {pool}" in printed
    assert qg.main("reproduce", verdict)[0] == 1


def test_two_empty_stores_get_the_same_bytes(digits, tmp_path_factory):
    found = []
    for _ in range(2):
        qg = Quantgate(tmp_path_factory.mktemp("empty"))

        def run(*words, qg=qg):
            return json.loads(qg.command(*words, "--json").stdout)["uri"]

        calibration = run("sample", "--dataset", digits.pool, "--count", 100)
        model = run("quantize", "--model", digits.keras, "--calibration", calibration)
        recording = run("record", "--model", model, "--dataset", digits.data)
        evaluation = run("evaluate", "--reference", digits.reference, "--candidate", recording)
        found.append(
            [qg.store.open(uri).manifest.digest for uri in (calibration, model, recording, evaluation)]
            + [qg.gate(evaluation=evaluation).summary["checks"]]
        )
    assert found[0] == found[1]


def test_pruning_keeps_what_promoted_and_recent_results_need(qg, digits, variants, monkeypatch):
    model, verdict = night(qg, digits, variants[0], 1)
    qg.promote(model=model, verdict=verdict)
    needed = qg.artifacts()
    night(qg, digits, variants[1], 2)
    old = qg.dataset(source=digits.pool)
    sample = qg.sample(dataset=old, count=5)
    (abandoned := qg.root / "artifacts/model" / ("0" * 32) / "20260101T000000000000-00000000").mkdir(parents=True)
    assert qg.prune(older_than_days=0).summary["removed"] == 0  # A running pipeline may need them.
    later = time.time() + 40 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    qg.store.mark_used(sample.artifact)
    os.utime(qg.store.usage_mark(sample.artifact.location).uri, (later, later))
    before = qg.artifacts()
    planned = qg.prune(older_than_days=30, dry_run=True).summary
    assert qg.artifacts() == before and (planned["removed"], planned["abandoned"]) == (5, 1)
    assert qg.prune(older_than_days=30).summary["uris"] == planned["uris"]
    assert set(qg.artifacts()) == {*needed, Path(old.uri), Path(sample.uri)} and not abandoned.exists()
    assert len(json.loads(qg.main("history", "--json")[1])["nights"]) == 2


def test_an_artifact_that_a_run_picks_up_during_pruning_survives(qg, digits, monkeypatch):
    sample = qg.sample(dataset=qg.dataset(source=digits.pool), count=5)
    remove = Location.remove

    def marked_just_before(place):
        qg.store.mark_used(sample.artifact)
        os.utime(qg.store.usage_mark(sample.artifact.location).uri, (2**32, 2**32))
        remove(place)

    monkeypatch.setattr(Location, "remove", marked_just_before)
    assert qg.prune(older_than_days=0, grace_hours=0).summary["removed"] == 0
    assert all((path / "manifest.json").exists() for path in qg.artifacts()) and len(qg.artifacts()) == 2
