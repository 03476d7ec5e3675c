"""A perfect detector scores 1 in each of Ultralytics' forms and under each numbering of its classes, or is refused."""

import json
import zipfile

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from tests.support import onnx_models
from tests.support.images import encoded, tree
from tests.support.running import refused, stored

RANDOM, COUNT, SIDE, ANCHORS = np.random.default_rng(0), 36, 32, 63
CORNERS = RANDOM.integers(8, 18, (COUNT, 2))[:, [0, 1, 0, 1]] + np.array([0.0, 0, 10, 12])
CLASSES, NAMES = np.arange(COUNT) % 3, ["bolt", "nut", "washer"]


def coco_dataset(quantgate, ids=(0, 1, 2), names=NAMES, classes=CLASSES, parent=(), **more):
    coco = {
        "images": [{"id": row, "file_name": f"{row:02}.png", "width": SIDE, "height": SIDE} for row in range(COUNT)],
        "categories": [
            *parent,
            *({"id": id_, "name": name, "supercategory": "parts"} for id_, name in zip(ids, names, strict=True)),
        ],
        "annotations": [
            {"image_id": row, "category_id": ids[label], "bbox": [*CORNERS[row, :2], 10, 12]}
            for row, label in enumerate(classes)
        ],
    }
    files = {f"photos/{row:02}.png": encoded(np.full((SIDE, SIDE, 3), row, "u1")) for row in range(COUNT)}
    folder = tree(quantgate.folder, files | {"coco.json": json.dumps(coco).encode()})
    return quantgate.dataset(source=folder / "photos", labels=folder / "coco.json", **more)


def finished(classes=CLASSES, more=0):
    rows = np.zeros((COUNT, 9, 6 + more))
    rows[:, 0] = np.column_stack([CORNERS, np.full(COUNT, 0.9), classes, RANDOM.uniform(2, 30, (COUNT, more))])
    return rows


def raw(more=0, low=-3, high=3, objectness=False):
    """One anchor holds the object. The others hold small boxes with low scores, as a trained head's do."""
    boxes = np.concatenate([RANDOM.uniform(6, SIDE, (COUNT, 2, ANCHORS)), np.full((COUNT, 2, ANCHORS), 5)], axis=1)
    boxes[:, :, 7] = np.column_stack([CORNERS[:, :2] + [5, 6], np.full((COUNT, 2), [10, 12])])
    scores = RANDOM.uniform(0, 0.6 if objectness else 0.0005, (COUNT, 3, ANCHORS))
    scores[:, :, 7] = 0.9 * np.eye(3)[CLASSES]
    sureness = [np.tile(0.95 * (np.arange(ANCHORS) == 7), (COUNT, 1, 1))] * objectness
    return np.concatenate([boxes, *sureness, scores, RANDOM.uniform(low, high, (COUNT, more, ANCHORS))], axis=1)


def evaluate(quantgate, dataset, outputs, **more):
    sides = [
        quantgate.npz(side, **{name: np.float32(values * factor) for name, values in outputs.items()})
        for side, factor in (("float", 1), ("int8", 1.0001))
    ]
    return quantgate.evaluate(reference=sides[0], candidate=sides[1], dataset=dataset, task="detection", **more)


def mean_average_precision(evaluation):
    return evaluation.summary["metrics"]["map"]["reference"]


def codes(evaluation):
    return [finding["code"] for finding in stored(evaluation, "evaluation.json")["findings"]]


@pytest.mark.parametrize(
    "outputs",
    [
        {"y": raw(32), "prototypes": RANDOM.normal(size=(COUNT, 32, 8, 8))},
        {"y": raw(objectness=True).swapaxes(1, 2)},
        {"y": finished()},
        {"y": finished(more=6)},
    ],
    ids=["segmentation", "YOLOv5", "end to end", "end to end with key points"],
)
def test_a_head_is_told_by_its_shape_and_values(quantgate, outputs):
    assert mean_average_precision(
        evaluate(quantgate, coco_dataset(quantgate), outputs, decoder="yolo")
    ) == pytest.approx(1)


@pytest.mark.parametrize(
    ("head", "decoder", "cause"),
    [
        (raw(6, 0, SIDE), "yolo", "as if it held key points"),
        (raw(6, 0, 1), "yolo", "as if it held key points"),
        (raw(1, -0.7, 2.3), "yolo", "an angle"),
        (raw()[:, :6].swapaxes(1, 2), None, "a centre and a size"),
    ],
    ids=["pose", "pose in shares", "rotated", "raw with two classes"],
)
def test_a_head_that_is_not_understood_is_refused(quantgate, head, decoder, cause):
    with refused(cause, "--decoder module:function"):
        evaluate(quantgate, coco_dataset(quantgate, ids=(1, 2, 3)), {"y": head}, decoder=decoder)


def exported(path, answers, **metadata):
    """The grey of a photo, in shares of white, picks its answer. So the model is right only if it is divided by 255."""
    nodes = [
        make_node("ReduceMean", ["images"], ["grey"], axes=[1, 2, 3], keepdims=0),
        make_node("Mul", ["grey", "white"], ["level"]),
        make_node("Round", ["level"], ["whole"]),
        make_node("Cast", ["whole"], ["row"], to=onnx.TensorProto.INT64),
        make_node("Gather", ["answers", "row"], ["output0"]),
    ]
    ends = [onnx_models.value("images", 1, 3, "height", "width")], [onnx_models.value("output0", 1, *answers.shape[1:])]
    model = onnx.load(
        onnx_models.save(path, nodes, *ends, {"white": np.array(255, "f"), "answers": np.float32(answers)})
    )
    usual = {"task": "detect", "stride": 32, "imgsz": [SIDE, SIDE], "names": dict(enumerate(NAMES))}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in (usual | metadata).items()})
    onnx.save(model, path)
    return path


