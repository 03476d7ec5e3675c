"""Data that would give a wrong number that looks right: mixed splits, scrambled pixels and misread class lists."""

import json

import numpy as np
import pytest
from PIL import Image

from airflow_plugin.core.data.class_lists import read_classes
from airflow_plugin.core.data.class_numbers import number_named_labels
from tests.support.running import bare_outputs, refused


def folder_of(quantgate, *names):
    for name in names:
        path = quantgate.folder / "source" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            Image.new("RGB", (4, 4)).save(path)
        else:
            (np.save if path.suffix == ".npy" else np.savez)(path, np.zeros((2, 3), "f"))
    return quantgate.folder / "source"


@pytest.mark.parametrize(
    "names",
    [
        ("mnist_train.npz", "mnist_test.npz"),
        ("train/data.npz", "test/data.npz"),
        ("calibration.npz", "evaluation.npz"),
        ("DigitsTrainingSet.npz", "digits-val2017.npz"),
        ("x_train.npy", "x_test.npy"),
        ("calibration/a.png", "evaluation/b.png"),
        ("pets_train/cat/a.png", "pets_test/cat/b.png"),
        ("train/cat/a.png", "val/cat/b.png", "extra/cat/c.png"),
        ("cat/train/a.png", "cat/test/b.png", "dog/train/c.png"),
    ],
)
def test_a_mix_of_splits_is_refused(quantgate, names):
    with refused("holds the splits"):
        quantgate.dataset(source=folder_of(quantgate, *names))


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (("test/part_1.npz", "test/part_2.npz"), 4),
        (("mnist_test_1.npz", "mnist_test_2.npz", "latest.npz", "interval.npz"), 8),
        (("train/a.png", "valley/b.png", "test tube/c.png", "tram/d.png"), 4),
    ],
)
def test_names_that_only_look_like_splits_are_one_dataset(quantgate, names, count):
    assert quantgate.dataset(source=folder_of(quantgate, *names)).summary["count"] == count


NAMES = ["cat", "90 ㎡", "sea lion, eared"]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(NAMES),
        json.dumps(NAMES, indent=2, ensure_ascii=False),
        json.dumps(dict(enumerate(NAMES)), indent=2),
        json.dumps({name: number for number, name in reversed(list(enumerate(NAMES, 1)))}),
        json.dumps({"architectures": ["net"], "id2label": dict(enumerate(NAMES))}),
        "{0: 'cat',\n 1: '90 ㎡',\n 2: 'sea lion, eared'}\n",
        "\ufeff# Ours\r\nCLASSES = (\r\n    'cat',\r\n    '90 ㎡',  # A flat.\r\n    'sea lion, eared',\r\n)\r\n",
        "names: ['cat', '90 ㎡', 'sea lion, eared']",
    ],
)
def test_a_class_list_in_json_or_python_is_read_as_what_it_is(tmp_path, text):
    (tmp_path / "classes.txt").write_text(text, newline="")
    assert read_classes(tmp_path / "classes.txt").names == NAMES


@pytest.mark.parametrize(
    "text", ['[\n"cat",\n"dog"\n', "[cat, dog]", '{"2": "cat", "3": "dog"}', '[{"name": "cat"}]', "[]", '{"a": "b"}']
)
def test_a_class_list_that_only_looks_like_json_is_refused(tmp_path, text):
    (tmp_path / "classes.txt").write_text(text)
    with refused("classes.txt"):
        read_classes(tmp_path / "classes.txt")


@pytest.mark.parametrize("names", [["[UNK]", "yes", "[noise]"], ["(none)", "cat"], ["[", "a", "]"], ["(", ")", "+"]])
def test_names_may_have_brackets(tmp_path, names):
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert read_classes(tmp_path / "classes.txt").names == names


def test_names_are_shown_as_typed():
    numbers, classes = number_named_labels("labels", ["90 ㎡", "60 ㎡", "90 m2"], None)
    assert (numbers.tolist(), classes[0]) == ([1, 0, 1], "60 ㎡")


PIXELS = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), np.uint8)


@pytest.mark.parametrize("shape", ["64,48,3", "3,48,64", "48,3,64", "1,3,48,64"])
def test_a_shape_that_would_scramble_the_pixels_is_refused(quantgate, shape):
    Image.fromarray(PIXELS[0]).save(quantgate.folder / "photo.png")
    for source in (quantgate.npz(x=PIXELS), quantgate.folder / "photo.png"):
        with refused("would scramble samples of [48, 64, 3]", "--layout NCHW"):
            quantgate.dataset(source=source, shape=shape)


def test_a_shape_may_flatten_or_follow_a_layout(quantgate):
    source = quantgate.npz(x=PIXELS)
    assert np.array_equal(quantgate.arrays("dataset", source=source, shape="3072,3")["x"], PIXELS.reshape(2, -1, 3))
    moved = quantgate.arrays("dataset", source=source, shape="3,48,64", layout="NCHW")["x"]
    assert np.array_equal(moved, PIXELS.transpose(0, 3, 1, 2))


@pytest.mark.slow
def test_photos_reach_a_uint8_classifier_as_pixels_and_clipped_ones_are_refused(quantgate, reference_data):
    model, photos = reference_data / "coral/mobilenet_v2_1.0_224_quant.tflite", quantgate.folder / "photos"
    photos.mkdir()
    pixels = []
    for number, path in enumerate(sorted((reference_data / "imagenet-500/images").rglob("*.*"))[:12]):
        image = Image.open(path).convert("RGB").resize((224, 224))
        image.save(photos / f"{number:02}.png")
        pixels.append(np.asarray(image))
    (recorded,) = (
        array for array in quantgate.arrays("record", model=model, dataset=photos).values() if array.ndim > 1
    )
    assert np.array_equal(recorded, bare_outputs(model, pixels))
    in_float = quantgate.dataset(source=photos)
    with refused("would be clipped", "--dtype uint8", "--ignore clipped_inputs"):
        quantgate.record(model=model, dataset=in_float)
    assert (
        max(quantgate.record(model=model, dataset=in_float, ignore="clipped_inputs").summary["clipped_inputs"].values())
        > 0.9
    )
