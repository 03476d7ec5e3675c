import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from hypothesis import given
from hypothesis import strategies as st

from airflow_plugin.core.data.blocks import Block
from airflow_plugin.core.data.tensor_records import TensorRecordSource, write_tensor_records
from airflow_plugin.core.environment.host import cgroup_quota
from airflow_plugin.core.recording.engine import whole_batches
from tests.support.running import alive, bare_outputs, descendants, refused, wait_for
from tests.support.zoo import spec

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).normal(size=(16, 4)).astype("f")


@pytest.mark.parametrize(("rows", "fixed", "asked"), [(16, None, 4), (7, None, 4), (7, 3, None), (7, 3, 4)])
def test_r1_batches_give_the_rows_of_one_at_a_time(qg, zoo, rows, fixed, asked):
    values = {"model": zoo.dense(fixed), "dataset": qg.npz(x=X[:rows]), "batch_size": asked}
    np.testing.assert_allclose(qg.arrays("record", **values)["y"], bare_outputs(zoo.dense(), X[:rows]), atol=1e-6)
    assert qg.record(**values).summary["batch_size"] in (asked, fixed)


def test_r2_a_frozen_reshape_falls_back_and_says_so(qg, zoo):
    model = zoo.tflite("frozen", lambda x: {"y": tf.reshape(x, [1, 2, 2]) * 2}, spec("x", 1, 4))
    values = {"model": model, "dataset": qg.npz(x=X), "batch_size": 4}
    np.testing.assert_array_equal(qg.arrays("record", **values)["y"], 2 * X.reshape(16, 2, 2))
    summary = qg.record(**values).summary
    assert summary["batch_size"] == 1 and "falling back" in summary["notes"][0]


@pytest.mark.parametrize("fixed", [None, 3])
def test_r3_a_model_that_mixes_rows_is_caught_even_on_equal_first_rows(qg, zoo, fixed):
    model = zoo.tflite(f"mixing{fixed}", lambda x: {"y": 2 * x - tf.reduce_mean(x, 0)}, spec("x", fixed, 4))
    x = np.concatenate([np.ones((40, 4), "f"), X])
    np.testing.assert_allclose(qg.arrays("record", model=model, dataset=qg.npz(x=x), batch_size=4)["y"], x, atol=1e-6)


@pytest.mark.parametrize("form", ["tflite", "saved"])
@pytest.mark.parametrize("workers", [1, 3])
def test_r4_a_stateful_model_starts_each_sample_clean(qg, zoo, form, workers):
    module = tf.Module()
    module.total = tf.Variable(tf.ones([1, 4]))
    model = getattr(zoo, form)(
        "stateful", lambda x: {"y": module.total.assign_add(x) + 0}, spec("x", 1, 4), module=module
    )
    x = np.concatenate([X, X])
    found = qg.arrays("record", model=model, dataset=qg.npz(x=x), workers=workers, batch_size=4)
    np.testing.assert_array_equal(found["y"], x + 1)


@pytest.mark.parametrize("form", ["tflite", "saved"])
def test_r5_inputs_and_outputs_go_by_signature_key(qg, zoo, form):
    model = getattr(zoo, form)(
        "keys", lambda b, a: {"z": a - b, "a": a * 2, "m": b * 3}, spec("b", None, 4), spec("a", None, 4)
    )
    found = qg.arrays("record", model=model, dataset=qg.npz(b=X, a=X + 5))
    for name, expected in {"z": X + 5 - X, "a": (X + 5) * 2, "m": X * 3}.items():
        np.testing.assert_array_equal(found[name], expected)
    unnamed = qg.npz("unnamed", first=X, second=X + 5)
    with refused("input_map"):
        qg.record(model=model, dataset=unnamed)
    np.testing.assert_array_equal(qg.arrays("record", model=model, dataset=unnamed, input_map="b=first")["m"], X * 3)


