"""A dataset that gains, loses or relabels samples costs only the new ones, and gives the very files of a full run."""

import dataclasses
import os
import shutil
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
import tensorflow as tf

from airflow_plugin.core.backends.tflite.runtime import LiteRtRuntime
from airflow_plugin.core.data.images.encoded import EncodedImage
from airflow_plugin.core.stages.dataset import images as saving_images
from airflow_plugin.core.store import digests as known_digests
from airflow_plugin.core.store.locations import RemoteLocation
from tests.support.images import encoded, tree
from tests.support.running import bare_outputs, refused, wait_for
from tests.support.zoo import spec

X = np.random.default_rng(0).normal(size=(3000, 4)).astype("f")


def pixels(number):
    return np.random.default_rng(number).integers(0, 256, (6, 8, 3), "u1")


def photos(numbers):
    return {f"{'ab'[number % 2]}/{number:03d}.png": encoded(pixels(number)) for number in numbers}


@pytest.fixture
def model(zoo):
    """Its input holds only 0 to 200, so that each recording also has clipped values to count."""
    return zoo.quantized("mean_colour", lambda x: {"y": tf.reduce_mean(x, axis=[1, 2])}, (6, 8, 3), 0, 200, "float32")


@pytest.fixture(autouse=True)
def _parts_of_about_four_images(monkeypatch):
    monkeypatch.setattr(saving_images, "_MAX_USUAL_PART_ROWS", 4)


def night(quantgate, model, source, **options):
    dataset = quantgate.dataset(source=source, **options)
    return dataset, quantgate.record(model=model, dataset=dataset, reuse=options.get("reuse"))


def files_of(result):
    return result.artifact.manifest.files


def assert_equals_a_full_run(quantgate, model, source, results, **options):
    for result, full in zip(results, night(quantgate, model, source, reuse=False, **options), strict=True):
        assert full.summary["reused_samples"] == 0
        assert files_of(result) == files_of(full)
        for key in ("count", "inputs", "classes", "clipped_inputs", "notes"):
            assert result.summary.get(key) == full.summary.get(key)


def test_only_new_images_are_decoded_and_run_when_some_come_go_move_or_are_overwritten(quantgate, model):
    folder = tree(quantgate.folder / "photos", photos(range(0, 300, 3)))
    first, _ = night(quantgate, model, folder)
    tree(folder, photos([1, 100, 299]) | {"a/030.png": encoded(pixels(1000))})
    (folder / "a/000.png").unlink()
    (folder / "a/060.png").rename(folder / "b/060.png")
    with mock.patch.object(EncodedImage, "load", autospec=True, side_effect=EncodedImage.load) as load:
        dataset, recording = results = night(quantgate, model, folder)
    assert load.call_count == 4
    assert [(result.summary["count"], result.summary["reused_samples"]) for result in results] == [(102, 98)] * 2
    assert recording.summary["clipped_inputs"]["x"] > 0.1
    inodes = [{path.stat().st_ino for path in Path(result.uri).glob("part-*")} for result in (first, dataset)]
    assert len(inodes[1] - inodes[0]) <= 10 < len(inodes[0] & inodes[1])
    assert_equals_a_full_run(quantgate, model, folder, results)
    numbers = [1000 if path.stem == "030" else int(path.stem) for path in sorted(folder.glob("*/*"))]
    expected = bare_outputs(model, np.stack([pixels(number) for number in numbers]).astype("f"))
    np.testing.assert_array_equal(quantgate.arrays("record", model=model, dataset=dataset)["y"], expected)


