"""Recordings know which samples they were fed, and an evaluation holds them to that."""

import numpy as np
import pytest

from tests.support.running import refused

pytestmark = pytest.mark.slow

X, OTHER = np.random.default_rng(0).normal(size=(2, 200, 4)).astype("f")
LIMITS = {"min_sqnr_db": 30, "ignore": "barely_quantized"}


def recordings(quantgate, zoo, first, second):
    return {
        "reference": quantgate.record(model=zoo.dense(), dataset=first),
        "candidate": quantgate.record(model=zoo.dense(bias=0.001), dataset=second),
    }


def test_a_dataset_of_other_content_than_was_recorded_is_refused(quantgate, zoo):
    data = quantgate.npz(x=X)
    both = recordings(quantgate, zoo, data, data)
    one_changed = np.concatenate([X[:-1], OTHER[:1]])
    with refused("1 of its 200 samples hold other values", "--ignore different_data"):
        quantgate.evaluate(**both, dataset=quantgate.npz("changed", x=one_changed))
    with refused("are in another order"):
        quantgate.evaluate(**both, dataset=quantgate.npz("reversed", x=X[::-1]))
    assert quantgate.evaluate(**both, dataset=quantgate.npz("changed", x=one_changed), ignore="different_data").uri


def test_the_same_samples_in_another_form_are_accepted_with_no_warning(quantgate, zoo):
    source = quantgate.npz("source", x=2 * X.astype("d"))
    records = quantgate.folder / "data.tfrec"
    prepared = quantgate.dataset(source=source, divide_by=2, output=records)
    sharded = quantgate.join(
        shards=[quantgate.record(model=zoo.dense(), dataset=prepared, shard_count=2, shard_index=i) for i in (0, 1)]
    )
    both = recordings(quantgate, zoo, prepared, records) | {"reference": sharded}
    for dataset in (source, prepared, records, quantgate.npz("plain", x=X)):
        verdict = quantgate.gate(evaluation=quantgate.evaluate(**both, dataset=dataset), **LIMITS).summary
        assert (verdict["verdict"], verdict["warnings"], verdict["findings"]) == ("pass", [], [])


def test_recordings_of_different_content_never_pass(quantgate, zoo):
    nearly = quantgate.npz("nearly", x=X + 1e-4)
    evaluation = quantgate.evaluate(**recordings(quantgate, zoo, quantgate.npz(x=X), nearly))
    verdict = quantgate.gate(evaluation=evaluation, **LIMITS, allow_inconclusive=True).summary
    assert verdict["reason"].startswith("The two models were recorded on different data: 200 samples differ.")
    assert quantgate.gate(evaluation=evaluation, min_sqnr_db=30, ignore="different_data,barely_quantized").summary[
        "accepted"
    ]


def test_one_source_under_two_preprocessings_is_a_warning(quantgate, zoo):
    source = quantgate.npz(x=X)
    both = recordings(quantgate, zoo, source, quantgate.dataset(source=source, divide_by=1.0001))
    verdict = quantgate.gate(evaluation=quantgate.evaluate(**both), **LIMITS).summary
    assert (verdict["verdict"], [warning["code"] for warning in verdict["warnings"]]) == ("pass", ["different_data"])


def test_recordings_tell_copies_and_calibration_samples_with_no_dataset(quantgate, zoo):
    data = quantgate.npz(x=np.tile(X[:10], (50, 1)))
    summary = quantgate.evaluate(
        **recordings(quantgate, zoo, data, data), calibration=quantgate.npz("calibration", x=X[8:20])
    ).summary
    assert (summary["count"], summary["distinct"], summary["calibration_overlap"]) == (500, 10, 100)


def test_swapped_models_fail_and_the_report_names_its_model_and_data(quantgate, digits):
    swapped = quantgate.evaluate(reference=digits.candidate, candidate=digits.reference)
    assert quantgate.gate(evaluation=swapped).summary["reason"].startswith("The reference is quantised itself")
    evaluation = digits.quantgate.evaluate(reference=digits.reference, candidate=digits.candidate)
    verdict = digits.quantgate.gate(evaluation=evaluation, output=quantgate.folder / "report.html").summary
    page = (quantgate.folder / "report.html").read_text()
    assert (verdict["headline"], verdict["warnings"]) == ("Pass: good enough to ship", [])
    assert f"<code>{digits.keras}</code>, in mode int8" in page
    assert f"<code>{digits.data}</code>" in page


def test_plain_files_say_which_diagnosis_was_left_out(quantgate):
    evaluation = quantgate.evaluate(reference=quantgate.npz("a", y=X), candidate=quantgate.npz("b", y=X + 0.01))
    text = quantgate.main("show", evaluation)[1]
    assert "leaves out errors by layer, input ranges, clipping and saturation" in text
    assert "Copies of a sample and overlap with the calibration set are not looked for" in text
