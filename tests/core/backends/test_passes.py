"""Each pass leaves the float answers as they are, helps where it should, and leaves alone what it cannot handle."""

import numpy as np
import onnx
import pytest
from onnx import helper

from airflow_plugin.core.backends.passes.clip_ranges import clip_ranges
from airflow_plugin.core.backends.passes.correct_bias import correct_bias
from airflow_plugin.core.backends.passes.equalize import equalize
from airflow_plugin.core.backends.passes.round_weights import round_weights
from airflow_plugin.core.backends.passes.smooth import smooth
from airflow_plugin.core.backends.passes.split_outputs import split_outputs
from airflow_plugin.core.backends.table import format_named
from tests.support import onnx_models
from tests.support.onnx_models import bare_session_outputs, onnx_of, save, value
from tests.support.running import bare_outputs, refused, stored
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow
CHANNELS = 8
X = np.random.default_rng(0).normal(size=(64, CHANNELS, CHANNELS, CHANNELS)).astype("f")
"""Its axes are equally long, so that a pass which takes the wrong one for the channels changes the answers."""
UNEVEN = np.array([300, 1, 1, 1, 1, 1, 1, 1], "f")


class Samples(list):
    def some(self, count):
        return Samples(self[:count])

    def fed_to(self, runtime):
        return [{runtime.inputs[0].name: sample["x"]} for sample in self]


def answers(path, x=X):
    return bare_outputs(path, x) if path.suffix == ".tflite" else bare_session_outputs(path, [{"x": row} for row in x])


def error_of(quantized, model, x=X):
    path = tflite_of(quantized) if model.suffix == ".tflite" else onnx_of(quantized)
    expected = answers(model, x)
    return np.mean(np.square(answers(path, x) - expected)) / expected.var(axis=0).mean()


def weights(seed):
    """Those of a layer with one far larger channel, and of one that reads it, as [outputs, inputs]."""
    first, second = np.random.default_rng(seed).normal(size=(2, CHANNELS, CHANNELS)).astype("f") / 3
    return first * UNEVEN[:, None], second / UNEVEN


def onnx_around(path, between, constants=None):
    """`between` leads from "a", which is uneven, to "b". The first layer's weights also give "twin"."""
    first, second = (each[..., None, None] for each in weights(0))
    nodes = [
        helper.make_node("Conv", ["x", "first", "bias"], ["a"]),
        *(helper.make_node(operator, inputs.split(), [output], **more) for operator, inputs, output, more in between),
        helper.make_node("Conv", ["b", "second"], ["y"]),
    ]
    constants = {"first": first, "second": second, "bias": UNEVEN / 4} | (constants or {})
    return save(path, nodes, [value("x", "n", *X.shape[1:])], [value("y", "n", CHANNELS, "h", "w")], constants)


COMMUTING = {
    "relu and pooling": [("Relu", "a", "r", {}), ("MaxPool", "r", "b", {"kernel_shape": [2, 2]})],
    "hard swish": [("HardSwish", "a", "b", {})],
    "silu": [("Sigmoid", "a", "s", {}), ("Mul", "a s", "b", {})],
    "residual sum": [("Conv", "x first", "twin", {}), ("Relu", "a", "r", {}), ("Add", "r twin", "b", {})],
    "depthwise": [("Conv", "a ones", "b", {"group": CHANNELS})],
    "excitation": [
        ("ReduceMean", "a", "m", {"axes": [2, 3]}), ("Conv", "m second", "e", {}), ("Sigmoid", "e", "s", {}),
        ("Mul", "s a", "b", {}),
    ],
    "shift": [("Sub", "two a", "b", {})],
    "transposed": [("Transpose", "a", "t", {"perm": [0, 2, 3, 1]}), ("Transpose", "t", "b", {"perm": [0, 3, 1, 2]})],
}  # fmt: skip
NOT_COMMUTING = {
    "tanh": [("Tanh", "a", "b", {})],
    "square": [("Mul", "a a", "b", {})],
    "sum with the input": [("Add", "a x", "b", {})],
    "other axis": [("Transpose", "a", "b", {"perm": [0, 2, 1, 3]})],
    "mean of the channels": [("ReduceMean", "a", "m", {"axes": [1]}), ("Add", "a m", "b", {})],
    "another slope": [("HardSigmoid", "a", "s", {"alpha": 0.2}), ("Mul", "a s", "b", {})],
}
CONSTANTS = {"ones": np.ones((CHANNELS, 1, 2, 2), "f"), "two": np.array(2, "f")}


