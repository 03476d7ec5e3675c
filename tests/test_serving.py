import asyncio
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.runtimes.runtime import RuntimeOptions
from airflow_plugin.core.serving.embedded.batcher import Batcher
from airflow_plugin.core.serving.embedded.services import TensorFlowServingServices
from airflow_plugin.core.serving.embedded.status import StatusError
from airflow_plugin.core.serving.embedded.versions import LoadedVersions
from airflow_plugin.core.serving.embedded.workers import Capacity
from airflow_plugin.core.serving.model_server_binary import find_binary
from airflow_plugin.core.wording.errors import QuantgateError
from tests.support.running import alive, bare_outputs, descendants, refused, wait_for
from tests.support.servers import X, predict, serving, stand_in_binary
from tests.support.zoo import spec, tflite_of

pytestmark = pytest.mark.slow


def answer(endpoint, x, *arguments):
    (found,) = predict(endpoint["target"], *arguments, serving_default_x=x).values()
    return found


def stop(qg, endpoint, credentials=None):
    return qg.stop(endpoint=endpoint, credentials=credentials).summary["stopped"]


def family(endpoint):
    keeper = psutil.Process(endpoint["pid"]).parent()
    return [keeper, *keeper.children(recursive=True)]


def test_s1_a_port_is_never_shared_with_an_older_server(qg, zoo):
    with serving(qg, "--model", zoo.dense(), "--port", 0) as older:
        listening = [c.laddr.ip for c in psutil.Process(older["pid"]).net_connections() if c.status == "LISTEN"]
        assert listening and all(address.endswith("127.0.0.1") for address in listening)
        done = qg.command("serve", "--model", zoo.dense(bias=1.0), "--port", older["target"].split(":")[1], timeout=60)
        assert done.returncode == 3 and "in use" in done.stderr
        for _ in range(5):
            np.testing.assert_array_equal(answer(older, X[:1]), bare_outputs(zoo.dense(), X[:1]))
    assert not Path(older["folder"]).exists() and not psutil.pid_exists(older["pid"])


def test_s2_large_requests_and_replies(qg, zoo):
    model, x = zoo.tflite("wide", lambda x: {"y": x + 1}, spec("x", None, 1_200_000)), np.ones((1, 1_200_000), "f")
    with serving(qg, "--model", model) as endpoint:
        np.testing.assert_array_equal(answer(endpoint, x), x + 1)
        summary = qg.load_test(endpoint=endpoint, requests=5, warmup_requests=0).summary
    assert (summary["completed"], summary["failed"]) == (5, 0) and summary["request_bytes"] > 4_800_000


@pytest.mark.parametrize("server", ["embedded", "tensorflow_serving"])
def test_s3_a_fixed_batch_is_padded_or_refused_before_the_test(qg, zoo, server):
    dataset, binary = qg.npz(x=X), stand_in_binary(qg.folder / "bin") if server != "embedded" else None
    recording = qg.record(model=zoo.dense(4), dataset=dataset)
    with serving(qg, "--model", zoo.dense(4), *(["--server-binary", binary] if binary else [])) as endpoint:
        for batch, concurrency in ((1, 6), (3, 2), (4, 1)):
            values = {"batch_size": batch, "concurrency": concurrency, "requests": 120}
            summary = qg.load_test(endpoint=endpoint, dataset=dataset, recording=recording, **values).summary
            assert (summary["valid"], summary["answers_checked"], summary["server"]) == (True, 120, server)
        with refused("before the test", "Task size 5 is larger than maximum input batch size 4"):
            qg.load_test(endpoint=endpoint, batch_size=5)
        assert not binary or "'allowed_batch_sizes': 4" in Path(endpoint["folder"], "server.log").read_text()


def test_a_full_queue_refuses_requests(qg, zoo):
    summary = qg.load_test(
        model=zoo.heavy(), server_workers=1, max_queue=2, concurrency=16, batch_size=16, requests=200
    ).summary
    assert set(summary["errors"]) == {"UNAVAILABLE"} and "queue" in summary["first_error"]
    assert summary["completed"] + summary["failed"] == 200


def test_s8_a_server_that_runs_the_float_model_is_caught(qg, digits):
    values = {"dataset": digits.data, "recording": digits.candidate, "requests": 100}
    assert qg.load_test(model=digits.int8, **values).summary["valid"]
    with serving(qg, "--model", digits.saved) as endpoint:
        summary = qg.load_test(target=endpoint["target"], name="model", **values).summary
        served = qg.record(endpoint=endpoint, dataset=digits.data)
    assert not summary["valid"] and summary["wrong_answers"] == 100 and "another model" in summary["invalid_reasons"][0]
    assert qg.evaluate(reference=digits.reference, candidate=served).summary["outputs"]["output_0"]["sqnr_db"] > 100
    other = qg.load_test(model=digits.float, requests=100)
    from_it = qg.quantize(model=tflite_of(digits.float), calibration=digits.calibration)
    assert "another model" in qg.gate(evaluation=digits.evaluate(qg, from_it), load_test=other).summary["reason"]


