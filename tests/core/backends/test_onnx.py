"""ONNX models from their files to a verdict. ONNX Runtime's bare session gives the expected values."""

import os
import shutil
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import onnx
import pytest
from onnx import helper

from airflow_plugin.core.execution import launcher
from tests.support import onnx_models
from tests.support.onnx_models import (
    bare_session_outputs,
    convolutions,
    images,
    onnx_of,
    operators_that_run,
    save,
    value,
)
from tests.support.own_code import letters_of_any_length
from tests.support.running import evaluate_models, refused, stored

pytestmark = pytest.mark.slow
APART = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
TEXTS = [f"{'word ' * (number % 7)}{number} ends" for number in range(40)]


@pytest.fixture
def model(tmp_path):
    return convolutions(tmp_path / "float.onnx")


@pytest.fixture
def data(quantgate):
    return quantgate.npz(x=images(101))


@pytest.fixture
def sentences(quantgate):
    (quantgate.folder / "texts.csv").write_text("\n".join(["text", *TEXTS]))
    source = {"source": quantgate.folder / "texts.csv", "workers": 1}
    return quantgate.dataset(**source, preprocess="tests.support.own_code:letters_of_any_length")


@pytest.mark.parametrize("mode", [None, "int8", "int16", "dynamic"])
def test_a_recording_is_the_bare_sessions_however_the_work_is_split(quantgate, model, data, mode):
    if mode:
        model = onnx_of(quantgate.quantize(model=model, calibration=data, mode=mode))
        assert quantgate.quantize(model=model).summary["found_mode"] == mode
    expected = bare_session_outputs(model, [{"x": image} for image in images(101)])
    for split in ({"workers": 1}, {"workers": 3, "batch_size": 7}, {"threads": 2, "batch_size": 64}):
        if mode == "dynamic":  # Its answers depend on a stated batch.
            split.pop("batch_size", None)
        np.testing.assert_array_equal(
            quantgate.arrays("record", model=model, dataset=data, reuse=False, **split)["y"], expected
        )
    shards = [quantgate.record(model=model, dataset=data, shard_count=3, shard_index=index) for index in range(3)]
    np.testing.assert_array_equal(quantgate.arrays("join", shards=shards)["y"], expected)


@pytest.mark.parametrize("mode", ["int8", "int16", "dynamic"])
def test_a_healthy_models_layers_line_up_with_no_finding(quantgate, model, data, mode):
    candidate = quantgate.quantize(model=model, calibration=quantgate.npz("pool", x=images(50, seed=1)), mode=mode)
    evaluation = stored(evaluate_models(quantgate, model, candidate, data), "evaluation.json")
    assert [layer["name"] for layer in evaluation["layers"]][:3] == ["first", "second", "third"]
    assert min(layer["sqnr_db"] for layer in evaluation["layers"]) > 25
    assert evaluation["findings"] == []


def test_int8_runs_on_integer_kernels_but_for_the_layers_that_are_kept(quantgate, model, data, tmp_path):
    plain, kept = (quantgate.quantize(model=model, calibration=data, keep_float=names) for names in (None, "second"))
    assert [operators_that_run(onnx_of(side), tmp_path).count("QLinearConv") for side in (plain, kept)] == [3, 2]
    assert (plain.summary["simulated_int8"], kept.summary["float_operators"]) == (False, ["Conv (second)"])
    again = quantgate.quantize(model=model, calibration=data, keep_float="second", reuse=False)
    assert again.summary["digest"] == kept.summary["digest"]
    with refused('keep_float names "secnd"', '"second"'):
        quantgate.quantize(model=model, calibration=data, keep_float="secnd")


def test_unequal_channels_all_through_a_network_are_one_cause_with_one_remedy(quantgate, tmp_path):
    """Each of two layers has one channel that is far larger than the others, and that the next layer shrinks again."""
    random, uneven = np.random.default_rng(0), np.float32([3000, *[1] * 15])
    first, second, third, last = random.normal(size=(4, 16, 16)).astype("f")
    constants = {"a": first * uneven, "b": second / uneven[:, None], "c": third * uneven, "d": last / uneven[:, None]}
    steps = zip("abcd", "xpqr", "pqry", ("stem", "even", "middle", "head"), strict=True)
    nodes = [helper.make_node("MatMul", [source, weights], [result], name) for weights, source, result, name in steps]
    model = save(tmp_path / "model.onnx", nodes, [value("x", "n", 16)], [value("y", "n", 16)], constants)
    x = random.normal(size=(400, 16)).astype("f")
    data = quantgate.npz(x=x[100:], label=(x[100:] @ first @ second @ third @ last).argmax(axis=1))
    broken = quantgate.quantize(model=model, calibration=quantgate.npz("pool", x=x[:100]))
    verdict = quantgate.gate(evaluation=evaluate_models(quantgate, model, broken, data), fail_if_rejected=False).summary
    cause = verdict["findings"][0]
    assert (cause["title"], verdict["warnings"]) == ('The layer "stem" has unequal channels', [])
    assert cause["evidence"].endswith('The same goes for "middle".')
    assert ("--repair" in cause["next_step"], "keep-float" in cause["next_step"]) == (True, False)
    assert "collapsed_output" in [symptom["code"] for symptom in verdict["symptoms"]]


