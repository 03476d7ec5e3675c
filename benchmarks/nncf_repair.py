"""NNCF's accuracy control with its defaults, on a float .tflite that OpenVINO reads. It runs in NNCF's environment.

Usage: python nncf_repair.py MODEL CALIBRATION TUNING HELD_OUT BUDGET
"""

import json
import sys
import time

import nncf
import numpy as np
import openvino

IN_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}


def samples(path):
    arrays = np.load(path)
    return list(zip(arrays["x"][:, np.newaxis], arrays["label"], strict=True))


def top1(compiled, items):
    request = compiled.create_infer_request()
    return float(np.mean([request.infer(image)[0].argmax() == label for image, label in items]))


def has_float_weights(operation):
    source = operation.input_value(1).get_node()
    while source.get_type_name() not in ("Constant", "FakeQuantize"):
        source = source.input_value(0).get_node()
    return source.get_type_name() == "Constant" and source.get_element_type().is_real()


def main(model_path, calibration, tuning, held_out, budget):
    core = openvino.Core()
    model = core.read_model(model_path)
    datasets = [nncf.Dataset(samples(path), lambda item: item[0]) for path in (calibration, tuning)]
    repaired = nncf.quantize_with_accuracy_control(model, *datasets, top1, max_drop=float(budget))
    finished = time.time()
    before, after = (
        top1(core.compile_model(side, "CPU", IN_FLOAT32), samples(held_out))
        for side in (core.read_model(model_path), repaired)
    )
    kinds = ("Convolution", "GroupConvolution", "MatMul")
    weighted = [operation for operation in repaired.get_ops() if operation.get_type_name() in kinds]
    in_float = sum(map(has_float_weights, weighted))
    print(json.dumps({"finished": finished, "drop": before - after, "in_float": in_float, "layers": len(weighted)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
