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

        def run(*words, quantgate=quantgate):
            return json.loads(quantgate.command(*words, "--json").stdout)["uri"]

        calibration = run("sample", "--dataset", digits.pool, "--count", 100)
        model = run("quantize", "--model", digits.keras, "--calibration", calibration)
        recording = run("record", "--model", model, "--dataset", digits.data)
        evaluation = run("evaluate", "--reference", digits.reference, "--candidate", recording)
        actual.append(
            [quantgate.store.open(uri).manifest.digest for uri in (calibration, model, recording, evaluation)]
            + [quantgate.gate(evaluation=evaluation).summary["checks"]]
        )
    assert actual[0] == actual[1]
