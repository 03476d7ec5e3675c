import numpy as np

from tests.support.outputs import evaluate
from tests.support.running import refused


def test_nothing_is_broadcast_or_cut(quantgate):
    y = np.ones((2, 1), "f")
    with refused('"z"', "no clear partner"):
        evaluate(quantgate, {"y": y, "z": y}, {"y": y})
    with refused("lacks the samples", '"1"'):
        evaluate(quantgate, y, y[:1])
    with refused("[1]", "[]", "broadcast"):
        evaluate(quantgate, y, y[:, 0])
    with refused("dataset has 3 samples"):
        evaluate(quantgate, y, y, [0, 1, 0])


def test_integers_do_not_wrap_and_raw_values_are_not_compared_with_floats(quantgate):
    assert (
        evaluate(quantgate, np.array([[1]], "u1"), np.array([[2]], "u1")).summary["outputs"]["y"]["max_absolute_error"]
        == 1
    )
    with refused("raw int8", "--dequantize"):
        evaluate(quantgate, [[0.5]], np.array([[64]], "i1"))


def test_outputs_and_samples_are_paired_by_name_and_id(quantgate):
    a, ids = np.random.default_rng(0).normal(size=(5, 3)), np.array(list("vwxyz"))
    order = [3, 0, 4, 1, 2]
    summary = evaluate(
        quantgate, {"z": a, "a": -a, "sample_id": ids}, {"a": -a[order], "z": a[order], "sample_id": ids[order]}
    ).summary
    assert [errors["max_absolute_error"] for errors in summary["outputs"].values()] == [0, 0]
    with refused("output_map"):
        evaluate(quantgate, {"z": a, "a": -a}, {"out0": -a, "out1": a})
    assert (
        evaluate(quantgate, {"z": a, "a": -a}, {"out0": -a, "out1": a}, output_map="z=out1").summary["outputs"]["a"][
            "rmse"
        ]
        == 0
    )


def test_an_output_named_label_is_an_output_and_shuffled_row_numbers_are_not_guessed_at(quantgate):
    outputs = {"label": np.arange(3), "scores": np.eye(3)}
    summary = evaluate(quantgate, outputs, outputs).summary
    assert (set(summary["outputs"]), summary["accuracy"]) == ({"label", "scores"}, None)
    with refused("order is unclear"):
        evaluate(quantgate, outputs | {"sample_id": [2, 0, 1]}, outputs)