def rewritten(a_pass, model, x=X):
    """Return whether the pass changed the model, once its answers are shown to be the same."""
    graph = format_named(model.suffix[1:]).editable(model)
    has_changed = a_pass(graph, Samples({"x": row[None]} for row in x))
    graph.save(after := model.with_stem("after"))
    np.testing.assert_allclose(answers(after, x), answers(model, x), rtol=1e-3, atol=1e-3)
    return has_changed


@pytest.mark.parametrize("name", [*COMMUTING, *NOT_COMMUTING])
def test_equalizing_crosses_only_what_it_can_and_keeps_the_answers(tmp_path, name):
    model = onnx_around(tmp_path / "model.onnx", (COMMUTING | NOT_COMMUTING)[name], CONSTANTS)
    assert rewritten(equalize, model) == (name in COMMUTING)


@pytest.fixture(scope="module")
def tflite(tmp_path_factory):
    """A hard swish, a SiLU, and a residual sum with a pooling, each between uneven layers."""
    import keras
    import tensorflow as tf

    def layer(x, kernel, **options):
        made = keras.layers.Conv2D(CHANNELS, 1, bias_initializer="ones", **options)
        output = made(x)
        made.kernel.assign(kernel.T[None, None])
        return output

    x = start = keras.Input(X.shape[1:], batch_size=1)
    for seed, activation in enumerate(["hard_swish", "silu"]):
        x = layer(layer(x, weights(seed)[0], activation=activation), weights(seed)[1])
    total = layer(x, weights(2)[0], activation="relu") + layer(x, weights(3)[0])
    x = layer(keras.layers.AveragePooling2D(2)(total), weights(2)[1])
    model = keras.Model(start, keras.layers.Dense(16)(keras.layers.Flatten()(x)))
    model.layers[-1].kernel.assign(np.random.default_rng(0).normal(size=(128, 16)))
    path = tmp_path_factory.mktemp("passes") / "model.tflite"
    path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    return path


@pytest.fixture(params=["onnx", "tflite"])
def uneven(request, tmp_path):
    if request.param == "tflite":
        return request.getfixturevalue("tflite")
    return onnx_around(tmp_path / "model.onnx", COMMUTING["hard swish"])


def test_equalizing_mends_uneven_channels_with_integers_alone(quantgate, uneven):
    assert rewritten(equalize, uneven)
    given = {"model": uneven, "calibration": quantgate.npz(x=X)}
    mended = quantgate.quantize(**given, recipe=quantgate.recipe_file(passes=["equalize"]))
    assert error_of(mended, uneven) < 0.03 < 0.15 < error_of(quantgate.quantize(**given), uneven)
    assert mended.summary["float_operators"] == []


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_correcting_the_biases_takes_the_mean_error_out(quantgate, tmp_path, suffix):
    """The inputs are far from 0, so what rounding does to the weights shifts every answer."""
    random = np.random.default_rng(0)
    x, kernel = random.normal(20, 1, (32, 256)).astype("f"), random.normal(size=(256, 64)).astype("f")
    bias, model = -20 * kernel.sum(axis=0), tmp_path / f"model.{suffix}"
    dense(model, kernel, bias)
    given = {"model": model, "calibration": quantgate.npz(x=x)}
    corrected = quantgate.quantize(**given, recipe=quantgate.recipe_file(passes=["correct_bias"]))
    assert error_of(corrected, model, x) < error_of(quantgate.quantize(**given), model, x) / 5


def dense(path, kernel, bias):
    if path.suffix == ".onnx":
        ends = [value("x", "n", len(kernel))], [value("y", "n", len(bias))]
        return save(path, [helper.make_node("Gemm", ["x", "w", "b"], ["y"])], *ends, {"w": kernel, "b": bias})
    return as_tflite(path, lambda x: x @ kernel + bias, len(kernel))


def with_an_outlier(path):
    random = np.random.default_rng(0)
    x, kernel = random.normal(size=(64, 128)).astype("f"), random.normal(size=(128, 16)).astype("f")
    x[:, 0], kernel[0] = 200 * x[:, 0], kernel[0] / 200
    return dense(path, kernel, np.ones(16, "f")), x


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_smoothing_keeps_the_answers(tmp_path, suffix):
    assert rewritten(smooth, *with_an_outlier(tmp_path / f"model.{suffix}"))


