"""A classifier that is judged by its agreement with the float model alone."""

import numpy as np
import onnx
import onnxruntime
import pytest

from airflow_plugin.core.backends.model_cards import OWN_CARD
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.report.trend import trend_panels
from tests.support.pipelines import WEIGHTS, WORSE, Pipeline, linear_model, samples

pytestmark = pytest.mark.slow
X = samples(500, seed=3)["x"]


@pytest.fixture
def result(quantgate, tmp_path):
    model = onnx.load(linear_model(tmp_path / "named.onnx", WEIGHTS))
    card = ModelCard(library="transformers", task="classification", classes=["ash", "birch", "cedar", "elm"])
    model.metadata_props.add(key=OWN_CARD, value=card.model_dump_json())
    onnx.save(model, tmp_path / "named.onnx")
    models = {"model": tmp_path / "named.onnx", "candidate": tmp_path / "int8.onnx"}
    pool = quantgate.npz("pool", x=samples(100, seed=4)["x"])
    quantgate.quantize(model=linear_model(tmp_path / "worse.onnx", WORSE), calibration=pool, output=models["candidate"])
    unlabelled = {"dataset": quantgate.npz(x=X), "calibration": None, "calibration_count": None}
    return Pipeline(quantgate).check(WEIGHTS, **models, **unlabelled, min_agreement=0.9)


def test_the_history_and_the_trend_show_the_agreement(quantgate, result, tmp_path):
    (scores,) = onnxruntime.InferenceSession(tmp_path / "int8.onnx").run(None, {"x": X})
    agreement = np.mean((X @ WEIGHTS).argmax(axis=1) == scores.argmax(axis=1))
    heading, night = quantgate.main("history")[1].splitlines()
    assert "same top class" in heading
    assert f"{agreement:.2%}" in night
    quality = trend_panels(History(quantgate.store, "p").nights())[0]
    assert (quality.title, quality.points[0].value) == ("Same top class", pytest.approx(agreement))


def test_the_classes_have_the_names_that_the_model_gives_them(result):
    assert 'class "ash"' in result.summary["reason"]