@pytest.mark.parametrize("interface", ["int8", "uint8"])
def test_float_data_is_quantised_for_a_served_integer_model(qg, digits, interface):
    model = qg.quantize(model=digits.saved, calibration=digits.calibration, interface=interface)
    values = {"dataset": digits.data, "recording": qg.record(model=model, dataset=digits.data), "requests": 100}
    with serving(qg, "--model", model, "--max-batch-size", 8) as endpoint:
        assert qg.load_test(target=endpoint["target"], name="model", concurrency=4, **values).summary["valid"]
        served = qg.record(endpoint=endpoint, dataset=digits.data)
    assert qg.evaluate(reference=values["recording"], candidate=served).summary["outputs"]["output_0"]["rmse"] == 0


def test_pixels_can_travel_as_uint8(qg, zoo):
    import tensorflow as tf

    model = zoo.tflite("pixels", lambda x: {"y": tf.cast(x, "float32") / 255}, spec("x", None, 1000, dtype="uint8"))
    values = {"dataset": qg.npz(x=np.full((2, 1000), 200, "f")), "transfer_uint8": True, "requests": 100}
    assert qg.load_test(model=model, **values).summary["request_bytes"] < 1200
    with refused("takes", "float32"):
        qg.load_test(model=zoo.dense(), **values)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_s10_a_killed_load_test_leaves_no_server_and_no_client(qg, zoo, ending):
    command = qg.start("load-test", "--model", zoo.dense(), "--duration", 60)
    wait_for(lambda: descendants(command.pid, "load_testing.client_process"))
    processes, folder = descendants(command.pid), Path(descendants(command.pid, "serving.keeper")[0].cmdline()[-1])
    command.send_signal(ending)
    command.communicate(timeout=30)
    wait_for(lambda: not alive(processes) and not folder.exists(), 10)
    assert not qg.artifacts()


def test_s10_a_lease_lasts_while_it_is_used_and_then_ends_the_server(qg, zoo):
    endpoint = qg.serve(model=zoo.dense(), lease_seconds=2).summary
    processes = family(endpoint)
    assert qg.load_test(endpoint=endpoint, duration_seconds=3).summary["failed"] == 0
    wait_for(lambda: not alive(processes) and not Path(endpoint["folder"]).exists(), 10)
    with refused("lease ran out"):
        qg.load_test(endpoint=endpoint)
    assert stop(qg, endpoint) is False


def test_stopping_and_an_endpoint_from_another_host(qg, zoo):
    endpoint = qg.serve(model=zoo.dense(), lease_seconds=30).summary
    processes = family(endpoint)
    with refused('host "elsewhere"', "LoadTestOperator(model=...)"):
        qg.load_test(endpoint=endpoint | {"host": "elsewhere"})
    assert stop(qg, endpoint) and not alive(processes[1:])


