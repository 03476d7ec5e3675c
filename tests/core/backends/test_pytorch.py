import importlib.util
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from airflow_plugin.demo import train_torch
from tests.support import networks
from tests.support.running import evaluate_models, refused, stored
from tests.support.tosa import run_reference_model

pytestmark = pytest.mark.slow


DIGITS = "airflow_plugin.demo.train_torch:Digits"


A, B = np.random.default_rng(0).normal(size=(2, 40, 4)).astype("f")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train_torch.train(folder := tmp_path_factory.mktemp("torch"))
    return folder


def export(quantgate, trained, form="pt2", **more):
    return quantgate.export(
        model=DIGITS, weights=trained / "weights.safetensors", dataset=trained / "pool.npz", format=form, **more
    )


def test_several_inputs_and_nested_outputs_run_in_eval_mode(quantgate):
    torch.manual_seed(0)
    model, data = networks.TwoWay(), quantgate.npz(a=A, b=B)
    program = torch.export.export(model, (torch.ones(3, 4), torch.zeros(3, 4)))  # In training mode, at batch 3.
    torch.export.save(program, quantgate.folder / "own.pt2")
    expected = model.eval()(torch.tensor(B), torch.tensor(A))["logits"].detach().numpy()
    for source in (f"{networks.__name__}:TwoWay", quantgate.folder / "own.pt2"):
        actual = quantgate.arrays("record", model=source, dataset=data)
        assert list(actual) == ["logits", "more.0", "more.1.doubled"]
        np.testing.assert_allclose(actual["logits"], expected, atol=1e-6)
        np.testing.assert_array_equal(actual["more.0"], A - B)
    errors = evaluate_models(
        quantgate, source, quantgate.quantize(model=source, calibration=data, format="pt2"), data
    ).summary["outputs"]
    assert len(errors) == 3
    assert 20 < errors["logits"]["sqnr_db"] < 80


def test_a_convolutional_model_matches_the_bare_module(quantgate):
    torch.manual_seed(0)
    model, x = networks.residual().eval(), np.random.default_rng(0).normal(size=(9, 4, 6, 6)).astype("f")
    actual = quantgate.arrays("record", model=f"{networks.__name__}:residual", dataset=quantgate.npz(x=x))["output_0"]
    np.testing.assert_allclose(actual, model(torch.tensor(x)).detach(), atol=1e-5)


def test_a_module_with_state_starts_each_sample_clean(quantgate):
    actual = quantgate.arrays("record", model=f"{networks.__name__}:Counting", dataset=quantgate.npz(x=A), workers=2)
    np.testing.assert_array_equal(actual["output_0"], A + 1)


def test_int8_goes_through_every_stage_and_says_that_it_is_simulated(quantgate, trained):
    data, reference = trained / "evaluation.npz", export(quantgate, trained)
    calibration = quantgate.sample(dataset=trained / "pool.npz", count=100)
    candidate = quantgate.quantize(model=reference, calibration=calibration, output=quantgate.folder / "int8.pt2")
    assert candidate.summary["float_operators"] == []
    with zipfile.ZipFile(quantgate.folder / "int8.pt2") as archive:
        sizes = {info.filename: info.file_size for info in archive.infolist()}
    weight_bytes = sum(size for name, size in sizes.items() if "/data/" in name and "json" not in name)
    assert weight_bytes < 38_282 + 3000  # One byte a weight.
    assert not any(size for name, size in sizes.items() if "sample_inputs" in name)
    evaluation = evaluate_models(quantgate, reference, candidate, data)
    assert [layer["name"] for layer in stored(evaluation, "evaluation.json")["layers"]] == [
        "conv1",
        "conv2",
        "hidden",
        "logits",
    ]
    recording = quantgate.record(model=candidate, dataset=data)
    test = quantgate.load_test(model=candidate, dataset=data, recording=recording, requests=100)
    verdict = quantgate.gate(evaluation=evaluation, load_test=test)
    assert (verdict.summary["verdict"], verdict.summary["findings"]) == ("pass", [])
    assert "simulated" in verdict.summary["headline"]
    assert "simulated in float" in Path(verdict.uri, "report.html").read_text()
    assert quantgate.quantize(model=quantgate.folder / "int8.pt2").summary["digest"] == candidate.summary["digest"]
    with refused("cannot load a PyTorch model"):
        quantgate.serve(model=candidate, server="tensorflow_serving")
    kept = quantgate.quantize(
        model=reference, calibration=calibration, keep_float="hidden", per_channel=False, format="pt2"
    )
    assert kept.summary["float_operators"] == ["linear (hidden)"]


def test_a_function_gives_the_same_file_each_night_so_that_later_stages_are_reused(quantgate, trained):
    words = [
        "export",
        "--model",
        DIGITS,
        "--weights",
        trained / "weights.safetensors",
        "--dataset",
        trained / "pool.npz",
    ]
    for name in ("first.pt2", "second.pt2"):
        assert quantgate.command(*words, "--format", "pt2", "--output", quantgate.folder / name).returncode == 0
    assert (quantgate.folder / "first.pt2").read_bytes() == (quantgate.folder / "second.pt2").read_bytes()
    assert len(quantgate.artifacts()) == 2