def test_each_signature_of_a_model_can_be_recorded(qg, zoo):
    module = tf.Module()
    signatures = {
        name: tf.function(lambda x, k=k: {"y": x * k}).get_concrete_function(spec("x", None, 4))
        for name, k in (("twice", 2), ("thrice", 3))
    }
    tf.saved_model.save(module, str(qg.folder / "two"), signatures)
    (qg.folder / "two.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(qg.folder / "two")).convert())
    for model in (qg.folder / "two", qg.folder / "two.tflite"):
        with refused("set signature"):
            qg.record(model=model, dataset=qg.npz(x=X))
        for name, factor in (("twice", 2), ("thrice", 3)):
            np.testing.assert_array_equal(
                qg.arrays("record", model=model, dataset=qg.npz(x=X), signature=name)["y"], X * factor
            )


def test_r6_samples_of_different_sizes_both_run(qg, zoo):
    model = zoo.tflite(
        "convolutional",
        lambda x: {"y": tf.nn.conv2d(x, tf.ones([3, 3, 1, 1]), 1, "VALID")},
        spec("x", None, None, None, 1),
    )
    with (qg.folder / "ragged.tfrec").open("wb") as file:
        write_tensor_records(
            file, [Block({"x": np.ones((1, *size, 1), "f")}, np.arange(1)) for size in ((8, 8), (12, 10))]
        )
    qg.record(model=model, dataset=qg.folder / "ragged.tfrec", output=qg.folder / "out.tfrec")
    found = [array for block in TensorRecordSource(qg.folder / "out.tfrec").read() for array in block.arrays.values()]
    assert [array.shape for array in found] == [(1, 6, 6, 1), (1, 10, 8, 1)] and all((a == 9).all() for a in found)
    with refused("write a .tfrec"):
        qg.arrays("record", model=model, dataset=qg.folder / "ragged.tfrec")
    assert not (qg.folder / "out.npz").exists()


def test_r7_operators_that_cannot_run_are_named(qg, zoo):
    function, sets = lambda x: {"y": tf.math.erf(x)}, [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    with refused("Flex", "Erf"):
        qg.record(model=zoo.tflite("flex", function, spec("x", 1, 4), supported_ops=sets), dataset=qg.npz(x=X))
    with refused("custom operators", "Erf"):
        qg.record(model=zoo.tflite("custom", function, spec("x", 1, 4), allow_custom_ops=True), dataset=qg.npz(x=X))
    with refused("no built-in operator", "Erf"):
        qg.export(model=zoo.saved("flex", function), format="tflite")
    with refused("cannot load the delegate", "absent.so"):
        qg.record(model=zoo.dense(), dataset=qg.npz(x=X), delegate=qg.folder / "absent.so")
    assert not qg.artifacts()


def test_a_delegate_is_loaded_with_its_options_by_every_worker(qg, zoo):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    library, log = qg.folder / "delegate.so", qg.folder / "delegate.log"
    source = Path(__file__).parent / "support" / "stand_in_delegate.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    values = {"model": zoo.dense(), "dataset": qg.npz(x=X), "delegate": library, "workers": 3, "batch_size": 1}
    found = qg.arrays("record", **values, delegate_options=f"log={log}")
    np.testing.assert_array_equal(found["y"], bare_outputs(zoo.dense(), X))
    assert log.read_text().count("prepared") == 3
    assert not qg.record(**values, delegate_options=f"log={log}").reused  # The library's bytes are not in the key.
    with refused("cannot load the delegate", "the option log is required"):
        qg.record(**values)


def test_r7_a_model_that_the_default_delegate_refuses_gets_the_kernel_option(qg, zoo):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    source = zoo.quantized("narrow", lambda x: {"y": x @ tf.ones([4, 3])}, [4], -1, 1)
    model = schema.ModelT.InitFromPackedBuf(source.read_bytes())
    graph = model.subgraphs[0]
    graph.tensors[graph.outputs[0]].quantization.scale = np.array([1e-8], "f")  # Beyond XNNPACK's rescaling.
    (builder := flatbuffers.Builder()).Finish(model.Pack(builder), b"TFL3")
    (path := qg.folder / "refused.tflite").write_bytes(builder.Output())
    with refused('kernels="builtin"'):
        qg.record(model=path, dataset=qg.npz(x=X))
    assert qg.record(model=path, dataset=qg.npz(x=X), kernels="builtin").summary["count"] == 16


def test_r8_floats_are_rounded_and_clipped_and_the_clipping_is_reported(qg, zoo):
    model = zoo.quantized("tenths", lambda x: {"y": tf.reverse(x, [1])}, [3], -12.8, 12.7)
    assert Interpreter(str(model)).get_input_details()[0]["quantization"] == (pytest.approx(0.1), 0)
    values = {"model": model, "dataset": qg.npz(x=np.array([[0.26, -0.26, 20.0]], "f"))}
    assert qg.arrays("record", **values)["y"].tolist() == [[127, -3, 3]]
    np.testing.assert_allclose(qg.arrays("record", **values, dequantize=True)["y"], [[12.7, -0.3, 0.3]], rtol=1e-6)
    assert qg.record(**values).summary["clipped_inputs"] == {"x": pytest.approx(1 / 3)}


@pytest.mark.parametrize("interface", ["int8", "uint8", "int16"])
def test_integer_interfaces_match_the_bare_interpreter(qg, zoo, interface):
    model = zoo.quantized("sum", lambda x: {"y": x @ tf.ones([4, 3])}, [4], -2, 3, interface)
    scale, zero_point = Interpreter(str(model)).get_input_details()[0]["quantization"]
    raw = np.clip(np.round(X / scale) + zero_point, np.iinfo(interface).min, np.iinfo(interface).max).astype(interface)
    for x in (X, X.astype("f8"), raw):
        found = qg.arrays("record", model=model, dataset=qg.npz(x=x), batch_size=5)["y"]
        assert found.dtype == interface and np.array_equal(found, bare_outputs(model, raw))


def test_r9_nothing_is_cast_or_transposed_silently(qg, zoo):
    with refused("uint8", "int8", "give float32"):
        qg.record(
            model=zoo.quantized("sum", lambda x: {"y": x @ tf.ones([4, 3])}, [4], -2, 3),
            dataset=qg.npz(x=X.astype("u1")),
        )
    model = zoo.tflite("planar", lambda x: {"y": x + 1}, spec("x", None, 3, 8, 8))
    with refused("[8, 8, 3]", "[3, 8, 8]", "NCHW"):
        qg.record(model=model, dataset=qg.npz(x=np.zeros((2, 8, 8, 3), "f")))


def long_job(qg, zoo, rows=6000):
    x = np.random.default_rng(0).normal(size=(rows, 64)).astype("f")
    return ("record", "--model", zoo.heavy(), "--dataset", qg.npz(x=x), "--workers", 1), x


def test_r10_a_crash_names_the_signal_and_a_retry_resumes(qg, zoo):
    words, x = long_job(qg, zoo)
    command = qg.start(*words)
    wait_for(lambda: list(qg.root.glob("work/*/checkpoints/part-000003.npz")))
    descendants(command.pid, "core.stages")[0].send_signal(signal.SIGSEGV)
    errors = command.communicate(timeout=30)[1]
    assert (
        (command.returncode, qg.artifacts()) == (3, []) and "killed by SIGSEGV" in errors and "Fatal Python" in errors
    )
    first = next(qg.root.glob("work/*/checkpoints/part-000002.npz"))
    first.write_bytes(first.read_bytes()[:-9])  # As after a power cut.
    result = qg.record(model=zoo.heavy(), dataset=qg.folder / "data.npz", output=qg.folder / "out.npz")
    assert result.summary["resumed"] == 256
    np.testing.assert_array_equal(np.load(qg.folder / "out.npz")["y"][::37], bare_outputs(zoo.heavy(), x[::37]))
    assert (
        qg.record(model=zoo.heavy(), dataset=qg.folder / "data.npz", reuse=False).artifact.manifest.digest
        == result.artifact.manifest.digest
    )


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_command_leaves_no_process_and_no_artifact(qg, zoo, ending):
    command = qg.start(*long_job(qg, zoo, 20_000)[0])
    wait_for(lambda: list(qg.root.glob("work/*/checkpoints/*.npz")))
    family = descendants(command.pid)
    command.send_signal(ending)
    command.communicate(timeout=30)
    wait_for(lambda: not alive(family), 10)
    assert family and not qg.artifacts()


def test_recording_imports_no_tensorflow(qg, zoo):
    (qg.folder / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    done = qg.command(
        "record",
        "--model",
        zoo.dense(),
        "--dataset",
        qg.npz(x=X),
        "--output",
        qg.folder / "y.tfrec",
        env=os.environ | {"PYTHONPATH": str(qg.folder)},
    )
    assert done.returncode == 0, done.stderr
    assert "one worker for each" in done.stdout


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("count", [2, 7])
def test_shards_join_to_the_whole_recording_without_a_copy(qg, zoo, prepared, count):
    x = np.random.default_rng(0).normal(size=(600, 4)).astype("f")
    dataset = qg.dataset(source=qg.npz(x=x)) if prepared else qg.npz(x=x)
    shards = [qg.record(model=zoo.dense(), dataset=dataset, shard_count=count, shard_index=n) for n in range(count)]
    np.testing.assert_array_equal(qg.arrays("join", shards=shards[::-1])["y"], bare_outputs(zoo.dense(), x))
    assert list(qg.join(shards=shards).artifact.manifest.files) == ["recording.json"]
    with refused("each of the"):
        qg.join(shards=shards[1:])
    with refused("different models"):
        qg.join(shards=[qg.record(model=zoo.dense(bias=1.0), dataset=dataset, shard_count=count), *shards[1:]])


def test_every_mlperf_tiny_model_matches_the_bare_interpreter(qg, reference_data):
    models = sorted((reference_data / "mlperf-tiny").glob("*.tflite"))
    assert len(models) == 7
    for model in models:
        detail = Interpreter(str(model)).get_input_details()[0]
        x = np.random.default_rng(0).uniform(-128, 127, (21, *detail["shape"][1:])).astype(detail["dtype"])
        expected, dataset = bare_outputs(model, x), qg.npz(x=x)
        for batch, (workers, threads) in itertools.product([None, 1, 4, 32], [(1, 1), (2, 1), (3, 2)]):
            values = {"batch_size": batch, "workers": workers, "threads": threads, "layer_samples": 0}
            (found,) = qg.arrays("record", model=model, dataset=dataset, reuse=False, **values).values()
            np.testing.assert_allclose(
                found, expected, rtol=0, atol=1e-5 * np.abs(expected).max() * (x.dtype.kind == "f")
            )


def test_the_kernel_set_is_part_of_the_key(qg, reference_data):
    model = reference_data / "mlperf-tiny" / "pretrainedResnet_quant.tflite"
    x = np.random.default_rng(0).integers(-128, 128, (20, 32, 32, 3), "i1")
    kinds = {
        "xnnpack": None,
        "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        "reference": OpResolverType.BUILTIN_REF,
    }
    for name, kind in kinds.items():
        (found,) = qg.arrays("record", model=model, dataset=qg.npz(x=x), kernels=name).values()
        np.testing.assert_array_equal(found, bare_outputs(model, x, kind))
    assert len(qg.artifacts()) == 3 and qg.record(model=model, dataset=qg.npz(x=x), workers=5).reused


def test_we_record_what_mlia_records(qg, reference_data):
    folder, output = reference_data / "mlia-records", qg.folder / "ours.tfrec"
    qg.record(
        model=reference_data / "mlperf-tiny" / "ad01_int8.tflite", dataset=folder / "ad01_input.tfrec", output=output
    )
    assert output.read_bytes() == (folder / "ad01_output.tfrec").read_bytes()
    assert (qg.folder / "ours.tfrec.meta").read_text() == (folder / "ad01_output.tfrec.meta").read_text()


def test_the_tightest_cgroup_quota_counts(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    for path, text in {
        "cpu.max": "max 100000",
        "a/cpu.max": "150000 100000",
        "a/b/cpu.max": "400000 100000",
        "own": "0::/a/b",
    }.items():
        (tmp_path / path).write_text(text)
    assert cgroup_quota(tmp_path, tmp_path / "own") == 1.5


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 2))), st.integers(1, 9), st.integers(0, 30))
def test_batches_do_not_depend_on_how_the_samples_arrive(sizes, batch, rows):
    widths = [width for count, width in sizes for _ in range(count)]
    edges = itertools.pairwise(np.cumsum([0, *(count for count, _ in sizes)]))
    blocks = [Block({"x": np.arange(a, b)[:, None].repeat(widths[a], 1)}, np.arange(a, b)) for a, b in edges]
    stretches = [list(group) for _, group in itertools.groupby(range(len(widths)), widths.__getitem__)]
    expected = [ids[start : start + batch] for ids in stretches for start in range(0, len(ids), batch)]
    tasks = list(whole_batches(blocks, batch, lambda _: rows))
    found = [task[start : start + batch] for task in tasks for start in range(0, len(task), batch)]
    assert [part.ids.tolist() for part in found] == [part.arrays["x"][:, 0].tolist() for part in found] == expected
    assert all(len(task) <= max(batch, rows) for task in tasks)