def test_a_dynamic_model_is_repaired_by_smoothing_or_without_calibration_by_its_mode(quantgate, tmp_path):
    model, x = with_an_outlier(tmp_path / "model.onnx")
    given = {"model": model, "mode": "dynamic", "dataset": quantgate.npz(x=x[:32]), "min_sqnr_db": 25}
    smoothed = quantgate.repair(**given, calibration=quantgate.npz("pool", x=x[32:]))
    assert (smoothed.summary["mode"], smoothed.summary["recipe"]["passes"]) == ("dynamic", ["smooth"])
    assert error_of(smoothed, model, x) < error_of(quantgate.quantize(model=model, mode="dynamic"), model, x) / 10
    assert quantgate.repair(**given | {"min_sqnr_db": 18}).summary["mode"] == "weights"


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_the_mode_weights_only_rounds_the_weights(quantgate, tmp_path, suffix):
    random = np.random.default_rng(0)
    x, kernel = random.normal(size=(8, 512)).astype("f"), random.normal(size=(512, 64)).astype("f")
    result = quantgate.quantize(model=dense(tmp_path / f"model.{suffix}", kernel, np.ones(64, "f")), mode="weights")
    path, steps = (onnx_of if suffix == "onnx" else tflite_of)(result), np.abs(kernel).max(axis=0) / 127
    np.testing.assert_allclose(answers(path, x), x @ (np.rint(kernel / steps) * steps) + 1, atol=1e-3)
    assert path.stat().st_size < 0.28 * kernel.nbytes
    assert quantgate.quantize(model=path).summary["found_mode"] == "weights"


def test_the_mode_weights_shrinks_a_table_of_tokens_too(quantgate, tmp_path):
    model, ids = onnx_models.tokens(tmp_path / "model.onnx"), np.arange(40).reshape(4, 10)
    result, samples = quantgate.quantize(model=model, mode="weights"), [{"ids": row, "shift": row} for row in ids]
    expected = bare_session_outputs(model, samples)
    np.testing.assert_allclose(bare_session_outputs(onnx_of(result), samples), expected, atol=0.03 * expected.std())
    assert stored(result, "model.json")["structure"]["float_weights"] == 0


def test_a_pass_that_finds_nothing_says_so_and_one_that_does_not_suit_the_mode_is_refused(quantgate, tmp_path):
    given = {"model": onnx_around(tmp_path / "model.onnx", NOT_COMMUTING["tanh"]), "calibration": quantgate.npz(x=X)}
    result = quantgate.quantize(**given, recipe=quantgate.recipe_file(passes=["equalize"]))
    assert "the pass equalize finds nothing" in " ".join(result.summary["notes"])
    assert onnx_of(result).read_bytes() == onnx_of(quantgate.quantize(**given)).read_bytes()
    with refused("recipe"):
        quantgate.quantize(**given, recipe=quantgate.recipe_file(mode="dynamic", passes=["equalize"]))


@pytest.mark.parametrize("per_channel", [True, False])
def test_a_channel_with_next_to_no_weights_keeps_its_bias(quantgate, tmp_path, per_channel):
    """Pruning and weight decay leave such channels, and the bias is then all that they give."""
    kernel, x = np.random.default_rng(0).normal(size=(CHANNELS, 4)).astype("f"), X[:, 0, 0]
    kernel[:, : 1 if per_channel else 4] *= 1e-9
    model = dense(tmp_path / "model.onnx", kernel, np.full(4, 3, "f"))
    result = quantgate.quantize(model=model, calibration=quantgate.npz(x=x), per_channel=per_channel)
    np.testing.assert_allclose(answers(onnx_of(result), x)[:, 0], 3, atol=0.1)


def two_layers(path, first, second, activation):
    """Dense layers with a bias of 0, and a ReLU or a ReLU6 between them."""
    if path.suffix == ".onnx":
        nodes = [
            helper.make_node("MatMul", ["x", "first"], ["a"]),
            helper.make_node("Clip", ["a", "zero", "six"], ["b"])
            if activation == "relu6"
            else helper.make_node("Relu", ["a"], ["b"]),
            helper.make_node("MatMul", ["b", "second"], ["y"]),
        ]
        constants = {"first": first, "second": second, "zero": np.array(0, "f"), "six": np.array(6, "f")}
        return save(path, nodes, [value("x", "n", len(first))], [value("y", "n", second.shape[1])], constants)
    import tensorflow as tf

    return as_tflite(path, lambda x: getattr(tf.nn, activation)(x @ first) @ second, len(first))


