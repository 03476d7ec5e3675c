"""Small ONNX models, written node by node as another exporter might, and the bare runtime's answers."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

onnxruntime.disable_telemetry_events()


def value(name, *shape, dtype="float32"):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def save(path, nodes, inputs, outputs, constants=None, opset=17, **options):
    stored = [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()]
    graph = helper.make_graph(nodes, "model", inputs, outputs, stored)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path, **options)
    return path


def convolutions(path, hardness=1, seed=0, **options):
    """Three convolutions on [3, 8, 8], with no names and an old opset. `hardness` scales one channel of the second."""
    random = np.random.default_rng(seed)
    shapes = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3), "w3": (16, 16, 1, 1), "w4": (10, 16)}
    constants = {
        name: (random.normal(size=shape) / np.prod(shape[1:]) ** 0.5).astype("f") for name, shape in shapes.items()
    }
    constants |= {name: random.uniform(0.5, 1.5, 16).astype("f") for name in ("gamma", "beta", "mean", "variance")}
    constants["w2"][0] *= hardness
    constants["w3"][:, 0] /= hardness
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["first"]),
        helper.make_node("BatchNormalization", ["first", "gamma", "beta", "mean", "variance"], ["normal"]),
        helper.make_node("Relu", ["normal"], ["a"]),
        helper.make_node("Conv", ["a", "w2"], ["second"]),
        helper.make_node("Relu", ["second"], ["b"]),
        helper.make_node("Conv", ["b", "w3"], ["third"]),
        helper.make_node("GlobalAveragePool", ["third"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w4"], ["y"], transB=1),
    ]
    return save(path, nodes, [value("x", "n", 3, 8, 8)], [value("y", "n", 10)], constants, 11, **options)


def images(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3, 8, 8)).astype("f")


def tokens(path):
    """Two integer inputs of any length."""
    random = np.random.default_rng(0)
    constants = {"table": random.normal(size=(256, 64)).astype("f"), "w": random.normal(size=(64, 32)).astype("f")}
    nodes = [
        helper.make_node("Add", ["ids", "shift"], ["shifted"]),
        helper.make_node("Gather", ["table", "shifted"], ["vectors"], "embedding"),
        helper.make_node("MatMul", ["vectors", "w"], ["mixed"], "mixing"),
        helper.make_node("ReduceMean", ["mixed"], ["y"], axes=[1], keepdims=0),
    ]
    inputs = [value(name, "n", "length", dtype="int64") for name in ("ids", "shift")]
    return save(path, nodes, inputs, [value("y", "n", 32)], constants)


def onnx_of(result):
    return Path(result.uri, "1", "model.onnx")


def bare_session_outputs(model, samples):
    """The first output for each sample, from a session with every default."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    batches = ({name: array[np.newaxis] for name, array in sample.items()} for sample in samples)
    return np.concatenate([session.run(None, batch)[0] for batch in batches])


def operators_that_run(model, folder):
    """The operators that ONNX Runtime makes of the file when it loads it."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "loaded.onnx"), 3
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return [node.op_type for node in onnx.load(folder / "loaded.onnx").graph.node]
