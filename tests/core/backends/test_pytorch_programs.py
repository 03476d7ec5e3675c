"""Programs as people export them from PyTorch. The module itself, in eval mode, gives the expected values."""

from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.support.onnx_models import onnx_of
from tests.support.running import refused

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).normal(size=(6, 4, 8)).astype("f")


def saved(quantgate, module):
    torch.export.save(torch.export.export(module, (torch.tensor(X[:1]),)), quantgate.folder / "own.pt2")
    return quantgate.folder / "own.pt2"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)
        self.second.weight = self.first.weight

    def forward(self, x):
        """Its keys are also the names of its input and of a value that the exporter makes."""
        hidden = self.second(self.first(x).relu())
        return {"relu": hidden, "x": hidden.sum(1)}


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5, batch_first=True),
        lambda: nn.InstanceNorm1d(4, track_running_stats=True),
        lambda: nn.InstanceNorm1d(4),
    ],
    ids=["attention", "running statistics", "no running statistics"],
)
def test_a_program_that_was_exported_in_training_mode_runs_in_eval_mode(quantgate, build):
    module = build()
    recorded = quantgate.arrays("record", model=saved(quantgate, module), dataset=quantgate.npz(x=X))["output_0"]
    np.testing.assert_allclose(recorded, module.eval()(torch.tensor(X)).detach(), atol=1e-5)


def test_in_an_onnx_tied_layers_keep_their_own_names_and_outputs_may_have_any(quantgate):
    module, data = Tied(), quantgate.npz(x=X)
    exported = quantgate.export(model=saved(quantgate, module), dataset=data, format="onnx")
    nodes = onnx.load(onnx_of(exported)).graph.node
    assert ([node.name for node in nodes if node.op_type == "Conv"], exported.summary["notes"]) == (
        ["first", "second"],
        [],
    )
    recorded = quantgate.arrays("record", model=exported, dataset=data)
    assert next(iter(recorded)) == "relu"
    for actual, expected in zip(recorded.values(), module(torch.tensor(X)).values(), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


def test_photos_with_their_channels_last_get_the_option_that_moves_them(quantgate):
    with refused("--layout NCHW"):
        quantgate.export(
            model="tests.support.networks:ResNet18",
            dataset=quantgate.npz(x=np.zeros((1, 32, 32, 3), "f")),
            format="pt2",
        )


def test_in_an_onnx_a_convolution_keeps_its_name_when_it_takes_in_its_batch_normalisation(quantgate):
    module = nn.Sequential(OrderedDict(convolution=nn.Conv1d(4, 4, 1), normalisation=nn.BatchNorm1d(4))).eval()
    exported = quantgate.export(model=saved(quantgate, module), dataset=quantgate.npz(x=X), format="onnx")
    assert [node.name for node in onnx.load(onnx_of(exported)).graph.node] == ["convolution"]
