import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from airflow_plugin.core.data.blocks import Block
from airflow_plugin.core.data.sources.tensor_records import TensorRecordSource, write_tensor_records
from airflow_plugin.core.stages.record.engine import whole_batches
from tests.support.running import bare_outputs, refused
from tests.support.zoo import spec

pytestmark = pytest.mark.slow


X = np.random.default_rng(0).normal(size=(16, 4)).astype("f")


@pytest.mark.parametrize(("rows", "fixed", "asked"), [(16, None, 4), (7, None, 4), (7, 3, None), (7, 3, 4)])
def test_batches_give_the_rows_of_one_at_a_time(quantgate, zoo, rows, fixed, asked):
    values = {"model": zoo.dense(fixed), "dataset": quantgate.npz(x=X[:rows]), "batch_size": asked}
    np.testing.assert_allclose(
        quantgate.arrays("record", **values)["y"], bare_outputs(zoo.dense(), X[:rows]), atol=1e-6
    )
    assert quantgate.record(**values).summary["batch_size"] in (asked, fixed)


def test_a_frozen_reshape_falls_back_and_says_so(quantgate, zoo):
    model = zoo.tflite("frozen", lambda x: {"y": tf.reshape(x, [1, 2, 2]) * 2}, spec("x", 1, 4))
    values = {"model": model, "dataset": quantgate.npz(x=X), "batch_size": 4}
    np.testing.assert_array_equal(quantgate.arrays("record", **values)["y"], 2 * X.reshape(16, 2, 2))
    summary = quantgate.record(**values).summary
    assert summary["batch_size"] == 1
    assert "falling back" in summary["notes"][0]


@pytest.mark.parametrize("fixed", [None, 3])
def test_a_model_that_mixes_rows_gets_one_sample_at_a_time_or_the_stated_batches(quantgate, zoo, fixed):
    model = zoo.tflite(f"mixing{fixed}", lambda x: {"y": 2 * x - tf.reduce_mean(x, 0)}, spec("x", fixed, 4))
    x = np.concatenate([np.ones((40, 4), "f"), X])
    np.testing.assert_allclose(quantgate.arrays("record", model=model, dataset=quantgate.npz(x=x))["y"], x, atol=1e-6)
    as_served = np.concatenate([2 * batch - batch.mean(axis=0) for batch in np.split(x, len(x) // 4)])
    stated = quantgate.arrays("record", model=model, dataset=quantgate.npz(x=x), batch_size=4)
    np.testing.assert_allclose(stated["y"], as_served, atol=1e-6)


@pytest.mark.parametrize("form", ["tflite", "saved"])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_stateful_model_starts_each_sample_clean(quantgate, zoo, form, workers):
    module = tf.Module()
    module.total = tf.Variable(tf.ones([1, 4]))
    model = getattr(zoo, form)(
        "stateful", lambda x: {"y": module.total.assign_add(x) + 0}, spec("x", 1, 4), module=module
    )
    x = np.concatenate([X, X])
    actual = quantgate.arrays("record", model=model, dataset=quantgate.npz(x=x), workers=workers, batch_size=4)
    np.testing.assert_array_equal(actual["y"], x + 1)


def test_samples_of_different_sizes_both_run(quantgate, zoo):
    model = zoo.tflite(
        "convolutional",
        lambda x: {"y": tf.nn.conv2d(x, tf.ones([3, 3, 1, 1]), 1, "VALID")},
        spec("x", None, None, None, 1),
    )
    with (quantgate.folder / "ragged.tfrec").open("wb") as file:
        write_tensor_records(
            file, [Block({"x": np.ones((1, *size, 1), "f")}, np.arange(1)) for size in ((8, 8), (12, 10))]
        )
    quantgate.record(model=model, dataset=quantgate.folder / "ragged.tfrec", output=quantgate.folder / "out.tfrec")
    actual = [
        array for block in TensorRecordSource(quantgate.folder / "out.tfrec").read() for array in block.arrays.values()
    ]
    assert [array.shape for array in actual] == [(1, 6, 6, 1), (1, 10, 8, 1)]
    assert all((a == 9).all() for a in actual)
    with refused("write a .tfrec"):
        quantgate.arrays("record", model=model, dataset=quantgate.folder / "ragged.tfrec")
    assert not (quantgate.folder / "out.npz").exists()


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 2))), st.integers(1, 9), st.integers(0, 30))
def test_batches_do_not_depend_on_how_the_samples_arrive(sizes, batch, rows):
    widths = [width for count, width in sizes for _ in range(count)]
    edges = itertools.pairwise(np.cumsum([0, *(count for count, _ in sizes)]))
    blocks = [Block({"x": np.arange(a, b)[:, None].repeat(widths[a], 1)}, np.arange(a, b)) for a, b in edges]
    stretches = [list(group) for _, group in itertools.groupby(range(len(widths)), widths.__getitem__)]
    expected = [ids[start : start + batch] for ids in stretches for start in range(0, len(ids), batch)]
    tasks = list(whole_batches(blocks, batch, lambda _: rows))
    actual = [task[start : start + batch] for task in tasks for start in range(0, len(task), batch)]
    assert [part.ids.tolist() for part in actual] == [part.arrays["x"][:, 0].tolist() for part in actual] == expected
    assert all(len(task) <= max(batch, rows) for task in tasks)


def test_many_workers_store_the_same_recording_as_one(quantgate, zoo):
    """From four workers on, other threads than the reader measure and hash the inputs."""
    data = quantgate.npz(x=np.random.default_rng(0).normal(size=(20_000, 4)).astype("f"))
    one, many = (
        quantgate.record(model=zoo.dense(), dataset=data, workers=workers, batch_size=64, reuse=False)
        for workers in (1, 8)
    )
    assert (one.summary["workers"], many.summary["workers"]) == (1, 8)
    assert many.artifact.manifest.files == one.artifact.manifest.files
