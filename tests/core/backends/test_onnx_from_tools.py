"""Files as Optimum, ONNX Runtime's own tools and scikit-learn's converter write them."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node as node

from tests.support import onnx_graphs as graphs
from tests.support.onnx_models import bare_session_outputs, convolutions, images, onnx_of, save, value
from tests.support.running import evaluate_models, refused, stored

ROWS = graphs.normal(200, graphs.WIDTH)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def importing(path, domain):
    model = onnx.load(path)
    model.opset_import.append(helper.make_opsetid(domain, 1))
    onnx.save(model, path)
    return path


def dense(path):
    nodes = [
        node("MatMul", ["x", "w"], ["a"], "first"),
        node("Tanh", ["a"], ["t"]),
        node("MatMul", ["t", "v"], ["y"], "second"),
    ]
    return graphs.on_rows(path, nodes, {"w": graphs.matrix(0), "v": graphs.matrix(1)})


@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_fused_operators_are_quantised(quantgate, path, mode):
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("BiasGelu", ["a", "b"], ["g"], domain="com.microsoft"),
        node("MatMul", ["g", "v"], ["h"]),
        node("Tanh", ["h"], ["t"]),
        node("MatMul", ["t", "u"], ["y"]),
    ]
    constants = {"w": graphs.matrix(0), "b": ROWS[0], "v": graphs.matrix(1), "u": graphs.matrix(2)}
    model = importing(graphs.on_rows(path, nodes, constants), "com.microsoft")
    quantized = quantgate.quantize(model=model, mode=mode, calibration=quantgate.npz(x=ROWS))
    before, after = (bare_session_outputs(file, [{"x": row} for row in ROWS]) for file in (model, onnx_of(quantized)))
    assert (quantized.summary["float_weights"], np.abs(before - after).mean() < 0.03) == (0, True)


@pytest.mark.parametrize("keeps_float32_ends", [True, False])
def test_a_float16_candidate_is_judged(quantgate, path, keeps_float32_ends):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = convert_float_to_float16(onnx.load(dense(path)), keep_io_types=keeps_float32_ends)
    onnx.save(half, candidate := path.with_name("half.onnx"))
    data = quantgate.npz(x=ROWS, label=bare_session_outputs(path, [{"x": row} for row in ROWS]).argmax(axis=1))
    status, printed = quantgate.main(
        "check", "--model", path, "--candidate", candidate, "--dataset", data, "--max-accuracy-drop", "5%"
    )
    assert status == 0, printed


def test_a_layer_whose_bias_was_fused_into_the_next_is_not_blamed(quantgate, path):
    first, last = node("MatMul", ["x", "w"], ["product"], "first"), node("MatMul", ["active", "w"], ["y"], "second")
    constants = {"w": graphs.matrix(0), "b": 5 * ROWS[0]}
    plain = [node("Add", ["product", "b"], ["biased"]), node("Gelu", ["biased"], ["active"], domain="com.microsoft")]
    fused = [node("BiasGelu", ["product", "b"], ["active"], domain="com.microsoft"), node("Neg", ["x"], ["unread"])]
    sides = [
        importing(graphs.on_rows(path.with_stem(str(side)), [first, *nodes, last], constants), "com.microsoft")
        for side, nodes in enumerate((plain, fused))
    ]
    layers = stored(evaluate_models(quantgate, *sides, quantgate.npz(x=ROWS)), "evaluation.json")["layers"]
    assert min(layer["sqnr_db"] for layer in layers) > 60


def test_layers_inside_an_if_name_the_mode_that_reaches_them(quantgate, path):
    with refused("inside an If", "--mode dynamic"):
        quantgate.quantize(model=graphs.weights_only_in_branches(path), calibration=quantgate.npz(x=ROWS))


def test_a_zero_point_may_be_left_out(quantgate, path):
    nodes = [
        node("DequantizeLinear", ["x", "step"], ["real"]),
        node("DequantizeLinear", ["w", "step"], ["weights"]),
        node("MatMul", ["real", "weights"], ["product"]),
        node("QuantizeLinear", ["product", "step"], ["y"]),
    ]
    ends = [value("x", "n", 2, dtype="int8")], [value("y", "n", 2, dtype="uint8")]
    model = save(path, nodes, *ends, {"step": np.array(0.125, "f"), "w": np.int8([[8, 0], [0, -16]])})
    recording = quantgate.record(model=model, dataset=quantgate.npz(x=np.float32([[1.5, -2]])))
    facts = stored(recording, "recording.json")["model"]
    assert (facts["inputs"][0]["scale"], facts["outputs"][0]["scale"], facts["structure"]["mode"]) == (
        0.125,
        0.125,
        "int8",
    )


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_4_bit_weights_are_named_so(quantgate, path, form):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(dense(path)), block_size=16, quant_format=QuantFormat[form])
    quantizer.process()
    quantizer.model.model.ir_version = 10
    onnx.save(quantizer.model.model, candidate := path.with_name("int4.onnx"))
    summary = quantgate.quantize(model=candidate).summary
    assert (summary["found_mode"], summary["float_weights"]) == ("int4", 0)
    layers = stored(evaluate_models(quantgate, path, candidate, quantgate.npz(x=ROWS)), "evaluation.json")["layers"]
    assert {"first", "second"} <= {layer["name"] for layer in layers}


def test_a_text_beside_the_scores_is_passed_over(quantgate, path):
    names = [f"class {number}" for number in range(graphs.WIDTH)]
    nodes = [
        node("MatMul", ["x", "w"], ["y"]),
        node("ArgMax", ["y"], ["best"], axis=1, keepdims=0),
        node("LabelEncoder", ["best"], ["name"], domain="ai.onnx.ml", classes_strings=names),
    ]
    outputs = [helper.make_tensor_value_info("name", onnx.TensorProto.STRING, ["n"]), value("y", "n", graphs.WIDTH)]
    model = importing(
        save(path, nodes, [value("x", "n", graphs.WIDTH)], outputs, {"w": graphs.matrix(0)}), "ai.onnx.ml"
    )
    data = quantgate.npz(x=ROWS, label=(ROWS @ graphs.matrix(0)).argmax(axis=1))
    evaluation = evaluate_models(quantgate, model, quantgate.quantize(model=model, mode="dynamic"), data)
    assert evaluation.summary["metrics"]["top1"]["reference"] == 1


@pytest.mark.parametrize("mode", ["int8", "int16", "dynamic"])
def test_a_quantised_file_asks_no_more_of_the_runtime_than_it_uses(quantgate, path, mode):
    quantized = quantgate.quantize(model=convolutions(path), mode=mode, calibration=quantgate.npz(x=images(9)))
    model = onnx.load(onnx_of(quantized))
    imports = {entry.domain: entry.version for entry in model.opset_import}
    assert (imports, model.ir_version) == ({"": 13} | ({"com.microsoft": 1} if mode == "int16" else {}), 8)
