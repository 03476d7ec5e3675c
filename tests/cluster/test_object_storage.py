"""Stores other than SeaweedFS, and the answers of S3 that SeaweedFS cannot be made to give."""

import dataclasses
import time

import numpy as np
import pytest

from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.store.locations import locate
from airflow_plugin.core.store.store import Store
from tests.support import emulators
from tests.support.images import encoded
from tests.support.running import bare_outputs, refused

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).normal(size=(50, 4)).astype("f")


@pytest.fixture(scope="module", params=["azure", "google"])
def storage(request, tmp_path_factory):
    with getattr(emulators, request.param)(tmp_path_factory.mktemp(request.param)) as storage:
        yield storage


@pytest.fixture
def bucket(storage, quantgate):
    """A folder in the emulated storage, which also holds the store."""
    url, filesystem = storage

    def connect(scheme, connection):
        assert connection is None
        return filesystem

    folder, settings = f"{url}/{quantgate.folder.name}", quantgate.store.settings
    quantgate.store = Store(dataclasses.replace(settings, store=f"{folder}/store", home=quantgate.folder), connect)
    return quantgate.store.locate(folder)


def test_a_model_is_recorded_gated_promoted_and_pruned_there(quantgate, bucket, zoo):
    (bucket / "data.npz").upload(quantgate.npz(x=X))
    (bucket / "float.tflite").upload(zoo.dense())
    data, float_model = (bucket / "data.npz").uri, (bucket / "float.tflite").uri
    model = quantgate.quantize(model=float_model, calibration=quantgate.npz("pool", x=1.01 * X))
    reference, candidate = (quantgate.record(model=side, dataset=data) for side in (float_model, model))
    assert quantgate.record(model=model, dataset=data).reused
    recorded = quantgate.arrays("record", model=float_model, dataset=data)["y"]
    np.testing.assert_array_equal(recorded, bare_outputs(zoo.dense(), X))
    evaluation = quantgate.evaluate(reference=reference, candidate=candidate)
    verdict = quantgate.gate(evaluation=evaluation, min_sqnr_db=20, ignore="barely_quantized", pipeline="p")
    assert [quantgate.promote(model=model, verdict=verdict).summary["published"] for _ in range(2)] == [True, False]
    assert (bucket / "store/promoted/p/1").children() == ["assets.extra", "model.tflite"]
    unneeded = quantgate.sample(dataset=data, count=5)
    time.sleep(1)  # Times there are in whole seconds.
    assert quantgate.prune(older_than_days=0, grace_hours=0).summary["removed"] == 1
    assert quantgate.store.locate(unneeded.uri).files() == {}
    assert quantgate.store.open(model.uri).manifest.kind == "model"


def test_a_changed_input_and_a_folder_are_read_as_they_are_now(quantgate, bucket):
    for values in (X, -X):
        (bucket / "data.npz").upload(quantgate.npz(x=values))
        np.testing.assert_array_equal(quantgate.arrays("dataset", source=(bucket / "data.npz").uri)["x"], values)
    for name in ("photos/cat/a.png", "photos/dog/b.png", "photos2/owl/c.png"):
        (bucket / name).write(encoded(np.zeros((4, 4, 3), "u1")))
    assert quantgate.arrays("dataset", source=(bucket / "photos").uri)["label"].tolist() == [0, 1]


@pytest.mark.parametrize("storage", ["azure"], indirect=True)  # Google's emulator has no conditional writes.
def test_azure_has_exclusive_writes_and_never_takes_another_accounts_container(quantgate, bucket):
    (bucket / "claim").write(b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        (bucket / "claim").write(b"second", exclusive=True)
    assert quantgate.store.locate(f"abfs://models/{bucket.name}/claim").read() == b"first"
    with refused('the account "other", but the credentials are for "team"'):
        quantgate.store.locate(bucket.uri.replace("@team", "@other"))


@pytest.mark.parametrize(
    ("status", "code", "outcome"),
    [
        (409, "ConditionalRequestConflict", FileExistsError),
        (412, "PreconditionFailed", FileExistsError),
        (400, "ExpiredToken", QuantgateError),  # A task retries this,
        (403, "AccessDenied", InputError),  # and not this.
    ],
)
def test_a_lost_race_an_expired_token_and_a_denial_are_told_apart(status, code, outcome):
    with emulators.refusing_s3(status, code) as filesystem, pytest.raises(outcome) as caught:
        locate("s3://bucket/claim", lambda *_: filesystem).write(b"", exclusive=True)
    assert type(caught.value) is outcome
