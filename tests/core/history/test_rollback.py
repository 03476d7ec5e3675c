"""A person's rollback stands until a person undoes it."""

import json

import onnx
import pytest

from tests.support.pipelines import WEIGHTS, Pipeline

pytestmark = pytest.mark.slow
FIRST, SECOND, THIRD = (WEIGHTS * factor for factor in (1, 1.1, 1.2))


@pytest.fixture
def pipeline(quantgate):
    pipeline = Pipeline(quantgate)
    assert [pipeline.ship(weights)["version"] for weights in (FIRST, SECOND)] == [1, 2]
    return pipeline


@pytest.mark.parametrize("as_released", [False, True])
def test_a_float_model_that_was_rolled_back_does_not_return_with_another_calibration(quantgate, pipeline, as_released):
    quantgate.main("rollback", "--pipeline", "p")
    for path in quantgate.root.glob("promotions/p/*.json") if as_released else ():
        entry = json.loads(path.read_text())
        entry["withdrawn"] = [digest for digest in entry["withdrawn"] if digest in pipeline.shipped_digests]
        path.write_text(json.dumps({name: value for name, value in entry.items() if name != "float_digests"}))
    held = pipeline.ship(SECOND, seed=1)
    assert (held["published"], held["version"], "rolled back" in held["reason"]) == (False, 3, True)
    assert pipeline.ship(THIRD)["version"] == 4
    assert not pipeline.ship(SECOND, seed=2)["published"]


def test_going_back_past_a_version_withdraws_it_too(quantgate, pipeline):
    pipeline.ship(THIRD)
    quantgate.main("rollback", "--pipeline", "p", "--to-version", 1)
    assert not pipeline.ship(SECOND)["published"]


def test_a_person_reinstates_a_float_model_by_promoting_it_or_by_going_back_to_it(quantgate, pipeline):
    quantgate.main("rollback", "--pipeline", "p")
    assert pipeline.ship(SECOND, seed=1, reinstate=True)["version"] == 4
    assert pipeline.ship(SECOND, seed=2)["version"] == 5
    quantgate.main("rollback", "--pipeline", "p", "--to-version", 1)
    quantgate.main("rollback", "--pipeline", "p", "--to-version", 4)
    assert pipeline.ship(SECOND, seed=3)["published"]


def test_a_float_model_that_was_rolled_back_does_not_return_when_it_is_exported_again(quantgate, pipeline):
    quantgate.main("rollback", "--pipeline", "p")
    exported = onnx.load(quantgate.folder / "model.onnx")
    exported.metadata_props.add(key="date", value="2026-03-03")
    onnx.save(exported, quantgate.folder / "again.onnx")
    assert "rolled back" in pipeline.ship(SECOND, model=quantgate.folder / "again.onnx")["reason"]


def test_going_back_to_a_version_twice_does_not_withdraw_its_float_model(quantgate, pipeline):
    quantgate.main("rollback", "--pipeline", "p")
    assert pipeline.ship(THIRD)["version"] == 4
    quantgate.main("rollback", "--pipeline", "p", "--to-version", 1)
    assert pipeline.ship(FIRST, seed=1)["published"]