def as_tflite(path, function, *sizes):
    import tensorflow as tf

    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec((1, *sizes)))
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert())
    return path


def errors_without_and_with(quantgate, model, x, more_passes, **plain):
    """Half of the samples calibrate, and the others measure."""
    given = {"model": model, "calibration": quantgate.npz(x=x[::2])}
    recipes = (plain, plain | {"passes": more_passes})
    return [
        error_of(quantgate.quantize(**given, recipe=quantgate.recipe_file(**each)), model, x[1::2]) for each in recipes
    ]


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_below_a_relu6_narrow_channels_are_widened_and_one_that_reaches_it_keeps_its_scale(quantgate, tmp_path, suffix):
    first, second = weights(0)
    model = two_layers(tmp_path / f"model.{suffix}", first.T / 50, 50 * second.T, "relu6")
    x = X.reshape(-1, CHANNELS)[:400]
    assert (x @ first[0] / 50).max() > 6
    assert rewritten(equalize, model, x)
    before, after = errors_without_and_with(quantgate, model, x, ["equalize"])
    assert after < before / 3


@pytest.mark.parametrize("mode", ["weights", "int8"])
@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_rounding_by_the_error_makes_use_of_inputs_that_correlate(quantgate, tmp_path, suffix, mode):
    """One large weight makes the steps coarse, and its input is always 0."""
    random = np.random.default_rng(0)
    x, kernel = (random.normal(size=(128, 4)) @ random.normal(size=(4, 200))).astype("f"), random.normal(size=(200, 16))
    x[:, 0], kernel[0] = 0, 60
    model = dense(tmp_path / f"model.{suffix}", kernel.astype("f"), np.zeros(16, "f"))
    before, after = errors_without_and_with(quantgate, model, x, ["round_weights"], mode=mode)
    assert after < before / 4


