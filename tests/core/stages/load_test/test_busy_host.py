import json
import os
import subprocess
import sys

import pytest

from tests.support.documents import ROOT


@pytest.mark.slow
def test_other_work_on_the_machine_is_recorded(quantgate, zoo):
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        summary = quantgate.load_test(model=zoo.dense(), rate=100, duration_seconds=1.5).summary
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    share_of_the_hogs = len(hogs) / os.cpu_count()
    assert 0.3 * share_of_the_hogs < summary["resources"]["other_cpu_share"] <= 1


@pytest.mark.parametrize(("share", "limit", "warns"), [(0.6, 1e6, True), (0.1, 1e6, False), (0.6, None, False)])
def test_a_busy_host_is_a_warning_where_speed_is_judged(quantgate, share, limit, warns):
    test = json.loads(min(ROOT.glob("tests/store_v1/artifacts/*/*/*/load_test.json")).read_text())
    test["resources"]["other_cpu_share"] = share
    (quantgate.folder / "load_test.json").write_text(json.dumps(test))
    warnings = quantgate.gate(load_test=quantgate.folder / "load_test.json", max_p99_ms=limit).summary["warnings"]
    assert ("busy_host" in [warning["code"] for warning in warnings]) == warns
