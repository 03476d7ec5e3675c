import datetime

import pytest

from airflow_plugin.core.execution.invocation import AirflowRun
from airflow_plugin.web.site import DagSite
from tests.support.pipelines import WEIGHTS, linear_model, samples
from tests.support.running import evaluate_models


class Nights:
    """The DAG "p", without a scheduler. Each night has the next date."""

    def __init__(self, quantgate):
        self.quantgate, self.day, self.site = quantgate, 0, DagSite(quantgate.store, "p", "/quantgate")
        self._pool, self._data = quantgate.npz("pool", **samples(50, 1)), quantgate.npz(**samples(2000, 2))

    def run(self, scale, dag_id="p", recipe=None, **limits):
        self.day, quantgate = self.day + 1, self.quantgate
        run = AirflowRun(dag_id, f"run{self.day}", datetime.date(2026, 3, self.day), triggered_by="admin")
        reference = linear_model(quantgate.folder / "model.onnx", WEIGHTS * scale)
        model = quantgate.quantize(model=reference, calibration=self._pool, recipe=recipe)
        evaluation = evaluate_models(quantgate, reference, model, self._data)
        verdict = quantgate.gate(evaluation=evaluation, pipeline="p", airflow_run=run, **limits)
        if verdict.summary["accepted"]:
            quantgate.promote(model=model, verdict=verdict, airflow_run=run)
        return model


@pytest.fixture
def nights(quantgate):
    return Nights(quantgate)
