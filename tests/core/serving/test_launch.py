import os
import time

import numpy as np
import pytest

from airflow_plugin.core.backends.table import identify_model
from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.serving.tensorflow_model_server import copy_for_serving, find_binary
from airflow_plugin.core.stages.serve.action import stage_version
from airflow_plugin.core.store.listing import version_folders
from airflow_plugin.core.store.locations import Location
from tests.support.running import alive, bare_outputs, descendants, refused, wait_for
from tests.support.servers import X, answer, predict, serving, stand_in_binary, stop
from tests.support.zoo import spec

pytestmark = pytest.mark.slow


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


def test_the_real_server_stays_private_and_a_failed_start_shows_its_log(quantgate, zoo, monkeypatch):
    binary = stand_in_binary(quantgate.folder / "bin")
    with refused("every interface"):
        quantgate.serve(model=zoo.dense(), server_binary=binary, port=0)
    monkeypatch.setenv("STAND_IN_FAILS", "1")
    with pytest.raises(QuantgateError, match=r"(?s)status 1.*did not become available"):
        quantgate.serve(model=zoo.dense(), server_binary=binary)
    wait_for(lambda: not alive(descendants(os.getpid(), "serving.supervisor")), 10)


def test_a_standing_server_gets_staged_versions_and_keeps_the_old_one_if_a_new_one_is_broken(quantgate, zoo):
    (repository := quantgate.folder / "repository").mkdir()
    with serving(quantgate, "--repository", repository) as standing:
        credentials = Credentials(target=standing["target"], repository=str(repository))
        first, second = (
            quantgate.serve(model=zoo.dense(bias=b), conn_id="c", credentials=credentials).summary for b in (0.0, 1.0)
        )
        np.testing.assert_allclose(answer(standing, X) - answer(standing, X, "model", first["version"]), 1, atol=1e-6)
        assert (
            quantgate.load_test(endpoint=first, credentials=credentials, requests=100).summary["server"] == "standing"
        )
        (broken := quantgate.folder / "broken.tflite").write_bytes(zoo.dense().read_bytes()[:200])
        with refused("damaged"):
            quantgate.serve(model=broken, conn_id="c", credentials=credentials)
        stop(quantgate, second, credentials)
        names = sorted(path.name for path in (repository / "model").iterdir())
        assert names == [str(first["version"])]


def test_a_staged_version_that_nobody_took_off_expires_and_no_other_does(tmp_path, zoo, monkeypatch):
    model, folder, now = identify_model(zoo.dense(), "model"), Location(str(tmp_path / "model")), time.time()
    (tmp_path / "model/1").mkdir(parents=True)
    forgotten, leased = (stage_version(model, folder, seconds) for seconds in (60, 3 * 86400))
    assert sorted(version_folders(folder)) == [1, forgotten, leased]
    monkeypatch.setattr(time, "time", lambda: now + 2 * 86400)
    new = stage_version(model, folder, 60)
    assert sorted(version_folders(folder)) == [1, leased, new]


def test_every_output_of_a_tflite_reaches_a_server_that_cuts_names_at_the_colon(quantgate, zoo):
    model = zoo.tflite("two_outputs", lambda x: {"double": 2 * x, "negated": -x}, spec("x", None, 4))
    binary = stand_in_binary(quantgate.folder / "bin")
    with serving(quantgate, "--model", model, "--server-binary", binary) as endpoint:
        outputs = predict(endpoint["target"], serving_default_x=X[:1])
    assert sorted(output.tolist() for output in outputs.values()) == sorted([(2 * X[:1]).tolist(), (-X[:1]).tolist()])


def test_the_signature_is_stored_as_tensorflows_own_reader_expects_it(tmp_path, zoo):
    from flatbuffers import flexbuffers
    from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
    from tensorflow.lite.tools.flatbuffer_utils import read_model

    path = zoo.tflite("two_outputs", lambda x: {"double": 2 * x, "negated": -x}, spec("x", None, 4))
    copy_for_serving(identify_model(path, "model"), tmp_path)
    model = read_model(str(tmp_path / "model.tflite"))
    (entry,) = [entry for entry in model.metadata if entry.name == b"signature_defs_metadata"]
    stored = flexbuffers.GetRoot(bytes(model.buffers[entry.buffer].data)).AsMap["serving_default"].AsStringBytes
    graph = model.subgraphs[0]
    names = {graph.tensors[index].name.decode() for index in graph.outputs}
    assert {info.name for info in SignatureDef.FromString(stored).outputs.values()} == names
    np.testing.assert_array_equal(bare_outputs(tmp_path / "model.tflite", X), bare_outputs(path, X))


def test_no_model_is_staged_by_default_where_production_may_read_it(quantgate, zoo, tmp_path):
    (tmp_path / "models/model/7").mkdir(parents=True)
    credentials = Credentials(target=f"unix:{tmp_path}/absent", repository=str(tmp_path / "models"))
    with refused("holds version 7, which Quantgate did not stage", "--name NAME"):
        quantgate.serve(model=zoo.dense(), conn_id="c", credentials=credentials, startup_timeout_seconds=1)
