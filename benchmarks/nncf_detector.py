"""NNCF's accuracy control with its defaults, on the FastestDet detector. It runs in NNCF's environment.

Usage: python -m benchmarks.nncf_detector MODEL CALIBRATION TUNING RELATIVE_BUDGET OUTPUT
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
    boxes_in_pixels = arrays["label"].copy()
    boxes_in_pixels[..., 1:5] *= SIDE
    return list(zip(arrays["image"][:, np.newaxis], boxes_in_pixels, strict=True))


def detections(model, items):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    name = session.get_inputs()[0].name
    return [fastest_det({"y": session.run(None, {name: image})[0]}) * [*[SIDE] * 4, 1, 1] for image, _ in items]


def mean_average_precision(model, items):
    """By the bare session and pycocotools."""
    items = list(items)
    return float(mean_average_precisions([boxes for _, boxes in items], detections(model, items))[0])


def labelled_by(model, items):
    """The images with the model's own confident detections as their labels."""
    confident = [found[found[:, 4] > 0.5][:, [5, 0, 1, 2, 3]] for found in detections(model, items)]
    return [(image, boxes) for (image, _), boxes in zip(items, confident, strict=True)]


def main(model_path, calibration, tuning, budget, output):
    import nncf

    model = onnx.version_converter.convert_version(onnx.load(model_path), 13)  # For per-channel weights, as ours has.
    name = model.graph.input[0].name
    datasets = [nncf.Dataset(samples(path), lambda item: {name: item[0]}) for path in (calibration, tuning)]
    relative = {"max_drop": float(budget), "drop_type": nncf.DropType.RELATIVE}
    onnx.save(nncf.quantize_with_accuracy_control(model, *datasets, mean_average_precision, **relative), output)


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    main(*sys.argv[1:])
