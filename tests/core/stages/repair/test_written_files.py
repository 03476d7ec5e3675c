"""What a repair leaves at `--output`."""

import numpy as np
import pytest

from tests.support.pipelines import WEIGHTS, linear_model, samples
from tests.support.running import evaluate_models, refused
from tests.support.zoo import spec

pytestmark = pytest.mark.slow


def with_an_outlier(quantgate):
    pool = samples(150, seed=1)
    pool["x"][0] *= 400
    return {"calibration": quantgate.npz("pool", **pool), "dataset": quantgate.npz("tuning", **samples(600, seed=2))}


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_the_file_itself_is_not_judged_on_what_it_was_tuned_on(quantgate, zoo, suffix):
    model = linear_model(quantgate.folder / "model.onnx", WEIGHTS)
    if suffix == ".tflite":
        model = zoo.tflite("nearest_centre", lambda x: {"y": x @ WEIGHTS}, spec("x", None, 32))
    data, file = with_an_outlier(quantgate), quantgate.folder / f"repaired{suffix}"
    assert quantgate.repair(model=model, **data, output=file).summary["repaired"]
    unseen = samples(600, seed=3)
    assert quantgate.gate(evaluation=evaluate_models(quantgate, model, file, quantgate.npz(**unseen))).summary[
        "accepted"
    ]
    tuning = np.load(data["dataset"])
    mixed = quantgate.npz(**{name: np.concatenate([unseen[name], tuning[name][:300]]) for name in unseen})
    with refused("are tuning data"):
        quantgate.gate(evaluation=evaluate_models(quantgate, model, file, mixed))


def test_a_repair_that_fails_leaves_the_old_file_and_says_where_its_closest_model_is(quantgate):
    model, file = linear_model(quantgate.folder / "model.onnx", WEIGHTS), quantgate.folder / "kept.onnx"
    file.write_text("last week's model")
    files = [word for name, path in with_an_outlier(quantgate).items() for word in (f"--{name}", path)]
    status, text = quantgate.main("repair", "--model", model, *files, "--max-size-bytes", 10, "--output", file)
    assert (status, file.read_bytes()) == (1, b"last week's model")
    assert str(quantgate.artifacts("model")[0]) in text
