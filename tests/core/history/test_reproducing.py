import json
import shutil

import numpy as np
import pytest

from tests.support.running import Quantgate
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


def test_reproduce_says_identical_or_what_differs(quantgate, digits):
    pool = shutil.copy(digits.pool, quantgate.folder)
    model = quantgate.quantize(model=tflite_of(digits.float), calibration=quantgate.sample(dataset=pool, count=50))
    verdict = quantgate.gate(evaluation=digits.evaluate(quantgate, model))
    assert quantgate.main("reproduce", model)[0] == 0
    quantgate.npz("pool", image=np.load(pool)["image"] * 2)
    status, printed = quantgate.main("reproduce", model)
    assert status == 1
    assert "1/model.tflite" in printed
    assert f"sample: dataset from {pool}" in printed
    assert quantgate.main("reproduce", verdict)[0] == 1


def test_two_empty_stores_get_the_same_bytes(digits, tmp_path_factory):
    actual = []
    for _ in range(2):
        quantgate = Quantgate(tmp_path_factory.mktemp("empty"))
        files = ["--model", digits.keras, "--calibration", digits.pool, "--dataset", digits.data]
        result = json.loads(quantgate.command("check", *files, "--json").stdout)
        derived = [
            path for kind in ("dataset", "model", "recording", "evaluation") for path in quantgate.artifacts(kind)
        ]
        # TensorFlow writes other bytes each time that it saves a model.
        derived = [path for path in derived if not (path / "1/saved_model.pb").exists()]
        actual.append(
            (sorted(quantgate.store.open(str(path)).manifest.digest for path in derived), result["summary"]["checks"])
        )
    assert len(actual[0][0]) == 7
    assert actual[0] == actual[1]
