import numpy as np
import pytest

pytestmark = pytest.mark.slow


def test_a_hard_layer_and_an_outlier_are_both_mended_and_the_recipe_gives_the_same_file(quantgate):
    images = np.random.default_rng(0).normal(size=(360, 3, 8, 8)).astype("f")
    images[5] *= 500
    calibration, tuning, held_out = (quantgate.npz(f"part{n}", x=x) for n, x in enumerate(np.split(images, [40, 200])))
    model = quantgate.export(model="tests.support.networks:with_a_hard_layer", dataset=tuning, format="pt2")
    repair = quantgate.repair(model=model, calibration=calibration, dataset=tuning, min_sqnr_db=30, format="pt2")
    summary = repair.summary
    assert (summary["keep_float"], summary["recipe"]["without_outliers"]) == (["5"], True)
    assert "conv2d (5)" in summary["float_operators"]
    assert summary["latency_ratio"] is None
    reference, candidate = (quantgate.record(model=side, dataset=held_out) for side in (model, repair))
    evaluation = quantgate.evaluate(reference=reference, candidate=candidate)
    assert quantgate.gate(evaluation=evaluation, min_sqnr_db=30).summary["verdict"] == "pass"
    assert (
        quantgate.quantize(model=model, calibration=calibration, recipe=repair, format="pt2").summary["digest"]
        == summary["digest"]
    )