def test_a_hard_layer_is_named_and_repaired(quantgate, data, tmp_path):
    model, pool = convolutions(tmp_path / "hard.onnx", hardness=3000), quantgate.npz("pool", x=images(50, seed=1))
    finding = evaluate_models(quantgate, model, quantgate.quantize(model=model, calibration=pool), data).summary[
        "findings"
    ]
    assert 'The layer "second" has unequal channels' in [entry["title"] for entry in finding]
    tuning = quantgate.npz("tuning", x=images(60, seed=2))
    repaired = quantgate.repair(model=model, calibration=pool, dataset=tuning, min_sqnr_db=25, allow_int16=False)
    assert (repaired.summary["recipe"]["passes"], repaired.summary["keep_float"]) == (["equalize"], [])
    summary = evaluate_models(quantgate, model, repaired, data).summary
    assert summary["outputs"]["y"]["sqnr_db"] > 25
    assert summary["findings"] == []  # Channels that carry a factor on purpose are no noise.


def test_a_head_that_joins_large_boxes_and_small_scores_is_repaired_at_its_concat(quantgate, data, tmp_path):
    weights = np.random.default_rng(0).normal(size=(2, 192, 4)).astype("f")
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "large"], ["wide"]),
        helper.make_node("MatMul", ["flat", "small"], ["narrow"]),
        helper.make_node("Concat", ["wide", "narrow"], ["joined"], axis=1),
        helper.make_node("Unsqueeze", ["joined", "axes"], ["moved"]),
        helper.make_node("Split", ["moved"], ["boxes", "scores"], axis=2),
    ]
    ends = [value("x", "n", 3, 8, 8)], [value("boxes", "n", 1, 4), value("scores", "n", 1, 4)]
    constants = {"large": 600 * weights[0], "small": weights[1], "axes": np.array([1])}
    model = save(tmp_path / "head.onnx", nodes, *ends, constants)
    repaired = quantgate.repair(model=model, calibration=data, dataset=data, min_sqnr_db=25, max_size_ratio=0.65)
    assert repaired.summary["keep_float"] == ["joined"]


def test_clipped_ranges_leave_the_highest_outputs_as_they_are(quantgate, data, tmp_path):
    recipe = quantgate.recipe_file(range_percentile=50)
    model = convolutions(tmp_path / "model.onnx")
    results = [quantgate.quantize(model=model, calibration=data, recipe=path) for path in (None, recipe)]
    plain, clipped = (onnx.load(onnx_of(result)).graph.initializer for result in results)
    assert {"a_scale", "y_scale"} & {one.name for one in plain if one not in clipped} == {"a_scale"}


def test_clipped_ranges_make_no_ties_where_scores_are_joined_and_moved_on_their_way_out(quantgate, data, tmp_path):
    weights = np.random.default_rng(0).normal(size=(2, 4, 3, 8, 8)).astype("f") / 200
    nodes = [
        helper.make_node("Conv", ["x", "first"], ["logits"]),
        helper.make_node("Sigmoid", ["logits"], ["scores"]),
        helper.make_node("Conv", ["x", "second"], ["boxes"]),
        helper.make_node("Concat", ["scores", "boxes"], ["joined"], axis=1),
        helper.make_node("Flatten", ["joined"], ["y"]),
    ]
    ends = [value("x", "n", 3, 8, 8)], [value("y", "n", 8)]
    model = save(tmp_path / "head.onnx", nodes, *ends, {"first": weights[0], "second": weights[1]})
    recipes = None, quantgate.recipe_file(range_percentile=50)
    results = [quantgate.quantize(model=model, calibration=data, recipe=recipe) for recipe in recipes]
    plain, clipped = (onnx.load(onnx_of(result)).graph.initializer for result in results)
    scales = {f"{name}_scale" for name in ("x", "logits", "scores", "boxes", "joined")}
    assert scales & {one.name for one in plain if one not in clipped} == {"x_scale"}


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_several_integer_inputs_of_any_length_are_quantised_recorded_and_served(quantgate, sentences, tmp_path, mode):
    candidate = quantgate.quantize(model=onnx_models.tokens(tmp_path / "tokens.onnx"), calibration=sentences, mode=mode)
    expected = bare_session_outputs(onnx_of(candidate), [letters_of_any_length({"text": text}) for text in TEXTS])
    np.testing.assert_array_equal(quantgate.arrays("record", model=candidate, dataset=sentences)["y"], expected)
    assert candidate.summary["float_weights"] == 0
    recording = quantgate.record(model=candidate, dataset=sentences)
    test = quantgate.load_test(model=candidate, dataset=sentences, recording=recording, requests=100, protocol="oip")
    assert (test.summary["valid"], test.summary["answers_checked"]) == (True, 100)


