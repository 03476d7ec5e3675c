"""Under a real scheduler and API server with LocalExecutor, since `airflow dags test` hides faults."""

import contextlib
import datetime
import getpass
import json
import os
import re
import shutil

import numpy as np
import psutil
import pytest

from tests.support.devices import new_key
from tests.support.nights import ship
from tests.support.real_models import machine_sounds
from tests.support.running import alive, bare_outputs, descendants, is_gone, wait_for
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


def test_a_load_test_waits_for_the_one_slot_of_its_pool(site):
    runs = [site.trigger("pooled") for _ in range(2)]
    assert all(run.succeeds() for run in runs)
    first, second = sorted((run.task("load_test") for run in runs), key=lambda task: task["start_date"])
    assert first["end_date"] <= second["start_date"]


def test_the_nightly_load_test_is_in_that_pool(site, nightly):
    assert site.api(f"pools/{nightly.task('serving.load_test')['pool']}")["slots"] == 1


def test_jinja_default_args_and_expand_work_in_a_run_with_no_date(site):
    today = datetime.datetime.now(datetime.UTC).date()
    run = site.trigger("templating", count=6)
    assert run.wait() == "failed"
    assert run.task("dated")["try_number"] == 1
    assert f"days/{today}.npz does not exist" in run.log("dated")
    assert "Traceback" not in run.log("dated")
    assert "airflow_plugin/core" not in run.log("dated")
    assert run.xcom("jinja")["count"] == 12
    assert run.xcom("jinja")["inputs"]["image"]["shape"] == [8, 8]
    assert [run.xcom("mapped", map_index=index)["count"] for index in (0, 1)] == [3, 4]
    assert site.quantgate.store.open(run.xcom("jinja", "return_value")).manifest.spec["seed"] == 3
    assert run.xcom("prune")["removed"] == 0


def test_a_misspelt_parameter_is_refused(site):
    run = site.trigger("templating", cuont=6)
    assert run.wait() == "failed"
    assert 'did you mean \\"count\\"' in run.log("prepare")
    assert run.task("prepare")["try_number"] == 1


def test_run_parameters_cannot_leave_the_roots_or_name_code(site):
    outside, other = site.quantgate.npz("outside", x=np.eye(3)), site.quantgate.npz("other", x=np.eye(2))
    assert site.trigger(
        "trust", path=str(outside), metric=None
    ).succeeds()  # The author's default, as the form sends it.
    run = site.trigger("trust", path=str(other), metric="os:getcwd")
    assert run.wait() == "failed"
    assert run.task("literal")["state"] == run.task("vouched")["state"] == "success"
    assert all("configured roots" in run.log(name) for name in ("param", "jinja", "relayed", "mapped"))
    assert "for the DAG's author to set" in run.log("code")


def test_a_killed_shard_resumes_on_retry_and_finished_shards_are_not_redone(site, zoo):
    x = np.random.default_rng(0).normal(size=(9000, 64)).astype("f")
    site.quantgate.npz("data/rows", x=x)
    before, run = len(site.quantgate.artifacts("recording")), site.trigger("sharded")
    wait_for(
        lambda: (
            len(site.quantgate.artifacts("recording")) > before
            and list(site.quantgate.root.glob("work/*/checkpoints/part-000002.npz"))
        ),
        200,
    )
    (child,) = descendants(os.getpid(), "core.stages record")
    child.parent().kill()
    wait_for(lambda: not alive([child]), 10)
    assert run.succeeds()
    tries = [run.task("record.shard", index)["try_number"] for index in range(3)]
    assert sorted(tries) == [1, 1, 2]
    assert run.xcom("record.shard", map_index=tries.index(2))["resumed"] >= 384
    assert len(site.quantgate.artifacts("recording")) == before + 4
    joined = site.quantgate.store.open(run.xcom("record.join", "return_value"))
    actual = site.quantgate.arrays("join", shards=[member.uri for member in joined.members()])["y"]
    np.testing.assert_array_equal(actual[::29], bare_outputs(zoo.heavy(), x[::29]))


def listening_addresses(processes):
    addresses = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            listening = [connection for connection in process.net_connections() if connection.status == "LISTEN"]
            addresses |= {f"{connection.laddr.ip}:{connection.laddr.port}" for connection in listening}
    return addresses


def test_a_task_that_is_marked_as_failed_is_called_stopped(site):
    run = site.trigger("endless")
    wait_for(lambda: descendants(os.getpid(), "core.stages.load_test"), 60, 0.5)
    site.api(f"{run.path}/taskInstances/work", {"new_state": "failed"}, "PATCH")
    admin = site.client("admin")
    wait_for(lambda: "Stopped: " in admin.get(f"/quantgate/dags/endless/runs/{run.run_id}/report").text, 60, 1)
    assert "out of memory" not in run.log("work")


def test_a_server_opens_no_port_and_survives_no_failure_kill_or_timeout(site):
    last = site.trigger("server_dagrun_timeout")
    wait_for(lambda: last.task("work")["state"] == "running", 60, 0.5)
    # With a server and a load test running, the only open port is Airflow's own, on loopback.
    processes = [*descendants(os.getpid()), psutil.Process(last.xcom("start", "return_value")["pid"])]
    assert listening_addresses(processes) == {site.airflow.url.removeprefix("http://")}
    runs = [site.trigger(f"server_{ending}") for ending in ("fails", "is_killed", "execution_timeout")]
    for run in runs:
        assert run.wait() == "failed"
        assert run.task("stop")["state"] == "success"
        assert is_gone(run.xcom("start", "return_value"))
    assert last.wait() == "failed"
    assert last.task("stop")["state"] == "skipped"
    endpoint = last.xcom("start", "return_value")
    wait_for(lambda: is_gone(endpoint) and not descendants(os.getpid(), "airflow_plugin.core"), 45, 0.5)