def test_weights_must_fit_and_pickles_need_the_authors_trust(quantgate, trained):
    (quantgate.folder / "data").mkdir()
    torch.save(load_file(trained / "weights.safetensors"), pickled := quantgate.folder / "data" / "weights.pt")
    values = {"dataset": trained / "pool.npz", "weights": pickled, "format": "pt2"}
    quantgate.export(model=DIGITS, output=quantgate.folder / "data" / "model.pt2", **values)
    with refused("do not fit"):
        quantgate.export(model=f"{networks.__name__}:TwoWay", **values)
    with refused("must be a .safetensors"):
        quantgate.export(model=DIGITS, untrusted=["weights"], **values)
    with refused("runs code"):
        quantgate.record(
            model=quantgate.folder / "data" / "model.pt2", dataset=trained / "pool.npz", untrusted=["model"]
        )
    with refused("DAG's author"):
        quantgate.export(model=DIGITS, untrusted=["model"], **values)


def test_a_missing_extra_or_tool_is_named(quantgate, trained, zoo, monkeypatch):
    import dataclasses

    quantgate.store.settings = dataclasses.replace(quantgate.store.settings, tools=quantgate.folder / "no-tools")
    with refused("quantgate install-tool tosa"):
        quantgate.compile(model=zoo.dense())
    with refused("quantgate install-tool litert-torch"):
        export(quantgate, trained, "tflite")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with refused('extra "torch"'):
        export(quantgate, trained)
    with refused('extra "arm"'):
        quantgate.compile(model=zoo.dense())


@pytest.mark.extended
def test_pytorch_becomes_the_tflite_that_is_gated(quantgate, trained):
    calibration, data = quantgate.sample(dataset=trained / "pool.npz", count=100), trained / "evaluation.npz"
    program, floating = export(quantgate, trained), export(quantgate, trained, "tflite")
    assert evaluate_models(quantgate, program, floating, data).summary["outputs"]["output_0"]["sqnr_db"] > 100
    shipped = quantgate.quantize(model=program, calibration=calibration, format="tflite", interface="int8")
    evaluation = evaluate_models(quantgate, floating, shipped, data)
    assert "hidden" in [layer["name"] for layer in stored(evaluation, "evaluation.json")["layers"]]
    for layer, operator in {"conv1": "DEPTHWISE_CONV_2D", "conv2": "CONV_2D"}.items():
        kept = quantgate.quantize(model=floating, calibration=calibration, keep_float=layer)
        assert f"{operator} ({layer})" in kept.summary["float_operators"]
    verdict = quantgate.gate(evaluation=evaluation, compilation=quantgate.compile(model=shipped), max_float_operators=0)
    assert (verdict.summary["verdict"], verdict.summary["findings"]) == ("pass", [])


@pytest.mark.extended
def test_mobilenet_v2_with_random_weights_reaches_a_verdict_and_a_tosa_file(quantgate):
    """No pretrained MobileNetV2 is at hand, so this shows that the architecture goes through, not its accuracy."""

    assert sum(weights.numel() for weights in networks.mobilenet_v2().parameters()) == 3_504_872
    images = np.random.default_rng(0).normal(size=(8, 3, 96, 96)).astype("f")
    data = quantgate.npz(image=images)
    reference = quantgate.export(model=f"{networks.__name__}:mobilenet_v2", dataset=data, format="pt2")
    candidate = quantgate.quantize(model=reference, calibration=data, format="pt2")
    evaluation = evaluate_models(quantgate, reference, candidate, data)
    compiled = quantgate.compile(model=reference, calibration=data, output=quantgate.folder / "model.tosa")

    def run_bare(result):
        module = torch.export.load(Path(result.uri, "1", "model.pt2")).module()
        return np.concatenate([module(torch.tensor(image[None])).detach().numpy()[0] for image in images])

    in_float, quantized = run_bare(reference), run_bare(candidate)
    cosine = float(in_float @ quantized / np.linalg.norm(in_float) / np.linalg.norm(quantized))
    assert 0.3 < cosine < 0.9999
    for floor, verdict in ((cosine - 0.02, "pass"), (min(1, cosine + 0.02), "fail")):
        # With random weights, what differs between samples is smaller than the noise, which alone would fail it.
        limits = {"min_cosine": floor, "max_size_ratio": 0.5, "ignore": "collapsed_output,calibration_overlap"}
        gated = quantgate.gate(evaluation=evaluation, compilation=compiled, **limits)
        assert gated.summary["verdict"] == verdict
    assert 3e6 < compiled.summary["tosa_bytes"] < 5e6
    assert run_reference_model(quantgate, quantgate.folder / "model.tosa", np.zeros((1, 3, 96, 96), "i1")).size == 1000


def test_a_recurrent_layer_that_stays_in_float_is_listed_with_its_share_of_the_weights(quantgate):
    data = quantgate.npz(x=np.random.default_rng(0).normal(size=(40, 5, 12)).astype("f"))
    reference = quantgate.export(model="tests.support.networks:Recurrent", dataset=data, format="pt2")
    candidate = quantgate.quantize(model=reference, calibration=data, format="pt2")
    in_the_gru, in_the_head = 3 * 64 * (12 + 64), 64 * 4
    assert candidate.summary["float_operators"] == ["gru (gru)"]
    assert candidate.summary["float_weights"] == pytest.approx(in_the_gru / (in_the_gru + in_the_head))
    evaluation = evaluate_models(quantgate, reference, candidate, data)
    assert quantgate.gate(evaluation=evaluation, min_sqnr_db=10, max_float_operators=0).summary["verdict"] == "fail"
    with refused("nothing was quantised", "gru (gru)"):
        quantgate.quantize(model="tests.support.networks:only_recurrent", calibration=data, format="pt2")


def test_a_module_that_exports_otherwise_than_it_runs_is_refused(quantgate):
    with refused("does not answer as its source does", "off by 100%"):
        quantgate.export(model="tests.support.networks:OtherWhenExported", dataset=quantgate.npz(x=A), format="pt2")
