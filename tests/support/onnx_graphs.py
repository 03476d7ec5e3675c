"""Tiny ONNX models, each with one trait that real exports have. All have the input "x" and the output "y"."""

import numpy as np
from onnx import helper
from onnx.helper import make_node as node

from tests.support.onnx_models import save, value

WIDTH = 16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def matrix(seed, columns=WIDTH):
    return normal(WIDTH, columns, seed=seed) / np.float32(WIDTH**0.5)


def on_rows(path, nodes, constants, columns=WIDTH, dtype="float32"):
    ends = [value("x", "n", WIDTH, dtype=dtype)], [value("y", "n", columns, dtype=dtype)]
    return save(path, nodes, *ends, constants)


def residual_blocks(path, dense_form, shape, hardness=1):
    """Each dense layer is a "Gemm", or a "MatMul" and an Add. `hardness` scales one channel of the middle one."""
    nodes, constants, source = [], {}, "x"
    for number in range(3):
        name, result = f"dense{number}", "y" if number == 2 else f"sum{number}"
        weights, bias = f"weights{number}", f"bias{number}"
        constants |= {weights: matrix(number), bias: normal(WIDTH, seed=number) / 10}
        if dense_form == "Gemm":
            nodes.append(node("Gemm", [source, weights, bias], [f"biased{number}"], name))
        else:
            nodes.append(node("MatMul", [source, weights], [f"product{number}"], name))
            nodes.append(node("Add", [bias, f"product{number}"], [f"biased{number}"], f"{name}/BiasAdd"))
        nodes.append(node("Relu", [f"biased{number}"], [f"active{number}"], f"relu{number}"))
        nodes.append(node("Add", [f"active{number}", source], [result], f"skip{number}"))
        source = result
    constants["weights1"][:, 0] *= hardness
    return save(path, nodes, [value("x", *shape)], [value("y", *shape)], constants)


def tied_autoencoder(path):
    nodes = [
        node("Gemm", ["x", "w"], ["code"], "encoder"),
        node("Tanh", ["code"], ["squashed"]),
        node("Gemm", ["squashed", "w"], ["y"], "decoder", transB=1),
    ]
    return on_rows(path, nodes, {"w": matrix(0) * np.linspace(0.2, 1, WIDTH, dtype="f")})


def one_matrix_twice(path, width=WIDTH):
    nodes = [
        node("MatMul", ["x", "w"], ["once"], "first"),
        node("Tanh", ["once"], ["squashed"]),
        node("MatMul", ["squashed", "w"], ["y"], "second"),
    ]
    weights = normal(width, width) / np.float32(width**0.5)
    return save(path, nodes, [value("x", "n", width)], [value("y", "n", width)], {"w": weights})


def tied_embedding(path):
    nodes = [
        node("Gather", ["table", "x"], ["vector"], "embedding"),
        node("Gemm", ["vector", "table"], ["y"], transB=1),
    ]
    return save(path, nodes, [value("x", "n", dtype="int64")], [value("y", "n", 20)], {"table": normal(20, WIDTH)})


def _either_product(source):
    """A node that multiplies its source by "left" or by "right", by the sign of the first input's sum."""
    branches = {
        f"{branch}_branch": helper.make_graph(
            [node("MatMul", [source, side], [f"by_{side}"], side)], side, [], [value(f"by_{side}", "n", WIDTH)]
        )
        for branch, side in {"then": "left", "else": "right"}.items()
    }
    return [
        node("ReduceSum", ["x"], ["total"], keepdims=0),
        node("Greater", ["total", "zero"], ["is_positive"]),
        node("If", ["is_positive"], ["y"], "choice", **branches),
    ]


def branch_after_a_relu(path):
    nodes = [node("Gemm", ["x", "w"], ["biased"]), node("Relu", ["biased"], ["active"]), *_either_product("active")]
    return on_rows(path, nodes, {"w": matrix(0), "left": matrix(1), "right": matrix(1), "zero": np.zeros((), "f")})


def weights_only_in_branches(path):
    return on_rows(path, _either_product("x"), {"left": matrix(1), "right": matrix(2), "zero": np.zeros((), "f")})


def relu_after_a_reshape(path):
    nodes = [
        node("Gemm", ["x", "w"], ["biased"]),
        node("Reshape", ["biased", "shape"], ["moved"]),
        node("Relu", ["moved"], ["active"]),
        node("MatMul", ["active", "w2"], ["y"]),
    ]
    return on_rows(path, nodes, {"w": matrix(0), "w2": matrix(1), "shape": np.array([-1, WIDTH])})


