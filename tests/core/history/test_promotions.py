import datetime
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from airflow_plugin.core.history import nights as dates
from airflow_plugin.core.history.promotions import Ledger
from tests.support.nights import night, ship
from tests.support.running import refused, stored

pytestmark = pytest.mark.slow


def served(quantgate):
    return {int(path.parent.name): path.read_bytes() for path in quantgate.root.glob("promoted/p/*/model.tflite")}


def test_only_a_passing_verdict_for_that_very_model_promotes(quantgate, digits, variants):
    model, failed = night(quantgate, digits, variants[0], 1, min_sqnr_db=100)
    with refused("verdict is fail"):
        quantgate.promote(model=model, verdict=failed)
    with refused("not about the model"):
        quantgate.promote(model=model, verdict=night(quantgate, digits, variants[1], 1)[1])
    forged = Path(failed.uri, "verdict.json")
    forged.write_text(forged.read_text().replace('"accepted": false', '"accepted": true', 1))
    with refused("damaged"):
        quantgate.promote(model=model, verdict=failed)
    assert not served(quantgate)


@pytest.mark.timeout(45, func_only=True)
@pytest.mark.parametrize("folder", ["promoted", "promotions"])
def test_a_link_to_an_absent_volume_is_not_taken_for_a_lost_race(quantgate, digits, variants, folder):
    model, verdict = night(quantgate, digits, variants[0], 1)
    (quantgate.root / folder).symlink_to(quantgate.folder / "not mounted")
    status, printed = quantgate.main("promote", "--model", model, "--verdict", verdict)
    assert status == 3
    assert str(quantgate.root / folder) in printed


def test_promotion_is_safe_to_repeat_and_a_backfill_never_replaces_a_newer_version(quantgate, digits, variants):
    outcomes = [
        ship(quantgate, digits, variants[number], day) for number, day in [(0, 1), (0, 1), (0, 7), (1, 3), (1, 8)]
    ]
    assert [(o["version"], o["published"]) for o in outcomes] == [
        (1, True),
        (1, False),
        (1, False),
        (1, False),
        (2, True),
    ]
    assert served(quantgate) == {1: variants[0].read_bytes(), 2: variants[1].read_bytes()}
    assert (quantgate.root / "promoted/p/2/assets.extra/tf_serving_warmup_requests").is_file()


def test_a_backfill_compares_with_earlier_dates_only(quantgate, digits, variants):
    ship(quantgate, digits, variants[0], 2), ship(quantgate, digits, variants[1], 5)
    for day, version, last_good in [(2, None, None), (5, 1, "2026-03-02"), (6, 2, "2026-03-05")]:
        verdict = night(quantgate, digits, variants[2], day, backfill=True, max_baseline_drop=0.05)[1]
        actual = json.loads(Path(verdict.uri, "verdict.json").read_text())
        assert (actual["promoted"] and actual["promoted"]["version"], verdict.summary["last_good_date"]) == (
            version,
            last_good,
        )
        assert ("max_baseline_drop" in [check["name"] for check in actual["checks"]]) == bool(version)


def test_racing_promotions_take_turns(quantgate, digits, variants):
    pairs = [night(quantgate, digits, variants[number % 3], number % 3 + 1) for number in range(6)]
    commands = [quantgate.start("promote", "--model", model, "--verdict", verdict) for model, verdict in pairs]
    assert [command.wait() for command in commands] == [0] * 6
    versions = served(quantgate)
    assert sorted(versions) == list(range(1, len(versions) + 1))
    assert len(set(versions.values())) == len(versions)
    assert versions[max(versions)] == variants[2].read_bytes()


def test_a_promotion_that_died_before_its_folder_is_finished_by_the_next(quantgate, digits, variants):
    ship(quantgate, digits, variants[0], 1)
    shutil.rmtree(quantgate.root / "promoted")
    ship(quantgate, digits, variants[0], 1)
    assert served(quantgate) == {1: variants[0].read_bytes()}


def test_a_rollback_publishes_the_earlier_model_and_the_next_night_does_not_undo_it(quantgate, digits, variants):
    ship(quantgate, digits, variants[0], 1)
    assert quantgate.main("rollback", "--pipeline", "p")[0] == 2
    ship(quantgate, digits, variants[1], 2)
    assert quantgate.main("rollback", "--pipeline", "p")[0] == 0
    assert served(quantgate)[3] == variants[0].read_bytes()
    assert [night["rolled_back"] for night in json.loads(quantgate.main("history", "--json")[1])["nights"]] == [
        False,
        True,
    ]
    assert "2, rolled back" in (table := quantgate.main("history")[1])
    assert re.search("Version 3 is live since .*, and restores version 1", table)
    assert "rolled back" in ship(quantgate, digits, variants[1], 3)["reason"]
    assert quantgate.main("rollback", "--pipeline", "p", "--to-version", 2)[0] == 0
    assert served(quantgate)[4] == variants[1].read_bytes()


