import itertools
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.support.devices import stand_in_delegate
from tests.support.running import bare_outputs, refused
from tests.support.zoo import spec

pytestmark = pytest.mark.slow


X = np.random.default_rng(0).normal(size=(16, 4)).astype("f")


def test_operators_that_cannot_run_are_named(quantgate, zoo):
    function, sets = lambda x: {"y": tf.math.erf(x)}, [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    with refused("Flex", "Erf"):
        quantgate.record(
            model=zoo.tflite("flex", function, spec("x", 1, 4), supported_ops=sets), dataset=quantgate.npz(x=X)
        )
    with refused("custom operators", "Erf"):
        quantgate.record(
            model=zoo.tflite("custom", function, spec("x", 1, 4), allow_custom_ops=True), dataset=quantgate.npz(x=X)
        )
    with refused("no built-in operator", "Erf"):
        quantgate.export(model=zoo.saved("flex", function), format="tflite")
    with refused("cannot load the delegate", "absent.so"):
        quantgate.record(model=zoo.dense(), dataset=quantgate.npz(x=X), delegate=quantgate.folder / "absent.so")
    assert not quantgate.artifacts()


def test_a_delegate_is_loaded_with_its_options_by_every_worker(quantgate, zoo):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    library, log = stand_in_delegate(quantgate.folder), quantgate.folder / "delegate.log"
    values = {"model": zoo.dense(), "dataset": quantgate.npz(x=X), "delegate": library, "workers": 3, "batch_size": 1}
    actual = quantgate.arrays("record", **values, delegate_options=f"log={log},takes=1")
    np.testing.assert_array_equal(actual["y"], np.zeros((16, 3)))
    assert log.read_text().count("prepared") == 3
    # The library's bytes are not in the key.
    assert not quantgate.record(**values, delegate_options=f"log={log},takes=1").reused
    with refused("takes none of the model's operators"):
        quantgate.record(**values, delegate_options=f"log={log},takes=0")
    with refused("cannot load the delegate", "the option log is required"):
        quantgate.record(**values)
    with refused("cannot load the delegate", "the option log is required"):  # A search runs as its gate will.
        quantgate.repair(model=zoo.dense(), calibration=values["dataset"], dataset=values["dataset"], delegate=library)


def test_a_model_that_the_default_delegate_refuses_gets_the_kernel_option(quantgate, zoo):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    source = zoo.quantized("narrow", lambda x: {"y": x @ tf.ones([4, 3])}, [4], -1, 1)
    model = schema.ModelT.InitFromPackedBuf(source.read_bytes())
    graph = model.subgraphs[0]
    graph.tensors[graph.outputs[0]].quantization.scale = np.array([1e-8], "f")  # Beyond XNNPACK's rescaling.
    (builder := flatbuffers.Builder()).Finish(model.Pack(builder), b"TFL3")
    (path := quantgate.folder / "refused.tflite").write_bytes(builder.Output())
    with refused('kernels="builtin"'):
        quantgate.record(model=path, dataset=quantgate.npz(x=X))
    assert quantgate.record(model=path, dataset=quantgate.npz(x=X), kernels="builtin").summary["count"] == 16


def test_recording_imports_no_tensorflow(quantgate, zoo):
    (quantgate.folder / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    done = quantgate.command(
        "record",
        "--model",
        zoo.dense(),
        "--dataset",
        quantgate.npz(x=X),
        "--output",
        quantgate.folder / "y.tfrec",
        env=os.environ | {"PYTHONPATH": str(quantgate.folder)},
    )
    assert done.returncode == 0, done.stderr
    assert "one worker for each" in done.stdout


def test_every_mlperf_tiny_model_matches_the_bare_interpreter(quantgate, reference_data):
    models = sorted((reference_data / "mlperf-tiny").glob("*.tflite"))
    assert len(models) == 7
    for model in models:
        detail = Interpreter(str(model)).get_input_details()[0]
        x = np.random.default_rng(0).uniform(-128, 127, (21, *detail["shape"][1:])).astype(detail["dtype"])
        expected, dataset = bare_outputs(model, x), quantgate.npz(x=x)
        for batch, (workers, threads) in itertools.product([None, 1, 4, 32], [(1, 1), (2, 1), (3, 2)]):
            values = {"batch_size": batch, "workers": workers, "threads": threads, "layer_samples": 0}
            (actual,) = quantgate.arrays("record", model=model, dataset=dataset, reuse=False, **values).values()
            np.testing.assert_allclose(
                actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max() * (x.dtype.kind == "f")
            )


def test_the_kernel_set_is_part_of_the_key(quantgate, reference_data):
    model = reference_data / "mlperf-tiny" / "pretrainedResnet_quant.tflite"
    x = np.random.default_rng(0).integers(-128, 128, (20, 32, 32, 3), "i1")
    kinds = {
        "xnnpack": None,
        "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        "reference": OpResolverType.BUILTIN_REF,
    }
    for name, kind in kinds.items():
        (actual,) = quantgate.arrays("record", model=model, dataset=quantgate.npz(x=x), kernels=name).values()
        np.testing.assert_array_equal(actual, bare_outputs(model, x, kind))
    assert len(quantgate.artifacts()) == 3
    assert quantgate.record(model=model, dataset=quantgate.npz(x=x), workers=5).reused


def test_we_record_what_mlia_records(quantgate, reference_data):
    folder, output = reference_data / "mlia-records", quantgate.folder / "recorded.tfrec"
    quantgate.record(
        model=reference_data / "mlperf-tiny" / "ad01_int8.tflite", dataset=folder / "ad01_input.tfrec", output=output
    )
    assert output.read_bytes() == (folder / "ad01_output.tfrec").read_bytes()
    assert (quantgate.folder / "recorded.tfrec.meta").read_text() == (folder / "ad01_output.tfrec.meta").read_text()
