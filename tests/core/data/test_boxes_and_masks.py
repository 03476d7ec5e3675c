"""Labels that lie on an image must lie on the same thing after it is resized."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support.images import encoded, tree
from tests.support.running import refused

BOX = [60, 20, 100, 50]
MASK = np.zeros((80, 160), "u1")
MASK[20:50, 60:100] = 3
PHOTO = np.repeat(MASK[..., None] * 85, 3, axis=2)
COCO = {
    "images": [
        {"id": 7, "file_name": "val/a.png", "width": 320, "height": 160, "camera": "door"},
        {"id": 2, "file_name": "b.png", "width": 160, "height": 80, "camera": "yard"},
        {"id": 3, "file_name": "elsewhere.png", "width": 9, "height": 9},
    ],
    "categories": [{"id": 90, "name": "van"}, {"id": 1, "name": "cat"}],
    "annotations": [
        {"image_id": 7, "category_id": 90, "bbox": [120, 40, 80, 60]},
        {"image_id": 7, "category_id": 1, "bbox": [0, 0, 20, 20], "iscrowd": 1},
    ],
}
FITS = [
    {"image_size": 64},
    {"image_size": 64, "preset": "torchvision", "layout": "NHWC", "dtype": "uint8"},
    {"image_size": "48x64"},
    {"image_size": [48, 64], "fit": "stretch"},
    {"image_size": 64, "fit": "letterbox", "pad_value": 0},
]


@pytest.fixture
def photos(quantgate):
    return tree(quantgate.folder / "photos", {"a.png": encoded(PHOTO), "b.png": encoded(0 * PHOTO)})


def corners_of(is_object):
    rows, columns = np.nonzero(is_object)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("fit", FITS, ids=str)
@pytest.mark.parametrize("kind", ["yolo", "coco", "masks", "box arrays", "mask arrays"])
def test_a_label_follows_its_object(quantgate, photos, kind, fit):
    palette = Image.fromarray(MASK)
    palette.putpalette([200, 0, 0] * 256)
    files = {"yolo/a.txt": b"1 0.5 0.4375 0.25 0.375\n", "coco.json": json.dumps(COCO).encode()}
    folder = tree(quantgate.folder, files | {"masks/a.png": encoded(palette), "masks/b.png": encoded(0 * MASK)})
    source = {
        "yolo": {"source": photos, "labels": folder / "yolo"},
        "coco": {"source": photos, "labels": folder / "coco.json"},
        "masks": {"source": photos, "labels": folder / "masks"},
        "box arrays": {"source": quantgate.npz("boxes", image=[PHOTO], label=[[[1, *BOX], [-1] * 5]])},
        "mask arrays": {"source": quantgate.npz("mask", image=[PHOTO], label=[MASK])},
    }[kind]
    arrays = quantgate.arrays("dataset", **source, **fit)
    label, expected = arrays["label"][0], corners_of(arrays["image"][0, ..., 0] > 127)
    assert list(corners_of(label == 3) if "mask" in kind else label[0, 1:5]) == pytest.approx(expected, abs=1)
    if "mask" in kind:
        assert np.count_nonzero(label == 255) == (32 * 64 if fit.get("fit") == "letterbox" else 0)


def test_coco_has_gaps_crowds_empty_images_and_columns(quantgate, photos):
    tree(quantgate.folder, {"coco.json": json.dumps(COCO).encode(), "classes.txt": b"van\n???\ncat"})
    source = {"source": photos, "labels": quantgate.folder / "coco.json"}
    arrays = quantgate.arrays("dataset", **source)
    assert arrays["label"].tolist() == [[[1, *BOX, 0], [0, 0, 0, 10, 10, 1]], [[-1, 0, 0, 0, 0, 0]] * 2]
    assert arrays["camera"].tolist() == ["door", "yard"]
    by_name = quantgate.arrays("dataset", **source, classes=quantgate.folder / "classes.txt")
    assert by_name["label"][0, :, 0].tolist() == [0, 2]
    assert quantgate.arrays("dataset", **source, image_size=32)["label"][0, :, 0].tolist() == [1, -1]  # It is cropped.


def coco_with(**changes):
    return json.dumps(COCO | {"annotations": [COCO["annotations"][0] | changes]}).encode()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels/a.txt", b"0 80 35 40 30", "line 1: the box does not lie in its image; YOLO's boxes are a centre"),
        ("labels/a.txt", b"\ncat 0.5 0.5 0.1 0.1", 'line 2: "cat 0.5 0.5 0.1 0.1" is not a class number'),
        ("labels/other.txt", b"", "no .txt, .xml or mask that is named like an image"),
        ("labels.json", coco_with(bbox=[0.1, 0.1, 0.5, 0.5]), "in shares of the image, but COCO's are in pixels"),
        ("labels.json", coco_with(bbox=[250, 120, 310, 150]), "x, y, width and height"),
        ("labels.json", coco_with(category_id=4), "category 4"),
        ("labels.json", json.dumps(COCO | {"images": COCO["images"][:1]}).encode(), 'does not list "b.png"'),
        ("labels.json", b"[]", "is not COCO JSON"),
        ("labels/a.png", encoded(MASK), "b.png: it has no mask"),
        ("labels/a.png", encoded(MASK.T), "it is 160 × 80, but its mask"),
        ("labels/a.png", encoded(PHOTO * np.uint8([1, 0, 0])), "holds colours"),
        ("labels/a.jpg", encoded(MASK, "JPEG"), "is a JPEG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_that_cannot_be_right_are_refused_with_the_cause(quantgate, photos, name, content, cause):
    with refused(cause):
        quantgate.dataset(source=photos, labels=tree(quantgate.folder, {name: content}) / name.partition("/")[0])


def test_a_stretch_in_bgr_equals_opencvs_own_and_a_model_gives_its_size(quantgate, zoo):
    import cv2

    from tests.support.zoo import spec

    pixels = np.random.default_rng(0).integers(0, 256, (70, 90, 3), "u1")
    folder = tree(quantgate.folder / "photos", {"a.jpg": encoded(pixels, "JPEG")})
    model = zoo.tflite("oblong", lambda x: {"y": x + 1}, spec("x", None, 48, 64, 3))
    (image,) = quantgate.arrays("dataset", source=folder, model=model, fit="stretch", channel_order="BGR")["image"]
    np.testing.assert_allclose(image, cv2.resize(cv2.imread(str(folder / "a.jpg")), (64, 48)), atol=1)
    assert quantgate.arrays("record", model=model, dataset=folder)["y"].shape == (1, 48, 64, 3)
