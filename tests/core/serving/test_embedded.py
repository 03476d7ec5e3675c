import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.serving.embedded.versions import LoadedVersions
from airflow_plugin.core.serving.embedded.workers import Batcher, Capacity, StatusError
from tests.support.running import refused
from tests.support.servers import X, answer, serving, stand_in_binary
from tests.support.zoo import spec

pytestmark = pytest.mark.slow


def test_requests_and_replies_beyond_grpcs_default_limit_go_through(quantgate, zoo):
    model, x = zoo.tflite("large", lambda x: {"y": x + 1}, spec("x", None, 1_200_000)), np.ones((1, 1_200_000), "f")
    with serving(quantgate, "--model", model) as endpoint:
        np.testing.assert_array_equal(answer(endpoint, x), x + 1)
        summary = quantgate.load_test(endpoint=endpoint, requests=5, warmup_requests=0).summary
    assert (summary["completed"], summary["failed"]) == (5, 0)
    assert summary["request_bytes"] > 4_800_000


@pytest.mark.parametrize("server", ["embedded", "tensorflow_serving"])
def test_a_fixed_batch_is_padded_or_refused_before_the_test(quantgate, zoo, server):
    dataset, binary = quantgate.npz(x=X), stand_in_binary(quantgate.folder / "bin") if server != "embedded" else None
    recording = quantgate.record(model=zoo.dense(4), dataset=dataset)
    with serving(quantgate, "--model", zoo.dense(4), *(["--server-binary", binary] if binary else [])) as endpoint:
        for batch, concurrency in ((1, 6), (3, 2), (4, 1)):
            values = {"batch_size": batch, "concurrency": concurrency, "requests": 120}
            summary = quantgate.load_test(endpoint=endpoint, dataset=dataset, recording=recording, **values).summary
            assert (summary["valid"], summary["answers_checked"], summary["server"]) == (True, 120, server)
        with refused("before the test", "Task size 5 is larger than maximum input batch size 4"):
            quantgate.load_test(endpoint=endpoint, batch_size=5)
        assert not binary or "'allowed_batch_sizes': 4" in Path(endpoint["folder"], "server.log").read_text()


def test_a_full_queue_refuses_requests(quantgate, zoo):
    summary = quantgate.load_test(
        model=zoo.heavy(), server_workers=1, max_queue=2, concurrency=16, batch_size=16, requests=200
    ).summary
    assert set(summary["errors"]) == {"UNAVAILABLE"}
    assert "queue" in summary["first_error"]
    assert summary["completed"] + summary["failed"] == 200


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
    assert answers[3].result(30)["x"].tolist() == [4]
    assert ran == [0, 4]
    batcher.close()


def test_a_version_that_was_half_copied_loads_once_it_is_whole(tmp_path, zoo, capsys):
    (path := tmp_path / "model" / "1" / "model.tflite").parent.mkdir(parents=True)
    path.write_bytes(zoo.dense().read_bytes()[:200])
    versions = LoadedVersions(tmp_path, RuntimeOptions(), Capacity(), 1)
    for _ in range(2):
        versions.refresh()
    assert "damaged" in versions.models["model"][1].error
    assert capsys.readouterr().err.count(str(path.parent)) == 1
    shutil.copy(zoo.dense(), path)
    versions.refresh()
    assert versions.models["model"][1].servable
    assert not versions.models["model"][1].error
