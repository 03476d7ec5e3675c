import contextlib
import json
import os
import re
import time

import numpy as np
import psutil
import pytest

from airflow_plugin.core.base.processes import last_lines
from tests.support.cluster import Cluster, compose_config
from tests.support.documents import ROOT
from tests.support.running import COMMAND, alive, bare_outputs, descendants, wait_for

pytestmark = pytest.mark.slow


def test_the_compose_file_is_valid_pinned_checked_and_private(tmp_path):
    services = compose_config(tmp_path)
    for name, service in services.items():
        assert "build" in service or re.search(r":\d+\.\d+", service["image"])
        assert name == "init" or service["healthcheck"]["test"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
    on_storages_network = [name for name, service in services.items() if "storage" in service["networks"]]
    assert list(services["storage"]["networks"]) == ["storage"]
    assert all(name == "storage" or "build" in services[name] for name in on_storages_network)
    assert services["staging"]["volumes"][0]["volume"]["nocopy"]
    lines = (ROOT / "docker-compose.yml").read_text().splitlines()
    assert all("${" in line for line in lines if re.search(r"(PASSWORD|SECRET|_KEY)\w*:", line) and "FILE" not in line)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        dag = cluster.site.airflow.dags / "nightly_tflite.py"  # The init service keeps a DAG that is there.
        dag.write_text(dag.read_text().replace('"shards": Param(1,', '"shards": Param(4,'))
        cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def bucket(cluster):
    import s3fs

    keys = {"key": cluster.secrets["S3_ACCESS_KEY"], "secret": cluster.secrets["S3_SECRET_KEY"]}
    return s3fs.S3FileSystem(
        endpoint_url=f"http://127.0.0.1:{cluster.ports['storage']}", use_listings_cache=False, **keys
    )


@pytest.fixture(scope="module")
def nightly(cluster):
    (run,) = wait_for(lambda: cluster.site.runs("nightly_tflite"), 120, 1)  # Started by init alone.
    assert run.succeeds()
    assert ("quality.record_candidate.shard", 3) in run.tasks()
    return run


def result_of(cluster, *words):
    done = cluster.run_as_init(*COMMAND, *words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def joined(cluster, run, group):
    shards = result_of(cluster, "show", run.xcom(f"{group}.join", "return_value"))["manifest"]["spec"]["shards"]
    result_of(cluster, "join", "--shards", *shards, "--output", cluster.folder / "joined.npz")
    return dict(np.load(cluster.folder / "joined.npz"))


def test_a_sharded_night_on_two_workers_equals_the_single_machine_run(cluster, bucket, nightly, quantgate):
    for worker in ("worker-a", "worker-b"):
        log = cluster.site.airflow.home / f"{worker}.log"
        assert [line for line in log.read_text().splitlines() if ".shard" in line and nightly.run_id in line], (
            last_lines(log)
        )
        assert list((cluster.folder / worker / "cache").glob("*/part-*.npz"))
    bucket.get("quantgate/data/demo/", str(quantgate.folder), recursive=True)
    data, saved = (
        quantgate.dataset(source=quantgate.folder / "evaluation.npz"),
        quantgate.export(model=quantgate.folder / "model.keras", format="saved_model"),
    )
    calibration = quantgate.sample(dataset=quantgate.folder / "pool.npz", count=200, like=data, exclude=data)
    models = {
        "reference": quantgate.export(model=saved, format="tflite"),
        "candidate": quantgate.quantize(model=saved, calibration=calibration),
    }
    for side, model in models.items():
        np.testing.assert_equal(
            joined(cluster, nightly, f"quality.record_{side}"), quantgate.arrays("record", model=model, dataset=data)
        )
    alone = quantgate.gate(
        evaluation=quantgate.evaluate(
            **{side: quantgate.record(model=model, dataset=data) for side, model in models.items()}
        )
    ).summary
    assert nightly.xcom("gate")["checks"][: len(alone["checks"])] == alone["checks"]
    assert nightly.xcom("gate")["verdict"] == alone["verdict"] == "pass"
    assert nightly.xcom("serving.load_test")["server"] == "standing"
    # One version is promoted, and the staging server has only the one that it started with.
    assert [path.name for path in (cluster.folder / "models").glob("*/*/*") if path.is_dir()] == ["1", "1"]
    assert (
        "good enough to ship"
        in cluster.site.client("admin").get(f"/quantgate/dags/nightly_tflite/runs/{nightly.run_id}/report").text
    )


def test_no_secret_reaches_a_manifest_log_xcom_or_report_and_all_is_on_loopback(cluster, bucket, nightly):
    texts = [*bucket.cat(bucket.find("quantgate/store")).values()]
    texts += [path.read_bytes() for path in (cluster.site.airflow.home / "logs").rglob("*.log")]
    texts += [
        json.dumps(nightly.xcom(task, "summary", index)).encode()
        for (task, index), instance in nightly.tasks().items()
        if "list_" not in task and instance["state"] != "skipped"
    ]
    assert len(texts) > 100
    assert not [name for name, secret in cluster.secrets.items() if any(secret.encode() in text for text in texts)]
    addresses = set()
    for process in descendants(os.getpid()):
        with contextlib.suppress(psutil.Error):
            addresses |= {c.laddr.ip.removeprefix("::ffff:") for c in process.net_connections() if c.status == "LISTEN"}
    assert addresses == {"127.0.0.1"}


def test_page_views_leave_the_api_servers_memory_flat(cluster, nightly):
    admin, port = cluster.site.client("admin"), int(cluster.site.airflow.url.rpartition(":")[2])
    (server, *_) = [
        process
        for process in descendants(os.getpid(), "api")
        if any(link.status == "LISTEN" and link.laddr.port == port for link in process.net_connections())
    ]

    def megabytes_after(views):
        for _ in range(views):
            assert "good enough" in admin.get(f"/quantgate/dags/nightly_tflite/runs/{nightly.run_id}/report").text
        return sum(process.memory_info().rss for process in (server, *server.children(recursive=True))) / 1e6

    before, after = megabytes_after(10), megabytes_after(200)
    print(f"The API server had {before:.0f} MB, and then {after:.0f} MB.")
    assert after - before < 40  # A client that is left behind takes about 14 MB.


@pytest.mark.parametrize("fault", ["worker lost", "storage away"])
def test_a_sharded_recording_survives(cluster, bucket, nightly, zoo, quantgate, fault):
    x = np.random.default_rng(len(fault)).normal(size=(9000, 64)).astype("f")
    bucket.put(str(zoo.heavy()), "quantgate/data/heavy.tflite")
    bucket.put(str(quantgate.npz(x=x)), "quantgate/data/rows.npz")
    run = cluster.site.trigger("sharded")
    checkpoint = wait_for(lambda: list(cluster.folder.glob("worker-?/work/*/checkpoints/part-000002.npz")), 200)[0]
    if fault == "worker lost":
        stages = descendants(os.getpid(), "core.stages")
        cluster.site.airflow.stop_component(checkpoint.parents[3].name)
        wait_for(lambda: not alive(stages), 10)
    else:
        cluster.storage.close()
        wait_for(lambda: "cannot reach s3://" in run.log("record.shard"), 300, 1)
        cluster.start_storage()
    assert run.succeeds()
    assert max(task["try_number"] for task in run.tasks().values()) > 1
    np.testing.assert_array_equal(joined(cluster, run, "record")["y"][::29], bare_outputs(zoo.heavy(), x[::29]))
    if fault == "worker lost":
        for left in checkpoint.parent.iterdir():
            left.unlink()
        cluster.start_worker(checkpoint.parents[3].name)


def test_a_browser_finds_the_live_version_and_takes_its_file_from_object_storage(cluster, nightly, browser):
    page = cluster.site.logged_in(browser, "admin", "quantgate/pipelines")
    page.get_by_role("link", name="Version 1").click()
    with page.expect_download() as model:
        page.get_by_role("link", name="Model,").click()
    (published,) = (cluster.folder / "models").glob("*/nightly_tflite/1/model.tflite")
    assert (model.value.suggested_filename, model.value.path().read_bytes()) == (
        "nightly_tflite-version-1.tflite",
        published.read_bytes(),
    )


def test_pruning_works_on_object_storage(cluster, nightly):
    time.sleep(1)  # S3 keeps times in whole seconds.
    assert result_of(cluster, "prune", "--older-than-days", 0, "--grace-hours", 0)["summary"]["removed"] > 0
    promoted = json.loads(cluster.run_as_init(*COMMAND, "history", "--json", "--all-runs").stdout)["nights"][0]
    assert result_of(cluster, "show", promoted["uri"])["summary"]["verdict"] == "pass"