def test_a_pytorch_module_becomes_an_onnx_of_any_length_with_its_own_layer_names(quantgate, sentences):
    import torch

    from tests.support.networks import Attending

    arguments = {"model": "tests.support.networks:Attending", "dataset": sentences, "format": "onnx"}
    exported, again = (quantgate.export(**arguments) for _ in range(2))
    assert exported.summary["digest"] == again.summary["digest"]
    assert (exported.summary["inputs"]["ids"]["shape"], exported.summary["notes"]) == ([-1, -1], [])
    assert __file__.partition("tests")[0].encode() not in onnx_of(exported).read_bytes()
    torch.manual_seed(0)
    module, samples = Attending(), [letters_of_any_length({"text": text}) for text in TEXTS]
    expected = [module(**{name: torch.tensor(ids)[None] for name, ids in sample.items()}) for sample in samples]
    np.testing.assert_allclose(
        bare_session_outputs(onnx_of(exported), samples), torch.cat(expected).detach(), atol=1e-5
    )

    candidate = quantgate.quantize(model=exported, calibration=sentences, keep_float="query")
    assert "MatMul (query)" in candidate.summary["float_operators"]
    assert evaluate_models(quantgate, exported, candidate, sentences).summary["outputs"]["output_0"]["sqnr_db"] > 25


def test_data_files_count_in_the_digest_and_travel_with_the_model(quantgate, data, tmp_path):
    model = convolutions(tmp_path / "apart/model.onnx", **APART)
    first = quantgate.export(model=model, format="onnx")
    assert (onnx_of(first).parent / "weights.bin").is_file()
    assert quantgate.quantize(model=first, calibration=data).summary["float_weights"] == 0
    fsspec.filesystem("memory").put(str(model.parent), "/onnx", recursive=True)
    assert quantgate.export(model="memory://onnx/model.onnx", format="onnx").reused
    with refused("the model has data files"):
        quantgate.export(model=model, format="onnx", output=tmp_path / "alone.onnx")

    (tmp_path / "linked").mkdir()  # As a download cache has them.
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "linked" / name).symlink_to(model.parent / name)
    assert quantgate.export(model=tmp_path / "linked/model.onnx", format="onnx", reuse=False).summary == first.summary

    content = (model.parent / "weights.bin").read_bytes()
    (model.parent / "weights.bin").write_bytes(bytes(4) + content[4:])
    second = quantgate.export(model=model, format="onnx")
    assert (second.reused, second.summary["digest"] == first.summary["digest"]) == (False, False)


@pytest.mark.parametrize("location", ["../weights.bin", "{folder}/weights.bin", "link.bin"])
def test_a_data_file_outside_the_models_folder_is_refused(quantgate, data, tmp_path, location):
    model = convolutions(tmp_path / "apart/model.onnx", **APART)
    shutil.move(model.parent / "weights.bin", tmp_path)
    (model.parent / "link.bin").symlink_to(tmp_path / "weights.bin")
    parsed = onnx.load(model, load_external_data=False)
    for entry in (entry for tensor in parsed.graph.initializer for entry in tensor.external_data):
        entry.value = location.format(folder=tmp_path) if entry.key == "location" else entry.value
    model.write_bytes(parsed.SerializeToString())
    with refused("must be a file inside the model's folder"):
        quantgate.record(model=model, dataset=data)


