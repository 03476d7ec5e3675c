"""Boxes, masks and class lists in the layouts of CVAT, Roboflow, Label Studio and Ultralytics."""

import json

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from airflow_plugin.core.data.class_lists import read_classes
from tests.support.images import encoded, tree
from tests.support.running import refused, stored

PHOTO, BOX = encoded(np.zeros((80, 160, 3), "u1"), "JPEG"), [20, 20, 60, 50]
MASK = np.zeros((80, 160), "u1")
MASK[20:50, 20:60] = 1
COLOURED = encoded(np.uint8([[0, 0, 0], [200, 40, 90]])[MASK])
LABEL_MAP = b"# label:color_rgb:parts:actions\nbackground:0,0,0::\nbolt:200,40,90::\n"
YOLO = "1 0.25 0.4375 0.25 0.375"


def voc(name="nut", corners=BOX, size="<size><width>160</width><height>80</height></size>", more=""):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    part = f"<part><name>head</name>{box.format(1, 1, 5, 5)}</part>"
    found = f"<object><name>{name}</name>{part}{more}{box.format(*corners)}</object>"
    return f"<annotation>{size}{found}</annotation>".encode()


def prepared(quantgate, files, source="images", labels="labels", **more):
    folder = tree(quantgate.folder / "export", files if source != "images" else {"images/a.jpg": PHOTO} | files)
    more = {name: folder / value if name == "classes" else value for name, value in more.items()}
    return quantgate.arrays("dataset", source=folder / source, labels=folder / labels, **more)["label"]


@pytest.mark.parametrize(
    ("files", "more"),
    [
        ({"labels/a.xml": voc(), "labels/classes.txt": b"bolt\nnut"}, {}),
        ({"labels/a.xml": voc(size=""), "labelmap.txt": b"bolt:1,2,3::\nnut:4,5,6::"}, {"classes": "labelmap.txt"}),
        ({"set/a.jpg": PHOTO, "set/a.xml": voc("1")}, {"source": "set", "labels": "set"}),
        (
            {
                "labels/obj_train_data/a.txt": YOLO.encode(),
                "labels/obj.names": b"bolt\nnut",
                "labels/train.txt": b"a.jpg",
            },
            {},
        ),
        ({"labels/a.txt": f"{YOLO} 0.2 0.3 2 0 0 0".encode()}, {}),
        ({"labels/a.txt": f"{YOLO} 0.2 0.3 2".encode(), "labels/a.xml": voc(), "labels/preview/a.png": COLOURED}, {}),
        ({"labels/a.txt": f"{YOLO} 0.2 0.3 1 0.2 0.3 1".encode(), "labels/data.yaml": b"names: [bolt, nut]"}, {}),
        (
            {"labels/a.txt": f"{YOLO} 0.2 0.3 0.3 0.5".encode(), "data.yaml": b"kpt_shape: [2, 2]\nnames: [bolt, nut]"},
            {"classes": "data.yaml"},
        ),
        (
            {
                "labels/a.txt": b"1 0.125 0.25 0.375 0.25 0.375 0.625 0.125 0.625",
                "data.yaml": b"val: images\nnames:\n- bolt\n- nut",
            },
            {"classes": "data.yaml"},
        ),
    ],
)
def test_each_export_gives_the_same_box(quantgate, files, more):
    assert prepared(quantgate, files, **more).tolist() == [[[1, *BOX]]]


def test_a_difficult_box_counts_as_a_crowd(quantgate):
    assert prepared(quantgate, {"labels/a.xml": voc(more="<difficult>1</difficult>")}).tolist() == [[[0, *BOX, 1]]]


def reversed_palette():
    image = Image.fromarray(1 - MASK)
    image.putpalette([200, 40, 90, 0, 0, 0])
    return encoded(image)


CVAT = {"SegmentationClass/a.png": COLOURED, "SegmentationObject/a.png": COLOURED, "labelmap.txt": LABEL_MAP}


@pytest.mark.parametrize(
    ("files", "more", "bolt"),
    [
        ({f"labels/{name}": content for name, content in CVAT.items()}, {}, 1),
        (
            {f"v/{name}": content for name, content in (CVAT | {"JPEGImages/a.jpg": PHOTO}).items()},
            {"source": "v", "labels": "v"},
            1,
        ),
        (
            {f"labels/{name}": content for name, content in CVAT.items()} | {"own": b"background\nnut\nbolt"},
            {"classes": "own"},
            2,
        ),
        ({"labels/a.png": reversed_palette(), "labelmap.txt": LABEL_MAP}, {"classes": "labelmap.txt"}, 1),
        ({"labels/a.png": COLOURED}, {"label_map": "#000000=0,#C8285A=7"}, 7),
        ({"labels/a.png": COLOURED}, {"label_map": "#c8285a=7,*=0"}, 7),
        (
            {"v/a.jpg": PHOTO, "v/a_mask.png": encoded(MASK), "v/_classes.csv": b"Pixel Value, Class\n0, x"},
            {"source": "v", "labels": "v"},
            1,
        ),
    ],
)
def test_each_export_gives_the_same_mask(quantgate, files, more, bolt):
    np.testing.assert_array_equal(prepared(quantgate, files, **more), [MASK * bolt])


def test_masks_beside_the_photos_are_never_calibrated_on(quantgate):
    files = {"a.jpg": PHOTO, "a_mask.png": encoded(MASK), "_classes.csv": b"Pixel Value, Class\n0, x"}
    assert quantgate.sample(dataset=tree(quantgate.folder / "train", files), count=1).summary["pool"] == 1


