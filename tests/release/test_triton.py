"""Our client against a real Triton server."""

import shlex

import numpy as np
import pytest
import tritonclient.grpc

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.documents.history import Promotion
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.history.promotions import Ledger
from tests.support.documents import ROOT, blocks
from tests.support.images import tree
from tests.support.onnx_graphs import sure_boxes
from tests.support.onnx_models import bare_session_outputs, convolutions, images
from tests.support.running import Quantgate, in_process, refused, stored, wait_for
from tests.support.triton import running_triton

pytestmark = pytest.mark.slow
BATCHING = """backend: "onnxruntime" max_batch_size: 8 version_policy { all {} }
input { name: "x" data_type: TYPE_FP32 dims: [3, 8, 8] } output { name: "y" data_type: TYPE_FP32 dims: [10] }"""


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    return {version: convolutions(folder / f"{version}.onnx", seed=version) for version in (9, 10)}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """Its folder `promoted` holds a detector, a dynamic model, and a .tflite, which Triton cannot run."""
    team = Quantgate(tmp_path_factory.mktemp("team"))
    boxes = np.random.default_rng(0).uniform(0, 1, (30, 3, 6)).astype("f")
    team.data = {"detector": team.npz("boxes", x=boxes), "dynamic": team.npz("images", x=images(30))}
    models = {"detector": sure_boxes(team.folder / "boxes.onnx"), "dynamic": convolutions(team.folder / "net.onnx")}
    team.recordings = {}
    for name, model in models.items():
        candidate = team.quantize(model=model, mode="dynamic")
        team.recordings[name] = team.record(model=candidate, dataset=team.data[name])
        # The model is taken as accepted, since only what is published matters here.
        entry = Promotion(
            version=0, date="2026-01-01", model_digest=name, model=candidate.uri.partition("/store/")[2], verdict=""
        )
        with in_process():
            Ledger(team.store, name, Invocation(team.store)).promote(entry, lambda last: None)
    tree(team.root / "promoted", {"phone/1/model.tflite": b"TFL3"})
    return team


@pytest.fixture(scope="module")
def addresses(team, versions):
    (standing := team.folder / "standing").mkdir()
    for version, path in versions.items():
        tree(standing, {f"net/{version}/model.onnx": path.read_bytes()})
    (standing / "net/config.pbtxt").write_text(BATCHING)
    command = blocks(ROOT / "docs/reference/serving.md", "sh")[-1].replace("\\\n", "").replace("STORE", str(team.root))
    flags = [*shlex.split(command)[1:], f"--model-repository={standing}", "--repository-poll-secs=1"]
    with running_triton(team.folder, flags) as addresses:
        yield addresses


@pytest.mark.parametrize("name", ["detector", "dynamic"])
def test_the_promoted_folder_answers_as_it_was_recorded(team, addresses, name):
    arguments = {"target": addresses[0], "name": name, "protocol": "oip", "dataset": team.data[name], "requests": 120}
    test = team.load_test(recording=team.recordings[name], concurrency=8, answer_tolerance=0, **arguments).summary
    assert (test["answers_checked"], test["wrong_answers"]) == (120, 0)
    with tritonclient.grpc.InferenceServerClient(addresses[0]) as client:
        config = client.get_model_config(name).config
    assert (config.max_batch_size, config.HasField("dynamic_batching"), len(config.output)) == (0, False, 1)


def test_staging_loads_no_version_twice_and_leaves_none_loaded(team, addresses, versions):
    credentials = Credentials(target=addresses[0], repository=str(team.folder / "standing"), protocol="oip")
    first, second = (
        team.serve(model=model, conn_id="c", credentials=credentials).summary for model in versions.values()
    )
    with tritonclient.grpc.InferenceServerClient(addresses[0]) as client:
        for endpoint in (second, first):
            assert client.is_model_ready("model", str(endpoint["version"]))
            team.stop(endpoint=endpoint, credentials=credentials)
            wait_for(lambda endpoint=endpoint: not client.is_model_ready("model", str(endpoint["version"])), 20)
    log = (team.folder / "triton.log").read_text()
    assert log.count(f"/{first['version']}/model.onnx") == log.count(f"/{second['version']}/model.onnx") > 0


def test_a_recording_of_the_server_is_the_bare_sessions(quantgate, addresses, versions):
    endpoint = {"target": addresses[0], "name": "net", "version": 9, "protocol": "oip"}
    recorded = quantgate.arrays("record", endpoint=endpoint, dataset=quantgate.npz(x=images(50)))["y"]
    np.testing.assert_array_equal(recorded, bare_session_outputs(versions[9], [{"x": image} for image in images(50)]))


@pytest.mark.parametrize("load", [{"concurrency": 2}, {"rate": 100, "batch_size": 4}])
def test_a_load_test_takes_the_latest_version_and_checks_every_answer(quantgate, addresses, versions, load):
    data = quantgate.npz(x=images(40))
    arguments = {"target": addresses[0], "name": "net", "protocol": "oip", "dataset": data, "requests": 120, **load}
    recording = quantgate.record(model=versions[10], dataset=data)
    test = quantgate.load_test(recording=recording, **arguments)
    assert (test.summary["completed"], test.summary["answers_checked"], test.summary["wrong_answers"]) == (120, 120, 0)
    assert stored(test, "load_test.json")["version"] == 10
    assert quantgate.load_test(recording=recording, version=9, **arguments).summary["wrong_answers"] == 120


def test_the_wrong_protocol_port_or_name_is_named(quantgate, addresses):
    with refused("does not speak TensorFlow Serving's protocol", "--protocol oip"):
        quantgate.load_test(target=addresses[0], name="net")
    with pytest.raises(QuantgateError, match=r"as an HTTP port does|answers in plain HTTP"):
        quantgate.load_test(target=addresses[1], name="net", protocol="oip")
    with refused("'other' is not found"):
        quantgate.load_test(target=addresses[0], name="other", protocol="oip")