def test_a_faulty_file_gets_its_cause(quantgate, model, data, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(model.read_bytes()[:5000])
    (tmp_path / "foreign.onnx").write_text("<html>Not found</html>")
    missing, short = (convolutions(tmp_path / name / "model.onnx", **APART) for name in ("missing", "short"))
    (missing.parent / "weights.bin").unlink()
    (short.parent / "weights.bin").write_bytes(bytes(100))
    unknown = save(
        tmp_path / "unknown.onnx", [helper.make_node("Sparkle", ["x"], ["y"])], [value("x", 1)], [value("y", 1)]
    )
    causes = {
        tmp_path / "cut.onnx": "damaged or cut short",
        tmp_path / "foreign.onnx": "is not a model: it is not a ",
        missing: f'{missing} keeps its weights in "weights.bin", which is missing',
        short: '"weights.bin", which is cut short',
        unknown: 'the operator "Sparkle"',
    }
    for path, cause in causes.items():
        for stage, arguments in {"record": {"dataset": data}, "export": {"format": "onnx"}}.items():
            with refused(cause):
                getattr(quantgate, stage)(model=path, **arguments)


@pytest.mark.parametrize(
    ("provider", "cause"), [("CUDA", "has only"), ("Azure", "takes none of the model's operators")]
)
def test_a_provider_that_would_not_run_the_model_is_an_error(quantgate, model, data, provider, cause):
    with refused("provider is", cause):
        quantgate.record(model=model, dataset=data, provider=provider)


def test_the_provider_and_the_processors_instructions_are_in_the_key_and_in_what_changed(
    quantgate, model, data, zoo, monkeypatch
):
    candidate = quantgate.quantize(model=model, calibration=quantgate.npz("pool", x=images(50, seed=1)))
    tflite = {"model": zoo.dense(), "dataset": quantgate.npz("rows", x=np.eye(4, dtype="f"))}
    quantgate.record(**tflite)

    def night(data=data, **recording):
        reference, recorded = (quantgate.record(model=side, dataset=data, **recording) for side in (model, candidate))
        evaluation = quantgate.evaluate(reference=reference, candidate=recorded, dataset=data)
        changes = quantgate.gate(evaluation=evaluation, min_sqnr_db=20, pipeline="p").summary["changes"]
        return recorded.reused, " ".join(change["detail"] for change in changes)

    assert [night(), night()] == [(False, ""), (True, "")]
    assert night(provider="CPU") == (False, "provider from unset to CPU")
    monkeypatch.setattr(launcher, "integer_instructions", lambda: "sse")
    assert not night(provider="CPU")[0]
    # The processor is the same after all, so only other samples give the other outputs that another one would.
    assert "the processor's instructions from" in night(quantgate.npz("other", x=images(100)), provider="CPU")[1]
    assert quantgate.record(**tflite).reused


def test_a_promoted_onnx_lies_in_tritons_layout(quantgate, model, data):
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    candidate = quantgate.quantize(model=model, calibration=quantgate.npz("pool", x=images(50, seed=1)))
    verdict = quantgate.gate(
        evaluation=evaluate_models(quantgate, model, candidate, data), min_sqnr_db=20, pipeline="p"
    )
    folder = Path(quantgate.promote(model=candidate, verdict=verdict).summary["location"]).parent
    assert sorted(str(path.relative_to(folder)) for path in folder.rglob("*")) == ["1", "1/model.onnx", "config.pbtxt"]
    written = (file := folder / "config.pbtxt").read_text()
    config = text_format.Parse(written, ModelConfig())
    assert (config.backend, config.max_batch_size) == ("onnxruntime", 0)
    assert [(tensor.name, tensor.dims) for tensor in (*config.input, *config.output)] == [
        ("x", [-1, 3, 8, 8]),
        ("y", [-1, 10]),
    ]
    edited = written + "instance_group { count: 2 }"
    for found, left in (('backend: "onnxruntime"\n', written), (edited, edited)):
        file.write_text(found)
        quantgate.promote(model=candidate, verdict=verdict)
        assert file.read_text() == left


def test_tritons_configuration_goes_when_a_version_in_another_format_follows(quantgate, model, data, digits):
    for day, (reference, samples) in enumerate([(model, data), (digits.float, digits.data)], 1):
        candidate = quantgate.quantize(model=reference, calibration=samples)
        evaluation = evaluate_models(quantgate, reference, candidate, samples)
        limits = {"min_sqnr_db": 10, "ignore": "calibration_overlap,max_accuracy_drop"}
        verdict = quantgate.gate(evaluation=evaluation, pipeline="p", **limits)
        assert quantgate.promote(model=candidate, verdict=verdict).summary["version"] == day
        assert (quantgate.root / "promoted/p/config.pbtxt").exists() == (day == 1)


def test_an_onnx_model_is_repaired_and_judged_without_any_other_framework(quantgate, model, data, tmp_path):
    """That is all that the slim distribution's extras for ONNX and for the Hub install."""
    for name in ("ai_edge_litert", "tensorflow", "keras", "torch"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    words = ["check", "--model", model, "--dataset", data, "--min-sqnr-db", 10, "--repair"]
    with mock.patch.dict(os.environ, PYTHONPATH=str(tmp_path)):
        done = quantgate.command(*words)
    assert done.returncode == 0, done.stderr + done.stdout
