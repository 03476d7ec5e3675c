import os

import numpy as np
import pytest

from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.serving.model_server_binary import find_binary
from airflow_plugin.core.wording.errors import QuantgateError
from tests.support.running import alive, descendants, refused, wait_for
from tests.support.servers import X, answer, serving, stand_in_binary, stop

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
    wait_for(lambda: not alive(descendants(os.getpid(), "serving.keeper")), 10)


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
        assert [path.name for path in (repository / "model").iterdir()] == [str(first["version"])]
