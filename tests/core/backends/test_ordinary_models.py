"""Models as teams really build them, which must be exported as they predict, or be refused with a way out."""

import zipfile

import flatbuffers
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert import schema_py_generated as schema

from airflow_plugin.core.backends.tensorflow import converter as converters
from tests.support.running import bare_outputs, refused
from tests.support.zoo import spec, tflite_of

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
SEQUENCES = RANDOM.normal(size=(40, 6, 3)).astype("f")
ROWS = RANDOM.normal(size=(40, 4)).astype("f")
WEIGHTS = RANDOM.normal(size=(4, 300)).astype("f")


def saved(quantgate, model, name="model.keras"):
    model.save(quantgate.folder / name)
    return quantgate.folder / name


def notes(result):
    return " ".join(result.summary["notes"])


def test_random_augmentation_is_off_in_the_export(quantgate):
    layers = [keras.layers.RandomFlip(), keras.layers.RandomRotation(0.2), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers, keras.layers.Dense(4)])
    images = RANDOM.random((20, 8, 8, 1), "f")
    exported = quantgate.export(model=saved(quantgate, model), format="saved_model")
    in_float = quantgate.export(model=exported, format="tflite")
    np.testing.assert_allclose(bare_outputs(tflite_of(in_float), images), model.predict(images, verbose=0), atol=1e-5)
    quantized = quantgate.quantize(model=exported, calibration=quantgate.npz(x=images))
    assert (quantized.summary["float_operators"], notes(exported), notes(in_float)) == ([], "", "")


def test_an_export_that_answers_otherwise_than_its_source_is_refused(quantgate, zoo, monkeypatch):
    source = zoo.saved("doubles", lambda x: {"y": 2 * x}, spec("x", None, 4))
    wrong = zoo.tflite("nearly_doubles", lambda x: {"y": 2.1 * x}, spec("x", None, 4))
    monkeypatch.setattr(converters, "saved_model_to_tflite", lambda *_: wrong.read_bytes())
    with refused('does not answer as its source does: its output "y" is off by 5%', "--ignore different_answers"):
        quantgate.export(model=source, format="tflite")
    assert not quantgate.artifacts("model")
    assert quantgate.export(model=source, format="tflite", ignore="different_answers").uri
    by_command = quantgate.export(model=source, format="tflite", command=["cp", str(wrong), "{output}"])
    assert "is off by 5%" in notes(by_command)


def test_a_source_that_answers_at_random_is_exported_with_a_note(quantgate, zoo):
    source = zoo.saved("noisy", lambda x: {"y": x + tf.random.uniform(tf.shape(x))}, spec("x", None, 4))
    assert "differently each time" in notes(quantgate.export(model=source, format="saved_model", batch_size=2))


@pytest.mark.parametrize(
    ("library", "name", "layer"),
    [
        (keras, "model.keras", lambda layers: layers.LSTM(8)),
        (keras, "model.keras", lambda layers: layers.Bidirectional(layers.GRU(8))),
        (tf_keras, "model.h5", lambda layers: layers.GRU(8)),
    ],
    ids=["LSTM", "bidirectional GRU", "GRU of Keras 2"],
)
def test_a_recurrent_model_is_unrolled_and_quantised(quantgate, library, name, layer):
    model = library.Sequential([library.Input((6, 3)), layer(library.layers), library.layers.Dense(4)])
    expected = model(SEQUENCES).numpy()
    exported = quantgate.export(model=saved(quantgate, model, name), format="saved_model")
    assert "is unrolled over its 6 steps" in notes(exported)
    in_float = quantgate.export(model=exported, format="tflite", batch_size=1)
    np.testing.assert_allclose(bare_outputs(tflite_of(in_float), SEQUENCES), expected, atol=1e-5)
    quantized = quantgate.quantize(model=exported, calibration=quantgate.npz(x=SEQUENCES))
    assert quantized.summary["float_operators"] == []
    np.testing.assert_allclose(bare_outputs(tflite_of(quantized), SEQUENCES), expected, atol=0.1)


def test_a_recurrent_model_of_open_length_keeps_its_loop_and_says_what_cannot_be_done(quantgate):
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(32), keras.layers.Dense(4)])
    path, data = saved(quantgate, model), quantgate.npz(x=SEQUENCES)
    in_float = quantgate.export(model=path, format="tflite")
    assert "stays a loop, which needs a fixed batch size: 1" in notes(in_float)
    answers = quantgate.arrays("record", model=in_float, dataset=data)["output_0"]
    np.testing.assert_allclose(answers, model(SEQUENCES).numpy(), atol=1e-5)
    for source in (path, in_float):
        with refused("TensorFlow cannot calibrate one", "--mode dynamic"):
            quantgate.quantize(model=source, calibration=data)
    dynamic = quantgate.quantize(model=path, mode="dynamic").summary
    assert any("while" in name for name in dynamic["float_operators"])
    with refused("it has a loop", "Give the .keras or .h5 file"):
        quantgate.export(model=quantgate.export(model=path, format="saved_model"), format="tflite")


class Doubling(keras.layers.Layer):
    def call(self, inputs):
        return 2 * inputs


def swish_twice(values):
    return 2 * keras.activations.swish(values)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
