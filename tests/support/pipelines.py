"""The pipeline "p", whose nights check a nearest-centre classifier of four classes as an .onnx."""

import numpy as np
from onnx import helper

from airflow_plugin import api
from tests.support.onnx_models import save, value
from tests.support.running import in_process

WEIGHTS = np.random.default_rng(0).normal(size=(32, 4)).astype("f")
WORSE = np.column_stack([WEIGHTS[:, 1] / 2 + WEIGHTS[:, 2] / 5, WEIGHTS[:, 1:]])
"""It has lost the first class."""


def samples(count, seed, noise=1):
    random = np.random.default_rng(seed)
    label = random.integers(4, size=count)
    return {"x": (WEIGHTS.T[label] + noise * random.normal(size=(count, 32))).astype("f"), "label": label}


def linear_model(path, weights):
    ends = [value("x", "n", weights.shape[0])], [value("y", "n", weights.shape[1])]
    return save(path, [helper.make_node("MatMul", ["x", "w"], ["y"])], *ends, {"w": np.ascontiguousarray(weights, "f")})


class Pipeline:
    """Each night has the next date, and its model overwrites the last one's file."""

    def __init__(self, quantgate):
        self.quantgate, self.day, self.shipped_digests = quantgate, 0, set()
        self.files = {
            "calibration": quantgate.npz("pool", **samples(300, seed=1)),
            "dataset": quantgate.npz("evaluation", **samples(2000, seed=2)),
        }

    def check(self, weights, **options):
        self.day += 1
        night = {"pipeline": "p", "date": f"2026-03-{self.day:02d}", "calibration_count": 50}
        model = linear_model(self.quantgate.folder / "model.onnx", weights)
        with in_process():
            return api.check(**{"model": model, **self.files, **night, **options}, store=self.quantgate.root)

    def ship(self, weights, reinstate=None, **options):
        result = self.check(weights, **options)
        self.shipped_digests.add(result.summary["provenance"]["candidate"])
        arguments = {"reinstate": reinstate} if reinstate else {}
        return self.quantgate.promote(model=result.model, verdict=result.uri, **arguments).summary
