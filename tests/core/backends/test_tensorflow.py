import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from tests.support.running import bare_outputs, refused
from tests.support.zoo import compare, spec, tflite_of

pytestmark = pytest.mark.slow


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("mode", "interface", "floats", "sqnr"),
    [
        ("int8", "int8", 0, 30),
        ("int8", "uint8", 0, 30),
        ("int16", "int16", 0, 38),
        ("int16", "float32", 0, 38),
        ("dynamic", "float32", 5, 35),
        ("float16", "float32", 5, 60),
    ],
)
def test_each_mode_and_interface_gives_a_small_and_accurate_model(quantgate, digits, mode, interface, floats, sqnr):
    model = quantgate.quantize(model=digits.saved, calibration=digits.calibration, mode=mode, interface=interface)
    assert Interpreter(str(tflite_of(model))).get_input_details()[0]["dtype"] == np.dtype(interface)
    assert len(model.summary["float_operators"]) == floats
    summary = digits.evaluate(quantgate, model).summary
    assert summary["outputs"]["output_0"]["sqnr_db"] > sqnr
    assert summary["size"]["ratio"] < 0.6
    assert not summary["findings"]


def test_our_int8_file_is_the_converters_own(digits):
    converter = tf.lite.TFLiteConverter.from_saved_model(f"{digits.saved.uri}/1")
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    samples = digits.quantgate.arrays("sample", dataset=digits.pool, count=200)["image"]
    converter.representative_dataset = lambda: ([sample[None]] for sample in samples)
    assert converter.convert() == tflite_of(digits.int8).read_bytes()


def test_a_float_tflite_is_quantised_and_a_quantised_one_is_taken_as_it_is(quantgate, digits):
    model = quantgate.quantize(model=tflite_of(digits.float), calibration=digits.calibration, keep_float="logits")
    assert model.summary["float_operators"] == ["FULLY_CONNECTED (logits)"]
    assert digits.evaluate(quantgate, model).summary["agreement"] > 0.99
    assert quantgate.quantize(model=tflite_of(digits.int8)).summary["digest"] == digits.int8.summary["digest"]
    with refused('"logit"', '"logits"'):
        quantgate.quantize(model=digits.saved, calibration=digits.calibration, keep_float="logit")


def test_inputs_are_calibrated_by_name(quantgate, zoo):
    model = zoo.saved(
        "two_ranges", lambda b, a: {"small": b * 2, "large": a * 2}, spec("b", None, 4), spec("a", None, 4)
    )
    data = quantgate.npz(b=RANDOM.random((50, 4), "f"), a=1000 * RANDOM.random((50, 4), "f"))
    for source in (model, quantgate.export(model=model, format="tflite")):
        assert all(errors["sqnr_db"] > 40 for errors in compare(quantgate, source, data).summary["outputs"].values())


def test_images_of_the_models_own_size_are_not_resized(quantgate, zoo):
    from PIL import Image

    (quantgate.folder / "images").mkdir()
    Image.fromarray(pixels := RANDOM.integers(0, 256, (32, 32, 3), "u1")).save(quantgate.folder / "images" / "a.png")
    assert (
        "set resize to 32" in quantgate.dataset(source=quantgate.folder / "images", image_size=32).summary["notes"][0]
    )
    model = zoo.tflite("picture", lambda x: {"y": x + 1}, spec("x", None, 32, 32, 3))
    np.testing.assert_array_equal(
        quantgate.arrays("record", model=model, dataset=quantgate.folder / "images")["y"][0] - 1, pixels
    )


@pytest.mark.parametrize("form", ["saved_model", "tflite"])
@pytest.mark.parametrize("batch", [None, 4])
def test_export_writes_the_serving_layout_with_a_warm_up_request(quantgate, digits, form, batch):
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    result = quantgate.export(model=digits.keras, format=form, batch_size=batch)
    assert result.summary["inputs"]["image"]["shape"] == [batch or -1, 8, 8, 1]
    (record,) = tf.data.TFRecordDataset(f"{result.uri}/1/assets.extra/tf_serving_warmup_requests")
    inputs = PredictionLog.FromString(record.numpy()).predict_log.request.inputs
    assert list(inputs) == ["image" if form == "saved_model" else "serving_default_image"]
    assert tf.make_ndarray(next(iter(inputs.values()))).shape == (batch or 1, 8, 8, 1)
    assert digits.evaluate(quantgate, result).summary["outputs"]["output_0"]["sqnr_db"] > 100


def test_a_keras_3_model_saved_by_tensorflow_is_refused(quantgate, digits):
    tf.saved_model.save(keras.saving.load_model(digits.keras), str(quantgate.folder / "wrong"))
    with refused("model.export()"):
        quantgate.export(model=quantgate.folder / "wrong", format="saved_model")
    assert not quantgate.artifacts()


def test_an_export_command_runs_without_a_shell(quantgate, digits):
    (source := quantgate.folder / "a b; $(touch x).bin").write_bytes(tflite_of(digits.int8).read_bytes())
    command = [sys.executable, "-c", "import shutil, sys; shutil.copy(*sys.argv[1:])", "{model}", "{output}"]
    assert (
        quantgate.export(model=source, format="tflite", command=command).summary["digest"]
        == digits.int8.summary["digest"]
    )
    assert not quantgate.export(model=source, format="tflite", command=command).reused
    with refused("status 1", "no licence"):
        quantgate.export(model=source, format="tflite", command=[sys.executable, "-c", "exit('no licence')"])


def test_padding_with_minus_infinity_is_quantised_and_any_other_infinity_is_named(quantgate, zoo):
    """A PyTorch ResNet's max pooling is converted to such padding. Left alone, it makes every output 0."""

    def pooled(x):
        padded = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=-np.inf)
        return {"y": tf.nn.max_pool2d(padded, 3, 2, "VALID")}

    x = np.random.default_rng(0).normal(-2, size=(20, 8, 8, 2)).astype("f")
    model, data = zoo.tflite("pooled", pooled, spec("x", 1, 8, 8, 2)), quantgate.npz(x=x)
    quantized = tflite_of(quantgate.quantize(model=model, calibration=data))
    np.testing.assert_allclose(bare_outputs(quantized, x), bare_outputs(model, x), atol=0.03)
    unbounded = zoo.tflite("unbounded", lambda x: {"y": tf.math.log(tf.nn.relu(x))}, spec("x", 1, 8, 8, 2))
    with refused("infinite values", "large finite number"):
        quantgate.quantize(model=unbounded, calibration=data)
