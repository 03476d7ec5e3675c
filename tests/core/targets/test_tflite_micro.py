import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf

from airflow_plugin.core.backends.tflite import micro_operators
from tests.support.faults import with_hard_keras_layer
from tests.support.running import bare_outputs, refused
from tests.support.zoo import spec, tflite_of

pytestmark = pytest.mark.slow
MICRO = "tflite-micro"


def on_bare_micro(model, rows):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter, outputs = Interpreter.from_file(str(model), arena_size=1 << 20), []
    for row in rows:
        interpreter.set_input(row[np.newaxis], 0)
        interpreter.invoke()
        outputs.append(interpreter.get_output(0)[0])
    return np.stack(outputs)


def loads_in(model, arena_bytes):
    code = "import sys, tflite_micro as m; m.runtime.Interpreter.from_file(sys.argv[1], arena_size=int(sys.argv[2]))"
    return subprocess.run([sys.executable, "-c", code, model, str(arena_bytes)], capture_output=True).returncode == 0


def test_a_recording_is_the_bare_interpreters_and_its_arena_the_smallest(quantgate, reference_data):
    model, before = reference_data / "mlperf-tiny/pretrainedResnet_quant.tflite", psutil.Process().children()
    x = np.random.default_rng(0).integers(-128, 128, (40, 32, 32, 3), "i1")
    values = {"model": model, "dataset": quantgate.npz(x=x), "target": MICRO}
    (actual,) = quantgate.arrays("record", workers=2, **values).values()
    np.testing.assert_array_equal(actual, on_bare_micro(model, x))
    assert psutil.Process().children() == before

    recording = quantgate.record(**values)
    target = recording.summary["target"]
    assert recording.reused
    assert target["operators"] == ["ADD", "AVERAGE_POOL_2D", "CONV_2D", "FULLY_CONNECTED", "RESHAPE", "SOFTMAX"]
    assert target["flash_bytes"] == model.stat().st_size
    assert [loads_in(model, target["arena_bytes"] - less) for less in (0, 16)] == [True, False]

    in_float = quantgate.record(
        model=model.with_name("pretrainedResnet.tflite"), dataset=quantgate.npz("f", x=x + 128.0)
    )
    on_host = quantgate.evaluate(reference=in_float, candidate=recording).summary["on_host"]
    steps = np.abs(actual.astype(int) - bare_outputs(model, x))
    assert on_host["different_samples"] == steps.any(axis=1).sum() > 0
    assert on_host["largest_steps"] == pytest.approx(steps.max())


def test_every_input_and_output_keeps_its_name_and_no_sample_sees_anothers_state(quantgate, zoo):
    module = tf.Module()
    module.total = tf.Variable([[0.0, 0.0]])

    def function(b, a):
        module.total.assign(module.total + a)
        return {"z": module.total + 1, "y": a - 2 * b}

    model = zoo.tflite("micro_state", function, spec("b", 1, 2), spec("a", 1, 2), module=module)
    a, b = np.random.default_rng(0).normal(size=(2, 5, 2)).astype("f")
    outputs = quantgate.arrays("record", model=model, dataset=quantgate.npz(a=a, b=b), target=MICRO, workers=1)
    np.testing.assert_allclose([outputs["y"], outputs["z"]], [a - 2 * b, a + 1], rtol=1e-6)


def test_what_it_cannot_run_is_named_before_anything_is_quantised(quantgate, zoo, digits):
    model = zoo.tflite("not_micro", lambda x: {"y": tf.tile(tf.nn.gelu(x), [1, 2])}, spec("x", 1, 4))
    data = quantgate.npz(x=np.random.default_rng(0).normal(size=(40, 4)).astype("f"))
    status, printed = quantgate.main("check", "--model", model, "--dataset", data, "--target", MICRO)
    assert status == 2
    assert '"GELU", "TILE", which TFLite Micro lacks' in printed
    assert "quantize" not in {
        json.loads((path / "manifest.json").read_text())["command"] for path in quantgate.artifacts()
    }
    with refused("no kernels for mode dynamic"):
        quantgate.record(
            model=quantgate.quantize(model=digits.saved, mode="dynamic"), dataset=digits.data, target=MICRO
        )
    with refused("on TFLite Micro, it cannot run the model", "INT64"):
        wide = zoo.tflite("with_int64", lambda x: {"y": tf.cast(x, tf.int64) * 3}, spec("x", 1, 4))
        quantgate.record(model=wide, dataset=data, target=MICRO)
    assert (
        "kernels only for int8"
        in quantgate.main("check", "--model", model, "--dataset", data, "--target", MICRO, "--mode", "weights")[1]
    )
    with refused("leave kernels out"):
        quantgate.record(model=model, dataset=data, target=MICRO, kernels="builtin")


