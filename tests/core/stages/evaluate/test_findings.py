import gzip
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.faults import with_hard_keras_layer
from tests.support.running import refused, stored
from tests.support.zoo import compare, spec

pytestmark = pytest.mark.slow


FASHION = Path("/usr/share/datasets/fashion-mnist")
RANDOM = np.random.default_rng(0)


def codes(result):
    return [finding["code"] for finding in result.summary["findings"]]


def test_a_healthy_model_passes_with_keras_own_accuracy_and_no_alarm(quantgate, digits):
    evaluation, data = digits.evaluate(quantgate, digits.int8), np.load(digits.data)
    own = (digits.model.predict(data["image"], verbose=0).argmax(1) == data["label"]).mean()
    assert evaluation.summary["accuracy"]["reference"]["top1"] == own
    assert (
        quantgate.gate(evaluation=evaluation, max_size_ratio=0.35, max_float_operators=0).summary["verdict"],
        codes(evaluation),
    ) == ("pass", [])
    assert [layer["name"] for layer in stored(evaluation, "evaluation.json")["layers"]] == [
        "conv1",
        "conv2",
        "flatten",
        "hidden",
        "logits",
    ]


def test_calibration_on_pixels_or_with_an_outlier_fails_and_is_named(quantgate, digits):
    verdict = quantgate.gate(evaluation=digits.evaluate(quantgate, digits.on_pixels(quantgate)))
    assert (verdict.summary["verdict"], codes(verdict)[0]) == ("fail", "calibration_range")
    pool = np.load(digits.pool)["image"][:100]
    pool[42, 0, 0, 0] = 1000
    verdict = quantgate.gate(
        evaluation=digits.evaluate(
            quantgate, quantgate.quantize(model=digits.saved, calibration=quantgate.npz(image=pool))
        )
    )
    assert (verdict.summary["verdict"], codes(verdict)[0]) == ("fail", "calibration_outlier")
    assert "One sample reaches 1000" in verdict.summary["findings"][0]["evidence"]
    assert verdict.summary["findings"][0]["samples"] == [42]
    narrow = quantgate.quantize(model=digits.saved, calibration=quantgate.npz(image=pool[:40] / 2))
    assert "clipped_inputs" in codes(digits.evaluate(quantgate, narrow))


def test_collapsed_channels_are_flagged_though_the_whole_looks_fine(quantgate, zoo):
    model = zoo.saved("joined", lambda x: {"y": tf.concat([x * 640, tf.sigmoid(x)], 1)}, spec("x", None, 4))
    evaluation = compare(quantgate, model, quantgate.npz(x=RANDOM.random((200, 4), "f")))
    errors = evaluation.summary["outputs"]["y"]
    assert errors["sqnr_db"] > 35
    assert errors["collapsed_channels"] == [4, 5, 6, 7]
    assert "collapsed_output" in codes(evaluation)


def test_another_days_dataset_does_not_override_the_recordings_labels(quantgate, digits):
    data = dict(np.load(digits.data))
    data["label"][:9] += 1
    with refused("different labels"):
        quantgate.evaluate(reference=digits.reference, candidate=digits.candidate, dataset=quantgate.npz(**data))


def test_synthetic_data_from_a_models_signature_is_marked_in_the_verdict(quantgate, digits):
    noise = quantgate.dataset(synthetic="uniform", model=digits.float, count=20, value_range="0,1")
    assert noise.summary["inputs"]["image"]["shape"] == [8, 8, 1]
    verdict = quantgate.gate(
        evaluation=digits.evaluate(quantgate, quantgate.quantize(model=digits.saved, calibration=noise))
    )
    assert verdict.summary["synthetic"] == ["calibration"]
    assert "synthetic_calibration" in codes(verdict)


def test_data_that_is_unscaled_for_both_models_is_pointed_out(quantgate, digits):
    data = dict(np.load(digits.data))
    noisy = 255 * (data["image"] + RANDOM.normal(scale=0.2, size=data["image"].shape))
    evaluation = compare(quantgate, digits.saved, quantgate.npz(image=noisy, label=data["label"]))
    assert "overconfident_reference" in codes(evaluation)
    assert (
        quantgate.gate(evaluation=evaluation, max_accuracy_drop=0.9, min_reference_accuracy=0.95).summary["verdict"]
        == "fail"
    )