def test_a_future_date_is_refused_and_one_that_is_stored_blocks_nothing(quantgate, digits, variants, monkeypatch):
    model, verdict = night(quantgate, digits, variants[0], 1)
    evaluation = stored(verdict, "verdict.json")["inputs"]["evaluation"]
    with refused("2099-01-01, which is in the future"):
        quantgate.gate(evaluation=evaluation, pipeline="p", date="2099-01-01")
    with monkeypatch.context() as patch:  # As the first release let it happen.
        patch.setattr(dates, "today_in_utc", lambda: datetime.date(2099, 1, 1))
        future = quantgate.gate(evaluation=evaluation, pipeline="p", date="2099-01-01", max_accuracy_drop=0.05)
        assert quantgate.promote(model=model, verdict=future).summary["version"] == 1
    with refused("the verdict's date is 2099-01-01"):
        quantgate.promote(model=model, verdict=future, pipeline="other")
    assert [ship(quantgate, digits, variants[day - 1], day)["version"] for day in (2, 3)] == [2, 3]
    assert Ledger(quantgate.store, "p").latest("2026-03-02").version == 2


def test_a_verdict_whose_baseline_was_replaced_meanwhile_is_refused(quantgate, digits, variants):
    ship(quantgate, digits, variants[0], 1)
    model, waiting = night(quantgate, digits, variants[1], 2, max_baseline_drop=0.05)
    ship(quantgate, digits, variants[2], 2)
    with refused("version 2 is promoted now", "gate again"):
        quantgate.promote(model=model, verdict=waiting)
    assert ship(quantgate, digits, variants[1], 2, max_baseline_drop=0.05)["version"] == 3


def test_a_verdict_promoted_into_another_pipeline_leaves_the_history_readable(quantgate, digits, variants):
    model, verdict = night(quantgate, digits, variants[0], 1)
    assert quantgate.promote(model=model, verdict=verdict, pipeline="q").summary["version"] == 1
    for options in ([], ["--csv"], ["--json"]):
        status, text = quantgate.main("history", *options)
        assert (status, "2026-03-01" in text) == (0, True)


def test_a_model_that_passes_only_a_triggers_looser_gate_is_reported_and_not_promoted(quantgate, digits, variants):
    triggered = {"max_accuracy_drop": "99%", "ignore": "max_class_drop", "untrusted": ["max_accuracy_drop"]}
    by_the_author = {"authors_values": {"max_accuracy_drop": 0.05}}
    model, verdict = night(quantgate, digits, digits.on_pixels(quantgate), 1, **triggered, **by_the_author)
    assert (verdict.summary["verdict"], verdict.summary["warnings"][0]["code"]) == ("pass", "looser_gate")
    held = quantgate.promote(model=model, verdict=verdict).summary
    assert (held["published"], held["version"], (quantgate.root / "promoted").exists()) == (False, None, False)
    assert "under the author's limits the verdict is fail" in held["reason"]
    assert night(quantgate, digits, variants[0], 2)[1].summary["last_good_date"] is None
    with refused("allow_looser_gate is for the DAG's author"):
        quantgate.promote(model=model, verdict=verdict, allow_looser_gate=True, untrusted=["allow_looser_gate"])
    assert quantgate.promote(model=model, verdict=verdict, allow_looser_gate=True).summary["published"]
    assert "is not known" in ship(quantgate, digits, variants[0], 2, **triggered)["reason"]
    assert ship(quantgate, digits, variants[0], 2, **triggered, **by_the_author)["published"]


def test_gating_a_night_again_keeps_its_changes(quantgate, digits, variants):
    ship(quantgate, digits, variants[0], 1)
    first, again = (night(quantgate, digits, variants[1], 2)[1].summary for _ in range(2))
    assert first["changes"] == again["changes"] != []
    assert again["last_good_date"] == "2026-03-01"


def test_the_libraries_are_those_of_the_stages_and_not_the_gates(quantgate, digits, variants, monkeypatch):
    verdict = night(quantgate, digits, variants[0], 1)[1]
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.0")
    evaluation = stored(verdict, "verdict.json")["inputs"]["evaluation"]
    again = quantgate.gate(evaluation=evaluation, max_accuracy_drop=0.05, pipeline="p", date="2026-03-02").summary
    assert (again["changes"], again["provenance"]["libraries"]["numpy"]) == ([], np.__version__)


def test_a_gate_of_speed_alone_sees_a_new_model_and_new_data(quantgate, zoo):
    for day, model in enumerate((zoo.dense(), zoo.dense(bias=1.0)), 1):
        test = quantgate.load_test(model=model, dataset=quantgate.npz(x=np.full((4, 4), day, "f")), requests=100)
        verdict = quantgate.gate(load_test=test, pipeline="speed", date=f"2026-03-0{day}").summary
    assert [change["what"] for change in verdict["changes"]] == ["model", "data"]


def test_what_a_killed_process_began_to_write_is_removed(quantgate, digits, variants):
    ship(quantgate, digits, variants[0], 1)
    leftovers = [quantgate.root / name / f".{'0' * 32}.partial" for name in ("used", "promotions/p", "promoted/p")]
    for path in leftovers[:2]:
        path.touch()
    shutil.copytree(quantgate.root / "promoted/p/1", leftovers[2])
    assert quantgate.prune(older_than_days=30).summary["abandoned"] == 0
    assert quantgate.prune(older_than_days=30, grace_hours=0).summary["abandoned"] == 3
    assert not any(path.exists() for path in leftovers)

    output = quantgate.folder / "out" / "model.tflite"
    script = "import os, sys, pathlib; from airflow_plugin.core.stages import delivering\n"
    script += "with delivering._whole_or_nothing(pathlib.Path(sys.argv[1])) as path: path.touch(); os._exit(1)"
    subprocess.run([sys.executable, "-c", script, output])
    assert list(output.parent.iterdir())
    quantgate.quantize(model=variants[0], output=output)
    assert list(output.parent.iterdir()) == [output]
