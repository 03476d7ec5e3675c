import json
import shutil
from pathlib import Path

import pytest

from tests.support.pages import screenshot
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

    benchmark = site.trigger("serving_benchmark", seconds=1, max_latency_ratio=100)
    assert benchmark.succeeds()
    assert len(benchmark.xcom("load_test")["sweep"]) == 4
    assert benchmark.xcom("load_test")["search"]["steps"]


def test_a_sweeps_trials_have_names_and_fail_alone_and_its_winner_can_be_taken(site, browser):
    shutil.copy(site.data / "demo/evaluation.npz", site.data / "chosen.npz")
    parameters = {"modes": ["int8", "float16"], "calibration_counts": "0,200", "evaluation_data": "chosen.npz "}
    sweep = site.trigger("quantization_sweep", **parameters)
    assert sweep.wait() == "failed"
    assert [model["name"] for model in sweep.xcom("compare")["models"]] == ["int8, 200 samples", "float16"]
    (hold,) = sweep.xcom("trial.gate", map_index=1)["warnings"]
    assert '"evaluation_data", and so chose what was measured' in hold["evidence"]
    page = site.logged_in(browser, "admin", f"quantgate/dags/quantization_sweep/runs/{sweep.run_id}/report")
    assert page.inner_text("h1") == "Smallest that passes: int8, 200 samples"
    assert page.inner_text("h2") == "The run failed in trial.sample_calibration [int8-0]"
    screenshot(page, "sweep")
    with page.expect_download() as winner:
        page.get_by_role("link", name="The winner").click()
    stored = Path(sweep.xcom("trial.quantize", "return_value", 1), "1/model.tflite")
    assert winner.value.path().read_bytes() == stored.read_bytes()
    page.get_by_role("link", name="float16", exact=True).click()
    assert "quantization_sweep.float16" in page.inner_text("header")
    assert "A run failed outside the gate" in site.client("admin").get("/quantgate/dags/quantization_sweep/trend").text
