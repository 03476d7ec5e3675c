"""NNCF's accuracy control on an .onnx, and the bare measurements that both sides get. NNCF has its own environment.

Usage: python -m benchmarks.nncf_onnx classifier|transformer|detector MODEL CALIBRATION TUNING BUDGET OUTPUT
"""

import sys

import numpy as np
import onnx
import onnxruntime

from tests.support.coco import mean_average_precisions
from tests.support.own_code import fastest_det

SIDE = 352


def samples(path):
    arrays = np.load(path)
    return list(zip(arrays["image"][:, np.newaxis], arrays["label"], strict=True))


def outputs(model, items):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return [session.run(None, {session.get_inputs()[0].name: image})[0] for image, _ in items]


def top1(model, items):
    items = list(items)
    return float(np.mean(np.concatenate(outputs(model, items)).argmax(axis=1) == [label for _, label in items]))


def detections(model, items):
    return [fastest_det({"y": head}) for head in outputs(model, items)]


def mean_average_precision(model, items):
    """By the bare session and pycocotools, which takes pixels."""
    items = list(items)
    labels = [boxes * [1, *[SIDE] * 4, 1][: boxes.shape[1]] for _, boxes in items]
    return float(
        mean_average_precisions(labels, [found * [*[SIDE] * 4, 1, 1] for found in detections(model, items)])[0]
    )


def labelled_by(model, items):
    """The images with the model's own confident detections as their labels."""
    confident = [found[found[:, 4] > 0.5][:, [5, 0, 1, 2, 3]] for found in detections(model, items)]
    return [(image, boxes) for (image, _), boxes in zip(items, confident, strict=True)]


def main(kind, model_path, calibration, tuning, budget, output):
    import nncf

    model = onnx.load(model_path)
    if kind == "detector":  # For per-channel weights, as ours has.
        model = onnx.version_converter.convert_version(model, 13)
    name = model.graph.input[0].name
    datasets = [nncf.Dataset(samples(path), lambda item: {name: item[0]}) for path in (calibration, tuning)]
    options = {
        "classifier": {"validation_fn": top1},
        "transformer": {"validation_fn": top1, "model_type": nncf.ModelType.TRANSFORMER},
        "detector": {"validation_fn": mean_average_precision, "drop_type": nncf.DropType.RELATIVE},
    }
    onnx.save(nncf.quantize_with_accuracy_control(model, *datasets, max_drop=float(budget), **options[kind]), output)


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    main(*sys.argv[1:])