@pytest.mark.parametrize("groups", [1, CHANNELS])
def test_a_convolution_is_rounded_by_how_neighbouring_pixels_correlate(tmp_path, groups):
    random = np.random.default_rng(0)
    x = (random.normal(size=(64, CHANNELS, 1, 1)) + X / 50).astype("f")
    kernel = random.normal(size=(CHANNELS, CHANNELS // groups, 3, 5)).astype("f")

    def outputs_with(kernel):
        nodes, ends = [helper.make_node("Conv", ["x", "w"], ["y"], "conv", group=groups)], ("n", CHANNELS, "h", "w")
        return answers(
            save(
                tmp_path / "model.onnx",
                nodes,
                [value("x", *ends)],
                [value("y", *ends[:2], 6, 4)],
                {"w": kernel.astype("f")},
            ),
            x,
        )

    expected, steps = outputs_with(kernel), np.abs(kernel).max(axis=(1, 2, 3), keepdims=True) / 127
    graph = format_named("onnx").editable(tmp_path / "model.onnx")
    rounded = round_weights(graph, Samples({"x": row[None]} for row in x))["conv"]
    np.testing.assert_allclose(rounded / steps, np.rint(rounded / steps), atol=1e-3)
    own, nearest = (
        np.square(outputs_with(each) - expected).mean() for each in (rounded, np.rint(kernel / steps) * steps)
    )
    assert own < nearest / 3


def test_a_fitted_range_has_the_least_squared_error_that_a_search_finds(tmp_path):
    x = np.random.default_rng(0).standard_t(5, (100, 4096)).astype("f")
    nodes = [helper.make_node("Relu", ["x"], ["a"]), helper.make_node("Neg", ["a"], ["y"])]
    graph = format_named("onnx").editable(
        save(tmp_path / "model.onnx", nodes, [value("x", "n", 4096)], [value("y", "n", 4096)], {})
    )
    assert clip_ranges(graph, Samples({"x": row[None]} for row in x))
    (low, high), positive = graph.hints.range_limits["a"], x[x > 0]

    def error(end):
        return np.square(np.rint(np.minimum(positive, end) * 255 / end) * end / 255 - positive).mean()

    assert (low, high < x.max()) == (0, True)
    assert error(high) < 1.01 * min(map(error, np.linspace(1, x.max(), 200)))


def boxes_and_scores(path):
    random = np.random.default_rng(0)
    boxes, scores = 200 * random.normal(size=(CHANNELS, 4)).astype("f"), random.normal(size=(CHANNELS, 2)).astype("f")
    if path.suffix == ".tflite":
        import tensorflow as tf

        return as_tflite(
            path, lambda x: tf.reshape(tf.concat([x @ boxes, tf.sigmoid(x @ scores)], 1), (1, 1, 6)), CHANNELS
        )
    nodes = [
        helper.make_node("MatMul", ["x", "boxes"], ["b"]),
        helper.make_node("MatMul", ["x", "scores"], ["logits"]),
        helper.make_node("Sigmoid", ["logits"], ["s"]),
        helper.make_node("Concat", ["b", "s"], ["joined"], axis=1),
        helper.make_node("Reshape", ["joined", "shape"], ["y"]),
    ]
    constants = {"boxes": boxes, "scores": scores, "shape": np.array([-1, 1, 6])}
    return save(path, nodes, [value("x", "n", CHANNELS)], [value("y", "n", 1, 6)], constants)


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_scores_beside_boxes_get_a_range_of_their_own_in_the_same_output(quantgate, tmp_path, suffix):
    model, x = boxes_and_scores(tmp_path / f"model.{suffix}"), X.reshape(-1, CHANNELS)[:200]
    given = {"model": model, "calibration": quantgate.npz(x=x[:100])}
    plain = quantgate.quantize(**given)
    split = quantgate.repair(**given, dataset=quantgate.npz("tuning", x=x[100:]), min_sqnr_db=20, integer_only=True)
    errors = [
        np.abs(answers((onnx_of if suffix == "onnx" else tflite_of)(each), x) - answers(model, x))[..., 4:].mean()
        for each in (plain, split)
    ]
    assert errors[1] < 0.01 < 0.2 < errors[0]
    assert (split.summary["recipe"]["passes"][0], split.summary["float_operators"]) == ("split_outputs", [])
    assert split.summary["outputs"] == plain.summary["outputs"]


def test_an_output_of_integers_cannot_be_split_and_a_note_says_so(quantgate, tmp_path):
    given = {"model": boxes_and_scores(tmp_path / "model.tflite"), "calibration": quantgate.npz(x=X[:, 0, 0])}
    result = quantgate.quantize(**given, interface="int8", recipe=quantgate.recipe_file(passes=["split_outputs"]))
    assert (result.summary["interface"], "split_outputs finds nothing" in str(result.summary["notes"])) == (
        ["int8"],
        True,
    )


def test_biases_are_left_alone_where_correcting_them_would_harm_the_outputs(tmp_path):
    """The two graphs differ by a shift in the first layer that the second takes back, but has no bias for."""

    def graph(name, shift):
        nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["a"], "first"), helper.make_node("Sub", ["a", "b"], ["y"])]
        constants = {"w": weights(0)[1], "b": np.full(CHANNELS, shift, "f")}
        return format_named("onnx").editable(
            save(tmp_path / name, nodes, [value("x", "n", CHANNELS)], [value("y", "n", CHANNELS)], constants)
        )

    shifted = graph("shifted.onnx", 1)
    correct_bias(shifted, graph("float.onnx", 0), Samples({"x": row[None]} for row in X[:, 0, 0]))
    np.testing.assert_array_equal(shifted.read(shifted.steps[0], 2), 1)


def test_weights_that_many_steps_share_are_stored_once(quantgate, tmp_path):
    import tensorflow as tf

    kernel = np.random.default_rng(0).normal(size=(128, 128)).astype("f") / 11
    model = as_tflite(
        tmp_path / "model.tflite", lambda x: tf.tanh(tf.tanh(tf.tanh(x @ kernel) @ kernel) @ kernel) @ kernel, 128
    )
    assert tflite_of(quantgate.quantize(model=model, mode="weights")).stat().st_size < 0.35 * kernel.nbytes


def far_from_zero(path, bias_shape=(16,), after=(), output=None):
    """One Gemm, whose result "a" is shifted by the rounding of its weights, and the nodes that lead from it to "y"."""
    random = np.random.default_rng(0)
    x, kernel = random.normal(20, 1, (32, 256)).astype("f"), random.normal(size=(256, 16)).astype("f")
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["a" if after else "y"]), *after]
    constants = {"w": kernel, "b": -20 * kernel.sum(axis=0).reshape(bias_shape)}
    return save(path, nodes, [value("x", "n", 256)], [output or value("y", "n", 16)], constants), x