def test_the_list_of_operators_is_the_interpreters_own():
    """Its library holds the name of the function that makes each kernel."""
    from ai_edge_litert.schema_py_generated import BuiltinOperator
    from tflite_micro.python.tflite_micro import _runtime

    registered = set(re.findall(rb"Register_([A-Z][A-Z_\d]*?)Ev", Path(_runtime.__file__).read_bytes()))
    names = {name for name in vars(BuiltinOperator) if name.isupper()}
    listed = {name for name in names if name.replace("_", "") in micro_operators._METHODS}
    assert listed == names & {name.decode() for name in registered} | {"REDUCE_ALL"}


def test_a_check_gates_the_arena_and_writes_the_model_as_cpp(quantgate, digits):
    source, page = quantgate.folder / "1 small.cc", quantgate.folder / "report.html"
    check = ["check", "--model", digits.float, "--candidate", digits.int8, "--dataset", digits.data, "--target", MICRO]
    status, printed = quantgate.main(
        *check[:-2], "--batch-size", 4, "--pipeline", "p", "--json", "--output", source, page
    )
    result = json.loads(printed[printed.index("{") :])
    summary, arena = result["summary"], result["summary"]["target"]["arena_bytes"]
    data = np.load(digits.data)
    right = on_bare_micro(tflite_of(digits.int8), data["image"]).argmax(axis=1) == data["label"]
    assert (status, summary["metrics"]["top1"]["candidate"]) == (0, pytest.approx(right.mean()))
    assert summary["speed"] is None
    assert "from the host to the target" in page.read_text()
    assert quantgate.promote(model=result["model"], verdict=result["uri"]).summary["target"] == MICRO

    text, header = source.read_text(), source.with_suffix(".h")
    assert bytes.fromhex("".join(re.findall(r"0x(\w\w),", text))) == tflite_of(digits.int8).read_bytes()
    assert f"kArenaBytes = {arena};" in header.read_text()
    assert {"AddConv2D", "AddFullyConnected", "AddQuantize"} <= set(re.findall(r"resolver\.(\w+)", text))
    assert f"<{text.count('resolver.Add')}>" in header.read_text()

    assert [quantgate.main(*check, "--max-arena-bytes", arena - less)[0] for less in (0, 1)] == [0, 1]
    assert "--max-p99-ms needs a device" in quantgate.main(*check, "--max-p99-ms", 5, "--requests", 100)[1]
    assert "needs the target tflite-micro" in quantgate.main(*check[:-2], "--max-arena-bytes", arena)[1]
    header.write_text("// Mine")
    with refused("would replace"):
        quantgate.quantize(model=digits.int8, output=source)
    assert (header.read_text(), source.read_text()) == ("// Mine", text)


def test_a_repair_tries_only_what_runs_there_and_fits(quantgate, digits):
    model = quantgate.export(model=with_hard_keras_layer(digits, quantgate.folder / "hard.keras"), format="saved_model")
    values = {"model": model, "calibration": digits.calibration, "dataset": digits.data, "target": MICRO}
    plain = quantgate.quantize(model=model, calibration=digits.calibration)
    arena = quantgate.record(model=plain, dataset=digits.pool, target=MICRO).summary["target"]["arena_bytes"]
    repaired = quantgate.repair(**values, max_arena_bytes=arena + 500, min_sqnr_db=90, max_seconds=600)
    assert {trial["recipe"]["mode"] for trial in repaired.summary["tried"]} == {"int8"}
    assert any("needs an arena of" in note for note in repaired.summary["notes"])
    assert (
        quantgate.record(model=repaired, dataset=digits.pool, target=MICRO).summary["target"]["arena_bytes"]
        <= arena + 500
    )