def test_a_notifier_gets_the_reason_and_a_person_approves_before_the_asset_event(site):
    failed = site.trigger("approval", budget=0)
    assert failed.wait() == "failed"
    assert failed.task("gate")["try_number"] == 1
    assert failed.xcom("gate")["reason"] in (site.quantgate.folder / "notice.txt").read_text()
    site.unpause("after_promotion")
    run = site.trigger("approval")
    # Airflow fails a task whose answer arrives before the scheduler has heard that its first process ended.
    heard = f"TaskInstance Finished: dag_id=approval, task_id=approve, run_id={run.run_id}"
    wait_for(lambda: heard in (site.airflow.home / "scheduler.log").read_text(errors="replace"), 180, 1)
    assert run.task("approve")["state"] == "awaiting_input"
    assert not (site.quantgate.root / "promoted" / "approval").exists()
    site.api(f"{run.path}/taskInstances/approve/-1/hitlDetails", {"chosen_options": ["Approve"]}, "PATCH")
    assert run.succeeds()
    assert wait_for(lambda: site.runs("after_promotion"), 60, 1)[0].succeeds()
    assert site.api("assets/events", source_dag_id="approval")["asset_events"][0]["extra"]["version"] == 1


def test_a_rollback_by_a_task_or_from_the_page_emits_the_event_of_a_promotion(site, digits, browser):
    other = tflite_of(site.quantgate.quantize(model=digits.saved, mode="float16"))
    for day, model in enumerate((other, site.data / "int8.tflite"), 1):
        assert ship(site.quantgate, digits, model, day)["version"] == day
    assert site.trigger("roll_back").succeeds()
    (event,) = site.api("assets/events", source_dag_id="roll_back")["asset_events"]
    assert (event["name"], event["extra"]["version"], event["extra"]["restores"]) == ("quantgate.promoted.p", 3, 1)

    page = site.logged_in(browser, "admin", "quantgate/dags/p/pipelines/p")
    page.locator(".card", has_text="withdrawn").get_by_role("link", name="Roll back").click()
    page.fill("textarea", "It was the data")
    page.get_by_role("button", name="Roll back").click()
    assert re.fullmatch(
        "Version 4 is live since .* UTC, and restores version 2.", page.inner_text("h1:has-text('live')")
    )
    assert "by admin, in Airflow: It was the data" in page.inner_text("main")
    events = site.api("assets/events", asset_id=event["asset_id"])["asset_events"]
    assert sorted(event["extra"]["version"] for event in events) == [3, 4]

    address, form = "/quantgate/dags/p/pipelines/p/versions/1/rollback", {"live": 4, "reason": "forged"}
    with_cookie = site.client()
    with_cookie.cookies.update({cookie["name"]: cookie["value"] for cookie in page.context.cookies()})
    assert with_cookie.get(address).status_code == 200
    for headers in ({}, {"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
        assert with_cookie.post(address, data=form, headers=headers).status_code == 400
    assert site.client("guest").post(address.replace("/p/", "/pages/", 1), data=form).status_code == 403
    assert not (site.quantgate.root / "promoted/p/5").exists()


def test_wav_files_reach_an_anomaly_detectors_verdict_and_its_trend(site, reference_data):
    machine_sounds(site.data / "sounds", 120)
    for kind in ("fp32", "int8"):
        shutil.copy(reference_data / f"mlperf-tiny/ad01_{kind}.tflite", site.data)
    run = site.trigger("sounds", task="anomaly")
    assert run.succeeds()
    assert run.xcom("gate")["figures"]["task_metric"]["name"] == "auc"
    assert "<b>AUC drop</b>" in site.client("admin").get("/quantgate/dags/sounds/trend").text


@pytest.mark.parametrize(
    ("parameters", "verdict", "state", "logging"),
    [
        ({}, "pass", "success", "failed"),
        ({"size": 10}, "fail", "failed", "failed"),
        ({"candidate": "absent.tflite"}, "error", "failed", "skipped"),
    ],
)
def test_a_notifier_is_told_of_every_ending_and_mlflow_decides_none(site, parameters, verdict, state, logging):
    run = site.trigger("told", **parameters)
    assert (run.wait(), run.task("log")["state"]) == (state, logging)
    told, reason, link = (site.quantgate.folder / f"{run.run_id}.txt").read_text().split("|")
    assert told == verdict
    assert ("absent.tflite does not exist" in reason) if told == "error" else reason == run.xcom("check.gate")["reason"]
    assert link.startswith(site.airflow.url)
    assert reason[-12:] in site.client("admin").get(link).text


def test_a_connection_names_the_device_and_a_trigger_cannot(site, device):
    with (device.folder / "authorized_keys").open("a") as file:
        file.write(new_key(device.folder / "key", "open sesame"))
    key = (device.folder / "key").read_text()
    extra = {"private_key": key, "private_key_passphrase": "open sesame", "host_key": device.host_key}
    where = {"host": "127.0.0.1", "port": device.port, "login": getpass.getuser()}
    site.api("connections", {"connection_id": "board", "conn_type": "ssh", "extra": json.dumps(extra), **where})
    run, steered = site.trigger("on_a_device"), site.trigger("on_a_device", target=device.url)
    assert run.succeeds()
    assert run.xcom("check.gate")["target"]["timing"]["calls"] >= 100
    assert run.xcom("promote")["target"] == "board"
    assert steered.wait() == "failed"
    assert "target is for the DAG's author" in steered.log("check.preflight")
    written = [*site.quantgate.root.rglob("*.json"), *(site.airflow.home / "logs").rglob("*.log")]
    assert not [path for path in written if re.search(f"sesame|{re.escape(key.splitlines()[2])}", path.read_text())]