def test_overlap_with_the_calibration_set_is_counted(quantgate, digits):
    mixed = np.concatenate([np.load(digits.data)["image"][:7], np.load(digits.pool)["image"][:50]])
    evaluation = digits.evaluate(
        quantgate, quantgate.quantize(model=digits.saved, calibration=quantgate.npz(image=mixed))
    )
    assert evaluation.summary["calibration_overlap"] == 7
    assert "calibration_overlap" in codes(evaluation)


def test_a_hard_layer_is_named_and_keeping_it_in_float_passes(quantgate, digits):
    path = with_hard_keras_layer(digits, quantgate.folder / "hard.keras")
    verdict = quantgate.gate(evaluation=compare(quantgate, path, digits.data, calibration=digits.calibration)).summary
    (finding,) = [finding for finding in verdict["findings"] if finding["code"] == "layer"]
    assert verdict["verdict"] == "fail"
    assert '"conv2"' in finding["title"]
    advised = re.search(r"`--keep-float (\S+)`, for about (\d+)% of the float size", finding["next_step"])
    assert advised[1].split(",") == finding["keep_float"]
    assert "`--mode float16`, for about 50%" in finding["next_step"]
    mended = compare(quantgate, path, digits.data, calibration=digits.calibration, keep_float=advised[1])
    assert mended.summary["size"]["ratio"] == pytest.approx(int(advised[2]) / 100, abs=0.03)
    assert (quantgate.gate(evaluation=mended).summary["verdict"], codes(mended)) == ("pass", [])


@pytest.mark.parametrize(("name", "side", "scale"), [("pretrainedResnet.h5", 32, 1), ("kws_ref_model", 0, 0)])
def test_mlperf_tiny_sources_quantise_and_evaluate_without_an_alarm(quantgate, reference_data, name, side, scale):
    if side:
        data = quantgate.dataset(source=reference_data / "imagenet-500" / "images", image_size=side, divide_by=scale)
        x = quantgate.arrays("dataset", source=data)["image"][::2]
    else:
        x = RANDOM.normal(scale=5, size=(250, 49, 10, 1)).astype("f")
    pool, data = quantgate.npz("pool", x=x[::5]), quantgate.npz(x=np.delete(x, np.s_[::5], axis=0))
    evaluation = compare(quantgate, reference_data / "mlperf-tiny" / name, data, calibration=pool)
    assert evaluation.summary["agreement"] > 0.85
    assert len(stored(evaluation, "evaluation.json")["layers"]) > 10
    assert codes(evaluation) == []
    verdict = quantgate.gate(evaluation=evaluation, min_agreement=0.81).summary
    assert (verdict["verdict"], verdict["warnings"]) == ("pass", [])


def test_fashion_mnist_passes_and_fails_when_calibrated_on_pixels(quantgate):
    if not FASHION.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")

    def idx(name, header):
        return np.frombuffer(gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes()), "u1", offset=header)

    train, test = (idx(f"{part}-images-idx3", 16).reshape(-1, 28, 28, 1).astype("f") for part in ("train", "t10k"))
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Conv2D(8, 3, 2, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(10, "softmax"),
    ]
    model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(train / 255, idx("train-labels-idx1", 8), batch_size=128, epochs=2, verbose=0)
    keras_accuracy = model.evaluate(test / 255, idx("t10k-labels-idx1", 8), verbose=0)[1]
    model.save(quantgate.folder / "fashion.keras")
    saved = quantgate.export(model=quantgate.folder / "fashion.keras", format="saved_model")
    dataset = quantgate.dataset(source=FASHION / "t10k-images-idx3-ubyte.gz", divide_by=255, shape="28,28,1")
    verdicts = []
    for pool in (train[:2000] / 255, train[:2000]):
        calibration = quantgate.sample(dataset=quantgate.npz(image=pool), count=200)
        verdicts.append(quantgate.gate(evaluation=compare(quantgate, saved, dataset, calibration=calibration)).summary)
    good, bad = verdicts
    assert (good["verdict"], good["figures"]["reference_top1"]) == ("pass", pytest.approx(keras_accuracy, abs=1e-6))
    assert (bad["verdict"], bad["findings"][0]["code"]) == ("fail", "calibration_range")