@pytest.mark.parametrize(
    ("files", "labels", "cause"),
    [
        ({"labels/a.png": COLOURED}, "labels", "--label-map '#000000=0,#c8285a=1'"),
        ({"labels/a.xml": voc(corners=[60, 20, 40, 30])}, "labels", "object 1 does not lie in its image"),
        ({"labels/a.xml": voc()[:-3]}, "labels", "is not valid XML"),
        (
            {"labels/a.txt": b"0 0.5 0.5 0.4 0.4 0.5 0.4 0.4 0.5"},
            "labels",
            "could be a polygon, or a box with key points",
        ),
        ({"annotations.xml": b"<annotations/>"}, "annotations.xml", "is one XML file"),
        ({"tasks.json": b'[{"annotations": []}]'}, "tasks.json", "Label Studio's own JSON"),
        ({"labels/task-1-annotation-1-by-1-tag-bolt-0.png": COLOURED}, "labels", "Label Studio's brush export"),
        ({"labels/result.json": b"{}"}, "labels", 'if "result.json" is COCO JSON'),
    ],
)
def test_an_export_that_cannot_be_read_is_named(quantgate, files, labels, cause):
    with refused(cause):
        prepared(quantgate, files, labels=labels)


@pytest.mark.parametrize(
    "text",
    [
        "path: ../data  # The root.\ntrain: images/train\nnames:\n  0: cat\n  1: no\n  3: sea lion\n",
        "nc: 4\nnames: ['cat', 'no', '(unused 2)', 'sea lion']\nroboflow:\n  version: 1\n",
        "0  cat\n1  no\n3  sea lion\n",
        "item {\n  id: 1\n  name: 'cat'\n}\nitem {\n id: 2 name: 'no' }\n"
        "item {\n name: '/m/1'\n id: 4\n display_name: 'sea lion'\n}",
    ],
)
def test_a_class_keeps_its_number_in_every_form_of_list(quantgate, text):
    source, classes = quantgate.npz(x=np.eye(2), label=[0, 3]), tree(quantgate.folder, {"list": text.encode()}) / "list"
    dataset = quantgate.dataset(source=source, classes=classes)
    assert stored(dataset, "dataset.json")["description"]["classes"] == ["cat", "no", "(unused 2)", "sea lion"]


@pytest.mark.parametrize("suffix", ["npz", "tfrec"])
def test_boxes_that_were_written_out_come_back_the_same(quantgate, suffix):
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 160, "height": 80}],
        "categories": [{"id": 3, "name": "van"}],
        "annotations": [{"image_id": 1, "category_id": 3, "bbox": [20, 20, 40, 30]}],
    }
    folder = tree(quantgate.folder, {"images/a.jpg": PHOTO, "coco.json": json.dumps(coco).encode()})
    written = folder / f"boxes.{suffix}"
    first = quantgate.dataset(source=folder / "images", labels=folder / "coco.json", output=written)
    before, after = (stored(each, "dataset.json")["description"] for each in (first, quantgate.dataset(source=written)))
    assert [after.get(key) for key in ("target", "classes", "class_ids")] == [before["target"], ["van"], [3]]
    outputs = quantgate.npz("shares", y=[[[0.125, 0.25, 0.375, 0.625, 0.9, 0]]])
    evaluation = quantgate.evaluate(reference=outputs, candidate=outputs, dataset=written, task="detection")
    assert evaluation.summary["metrics"]["map"]["reference"] == pytest.approx(1)


NAMES = st.lists(st.from_regex(r"[a-zé][a-z0-9 _-]{0,8}[a-z]", fullmatch=True), min_size=1, max_size=5, unique=True)
CORNERS = st.tuples(st.integers(0, 70), st.integers(0, 30), st.integers(80, 160), st.integers(40, 80))


@settings(max_examples=30)
@given(NAMES, st.booleans())
def test_any_names_survive_yaml_and_cvats_label_map(tmp_path_factory, names, numbered):
    path = tmp_path_factory.getbasetemp() / "names"
    path.write_text(yaml.safe_dump({"val": "images", "names": dict(enumerate(names)) if numbered else names}))
    assert read_classes(path).names == names
    path.write_text("".join(f"{name}:{number},2,3::\n" for number, name in enumerate(names)))
    assert read_classes(path)[:2] == (names, {number << 16 | 0x0203: number for number in range(len(names))})


@settings(max_examples=40)
@given(st.lists(CORNERS, min_size=1, max_size=4), st.integers(0, 5))
def test_any_box_is_the_same_in_voc_in_yolo_with_key_points_and_as_a_polygon(tmp_path_factory, boxes, points):
    from airflow_plugin.core.data.labels.voc import read_voc
    from airflow_plugin.core.data.labels.yolo import read_yolo

    folder, shares = tmp_path_factory.getbasetemp(), np.divide(boxes, [160, 80, 160, 80])
    for row, (x1, y1, x2, y2) in enumerate(shares.tolist()):
        centred = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, *[x1, y2, 2] * points]
        for kind, numbers in {"pose": centred, "polygon": [x1, y1, x2, y1, x2, y2, *[x1, y2] * points]}.items():
            (folder / f"{row}.{kind}").write_text(" ".join(map(str, [0, *numbers])))
        (folder / f"{row}.xml").write_bytes(voc(corners=boxes[row]))
    for kind, read, more in (("xml", read_voc, []), ("pose", read_yolo, [None]), ("polygon", read_yolo, [False])):
        found = read(folder, {row: f"{row}.{kind}" for row in range(len(boxes))}, len(boxes), None, *more)
        np.testing.assert_allclose(np.array(found.boxes)[:, 0, 1:5], shares, atol=1e-9)
