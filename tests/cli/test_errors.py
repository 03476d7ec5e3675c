import numpy as np
import pytest

from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


def test_bad_inputs_give_one_line_and_no_artifact(quantgate, digits):
    (text := quantgate.folder / "model.keras").write_text("not a model")
    (cut := quantgate.folder / "cut.tflite").write_bytes(tflite_of(digits.int8).read_bytes()[:5000])
    flat = quantgate.npz(image=np.zeros((3, 8, 8), "f"))
    for words, cause in [
        (["export", "--model", quantgate.folder / "absent.keras", "--format", "tflite"], "does not exist"),
        (["export", "--model", text, "--format", "tflite"], "is not a model"),
        (["record", "--model", cut, "--dataset", flat], "damaged"),
        (
            ["record", "--model", digits.int8, "--dataset", flat],
            '"image" [8, 8], but the model wants "image" [8, 8, 1]; add a channel axis',
        ),
        (["record", "--model", digits.calibration, "--dataset", flat], "a model is needed"),
        (["quantize", "--model", digits.float], "calibration is required"),
    ]:
        done = quantgate.command(*words)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        assert cause in done.stderr
    assert not quantgate.artifacts()
