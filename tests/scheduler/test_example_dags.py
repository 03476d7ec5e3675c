import gzip
import json
from pathlib import Path

import keras
import numpy as np
import pytest

from tests.support.running import is_gone, wait_for

pytestmark = pytest.mark.slow


FASHION = Path("/usr/share/datasets/fashion-mnist")


def test_the_nightly_dag_passes_promotes_and_stops_its_server(site, nightly):
    assert nightly.xcom("gate")["verdict"] == "pass"
    assert is_gone(nightly.xcom("serving.start_server", "return_value"))
    assert nightly.xcom("serving.load_test")["answers_checked"] == 1000
    assert (site.quantgate.root / "promoted/nightly_tflite/1/model.tflite").is_file()
    logged = [json.loads(line)["event"] for line in nightly.log("gate").splitlines()]
    assert {"verdict: PASS", f"reason: {nightly.xcom('gate')['reason']}"} <= set(logged)


def test_fashion_mnist_passes_and_fails_when_calibrated_on_pixels(site):
    if not FASHION.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")

    def idx(name, header):
        return np.frombuffer(gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes()), "u1", offset=header)

    train, test = (idx(f"{part}-images-idx3", 16).reshape(-1, 28, 28, 1).astype("f") for part in ("train", "t10k"))
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Conv2D(8, 3, 2, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(10, "softmax"),
    ]
    model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(train / 255, idx("train-labels-idx1", 8), batch_size=64, epochs=3, verbose=0)
    own = model.evaluate(test / 255, idx("t10k-labels-idx1", 8), verbose=0)[1]
    model.save(site.data / "fashion.keras")
    values = {"source": FASHION / "t10k-images-idx3-ubyte.gz", "divide_by": 255, "shape": "28,28,1"}
    site.quantgate.npz("data/fashion", **site.quantgate.arrays("dataset", **values))
    site.quantgate.npz("data/scaled", image=train[:2000] / 255), site.quantgate.npz("data/pixels", image=train[:2000])
    good, bad = (
        site.trigger(
            "nightly_tflite", model="fashion.keras", evaluation_data="fashion.npz", calibration_data=f"{name}.npz"
        )
        for name in ("scaled", "pixels")
    )
    assert good.succeeds()
    assert good.xcom("gate")["figures"]["reference_top1"] == pytest.approx(own, abs=1e-6)
    assert bad.wait() == "failed"
    assert bad.xcom("gate")["findings"][0]["code"] == "calibration_range"
    assert Path(bad.xcom("gate", "return_value"), "report.html").is_file()
    assert is_gone(bad.xcom("serving.start_server", "return_value"))


def test_the_other_example_dags_run_on_their_defaults_and_can_follow_an_asset(site):
    site.unpause("nightly_pytorch")
    asset = next(asset for asset in site.api("assets")["assets"] if asset["name"] == "quantgate.new_weights")
    site.api("assets/events", {"asset_id": asset["id"]})
    followed = wait_for(lambda: site.runs("nightly_pytorch", run_type="asset_triggered"), 60, 1)[0]
    assert followed.succeeds()
    assert followed.xcom("gate")["verdict"] == "pass"
    sweep = site.trigger("quantization_sweep", modes=["int8", "float16"])
    assert sweep.succeeds()
    assert len(sweep.xcom("compare")["models"]) == 3
    assert sweep.xcom("compare")["smallest_passing"].startswith("int8")
    benchmark = site.trigger("serving_benchmark", seconds=1, max_latency_ratio=100)
    assert benchmark.succeeds()
    assert len(benchmark.xcom("load_test")["sweep"]) == 4
    assert benchmark.xcom("load_test")["search"]["steps"]