def clipped(path, low, high):
    nodes = [node("MatMul", ["x", "w"], ["product"]), node("Clip", ["product", "low", "high"], ["y"])]
    return on_rows(path, nodes, {"w": matrix(0), "low": np.array(low, "f"), "high": np.array(high, "f")})


def clipped_above_zero(path):
    return clipped(path, 1, 3)


def clipped_below_zero(path):
    return clipped(path, -3, -1)


def relu_after_a_transpose(path):
    """ONNX Runtime's optimiser moves the Relu's range back over the Transpose, to the first layer's output."""
    nodes = [
        node("Conv", ["x", "w"], ["convolved"], "first"),
        node("Transpose", ["convolved"], ["moved"], perm=[0, 1, 3, 2]),
        node("Relu", ["moved"], ["active"]),
        node("Conv", ["active", "w2"], ["y"], "second"),
    ]
    ends = [value("x", "n", 4, 2, 2)], [value("y", "n", 4, 2, 2)]
    return save(path, nodes, *ends, {"w": normal(4, 4, 1, 1), "w2": normal(4, 4, 1, 1, seed=1)})


def reshaped_by_arithmetic(path):
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Shape", ["x"], ["shape"]),
        node("Max", ["shape", "ones"], ["same_shape"]),
        node("Reshape", ["product", "same_shape"], ["y"]),
    ]
    return on_rows(path, nodes, {"w": matrix(0), "ones": np.array([1, 1])})


def one_column(path):
    return on_rows(path, [node("MatMul", ["x", "w"], ["y"], "head")], {"w": matrix(0, 1)}, columns=1)


def without_a_batch_axis(path):
    return save(path, [node("MatMul", ["x", "w"], ["y"])], [value("x", WIDTH)], [value("y", 3)], {"w": matrix(0, 3)})


def names_like_the_quantisers(path):
    nodes = [node("Gemm", ["x", "w"], ["hidden"], "dense"), node("Gemm", ["hidden", "w2"], ["y"], "dense_quant")]
    return on_rows(path, nodes, {"w": matrix(0), "w2": matrix(1)})


def in_float16(path):
    return on_rows(path, [node("Gemm", ["x", "w"], ["y"])], {"w": matrix(0).astype("e")}, dtype="float16")


def last_state_of_an_lstm(path, with_a_head=False):
    """Its weights are all near the top of their range, so that every sum that can overflow does."""
    nodes = [
        node("Unsqueeze", ["x", "axes"], ["steps"]),
        node("LSTM", ["steps", "w", "r"], ["", "state"], hidden_size=WIDTH),
        node("Squeeze", ["state", "axes"], ["last" if with_a_head else "y"]),
        *[node("MatMul", ["last", "head"], ["y"])] * with_a_head,
    ]
    head = {"head": normal(WIDTH, WIDTH)} if with_a_head else {}
    weights = np.random.default_rng(0).uniform(0.08, 0.1, (2, 1, 4 * WIDTH, WIDTH)).astype("f")
    return on_rows(path, nodes, {"w": weights[0], "r": weights[1], "axes": np.array([0]), **head})


def embedding_of_a_year(path):
    nodes = [node("Sub", ["x", "first_year"], ["place"]), node("Gather", ["table", "place"], ["y"])]
    constants = {"first_year": np.array(2015), "table": normal(10, WIDTH)}
    return save(path, nodes, [value("x", "n", dtype="int64")], [value("y", "n", WIDTH)], constants)


def sure_boxes(path):
    """Like a detector that ends in its suppression, it gives [boxes, 6] with no batch axis: its input's sure rows."""
    nodes = [
        node("Squeeze", ["x", "axes"], ["rows"]),
        node("MatMul", ["rows", "w"], ["boxes"], "head"),
        node("Gather", ["boxes", "score_column"], ["scores"], axis=1),
        node("Greater", ["scores", "least_score"], ["is_sure"]),
        node("Compress", ["boxes", "is_sure"], ["y"], axis=0),
    ]
    constants = {"axes": np.array([0]), "score_column": np.array(4), "least_score": np.array(0.5, "f")}
    return save(path, nodes, [value("x", 1, 3, 6)], [value("y", "boxes", 6)], constants | {"w": np.eye(6, dtype="f")})


def padded_convolution(path):
    """ONNX Runtime rounds this one differently on two threads than on one."""
    nodes = [node("Conv", ["x", "w"], ["y"], pads=[1, 1])]
    return save(path, nodes, [value("x", "n", 64, 100)], [value("y", "n", 64, 100)], {"w": normal(64, 64, 3)})
