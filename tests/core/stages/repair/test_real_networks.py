"""Faults planted in MLPerf Tiny's networks. The samples are crops of real photos, labelled by the float model."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.support.faults import photo_crops, with_hard_layers
from tests.support.running import Quantgate, bare_outputs, stored
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


class WakeWords:
    def __init__(self, folder, reference_data):
        self.quantgate, self.model = Quantgate(folder), reference_data / "mlperf-tiny/vww_96_float.tflite"
        crops = photo_crops(reference_data, self.model, side=96, divide_by=255, crops_per_photo=1)
        self.images, self.calibration = crops["x"], self.quantgate.npz("calibration", x=crops["x"][::10])
        others = self.quantgate.npz(**{name: np.delete(array, np.s_[::10], 0) for name, array in crops.items()})
        self.tuning, self.held_out = (
            self.quantgate.dataset(source=others, split=side, tuning_share=0.5) for side in ("tuning", "evaluation")
        )
        self.reference = self.quantgate.record(model=self.model, dataset=self.held_out)

    def planted(self, places, factor=3000):
        path = self.quantgate.folder / f"hard_{len(places)}_{factor}.tflite"
        return with_hard_layers(self.model, path, places, self.images[0], factor)

    def gate(self, model):
        candidate = self.quantgate.record(model=model, dataset=self.held_out)
        evaluation = self.quantgate.evaluate(reference=self.reference, candidate=candidate, dataset=self.held_out)
        return self.quantgate.gate(evaluation=evaluation, max_accuracy_drop=0.08).summary

    def repair(self, model, calibration=None, **options):
        """Return a repair of a model that is shown to fail without one, and to pass with it."""
        given = {"model": model, "calibration": calibration or self.calibration}
        assert self.gate(self.quantgate.quantize(**given))["verdict"] == "fail"
        repair = self.quantgate.repair(**given, dataset=self.tuning, max_accuracy_drop=0.08, **options)
        verdict = self.gate(repair)
        assert (repair.summary["repaired"], verdict["verdict"]) == (True, "pass")
        assert not {"calibration_outlier", "layer"} & {finding["code"] for finding in verdict["findings"]}
        return repair


@pytest.fixture(scope="module")
def wake_words(tmp_path_factory, reference_data):
    return WakeWords(tmp_path_factory.mktemp("wake_words"), reference_data)


def test_two_hard_layers_far_apart_are_both_mended_with_no_layer_in_float(wake_words):
    summary = wake_words.repair(wake_words.planted([4, 20])).summary
    assert (summary["recipe"]["passes"][0], summary["float_operators"], summary["trials"]) == ("equalize", [], 2)


def test_an_outlier_in_the_calibration_set_is_left_out_and_costs_no_layer(wake_words):
    images = wake_words.images[::10].copy()
    images[7] *= 255
    repair = wake_words.repair(wake_words.model, wake_words.quantgate.npz("outlier", x=images))
    assert (repair.summary["float_operators"], repair.summary["trials"]) == ([], 2)
    assert stored(repair, "model.json")["calibration"]["count"] == 49
    without = wake_words.quantgate.npz("without", x=np.delete(images, 7, 0))
    by_tensorflow = wake_words.quantgate.quantize(model=wake_words.model, calibration=without)
    own, expected = (
        [tensor["quantization"][0] for tensor in Interpreter(str(tflite_of(model))).get_tensor_details()]
        for model in (repair, by_tensorflow)
    )
    assert own == pytest.approx(expected, rel=1e-4)


def test_for_an_npu_a_hard_layer_is_mended_in_8_bits_and_no_tensor_is_float(wake_words):
    repair = wake_words.repair(wake_words.planted([4], factor=300), integer_only=True, interface="int8")
    types = {tensor["dtype"] for tensor in Interpreter(str(tflite_of(repair))).get_tensor_details()}
    assert types == {np.int8, np.int32}
    content = np.fromfile(tflite_of(repair), "u1")
    model = schema.Model.GetRootAs(content)
    weights = [model.Buffers(number).DataAsNumpy() for number in range(model.BuffersLength())]
    assert {(data.ctypes.data - content.ctypes.data) % 16 for data in weights if np.ndim(data)} == {0}


@pytest.mark.parametrize(
    "layers", [["conv2d"], ["softmax"], ["conv2d_2", "activation_2"], ["conv2d_4", "average_pooling2d", "dense"]]
)
def test_any_layers_of_a_residual_network_can_have_16_bits(quantgate, reference_data, wake_words, layers):
    model, images = reference_data / "mlperf-tiny/pretrainedResnet.tflite", 255 * wake_words.images[:20, ::3, ::3]
    recipe = quantgate.recipe_file(int16_layers=layers)
    mixed = tflite_of(quantgate.quantize(model=model, calibration=quantgate.npz(x=images), recipe=recipe))
    assert np.int16 in {tensor["dtype"] for tensor in Interpreter(str(mixed)).get_tensor_details()}
    for kernels in (OpResolverType.AUTO, OpResolverType.BUILTIN_REF):
        assert np.abs(bare_outputs(mixed, images, kernels) - bare_outputs(model, images)).mean() < 0.02
