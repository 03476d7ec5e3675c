import numpy as np
import pytest

from tests.support.outputs import evaluate


def hit(outputs, inputs, label):
    return outputs["y"].argmax() == label


def test_an_own_metric_of_hits_and_misses_needs_enough_samples_too(quantgate):
    evaluation = evaluate(quantgate, np.eye(20), np.eye(20), np.arange(20), metric=f"{__name__}:hit")
    assert (
        quantgate.gate(evaluation=evaluation, max_accuracy_drop=0.9, max_metric_drop=0.01).summary["verdict"]
        == "inconclusive"
    )


def closeness(outputs, inputs, label):
    return -abs(outputs["y"][0] - inputs["x"] - label)


def test_an_own_metric_is_averaged_and_gated(quantgate):
    x = np.arange(50.0)[:, None]
    values = (x + 7, x + 7 + np.where(np.arange(50) % 2, 0.5, 0.3)[:, None], [7] * 50)
    evaluation = evaluate(quantgate, *values, metric=f"{__name__}:closeness")
    assert evaluation.summary["metric"]["drop"] == pytest.approx(0.4)
    assert not evaluate(quantgate, *values, metric=f"{__name__}:closeness").reused
    assert [quantgate.gate(evaluation=evaluation, max_metric_drop=b).summary["verdict"] for b in (0.3, 0.41, 0.5)] == [
        "fail",
        "inconclusive",
        "pass",
    ]
