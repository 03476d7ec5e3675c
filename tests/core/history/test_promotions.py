import json
import shutil
from pathlib import Path

import pytest

from tests.support.nights import night, ship
from tests.support.running import refused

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
    assert "version 3 stands, and restores version 1" in table
    assert "rolled back" in ship(quantgate, digits, variants[1], 3)["reason"]
    assert quantgate.main("rollback", "--pipeline", "p", "--to-version", 2)[0] == 0
    assert served(quantgate)[4] == variants[1].read_bytes()