def judged_with_no_flag(quantgate, model):
    dataset = coco_dataset(quantgate, model=quantgate.export(model=model, format="onnx"))
    recording = quantgate.record(model=model, dataset=dataset)
    return quantgate.evaluate(reference=recording, candidate=recording, dataset=dataset)


def centred(rows):
    return np.dstack(
        [(rows[..., :2] + rows[..., 2:4]) / 2 / SIDE, (rows[..., 2:4] - rows[..., :2]) / SIDE, rows[..., 4:]]
    )


@pytest.mark.parametrize(
    ("answers", "metadata"),
    [
        (raw(), {}),
        (raw(6, 0, SIDE), {"task": "pose", "kpt_shape": [2, 3], "head": "Pose"}),
        (finished(2 - CLASSES), {"end2end": True, "names": dict(enumerate(NAMES[::-1]))}),
        (centred(finished()), {"head": "RTDETRDecoder"}),
    ],
    ids=["raw", "pose", "end to end in another order", "RT-DETR"],
)
def test_an_export_from_ultralytics_needs_no_flag(quantgate, answers, metadata):
    evaluation = judged_with_no_flag(quantgate, exported(quantgate.folder / "yolo.onnx", answers, **metadata))
    assert mean_average_precision(evaluation) == pytest.approx(1)
    warnings = stored(quantgate.gate(evaluation=evaluation), "verdict.json").get("warnings", [])
    assert ("only_boxes" in [warning["code"] for warning in warnings]) == ("kpt_shape" in metadata)


@pytest.mark.parametrize(
    ("metadata", "cause"), [({"task": "obb"}, "rotated boxes"), ({"head": "Novel"}, '"Novel"'), ({}, "names 3 classes")]
)
def test_an_export_with_another_head_is_refused(quantgate, metadata, cause):
    with refused(cause):
        judged_with_no_flag(quantgate, exported(quantgate.folder / "yolo.onnx", raw(1), **metadata))


@pytest.mark.slow
def test_a_tflite_keeps_its_metadata_when_it_is_quantised(quantgate, zoo):
    (model := quantgate.folder / "yolo.tflite").write_bytes(zoo.dense().read_bytes())
    metadata = json.dumps({"task": "detect", "stride": 32, "names": {"0": "bolt"}})
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr("metadata.json", metadata)
    quantized = quantgate.quantize(model=model, calibration=quantgate.npz(x=np.eye(4, dtype="f")))
    assert stored(quantized, "model.json")["card"]["classes"] == ["bolt"]
    assert zipfile.ZipFile(f"{quantized.uri}/1/model.tflite").read("metadata.json").decode() == metadata


@pytest.mark.parametrize(
    ("ids", "parent", "answered"),
    [
        ((1, 2, 3), [{"id": 0, "name": "parts", "supercategory": "none"}], (0, 1, 2)),
        ((1, 2, 3), [{"id": 0, "name": "parts", "supercategory": "none"}], (1, 2, 3)),
        ((1, 13, 90), [], (0, 1, 2)),
        ((1, 13, 90), [], (0, 12, 89)),
        ((1, 13, 90), [], (1, 13, 90)),
    ],
)
def test_cocos_ids_are_matched_to_the_models_numbers(quantgate, ids, parent, answered):
    dataset = coco_dataset(quantgate, ids, parent=parent, like=coco_dataset(quantgate, ids, parent=parent))
    assert mean_average_precision(
        evaluate(quantgate, dataset, {"y": finished(np.take(answered, CLASSES))})
    ) == pytest.approx(1)


def test_a_raw_head_may_have_a_slot_for_each_of_cocos_ids(quantgate):
    head = np.insert(raw(), [4, 5, 5, 5], 0, axis=1)
    evaluation = evaluate(quantgate, coco_dataset(quantgate, (1, 5, 6)), {"y": head}, decoder="yolo")
    assert mean_average_precision(evaluation) == pytest.approx(1)


def test_a_shift_is_named_and_its_remedy_works(quantgate):
    evaluation = evaluate(quantgate, coco_dataset(quantgate), {"y": finished(CLASSES + 1)})
    assert "off by one" in quantgate.gate(evaluation=evaluation).summary["reason"]
    shifted = evaluate(quantgate, coco_dataset(quantgate, label_offset=1), {"y": finished(CLASSES + 1)})
    assert mean_average_precision(shifted) == pytest.approx(1)
    assert stored(shifted, "evaluation.json")["classes"][1:] == NAMES


@pytest.mark.parametrize(("answered", "code"), [((0, 2, 1), "class_order"), ((0, -1, -1), "unfound_classes")])
def test_a_reference_that_finds_few_of_the_classes_fails(quantgate, answered, code):
    evaluation = evaluate(quantgate, coco_dataset(quantgate), {"y": finished(np.take(answered, CLASSES))})
    checks = quantgate.gate(evaluation=evaluation, max_accuracy_drop=0.9).summary["checks"]
    assert (codes(evaluation), [check["name"] for check in checks if check["status"] == "fail"]) == ([code], [code])