def a_branch():
    def branch(operator):
        return helper.make_graph(
            [helper.make_node(operator, ["r"], [operator])], operator, [], [value(operator, "n", 16)]
        )

    return [
        helper.make_node("Relu", ["a"], ["r"]),
        helper.make_node("ReduceMax", ["x"], ["top"], keepdims=0),
        helper.make_node("Cast", ["top"], ["is_set"], to=onnx.TensorProto.BOOL),
        helper.make_node("If", ["is_set"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")),
    ]


@pytest.mark.parametrize("form", [{"bias_shape": (1, 16)}, {"after": a_branch()}], ids=["bias of a row", "branch"])
def test_biases_are_corrected_in_the_forms_that_exporters_write(quantgate, tmp_path, form):
    model, x = far_from_zero(tmp_path / "model.onnx", **form)
    before, after = errors_without_and_with(quantgate, model, x, ["correct_bias"])
    assert after < before / 3


def test_biases_are_corrected_where_a_model_gives_only_class_numbers(quantgate, tmp_path):
    top = helper.make_node("ArgMax", ["a"], ["y"], axis=1)
    output = helper.make_tensor_value_info("y", onnx.TensorProto.INT64, ["n", 1])
    model, x = far_from_zero(tmp_path / "model.onnx", after=[top], output=output)
    given = {"model": model, "calibration": quantgate.npz(x=x)}
    corrected = quantgate.quantize(**given, recipe=quantgate.recipe_file(passes=["correct_bias"]))
    assert onnx_of(corrected).read_bytes() != onnx_of(quantgate.quantize(**given)).read_bytes()


def test_a_range_that_is_cut_before_a_swish_is_no_error_for_the_biases_to_correct(quantgate, tmp_path):
    import tensorflow as tf

    random = np.random.default_rng(0)
    x, first = (
        random.normal(20, 1, (64, 2, 2, 256)).astype("f"),
        random.normal(size=(1, 1, 256, 8)).astype("f") * UNEVEN**0.3,
    )
    second, bias = (
        random.normal(size=(1, 1, 8, 8)).astype("f") / UNEVEN[:, None] ** 0.3,
        -20 * first.sum(axis=(0, 1, 2)),
    )

    def network(x):
        return tf.nn.conv2d(tf.nn.silu(tf.nn.conv2d(x, first, 1, "VALID") + bias), second, 1, "VALID") + np.ones(8, "f")

    model = as_tflite(tmp_path / "model.tflite", network, *x.shape[1:])
    before, after = errors_without_and_with(quantgate, model, x, ["equalize", "correct_bias"], passes=["equalize"])
    assert after < before / 3


def test_a_shape_that_is_joined_is_no_output_to_split(tmp_path):
    nodes = [
        helper.make_node("Shape", ["x"], ["sizes"]),
        helper.make_node("Gather", ["sizes", "first"], ["batch"]),
        helper.make_node("Concat", ["batch", "rest"], ["shape"], axis=0),
        helper.make_node("Reshape", ["x", "shape"], ["y"]),
    ]
    constants = {"first": np.array([0]), "rest": np.array([-1])}
    model = save(tmp_path / "model.onnx", nodes, [value("x", "n", 2, 2)], [value("y", "n", 4)], constants)
    assert not split_outputs(format_named("onnx").editable(model), Samples())


def test_weights_that_are_listed_as_inputs_too_are_not_kept_in_float(quantgate, tmp_path):
    model = onnx.load(path := far_from_zero(tmp_path / "model.onnx")[0])
    model.graph.input.extend([value("w", 256, 16), value("b", 16)])
    onnx.save(model, path)
    assert onnx_of(quantgate.quantize(model=path, mode="weights")).stat().st_size < 0.35 * path.stat().st_size


def test_a_repair_leaves_the_users_float_layers_in_float_whatever_would_fit(quantgate, tmp_path):
    model = onnx_models.convolutions(tmp_path / "model.onnx")
    data = {
        name: quantgate.npz(name, x=onnx_models.images(40, seed=seed))
        for seed, name in enumerate(["calibration", "dataset"])
    }
    repair = quantgate.repair(model=model, **data, keep_float="second", min_sqnr_db=70, max_trials=6)
    assert all("second" in trial["recipe"]["keep_float"] for trial in repair.summary["tried"])
