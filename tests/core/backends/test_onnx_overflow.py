"""Without VNNI, an x86 processor's INT8 sums overflow. NumPy and a bare session tell where they do."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization

from tests.support.onnx_models import bare_session_outputs, onnx_of, save, value
from tests.support.running import stored

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)
ROWS, WEIGHTS = (RANDOM.uniform(0.8, 1, shape).astype("f") for shape in [(64, 8, 32), (32, 16)])


@pytest.fixture
def model(tmp_path):
    """All its inputs and weights are near the top of their ranges, so that every sum that can overflow does."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"], "product")]
    return save(tmp_path / "float.onnx", nodes, [value("x", "n", 8, 32)], [value("y", "n", 8, 16)], {"w": WEIGHTS})


def is_right(path):
    return np.allclose(bare_session_outputs(path, [{"x": rows} for rows in ROWS]), ROWS @ WEIGHTS, rtol=0.02)


def finding_codes(quantgate, model, candidate):
    data = quantgate.npz(x=ROWS)
    shards = [quantgate.record(model=candidate, dataset=data, shard_count=2, shard_index=index) for index in range(2)]
    sides = {"reference": quantgate.record(model=model, dataset=data), "candidate": quantgate.join(shards=shards)}
    return [finding["code"] for finding in stored(quantgate.evaluate(**sides), "evaluation.json")["findings"]]


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_a_model_does_not_overflow_whichever_processor_quantised_it(quantgate, model, mode):
    candidate = quantgate.quantize(model=model, calibration=quantgate.npz("pool", x=ROWS), mode=mode)
    weights = [tensor for tensor in onnx.load(onnx_of(candidate)).graph.initializer if tensor.dims == [32, 16]]
    assert [tensor.data_type for tensor in weights] == [onnx.TensorProto.UINT8]
    assert is_right(onnx_of(candidate))
    assert "integer_overflow" not in finding_codes(quantgate, model, candidate)


@pytest.mark.parametrize("has_seven_bits", [False, True])
def test_anothers_signed_weights_get_a_finding_on_any_processor_if_they_can_overflow(
    quantgate, model, tmp_path, has_seven_bits
):
    candidate = tmp_path / "signed.onnx"
    quantization.quantize_dynamic(model, candidate, reduce_range=has_seven_bits)
    assert ("integer_overflow" in finding_codes(quantgate, model, candidate)) == (not has_seven_bits)
    assert is_right(candidate) or not has_seven_bits
