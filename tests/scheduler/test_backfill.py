"""The manual's backfill under a scheduler. tests/core/history/test_changes.py follows a whole week without one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.documents import ROOT, commands
from tests.support.running import is_gone, wait_for

pytestmark = pytest.mark.slow


def backfill(site, first_day, last_day, **more_parameters):
    words = commands(ROOT / "docs/how-to/run-every-night.md", "airflow")[1]
    options = {
        "--dag-id": "backfilled",
        "--from-date": f"2026-03-0{first_day}",
        "--to-date": f"2026-03-0{last_day}",
        "--dag-run-conf": json.dumps({"max_accuracy_drop": 0.02} | more_parameters),
    }
    for option, value in options.items():
        words[words.index(option) + 1] = value
    writers = ("scheduler", "dag-processor")  # On SQLite, their writes can make the command fail.
    for name in writers:
        site.airflow.stop_component(name)
    try:
        site.airflow.run(*words)
    finally:
        for name in writers:
            site.airflow.start_component(name, *site.airflow.COMPONENTS[name])
    wait_for(
        lambda: all(item["completed_at"] for item in site.api("backfills", dag_id="backfilled")["backfills"]), 600, 1
    )
    return site.runs("backfilled", run_type="backfill")


def test_a_backfill_reads_each_days_files_and_a_second_one_reuses_every_derived_stage(site, digits):
    pool = dict(np.load(digits.pool))
    for day, scale in ((1, 1), (2, 255)):
        (folder := site.data / f"2026-03-0{day}").mkdir()
        for path in (digits.keras, digits.data):
            shutil.copy(path, folder)
        np.savez(folder / "pool.npz", image=pool["image"] * scale, label=pool["label"])
    site.unpause("backfilled")
    assert wait_for(lambda: site.runs("backfilled"), 60, 1)[0].wait() == "failed"

    good, bad = backfill(site, 1, 2)
    assert (good.wait(), good.xcom("gate")["date"], good.xcom("promote")["version"]) == ("success", "2026-03-01", 1)
    verdict = bad.xcom("gate")
    assert (bad.wait(), verdict["verdict"], verdict["last_good_date"]) == ("failed", "fail", "2026-03-01")
    assert [change["what"] for change in verdict["changes"]] == ["calibration"]
    assert verdict["figures"]["baseline_drop"] > 0.1
    assert verdict["findings"][0]["code"] == "calibration_range"
    assert Path(bad.xcom("gate", "return_value"), "report.html").is_file()
    assert is_gone(bad.xcom("serving.start_server", "return_value"))

    redone = backfill(site, 2, 2, max_accuracy_drop="99%", ignore="max_class_drop")[1]
    assert (redone.xcom("gate")["verdict"], redone.recomputed()) == ("pass", ["gate", "load-test", "preflight"])
    assert (redone.wait(), redone.xcom("promote")["published"]) == ("success", False)
    assert "under the author's limits the verdict is fail" in redone.xcom("promote")["reason"]