def test_changed_boxes_follow_images_that_are_not_decoded_again(quantgate):
    folder = tree(quantgate.folder / "photos", {f"{number}.png": encoded(pixels(number)) for number in range(9)})
    labels = tree(quantgate.folder / "labels", {f"{number}.txt": b"0 0.5 0.5 0.5 0.5\n" for number in range(9)})
    options = {"source": folder, "labels": labels, "image_size": 16, "fit": "letterbox"}
    quantgate.dataset(**options)
    (labels / "0.txt").write_text("1 0.25 0.5 0.5 1\n")
    dataset = quantgate.dataset(**options)
    assert dataset.summary["reused_samples"] == 9
    assert files_of(dataset) == files_of(quantgate.dataset(**options, reuse=False))
    assert quantgate.arrays("dataset", source=dataset)["label"][0, 0, :5].tolist() == [1, 0, 2, 8, 14]


def test_images_in_tfrecords_are_taken_over_too(quantgate):
    for numbers in (range(1, 20), range(20)):
        with tf.io.TFRecordWriter(str(quantgate.folder / "photos.tfrec")) as writer:
            for number in numbers:
                features = {"image/encoded": {"bytes_list": {"value": [encoded(pixels(number))]}}}
                writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
        dataset = quantgate.dataset(source=quantgate.folder / "photos.tfrec")
    assert dataset.summary["reused_samples"] == 19
    np.testing.assert_array_equal(quantgate.arrays("dataset", source=dataset)["image"], list(map(pixels, range(20))))


def test_images_that_were_preprocessed_otherwise_are_not_taken_over(quantgate):
    folder = tree(quantgate.folder / "photos", photos(range(6)))
    for divisor in (2, 4):  # The setting comes from another dataset, so the two runs' own settings are the same.
        like = quantgate.dataset(source=folder, divide_by=divisor)
        dataset = quantgate.dataset(source=folder, like=like)
    assert dataset.summary["reused_samples"] == 0
    np.testing.assert_array_equal(quantgate.arrays("dataset", source=dataset)["image"][0], pixels(0) / 4)


def test_rows_of_arrays_are_matched_in_any_order_and_only_new_ones_reach_the_model(quantgate, zoo):
    quantgate.record(model=zoo.dense(), dataset=quantgate.npz(x=X[:2500]))
    shuffled = np.random.default_rng(1).permutation(X[100:])
    options = {"model": zoo.dense(), "dataset": quantgate.npz(x=shuffled)}
    with mock.patch.object(LiteRtRuntime, "run", autospec=True, side_effect=LiteRtRuntime.run) as run:
        result = quantgate.record(**options)
    assert result.summary["reused_samples"] == 2400
    assert 500 <= run.call_count < 600  # The rest are the probes of the batch size and the traced samples.
    np.testing.assert_array_equal(quantgate.arrays("record", **options)["y"], bare_outputs(zoo.dense(), shuffled))
    assert files_of(result) == files_of(quantgate.record(**options, reuse=False))


def test_another_model_or_swapped_inputs_take_nothing_over(quantgate, zoo):
    quantgate.record(model=zoo.dense(), dataset=quantgate.npz(x=X[:50]))
    other_model = quantgate.record(model=zoo.dense(bias=1.0), dataset=quantgate.npz(x=X[:60]))
    assert other_model.summary["reused_samples"] == 0
    difference = zoo.tflite("a_less_b", lambda a, b: {"y": a - b}, spec("a", None, 4), spec("b", None, 4))
    for arrays in ({"a": X[:50], "b": X[50:100]}, {"b": X[:50], "a": X[50:100]}):
        dataset = quantgate.dataset(source=quantgate.npz(**arrays))
        outputs = quantgate.arrays("record", model=difference, dataset=dataset)["y"]
        np.testing.assert_array_equal(outputs, arrays["a"] - arrays["b"])


def test_a_model_that_answers_at_random_is_run_in_full(quantgate, zoo):
    model = zoo.saved("with_noise", lambda x: {"y": x + tf.random.normal(tf.shape(x))}, spec("x", None, 4))
    quantgate.record(model=model, dataset=quantgate.npz(x=X[:100]))
    assert quantgate.record(model=model, dataset=quantgate.npz(x=X[:101])).summary["reused_samples"] == 0


