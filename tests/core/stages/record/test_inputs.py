import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from tests.support.running import bare_outputs, refused
from tests.support.zoo import spec

pytestmark = pytest.mark.slow


X = np.random.default_rng(0).normal(size=(16, 4)).astype("f")


@pytest.mark.parametrize("form", ["tflite", "saved"])
def test_inputs_and_outputs_go_by_signature_key(quantgate, zoo, form):
    model = getattr(zoo, form)(
        "keys", lambda b, a: {"z": a - b, "a": a * 2, "m": b * 3}, spec("b", None, 4), spec("a", None, 4)
    )
    actual = quantgate.arrays("record", model=model, dataset=quantgate.npz(b=X, a=X + 5))
    for name, expected in {"z": X + 5 - X, "a": (X + 5) * 2, "m": X * 3}.items():
        np.testing.assert_array_equal(actual[name], expected)
    unnamed = quantgate.npz("unnamed", first=X, second=X + 5)
    with refused("input_map"):
        quantgate.record(model=model, dataset=unnamed)
    np.testing.assert_array_equal(
        quantgate.arrays("record", model=model, dataset=unnamed, input_map="b=first")["m"], X * 3
    )


def test_each_signature_of_a_model_can_be_recorded(quantgate, zoo):
    module = tf.Module()
    signatures = {
        name: tf.function(lambda x, k=k: {"y": x * k}).get_concrete_function(spec("x", None, 4))
        for name, k in (("twice", 2), ("thrice", 3))
    }
    tf.saved_model.save(module, str(quantgate.folder / "two"), signatures)
    (quantgate.folder / "two.tflite").write_bytes(
        tf.lite.TFLiteConverter.from_saved_model(str(quantgate.folder / "two")).convert()
    )
    for model in (quantgate.folder / "two", quantgate.folder / "two.tflite"):
        with refused("set signature"):
            quantgate.record(model=model, dataset=quantgate.npz(x=X))
        for name, factor in (("twice", 2), ("thrice", 3)):
            np.testing.assert_array_equal(
                quantgate.arrays("record", model=model, dataset=quantgate.npz(x=X), signature=name)["y"], X * factor
            )


def test_floats_are_rounded_and_clipped_and_the_clipping_is_reported(quantgate, zoo):
    model = zoo.quantized("tenths", lambda x: {"y": tf.reverse(x, [1])}, [3], -12.8, 12.7)
    assert Interpreter(str(model)).get_input_details()[0]["quantization"] == (pytest.approx(0.1), 0)
    values = {"model": model, "dataset": quantgate.npz(x=np.array([[0.26, -0.26, 20.0]], "f"))}
    assert quantgate.arrays("record", **values)["y"].tolist() == [[127, -3, 3]]
    np.testing.assert_allclose(
        quantgate.arrays("record", **values, dequantize=True)["y"], [[12.7, -0.3, 0.3]], rtol=1e-6
    )
    assert quantgate.record(**values).summary["clipped_inputs"] == {"x": pytest.approx(1 / 3)}


@pytest.mark.parametrize("interface", ["int8", "uint8", "int16"])
def test_integer_interfaces_match_the_bare_interpreter(quantgate, zoo, interface):
    model = zoo.quantized("sum", lambda x: {"y": x @ tf.ones([4, 3])}, [4], -2, 3, interface)
    scale, zero_point = Interpreter(str(model)).get_input_details()[0]["quantization"]
    raw = np.clip(np.round(X / scale) + zero_point, np.iinfo(interface).min, np.iinfo(interface).max).astype(interface)
    for x in (X, X.astype("f8"), raw):
        actual = quantgate.arrays("record", model=model, dataset=quantgate.npz(x=x), batch_size=5)["y"]
        assert actual.dtype == interface
        assert np.array_equal(actual, bare_outputs(model, raw))


def test_nothing_is_cast_or_transposed_silently(quantgate, zoo):
    with refused("uint8", "int8", "give float32"):
        quantgate.record(
            model=zoo.quantized("sum", lambda x: {"y": x @ tf.ones([4, 3])}, [4], -2, 3),
            dataset=quantgate.npz(x=X.astype("u1")),
        )
    model = zoo.tflite("planar", lambda x: {"y": x + 1}, spec("x", None, 3, 8, 8))
    with refused("[8, 8, 3]", "[3, 8, 8]", "NCHW"):
        quantgate.record(model=model, dataset=quantgate.npz(x=np.zeros((2, 8, 8, 3), "f")))


def test_a_table_that_does_not_fit_the_model_gets_a_remedy_that_a_table_can_follow(quantgate, zoo):
    (table := quantgate.folder / "rows.csv").write_text("a,b,c,d,shop\n1,2,3,4,5\n")
    with refused("--features", "--columns"):
        quantgate.record(model=zoo.dense(), dataset=table)
    two_inputs = zoo.tflite("difference", lambda a, b: {"y": a - b}, spec("a", None, 4), spec("b", None, 4))
    with refused("an array for each input", "--preprocess"):
        quantgate.record(model=two_inputs, dataset=table)
