import itertools
import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from airflow_plugin.core.store.locations import Location
from tests.support.documents import ROOT
from tests.support.nights import night

pytestmark = pytest.mark.slow


def test_pruning_keeps_what_promoted_and_recent_results_need(quantgate, digits, variants, monkeypatch):
    model, verdict = night(quantgate, digits, variants[0], 1)
    quantgate.promote(model=model, verdict=verdict)
    needed = quantgate.artifacts()
    night(quantgate, digits, variants[1], 2)
    old = quantgate.dataset(source=digits.pool)
    sample = quantgate.sample(dataset=old, count=5)
    (abandoned := quantgate.root / "artifacts/model" / ("0" * 32) / "20260101T000000000000-00000000").mkdir(
        parents=True
    )
    assert quantgate.prune(older_than_days=0).summary["removed"] == 0  # A running pipeline may need them.
    later = time.time() + 40 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    quantgate.store.mark_used(sample.artifact)
    os.utime(quantgate.store.usage_mark(sample.artifact.location).uri, (later, later))
    before = quantgate.artifacts()
    planned = quantgate.prune(older_than_days=30, dry_run=True).summary
    assert quantgate.artifacts() == before
    assert (planned["removed"], planned["abandoned"]) == (5, 1)
    assert quantgate.prune(older_than_days=30).summary["uris"] == planned["uris"]
    assert set(quantgate.artifacts()) == {*needed, Path(old.uri), Path(sample.uri)}
    assert not abandoned.exists()
    assert len(json.loads(quantgate.main("history", "--json")[1])["nights"]) == 2


def test_an_artifact_that_a_run_picks_up_during_pruning_survives(quantgate, digits, monkeypatch):
    sample = quantgate.sample(dataset=quantgate.dataset(source=digits.pool), count=5)
    remove = Location.remove

    def marked_just_before(place):
        quantgate.store.mark_used(sample.artifact)
        os.utime(quantgate.store.usage_mark(sample.artifact.location).uri, (2**32, 2**32))
        remove(place)

    monkeypatch.setattr(Location, "remove", marked_just_before)
    assert quantgate.prune(older_than_days=0, grace_hours=0).summary["removed"] == 0
    assert all((path / "manifest.json").exists() for path in quantgate.artifacts())
    assert len(quantgate.artifacts()) == 2


USERS_OWN = [
    "work/experiment/notes.txt",
    "work/experiment.lock",
    f"work/{'a' * 32}/checkpoints/epoch-1.keras",
    "latest/model.onnx",
    f"latest/{'b' * 32}",
    "seen/list.csv",
    f"seen/{'c' * 32}",
    "dags/mine/runs/log.txt",
    "dags/.draft.partial",
    "used/cars.csv",
    "promotions/spring sale.txt",
    "promotions/summer/plan.json",
]


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_a_store", [False, True])
def test_pruning_removes_only_what_quantgate_wrote_and_a_dry_run_lists_all_of_it(quantgate, is_a_store):
    users_own = {quantgate.root / name for name in USERS_OWN}
    if is_a_store:
        shutil.copytree(ROOT / "tests/store_v3", quantgate.root)
        shutil.copytree(ROOT / "tests/store_v1/dags", quantgate.root / "dags")
        users_own.add(quantgate.artifacts("model")[0] / "1" / "my copy.onnx")
    for path in users_own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    before = files_in(quantgate.root)
    planned = quantgate.prune(older_than_days=0, grace_hours=0, dry_run=True).summary
    assert files_in(quantgate.root) == before
    done = quantgate.prune(older_than_days=0, grace_hours=0).summary
    assert (done["uris"], done["removed"]) == (planned["uris"], 3 if is_a_store else 0)
    assert quantgate.prune(older_than_days=0, grace_hours=0).summary["uris"] == []
    removed = before - files_in(quantgate.root)
    assert (removed & users_own, bool(removed)) == (set(), is_a_store)
    assert all(any(path.is_relative_to(uri) for uri in planned["uris"]) for path in removed)


@pytest.mark.parametrize("removals", [1, 3, 6])
def test_the_next_pruning_finishes_the_work_of_a_killed_one(quantgate, monkeypatch, removals):
    shutil.copytree(ROOT / "tests/store_v3", quantgate.root)
    remove, counter = Location.remove, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Location, "remove", lambda place: remove(place) if next(counter) < removals else sys.exit())
        quantgate.prune(older_than_days=0, grace_hours=0)
    quantgate.prune(older_than_days=0, grace_hours=0)
    assert (files_in(quantgate.root), list(quantgate.root.glob("artifacts/*/*"))) == (set(), [])