def test_pruning_the_earlier_result_harms_nothing_and_a_damaged_one_is_passed_over(quantgate, model):
    folder = tree(quantgate.folder / "photos", photos(range(40)))
    first = night(quantgate, model, folder)
    second = night(quantgate, model, tree(folder, photos([40])))
    for result in first:
        shutil.rmtree(result.uri)
    assert [result.uri for result in night(quantgate, model, folder)] == [result.uri for result in second]
    for result in second:
        Path(result.uri, "part-000000.npz").write_bytes(b"damaged")
    third = night(quantgate, model, tree(folder, photos([41])))
    assert [result.summary["reused_samples"] for result in third] == [0, 0]
    quantgate.prune(older_than_days=0, grace_hours=0)
    assert not list(quantgate.root.glob("latest/*"))


def test_on_object_storage_only_new_images_are_downloaded_decoded_and_run(quantgate, model, tmp_path):
    bucket, storage = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    settings = dataclasses.replace(quantgate.store.settings, store=f"{bucket}/store", home=tmp_path / "home")
    quantgate.store = quantgate.store.elsewhere(settings)
    for numbers in (range(40), [40, 41]):
        storage.pipe({f"{bucket}/photos/{name}": content for name, content in photos(numbers).items()})
        with mock.patch.object(RemoteLocation, "download", autospec=True, side_effect=RemoteLocation.download) as get:
            results = night(quantgate, model, f"{bucket}/photos")
    assert sorted(call.args[0].name for call in get.call_args_list) == ["040.png", "041.png"]
    assert [result.summary["reused_samples"] for result in results] == [40, 40]
    assert_equals_a_full_run(quantgate, model, f"{bucket}/photos", results)


@pytest.mark.slow
def test_a_recording_that_is_killed_while_it_takes_samples_over_resumes_to_the_same_files(quantgate, zoo):
    x = np.random.default_rng(0).normal(size=(4000, 64)).astype("f")
    quantgate.record(model=zoo.heavy(), dataset=quantgate.npz(x=x[::4]))
    options = {"model": zoo.heavy(), "dataset": quantgate.npz(x=x)}
    command = quantgate.start("record", "--model", options["model"], "--dataset", options["dataset"])
    wait_for(lambda: list(quantgate.root.glob("work/*/checkpoints/part-000001.npz")), step=0.01)
    command.kill()
    command.communicate()
    result = quantgate.record(**options)
    assert result.summary["resumed"] >= 256
    assert result.summary["reused_samples"] == 1000 - result.summary["resumed"] // 4
    assert files_of(result) == files_of(quantgate.record(**options, reuse=False))


def test_outputs_are_not_taken_over_from_other_threads_since_some_kernels_round_by_them(quantgate, zoo):
    given = {"model": zoo.dense(), "kernels": "builtin"}
    quantgate.record(**given, dataset=quantgate.npz(x=X[:10]), threads=1)
    assert quantgate.record(**given, dataset=quantgate.npz(x=X[:20]), threads=2).summary["reused_samples"] == 0
    assert quantgate.record(**given, dataset=quantgate.npz(x=X[:30]), threads=2).summary["reused_samples"] == 20


def test_a_part_that_the_disk_has_damaged_fails_one_night_and_is_then_made_again(quantgate, model, monkeypatch):
    monkeypatch.setattr(known_digests, "_devices_with_inexact_times", set)
    monkeypatch.setattr(known_digests, "_SETTLING_SECONDS_OF_A_PART", -1)
    source = tree(quantgate.folder / "photos", photos(range(12)))
    part = Path(quantgate.dataset(source=source).uri, "part-000000.npz")
    assert quantgate.dataset(source=source).reused  # Its digest is now remembered.
    before, content = part.stat(), bytearray(part.read_bytes())
    content[content.index(b"tensor_0") + 300] ^= 1
    part.write_bytes(content)
    os.utime(part, ns=(before.st_atime_ns, before.st_mtime_ns))
    with refused("is damaged"):
        night(quantgate, model, source)
    assert_equals_a_full_run(quantgate, model, source, night(quantgate, model, source))
