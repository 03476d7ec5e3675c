"""The comparison with the promoted model counts only if tonight's data means to that model what it did before."""

import numpy as np
import pytest
from onnx import helper

from airflow_plugin import api
from tests.support.onnx_models import save, value
from tests.support.running import in_process

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)
WEIGHTS, NOISE = RANDOM.normal(size=(2, 16, 4)).astype("f")
X = RANDOM.normal(size=(600, 16)).astype("f")


@pytest.fixture
def night(quantgate):
    """Each night's model overwrites the last one's file. The first night's is nearly perfect, and is promoted."""
    folder = quantgate.folder
    data = quantgate.npz(x=X, label=np.array(list("abcd"))[(X @ WEIGHTS).argmax(axis=1)])

    def check(day, weights, classes="abcd", **options):
        (folder / "classes.txt").write_text("\n".join(classes))
        nodes, ends = [helper.make_node("MatMul", ["x", "w"], ["y"])], ([value("x", "n", 16)], [value("y", "n", 4)])
        files = {"model": save(folder / "model.onnx", nodes, *ends, {"w": weights}), "classes": folder / "classes.txt"}
        limits = {"max_accuracy_drop": "9%", "max_baseline_drop": "9%", "pipeline": "p", "date": f"2026-03-0{day}"}
        with in_process():
            return api.check(**files, dataset=data, mode="dynamic", store=quantgate.root, **limits, **options)

    first = check(1, WEIGHTS)
    quantgate.promote(model=first.model, verdict=first.uri)
    return check


def against_the_promoted_model(result):
    (check,) = [check for check in result.summary["checks"] if check["name"] == "max_baseline_drop"]
    return check["status"], result.summary["figures"]["baseline_drop"]


def test_a_worse_model_does_not_pass_because_the_promoted_one_meets_other_classes_or_scaling(night):
    worse = WEIGHTS + NOISE / 2
    status, drop = against_the_promoted_model(night(2, worse))
    assert (status, drop > 0.2) == ("fail", True)
    assert against_the_promoted_model(night(3, worse[:, ::-1].copy(), classes="dcba")) == ("fail", None)
    assert against_the_promoted_model(night(4, worse, mean=3)) == ("fail", None)


def test_a_verdict_is_reproduced_though_the_promoted_models_source_was_overwritten(quantgate, night):
    second = night(2, WEIGHTS + NOISE / 100)
    assert against_the_promoted_model(second)[0] == "pass"
    assert quantgate.main("reproduce", second.uri)[0] == 0


def test_the_promoted_model_is_not_read_as_another_task(quantgate, night):
    assert against_the_promoted_model(night(2, WEIGHTS + NOISE / 100, task="embedding")) == ("fail", None)
