import json
import shutil
from pathlib import Path

import pytest

from tests.support.running import is_gone, wait_for

pytestmark = pytest.mark.slow


def test_the_nightly_dag_passes_promotes_and_stops_its_server(site, nightly):
    assert nightly.xcom("gate")["verdict"] == "pass"
    assert is_gone(nightly.xcom("serving.start_server", "return_value"))
    assert nightly.xcom("serving.load_test")["answers_checked"] == 1000
    assert (site.quantgate.root / "promoted/nightly_tflite/1/model.tflite").is_file()
    logged = [json.loads(line)["event"] for line in nightly.log("gate").splitlines()]
    assert {"verdict: PASS", f"reason: {nightly.xcom('gate')['reason']}"} <= set(logged)


def test_the_other_example_dags_run_on_their_defaults_and_can_follow_an_asset(site):
    site.unpause("nightly_pytorch")
    asset = next(asset for asset in site.api("assets")["assets"] if asset["name"] == "quantgate.new_weights")
    site.api("assets/events", {"asset_id": asset["id"]})
    followed = wait_for(lambda: site.runs("nightly_pytorch", run_type="asset_triggered"), 60, 1)[0]
    assert followed.succeeds()
    assert followed.xcom("gate")["verdict"] == "pass"
    assert Path(followed.xcom("promote", "return_value"), "model.onnx").is_file()
    assert followed.xcom("load_test")["baseline"]["latency_ratio"] > 0

    shutil.copy(site.data / "demo/evaluation.npz", site.data / "chosen.npz")
    parameters = {"modes": ["int8", "float16"], "calibration_counts": "200", "evaluation_data": "chosen.npz"}
    sweep = site.trigger("quantization_sweep", **parameters)
    assert sweep.succeeds()
    assert len(sweep.xcom("compare")["models"]) == 2
    (hold,) = sweep.xcom("trial.gate", map_index=0)["warnings"]
    assert '"evaluation_data", and so chose what was measured' in hold["evidence"]
    assert sweep.xcom("compare")["smallest_passing"].startswith("int8")
    benchmark = site.trigger("serving_benchmark", seconds=1, max_latency_ratio=100)
    assert benchmark.succeeds()
    assert len(benchmark.xcom("load_test")["sweep"]) == 4
    assert benchmark.xcom("load_test")["search"]["steps"]


def test_one_trials_report_does_not_stand_in_for_a_sweep_that_failed(site):
    sweep = site.trigger("quantization_sweep", modes=["int8"], calibration_counts="0,200")
    assert sweep.wait() == "failed"
    page = site.client("admin").get(f"/quantgate/dags/quantization_sweep/runs/{sweep.run_id}/report").text
    assert "<h1>The run failed in " in page
    assert "good enough to ship" not in page