@pytest.mark.parametrize(
    ("layer", "code"),
    [
        (lambda: Doubling(name="mine"), "Doubling"),
        (lambda: keras.layers.Lambda(lambda values: 2 * values, name="mine"), "Lambda"),
        (lambda: keras.layers.Dense(2, swish_twice, name="mine"), "swish_twice"),
    ],
)
def test_a_layer_of_the_users_own_is_named_with_the_way_out(quantgate, layer, code, name):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), layer()])
    with refused(f'its layer "mine" needs your own Python code ({code})', 'model.export("folder")'):
        quantgate.export(model=saved(quantgate, model, name), format="tflite")


@pytest.mark.parametrize("mode", ["float16", "dynamic"])
def test_a_quantised_model_is_held_to_the_mode_and_interface_that_were_asked_for(quantgate, zoo, mode):
    path, output = quantgate.folder / "given.tflite", quantgate.folder / "result.tflite"
    quantgate.quantize(
        model=zoo.saved("wide", lambda x: {"y": x @ WEIGHTS}, spec("x", None, 4)), mode=mode, output=path
    )
    assert quantgate.quantize(model=path).summary["found_mode"] == mode
    assert quantgate.quantize(model=path, mode=mode, interface="float32").uri
    status, text = quantgate.main("quantize", "--model", path, "--mode", "int8", "--output", output)
    assert (status, output.exists()) == (2, False)
    assert f"mode is int8, but the model is quantised already, as {mode}" in text
    with refused("interface is int8", "takes and gives float32"):
        quantgate.quantize(model=path, interface="int8")


def test_a_mode_that_quantises_nothing_is_refused(quantgate, zoo):
    with refused("nothing was quantised", "none that are large enough"):
        quantgate.quantize(
            model=zoo.saved("narrow", lambda x: {"y": x @ WEIGHTS[:, :3]}, spec("x", None, 4)), mode="dynamic"
        )


def test_a_quantisation_aware_model_needs_no_calibration(quantgate, zoo):
    def trained(x):
        rounded = tf.quantization.fake_quant_with_min_max_vars
        return {"y": rounded(rounded(x, -4.0, 4.0) @ rounded(WEIGHTS, -4.0, 4.0, narrow_range=True), -16.0, 16.0)}

    result = quantgate.quantize(model=zoo.saved("aware", trained, spec("x", None, 4)))
    assert "quantisation-aware" in notes(result)
    assert (result.summary["float_operators"], result.summary["calibration_samples"]) == ([], None)
    one_step = 32 / 255
    np.testing.assert_allclose(bare_outputs(tflite_of(result), ROWS), trained(ROWS)["y"], atol=1.01 * one_step)


def test_labels_and_metadata_survive_quantisation(quantgate, zoo):
    model = schema.ModelT.InitFromPackedBuf(zoo.dense().read_bytes())
    model.buffers.append(schema.BufferT(data=np.frombuffer(b"what the model is for", np.uint8)))
    model.metadata.append(schema.MetadataT(name="TFLITE_METADATA", buffer=len(model.buffers) - 1))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path = quantgate.folder / "labelled.tflite"
    path.write_bytes(builder.Output())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\nfox\n")
    result = quantgate.quantize(model=path, calibration=quantgate.npz(x=ROWS))
    assert zipfile.ZipFile(tflite_of(result)).read("labels.txt") == b"cat\ndog\nfox\n"
    assert b"what the model is for" in tflite_of(result).read_bytes()
    assert bare_outputs(tflite_of(result), ROWS).shape == (40, 3)


def test_string_inputs_are_refused_as_unsupported(quantgate, zoo):
    model = zoo.saved("text", lambda text: {"y": tf.strings.to_number(text)}, spec("text", None, dtype="string"))
    texts = quantgate.npz(text=np.array(["1", "2"]))
    for command, arguments in [
        (quantgate.record, {"dataset": texts}),
        (quantgate.quantize, {"calibration": texts}),
        (quantgate.dataset, {"synthetic": "uniform", "count": 2}),
    ]:
        with refused('takes strings in "text", and string inputs are unsupported'):
            command(model=model, **arguments)


@pytest.mark.parametrize("form", ["tflite", "saved_model"])
def test_one_of_several_signatures_can_be_served_and_loaded(quantgate, form):
    module = tf.Module()
    module.double = tf.function(lambda x: {"y": 2 * x}, input_signature=[spec("x", None, 4)], autograph=False)
    module.total = tf.function(
        lambda x: {"y": tf.reduce_sum(x, 1, keepdims=True)}, input_signature=[spec("x", None, 4)], autograph=False
    )
    model = quantgate.folder / "two"
    tf.saved_model.save(module, str(model), signatures={"double": module.double, "total": module.total})
    if form == "tflite":
        content = tf.lite.TFLiteConverter.from_saved_model(str(model)).convert()
        (model := quantgate.folder / "two.tflite").write_bytes(content)
    data = quantgate.npz(x=ROWS)
    with refused("set signature"):
        quantgate.load_test(model=model, requests=100)
    recording = quantgate.record(model=model, dataset=data, signature="total", output=quantgate.folder / "total.npz")
    np.testing.assert_allclose(np.load(quantgate.folder / "total.npz")["y"][:, 0], ROWS.sum(axis=1), atol=1e-5)
    test = quantgate.load_test(model=model, signature="total", dataset=data, recording=recording, requests=100).summary
    assert (test["valid"], test["answers_checked"]) == (True, 100)
