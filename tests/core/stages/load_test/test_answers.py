import numpy as np
import pytest

from tests.support.running import refused
from tests.support.servers import serving
from tests.support.zoo import spec, tflite_of

pytestmark = pytest.mark.slow


def test_a_server_that_runs_the_float_model_is_caught(quantgate, digits):
    values = {"dataset": digits.data, "recording": digits.candidate, "requests": 100}
    assert quantgate.load_test(model=digits.int8, **values).summary["valid"]
    with serving(quantgate, "--model", digits.saved) as endpoint:
        summary = quantgate.load_test(target=endpoint["target"], name="model", **values).summary
        served = quantgate.record(endpoint=endpoint, dataset=digits.data)
    assert not summary["valid"]
    assert summary["wrong_answers"] == 100
    assert "another model" in summary["invalid_reasons"][0]
    assert (
        quantgate.evaluate(reference=digits.reference, candidate=served).summary["outputs"]["output_0"]["sqnr_db"] > 100
    )
    other = quantgate.load_test(model=digits.float, requests=100)
    from_it = quantgate.quantize(model=tflite_of(digits.float), calibration=digits.calibration)
    assert (
        "another model"
        in quantgate.gate(evaluation=digits.evaluate(quantgate, from_it), load_test=other).summary["reason"]
    )


@pytest.mark.parametrize("interface", ["int8", "uint8"])
def test_float_data_is_quantised_for_a_served_integer_model(quantgate, digits, interface):
    model = quantgate.quantize(model=digits.saved, calibration=digits.calibration, interface=interface)
    values = {"dataset": digits.data, "recording": quantgate.record(model=model, dataset=digits.data), "requests": 100}
    with serving(quantgate, "--model", model, "--max-batch-size", 8) as endpoint:
        assert quantgate.load_test(target=endpoint["target"], name="model", concurrency=4, **values).summary["valid"]
        served = quantgate.record(endpoint=endpoint, dataset=digits.data)
    assert (
        quantgate.evaluate(reference=values["recording"], candidate=served).summary["outputs"]["output_0"]["rmse"] == 0
    )


def test_pixels_can_travel_as_uint8(quantgate, zoo):
    import tensorflow as tf

    model = zoo.tflite("pixels", lambda x: {"y": tf.cast(x, "float32") / 255}, spec("x", None, 1000, dtype="uint8"))
    values = {"dataset": quantgate.npz(x=np.full((2, 1000), 200, "f")), "transfer_uint8": True, "requests": 100}
    assert quantgate.load_test(model=model, **values).summary["request_bytes"] < 1200
    with refused("takes", "float32"):
        quantgate.load_test(model=zoo.dense(), **values)