def test_the_binary_is_found_by_argument_setting_variable_path_and_sdk(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    assert find_binary(None, None) is None
    for variable, folder, name in [
        ("POPLAR_SDK_PATH", "sdk", "tensorflow_model_server-r2.6.3"),
        ("PATH", "path", "tensorflow_model_server"),
        ("TF_SERVING_PATH", "named", "tensorflow_model_server"),
    ]:
        monkeypatch.setenv(variable, str(tmp_path / folder))
        assert stand_in_binary(tmp_path / folder, name) == find_binary(None, None)
    assert find_binary(None, str(tmp_path / "sdk")).parent.name == "sdk"
    assert find_binary(str(tmp_path / "path"), str(tmp_path / "sdk")).parent.name == "path"
    with refused("no executable"):
        find_binary(str(tmp_path / "absent"), None)


def test_the_real_server_stays_private_and_a_failed_start_shows_its_log(qg, zoo, monkeypatch):
    binary = stand_in_binary(qg.folder / "bin")
    with refused("every interface"):
        qg.serve(model=zoo.dense(), server_binary=binary, port=0)
    monkeypatch.setenv("STAND_IN_FAILS", "1")
    with pytest.raises(QuantgateError, match=r"(?s)status 1.*did not become available"):
        qg.serve(model=zoo.dense(), server_binary=binary)
    wait_for(lambda: not alive(descendants(os.getpid(), "serving.keeper")), 10)


def test_a_standing_server_gets_staged_versions_and_keeps_the_old_one_if_a_new_one_is_broken(qg, zoo):
    (repository := qg.folder / "repository").mkdir()
    with serving(qg, "--repository", repository) as standing:
        credentials = Credentials(target=standing["target"], repository=str(repository))
        first, second = (
            qg.serve(model=zoo.dense(bias=b), conn_id="c", credentials=credentials).summary for b in (0.0, 1.0)
        )
        np.testing.assert_allclose(answer(standing, X) - answer(standing, X, "model", first["version"]), 1, atol=1e-6)
        assert qg.load_test(endpoint=first, credentials=credentials, requests=100).summary["server"] == "standing"
        (broken := qg.folder / "broken.tflite").write_bytes(zoo.dense().read_bytes()[:200])
        with refused("damaged"):
            qg.serve(model=broken, conn_id="c", credentials=credentials)
        stop(qg, second, credentials)
        assert [path.name for path in (repository / "model").iterdir()] == [str(first["version"])]


def test_tls_and_a_bearer_token_through_a_connection(qg, zoo, monkeypatch):
    import json

    from airflow_plugin.hooks import TensorFlowServingHook

    key, certificate = qg.folder / "key.pem", qg.folder / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject], check=True, capture_output=True
    )
    (qg.folder / "models" / "model" / "1").mkdir(parents=True)
    shutil.copy(zoo.dense(), qg.folder / "models" / "model" / "1" / "model.tflite")
    (versions := LoadedVersions(qg.folder / "models", RuntimeOptions(), Capacity(), 1)).refresh()

    async def refuse(_, context):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")

    class Guard(grpc.aio.ServerInterceptor):
        async def intercept_service(self, continuation, details):
            if ("authorization", "Bearer s3cret") in details.invocation_metadata:
                return await continuation(details)
            return grpc.unary_unary_rpc_method_handler(refuse)

    def use(port):
        for name, token, extra in [
            ("GOOD", "s3cret", {"ca_certificate": str(certificate)}),
            ("TOKEN", "x", {"ca_certificate": certificate.read_text()}),
            ("TRUST", "s3cret", {"tls": True}),
        ]:
            connection = {
                "conn_type": "tensorflow_serving",
                "host": "127.0.0.1",
                "port": port,
                "password": token,
                "extra": extra,
            }
            monkeypatch.setenv(f"AIRFLOW_CONN_{name}", json.dumps(connection))
            assert TensorFlowServingHook(name.lower()).test_connection()[0] == (name == "GOOD")
        credentials = TensorFlowServingHook("good")._credentials()
        assert qg.load_test(conn_id="good", name="model", requests=100, credentials=credentials).summary["valid"]

    async def serve():
        server = grpc.aio.server(handlers=TensorFlowServingServices(versions).handlers(), interceptors=[Guard()])
        identity = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
        port = server.add_secure_port("127.0.0.1:0", identity)
        await server.start()
        try:
            await asyncio.to_thread(use, port)
        finally:
            await server.stop(0)

    asyncio.run(serve())
    assert not [path for path in qg.root.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


def test_a_request_that_meets_the_unloading_of_its_version_is_refused():
    batcher = Batcher(lambda inputs: inputs, 4, 1, 0.001, 2)
    np.testing.assert_array_equal(batcher.submit({"x": X[:2]}).result()["x"], X[:2])
    batcher.close()
    with pytest.raises(StatusError, match="being unloaded"):
        batcher.submit({"x": X[:2]})


def test_a_batch_leaves_out_requests_whose_callers_have_left():
    running, go, ran = threading.Event(), threading.Event(), []

    def run(inputs):
        running.set()
        assert go.wait(30)
        ran.extend(inputs["x"].tolist())
        return inputs

    batcher = Batcher(run, 2, 1, 0, 1)
    batcher.submit({"x": np.array([0])})
    assert running.wait(30)
    answers = [batcher.submit({"x": np.array([number])}) for number in range(1, 5)]
    assert all(answer.cancel() for answer in answers[:3])
    go.set()
    assert answers[3].result(30)["x"].tolist() == [4] and ran == [0, 4]
    batcher.close()


def test_a_version_that_was_half_copied_loads_once_it_is_whole(tmp_path, zoo, capsys):
    (path := tmp_path / "model" / "1" / "model.tflite").parent.mkdir(parents=True)
    path.write_bytes(zoo.dense().read_bytes()[:200])
    versions = LoadedVersions(tmp_path, RuntimeOptions(), Capacity(), 1)
    for _ in range(2):
        versions.refresh()
    assert "damaged" in versions.models["model"][1].error and capsys.readouterr().err.count(str(path.parent)) == 1
    shutil.copy(zoo.dense(), path)
    versions.refresh()
    assert versions.models["model"][1].servable and not versions.models["model"][1].error
