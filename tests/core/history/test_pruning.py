import json
import os
import time
from pathlib import Path

import pytest

from airflow_plugin.core.artifacts.locations import Location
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
