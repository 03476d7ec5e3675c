"""An output such as a detector's boxes has a row for each thing found, which is no batch axis even when it is 1."""

import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.support.zoo import spec

pytestmark = pytest.mark.slow


class PositiveRows(torch.nn.Module):
    def forward(self, x):
        return {"y": x[0][x[0, :, 0] > 0]}


def positive_rows(x):
    return {"y": tf.boolean_mask(x[0], x[0, :, 0] > 0)}


@pytest.mark.parametrize("form", ["saved", "tflite", "pt2"])
def test_a_list_of_one_row_keeps_its_axis(quantgate, zoo, form):
    if form == "pt2":
        model = quantgate.folder / "model.pt2"
        torch.export.save(torch.export.export(PositiveRows(), (torch.ones(1, 3, 6),)), model)
    else:
        model = getattr(zoo, form)("positive_rows", positive_rows, spec("x", 1, 3, 6))
    x = np.ones((3, 3, 6), "f") * np.array([[1, 1, -1], [1, -1, -1], [-1, -1, -1]], "f")[..., None]
    assert quantgate.record(model=model, dataset=quantgate.npz(x=x)).summary["outputs"]["y"]["shape"] == [-1, 6]
    assert quantgate.arrays("record", model=model, dataset=quantgate.npz(x=x[1:2]))["y"].shape == (1, 1, 6)
