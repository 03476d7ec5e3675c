"""ONNX graphs in the forms that exporters write. The float model's bare session gives the expected values."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from tests.support import onnx_graphs as graphs
from tests.support.onnx_graphs import WIDTH, normal
from tests.support.onnx_models import bare_session_outputs, onnx_of, save, value
from tests.support.running import evaluate_models, refused, stored

pytestmark = pytest.mark.slow
ROWS = normal(60, WIDTH, seed=9)
DENSE_FORMS = [
    ("Gemm", ("n", WIDTH)),
    ("MatMul", ("n", WIDTH)),
    ("MatMul", (1, 3, WIDTH)),
    ("MatMul", ("n", "t", WIDTH)),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "float.onnx"


def relative_error(model, candidate, x):
    expected, actual = (bare_session_outputs(side, [{"x": row} for row in x]) for side in (model, onnx_of(candidate)))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def rows_for(quantgate, shape):
    return quantgate.npz(x=ROWS if len(shape) == 2 else ROWS.reshape(-1, 3, WIDTH))


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
@pytest.mark.parametrize(("form", "shape"), DENSE_FORMS)
def test_dense_layers_line_up_under_the_users_names_however_they_are_written(quantgate, path, form, shape, mode):
    model, data = graphs.residual_blocks(path, form, shape), rows_for(quantgate, shape)
    candidate = quantgate.quantize(model=model, calibration=data, mode=mode)
    layers = stored(evaluate_models(quantgate, model, candidate, data), "evaluation.json")["layers"]
    assert [layer["name"] for layer in layers] == ["dense0", "skip0", "dense1", "skip1", "dense2", "skip2"]
    assert min(layer["sqnr_db"] for layer in layers) > 25


@pytest.mark.parametrize(("form", "shape"), DENSE_FORMS)
def test_a_hard_dense_layer_is_named_and_can_be_kept_in_float_by_that_name(quantgate, path, form, shape):
    model, data = graphs.residual_blocks(path, form, shape, hardness=3000), rows_for(quantgate, shape)
    findings = evaluate_models(quantgate, model, quantgate.quantize(model=model, calibration=data), data).summary[
        "findings"
    ]
    assert 'The layer "dense1" has unequal channels' in [finding["title"] for finding in findings]
    kept = quantgate.quantize(model=model, calibration=data, keep_float="dense1").summary
    assert [name.split()[1] for name in kept["float_operators"]] == ["(dense1)"]


def test_layers_line_up_in_a_file_that_onnx_runtimes_own_tools_made(quantgate, path, tmp_path):
    from onnxruntime import quantization

    model, data = graphs.residual_blocks(path, "MatMul", ("n", WIDTH)), quantgate.npz(x=ROWS)
    quantization.quant_pre_process(model, tmp_path / "fused.onnx", skip_symbolic_shape=True)
    quantization.quantize_dynamic(tmp_path / "fused.onnx", tmp_path / "theirs.onnx", reduce_range=True)
    layers = stored(evaluate_models(quantgate, model, tmp_path / "theirs.onnx", data), "evaluation.json")["layers"]
    assert (len(layers), min(layer["sqnr_db"] for layer in layers) > 25) == (6, True)


@pytest.mark.parametrize("mode", ["int8", "int16", "dynamic"])
@pytest.mark.parametrize(
    ("build", "x"),
    [
        (graphs.tied_autoencoder, ROWS),
        (graphs.one_matrix_twice, ROWS),
        (graphs.tied_embedding, np.arange(20)),
        (graphs.branch_after_a_relu, ROWS),
        (graphs.relu_after_a_reshape, ROWS),
        (graphs.clipped_above_zero, ROWS),
        (graphs.clipped_below_zero, ROWS),
        (graphs.one_column, ROWS),
        (graphs.names_like_the_quantisers, ROWS),
        (graphs.embedding_of_a_year, np.arange(2015, 2025)),
    ],
)
def test_the_quantised_model_answers_as_the_float_one_does(quantgate, path, build, x, mode):
    candidate = quantgate.quantize(model=build(path), calibration=quantgate.npz(x=x), mode=mode)
    assert relative_error(path, candidate, x) < 0.04


def test_a_layer_in_float_is_not_traced_with_the_range_of_a_later_one(quantgate, path):
    model, data = graphs.relu_after_a_transpose(path), quantgate.npz(x=ROWS.reshape(-1, 4, 2, 2))
    candidate = quantgate.quantize(model=model, calibration=data, keep_float="first")
    layers = stored(evaluate_models(quantgate, model, candidate, data), "evaluation.json")["layers"]
    assert min(layer["sqnr_db"] for layer in layers) > 25


def test_arithmetic_on_shapes_is_no_float_operator(quantgate, path):
    candidate = quantgate.quantize(model=graphs.reshaped_by_arithmetic(path), calibration=quantgate.npz(x=ROWS))
    assert (candidate.summary["operators"], candidate.summary["float_operators"]) == (1, [])


def test_a_shared_weight_is_stored_once_unless_one_of_its_layers_stays_in_float(quantgate, path):
    given = {"model": graphs.one_matrix_twice(path), "calibration": quantgate.npz(x=ROWS)}
    stored_tensors = onnx.load(onnx_of(quantgate.quantize(**given))).graph.initializer
    assert sum(len(tensor.dims) == 2 for tensor in stored_tensors) == 1
    kept = quantgate.quantize(**given, keep_float="second").summary
    assert ("MatMul (second)" in kept["float_operators"], kept["float_weights"]) == (True, 0.5)


def test_an_lstm_in_mode_dynamic_does_not_overflow_and_is_traced(quantgate, path):
    model, x = graphs.last_state_of_an_lstm(path), np.random.default_rng(0).uniform(0.3, 0.4, (40, WIDTH)).astype("f")
    candidate = quantgate.quantize(model=model, mode="dynamic")
    assert relative_error(model, candidate, x) < 0.01
    evaluation = stored(evaluate_models(quantgate, model, candidate, quantgate.npz(x=x)), "evaluation.json")
    assert [layer["name"] for layer in evaluation["layers"]] == ["state"]
    assert "integer_overflow" not in [finding["code"] for finding in evaluation["findings"]]


def test_an_lstm_that_stays_in_float_fails_and_the_mode_that_reaches_it_is_named(quantgate, path):
    model, pool = graphs.last_state_of_an_lstm(path, with_a_head=True), quantgate.npz("pool", x=ROWS[:10])
    evaluation = evaluate_models(
        quantgate, model, quantgate.quantize(model=model, calibration=pool), quantgate.npz(x=ROWS)
    )
    verdict = quantgate.gate(evaluation=evaluation, min_sqnr_db=10).summary
    assert (verdict["verdict"], "barely quantised" in verdict["reason"]) == ("fail", True)
    assert "`--mode dynamic`" in verdict["reason"]


def test_layers_in_branches_are_quantised_in_mode_dynamic_and_are_counted(quantgate, path, tmp_path):
    model = graphs.weights_only_in_branches(path)
    candidate = quantgate.quantize(model=model, mode="dynamic")
    assert (candidate.summary["float_weights"], relative_error(model, candidate, ROWS) < 0.02) == (0, True)
    assert quantgate.quantize(model=onnx_of(candidate)).summary["found_mode"] == "dynamic"
    partly = quantgate.quantize(model=graphs.branch_after_a_relu(path), calibration=quantgate.npz(x=ROWS))
    assert {"MatMul (left)", "MatMul (right)"} <= set(partly.summary["float_operators"])


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_a_model_that_cannot_be_quantised_gets_its_cause(quantgate, path, mode):
    given = {"calibration": quantgate.npz(x=ROWS), "mode": mode}
    with refused("weights are float16", "float32"):
        quantgate.quantize(model=graphs.in_float16(path), **given)
    regressor = helper.make_node("LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", coefficients=[1.0] * WIDTH)
    graph = helper.make_graph([regressor], "model", [value("x", "n", WIDTH)], [value("y", "n", 1)])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("ai.onnx.ml", 1)], ir_version=8), path)
    with refused("nothing was quantised"):
        quantgate.quantize(model=path, **given)


def test_the_advice_for_a_dynamic_model_names_what_an_onnx_takes(quantgate, path):
    model, data = graphs.residual_blocks(path, "Gemm", ("n", WIDTH), hardness=3000), quantgate.npz(x=ROWS)
    candidate = quantgate.quantize(model=model, mode="dynamic", per_channel=False)
    findings = evaluate_models(quantgate, model, candidate, data).summary["findings"]
    (advice,) = [finding["next_step"] for finding in findings if finding["code"] == "layer"]
    assert ("float16" in advice, "--keep-float dense1" in advice) == (False, True)


def test_a_list_of_boxes_keeps_its_axis_when_it_has_one_box_or_none(quantgate, path):
    counts = np.resize([0, 1, 2, 3], 40)
    x = np.tile(
        np.array([[0.1, 0.1, 0.3, 0.3, 0, 0], [0.4, 0.4, 0.6, 0.6, 0, 0], [0.7, 0.7, 1, 1, 0, 0]], "f"), (40, 1, 1)
    )
    is_labelled = np.arange(3) < counts[:, None]
    x[..., 4] = is_labelled * np.random.default_rng(0).uniform(0.7, 1, (40, 3))
    data = quantgate.npz(x=x, label=np.dstack([is_labelled - 1, x[..., :4]]))
    candidate = quantgate.quantize(model=graphs.sure_boxes(path), calibration=data)
    assert quantgate.record(model=path, dataset=data).summary["outputs"]["y"]["shape"] == [-1, 6]
    evaluation = evaluate_models(quantgate, path, candidate, data, task="detection")
    assert [evaluation.summary["metrics"]["map50"][side] for side in ("reference", "candidate")] == pytest.approx(
        [1, 1]
    )
    # Two models may keep other rows, so what follows the choice cannot be compared value by value.
    assert [layer["name"] for layer in stored(evaluation, "evaluation.json")["layers"]] == ["head"]


def test_a_recording_has_the_bits_of_one_thread_however_the_cores_are_split(quantgate, path):
    model, x = graphs.padded_convolution(path), normal(4, 64, 100)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    expected = np.concatenate([session.run(None, {"x": sample[None]})[0] for sample in x])
    for split in ({}, {"workers": 1}, {"threads": 2}):
        recorded = quantgate.arrays("record", model=model, dataset=quantgate.npz(x=x), reuse=False, **split)
        np.testing.assert_array_equal(recorded["y"], expected)


def test_a_model_that_refuses_made_up_integers_is_served_all_the_same(quantgate, path):
    data = quantgate.npz(x=np.arange(2015, 2025))
    test = quantgate.load_test(model=graphs.embedding_of_a_year(path), dataset=data, requests=100, protocol="oip")
    assert test.summary["valid"]


def test_wrong_answers_to_batches_name_the_batch_as_a_cause(quantgate, path):
    candidate, data = quantgate.quantize(model=graphs.one_matrix_twice(path), mode="dynamic"), quantgate.npz(x=ROWS)
    given = {"model": candidate, "dataset": data, "recording": quantgate.record(model=candidate, dataset=data)}
    test = quantgate.load_test(**given, requests=100, batch_size=2, protocol="oip")
    assert "depend on the other samples of a batch" in " ".join(test.summary["invalid_reasons"])


@pytest.mark.parametrize("protocol", ["oip", "tensorflow_serving"])
def test_a_model_whose_input_has_no_batch_axis_is_served(quantgate, path, protocol):
    model, data = graphs.without_a_batch_axis(path), quantgate.npz(x=ROWS)
    recording = quantgate.record(model=model, dataset=data)
    test = quantgate.load_test(model=model, dataset=data, recording=recording, requests=100, protocol=protocol).summary
    assert (test["valid"], test["answers_checked"]) == (True, 100)
    with refused("if that axis is no batch, give dataset"):
        quantgate.load_test(model=model, requests=100, protocol=protocol)


def test_a_list_that_the_file_calls_a_batch_gets_a_note_with_the_remedy(quantgate, path):
    model = onnx.load(graphs.sure_boxes(path))
    for end in (model.graph.input[0], model.graph.output[0]):
        end.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, path)
    x = np.tril(np.ones((3, 3), "f"))[..., None].repeat(6, axis=2)
    (note,) = quantgate.record(model=path, dataset=quantgate.npz(x=x), batch_size=1).summary["notes"]
    assert "a name of its own" in note


def test_a_verdict_on_an_onnx_names_no_kernels_of_litert(quantgate, path):
    model, data = graphs.one_matrix_twice(path), quantgate.npz(x=ROWS)
    evaluation = evaluate_models(quantgate, model, quantgate.quantize(model=model, mode="dynamic"), data)
    assert "kernels" not in quantgate.gate(evaluation=evaluation, min_sqnr_db=20).summary["provenance"]["settings"]


def test_a_check_for_integers_only_does_not_pass_the_closest_trial_with_its_float_operators(quantgate, path):
    given = ["--model", graphs.branch_after_a_relu(path), "--calibration", quantgate.npz("pool", x=normal(30, WIDTH))]
    limits = ["--min-sqnr-db", 10, "--repair", "--integer-only", "--max-trials", 2]
    status, printed = quantgate.main("check", *given, "--dataset", quantgate.npz(x=ROWS), *limits)
    assert (status, "float operators" in printed) == (1, True)


@pytest.mark.parametrize("arguments", [{"mode": "dynamic"}, {"keep_float": "second"}])
def test_a_model_too_large_for_one_file_is_edited_beside_its_data(quantgate, path, monkeypatch, arguments):
    monkeypatch.setattr("airflow_plugin.core.backends.onnx.reading.LARGEST_SINGLE_FILE_BYTES", 0)
    x = normal(30, 4 * WIDTH)  # Only a tensor of over 1 kB goes into a data file.
    model = graphs.one_matrix_twice(path, width=4 * WIDTH)
    candidate = quantgate.quantize(model=model, calibration=quantgate.npz(x=x), **arguments)
    assert len(list(onnx_of(candidate).parent.iterdir())) > 1
    assert relative_error(model, candidate, x) < 0.04


def test_a_layer_that_the_runtime_has_no_integer_kernel_for_counts_as_float(quantgate, path):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["mixed"], "mix"),
        helper.make_node("ConvTranspose", ["mixed", "w"], ["y"], "up"),
    ]
    random = np.random.default_rng(0)
    ends = [value("x", "n", 4, 5, 5)], [value("y", "n", 4, 5, 5)]
    model = save(path, nodes, *ends, {"w": random.normal(size=(4, 4, 2, 2)).astype("f")})
    candidate = quantgate.quantize(model=model, calibration=quantgate.npz(x=random.random((9, 4, 5, 5), "f")))
    assert candidate.summary["float_operators"] == ["ConvTranspose (up)"]
