"""Models that once passed, and must not, beside their healthy twins, which must."""

import numpy as np
import pytest

from airflow_plugin.core.documents.evaluation import Evaluation
from tests.support.outputs import evaluate
from tests.support.running import refused

RANDOM = np.random.default_rng(0)


def scores_for(answers, classes=10):
    """Return probabilities, no two rows of which are alike."""
    return 0.9 * np.eye(classes)[answers] + 0.1 * RANDOM.dirichlet(np.ones(classes), len(answers))


def not_passed(verdict):
    return {check["name"] for check in verdict["checks"] if check["status"] in ("fail", "inconclusive")}


def codes(verdict):
    return [warning["code"] for warning in verdict["warnings"]]


def test_a_wake_word_that_never_fires_fails(quantgate):
    label = (np.arange(10_000) < 100).astype(int)
    reference = np.where(np.arange(10_000) < 80, 0.9, 0.1) + RANDOM.uniform(0, 0.01, 10_000)
    evaluation = evaluate(quantgate, reference[:, None], np.minimum(reference, 0.3)[:, None], label)
    verdict = quantgate.gate(evaluation=evaluation).summary
    assert (verdict["verdict"], not_passed(verdict)) == ("fail", {"max_class_drop"})
    assert 'class "1", the recall went from 80.00% to 0.00% on 100 samples' in verdict["reason"]
    assert quantgate.gate(evaluation=evaluation, max_class_drop="85%").summary["verdict"] == "pass"
    assert quantgate.gate(evaluation=evaluation, max_accuracy_drop="50%").summary["verdict"] == "fail"
    assert codes(quantgate.gate(evaluation=evaluation, max_accuracy_drop="85%").summary) == ["loose_budget"]
    turned_off = quantgate.gate(evaluation=evaluation, ignore="max_class_drop").summary
    assert turned_off["verdict"] == "pass"
    assert "Turned off: max_class_drop" in turned_off["reason"]


def test_a_rare_class_that_vanishes_fails_by_name_even_if_larger_classes_lose_more(quantgate):
    label = np.concatenate([np.zeros(50, int), 1 + np.arange(60_000) % 12])
    answers = label.copy()
    answers[: 50 + 12 * 60] += 1  # All of class 0, and 60 samples of each other class.
    classes = quantgate.root.parent / "classes.txt"
    classes.write_text("\n".join(["siren", *"abcdefghijkl"]))
    dataset = quantgate.dataset(source=quantgate.npz("data", x=np.arange(len(label)), label=label), classes=classes)
    evaluation = quantgate.evaluate(
        reference=quantgate.npz("reference", y=scores_for(label, 13)),
        candidate=quantgate.npz("candidate", y=scores_for(answers % 13, 13)),
        dataset=dataset,
    )
    verdict = quantgate.gate(evaluation=evaluation, max_accuracy_drop="2%").summary
    assert not_passed(verdict) == {"max_class_drop"}
    assert 'class "siren", the recall went from 100.00% to 0.00% on 50 samples' in verdict["reason"]


def test_a_class_that_vanishes_from_too_few_samples_to_measure_is_a_warning(quantgate):
    label = np.concatenate([np.zeros(6, int), 1 + np.arange(9000) % 9])
    evaluation = evaluate(quantgate, scores_for(label), scores_for(np.maximum(label, 1)), label)
    verdict = quantgate.gate(evaluation=evaluation).summary
    assert (verdict["verdict"], codes(verdict)) == ("pass", ["class_drop"])


def test_without_labels_a_class_that_vanishes_fails(quantgate):
    answers = np.concatenate([np.zeros(50, int), 1 + np.arange(9950) % 9])
    evaluation = evaluate(quantgate, np.eye(10)[answers], np.eye(10)[np.maximum(answers, 1)])
    assert not_passed(quantgate.gate(evaluation=evaluation, min_agreement="99%").summary) == {"max_class_drop"}


def three_outputs():
    return RANDOM.uniform(0, 1, (500, 3)) * [800, 500, 0.1] + [2500, 2000, 0]


def detector_head():
    boxes, scores = RANDOM.uniform(0, 640, (20, 4, 300)), RANDOM.uniform(0, 1, (20, 80, 300)) ** 8
    return np.concatenate([boxes, scores], axis=1)


def on_one_int8_scale(values):
    step = values.max() / 255
    return np.round(values / step) * step


def stuck_at_its_mean():
    reference = RANDOM.normal([0, 0, 50], 1, (500, 3)) * [1000, 1000, 1]
    return reference, np.where([0, 0, 1], 50, reference)


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [*((values, on_one_int8_scale(values)) for values in (three_outputs(), detector_head())), stuck_at_its_mean()],
)
def test_a_collapse_that_pooled_errors_hide_fails(quantgate, reference, candidate):
    evaluation = evaluate(quantgate, reference, candidate)
    verdict = quantgate.gate(evaluation=evaluation, min_sqnr_db=30).summary
    assert (verdict["verdict"], not_passed(verdict)) == ("fail", {"collapsed_output"})
    assert quantgate.gate(evaluation=evaluation, min_sqnr_db=30, ignore="collapsed_output").summary["accepted"]


def test_a_collapse_beside_the_judged_scores_fails(quantgate):
    label, size = np.arange(1000) % 10, RANDOM.normal(size=(1000, 2, 2))
    reference = {"scores": scores_for(label), "size": size}
    evaluation = evaluate(quantgate, reference, {"scores": scores_for(label), "size": 0 * size}, label)
    assert not_passed(quantgate.gate(evaluation=evaluation).summary) == {"collapsed_output"}


def dead_channels_of_an_embedding():
    return RANDOM.normal(size=(500, 256)) * np.where(np.arange(256) < 3, 1e-4, 1)


def labels_that_are_not_in_the_data():
    return RANDOM.uniform(0, 1, (500, 4, 20)) * [[1], [1], [1e-3], [1e-3]]


@pytest.mark.parametrize("reference", [dead_channels_of_an_embedding(), labels_that_are_not_in_the_data()])
def test_a_collapse_of_what_hardly_matters_is_a_warning(quantgate, reference):
    evaluation = evaluate(quantgate, reference, on_one_int8_scale(reference))
    verdict = quantgate.gate(evaluation=evaluation, min_sqnr_db=30).summary
    assert (verdict["verdict"], codes(verdict)) == ("pass", ["collapsed_output"])


def test_error_limits_can_be_set_for_each_output(quantgate):
    reference = {"boxes": RANDOM.normal(size=(100, 2, 2)), "depth": RANDOM.normal(size=(100, 3, 3))}
    # An error of 1% is 40 dB, and one of 10% is 20 dB.
    evaluation = evaluate(quantgate, reference, {"boxes": 1.01 * reference["boxes"], "depth": 1.1 * reference["depth"]})
    for limit, verdict in [
        ("boxes=39,depth=19", "pass"),
        ({"boxes": 39, "*": 21}, "fail"),
        ("boxes=41", "fail"),
        ("{'depth': 19, '*': 39}", "pass"),
        (21, "fail"),
    ]:
        assert quantgate.gate(evaluation=evaluation, min_sqnr_db=limit).summary["verdict"] == verdict
    assert quantgate.main("gate", "--evaluation", evaluation, "--min-sqnr-db", "boxes=39,depth=19")[0] == 0
    with refused('min_sqnr_db names "box", but the outputs are "boxes", "depth"'):
        quantgate.gate(evaluation=evaluation, min_sqnr_db="box=39")
    with refused("min_cosine.boxes is '2'"):
        quantgate.gate(evaluation=evaluation, min_cosine="boxes=2")


def evaluate_rows(quantgate, rows, lost, **more):
    """Evaluate the given rows of 400 samples, of which the last `lost` are lost."""
    label = np.arange(400) % 10
    answers = np.where(np.arange(400) >= 400 - lost, (label + 1) % 10, label)
    return quantgate.evaluate(
        reference=quantgate.npz("reference", y=scores_for(label)[rows]),
        candidate=quantgate.npz("candidate", y=scores_for(answers)[rows]),
        dataset=quantgate.npz("data", x=RANDOM.normal(size=(400, 3))[rows], label=label[rows]),
        **more,
    )


def test_copies_of_a_sample_are_one_piece_of_evidence(quantgate):
    evaluation = evaluate_rows(quantgate, np.arange(5000) % 10, lost=0)
    assert (evaluation.summary["count"], evaluation.summary["distinct"]) == (5000, 10)
    # With none lost and none gained, the interval's ends are ±z² / (n + z²).
    assert evaluation.summary["accuracy"]["drop"]["upper"] == pytest.approx(1.96**2 / (10 + 1.96**2), rel=1e-3)
    verdict = quantgate.gate(evaluation=evaluation).summary
    assert verdict["verdict"] == "inconclusive"
    assert "Of the 5,000 samples, 10 are distinct" in verdict["reason"]
    counted = evaluate_rows(quantgate, np.arange(5000) % 10, lost=0, ignore="identical_samples")
    assert quantgate.gate(evaluation=counted).summary["verdict"] == "pass"


def test_copies_of_easy_samples_do_not_hide_a_failure(quantgate):
    rows = np.concatenate([np.arange(4600) % 20, np.arange(400)])
    evaluation = evaluate_rows(quantgate, rows, lost=20)
    assert evaluation.summary["accuracy"]["drop"]["estimate"] == pytest.approx(20 / 400)
    assert quantgate.gate(evaluation=evaluation).summary["verdict"] == "fail"
    flips = quantgate.store.open(evaluation.uri).read_document(Evaluation).flips
    assert all(flip.id == flip.row >= 4980 for flip in flips)
    assert len(flips) == 12


def test_a_dataset_of_filler_that_only_carries_labels_makes_no_copies(quantgate):
    label = np.arange(1000) % 10
    evaluation = quantgate.evaluate(
        reference=quantgate.npz("reference", y=scores_for(label)),
        candidate=quantgate.npz("candidate", y=scores_for(label)),
        dataset=quantgate.npz("data", x=np.zeros(1000), label=label),
    )
    assert quantgate.gate(evaluation=evaluation).summary["headline"] == "Pass: good enough to ship"


def first_value(outputs, inputs, label):
    return outputs["y"][0]


@pytest.mark.parametrize(("count", "verdict"), [(1, "inconclusive"), (2, "inconclusive"), (30, "pass")])
def test_an_own_metric_on_a_few_samples_is_inconclusive(quantgate, count, verdict):
    values = RANDOM.normal(size=(count, 1))
    evaluation = evaluate(quantgate, values, values + 1e-6, metric=f"{__name__}:first_value")
    assert quantgate.gate(evaluation=evaluation, max_metric_drop=0.1).summary["verdict"] == verdict


def logarithm(outputs, inputs, label):
    return np.log(outputs["y"][0]) if outputs["y"][0] > 0 else np.nan


def test_an_own_metric_says_how_many_samples_gave_nan(quantgate):
    values = np.arange(-2.0, 98)[:, None]
    evaluation = evaluate(quantgate, values, values + 0.5, metric=f"{__name__}:logarithm")
    assert evaluation.summary["metric"]["non_finite"] == 3
    assert "NaN or infinity for 3 of the 100 samples" in quantgate.main("show", evaluation)[1]
    verdict = quantgate.gate(evaluation=evaluation, max_metric_drop=1).summary
    assert verdict["verdict"] == "fail"
    assert "NaN or infinity for 3 of the 100 samples" in verdict["reason"]


@pytest.mark.parametrize("task", [{"task": "binary", "threshold": 0.5}, {}])
def test_a_class_of_single_clips_that_vanishes_fails_beside_long_recordings_of_another(quantgate, task):
    recording = np.concatenate([np.arange(100), 100 + np.arange(100).repeat(200)])
    label = (recording < 100).astype(int)
    reference = (0.1 + 0.6 * label + RANDOM.uniform(0, 0.1, len(label)))[:, None]
    sides = {"reference": quantgate.npz("float", y=reference), "candidate": quantgate.npz("int8", y=0.6 * reference)}
    dataset = quantgate.npz(x=np.arange(len(label)), label=label, recording=recording)
    evaluation = quantgate.evaluate(**sides, dataset=dataset, group_by="recording", **task)
    assert not_passed(quantgate.gate(evaluation=evaluation, max_accuracy_drop="10%").summary) == {"max_class_drop"}


@pytest.mark.parametrize("fault", ["NaN", "chance"])
def test_no_drop_can_show_against_a_promoted_model_that_is_broken_on_tonights_data(quantgate, fault):
    label = np.arange(1000) % 10
    candidate = scores_for(np.where(np.arange(1000) < 400, 0, label))
    promoted = scores_for(RANDOM.permutation(label) if fault == "chance" else label)
    promoted[: 500 if fault == "NaN" else 0] = np.nan
    evaluations = {"evaluation": evaluate(quantgate, candidate + 1e-4, candidate, label)}
    evaluations["baseline_evaluation"] = evaluate(quantgate, promoted, candidate, label)
    verdict = quantgate.gate(**evaluations, max_baseline_drop="2%").summary
    assert (not_passed(verdict), "on tonight's data" in verdict["reason"]) == ({"max_baseline_drop"}, True)


def test_a_detectors_output_that_its_decoder_does_not_read_is_judged_too(quantgate):
    corners = RANDOM.uniform(0, 50, (400, 1, 2))
    label = np.dstack([np.zeros((400, 1)), corners, corners + 30])
    boxes, head = np.dstack([label[..., 1:], np.ones((400, 1)), label[..., :1]]), np.zeros((400, 5, 8))
    head[:, :, 0] = np.hstack([corners[:, 0] + 15, np.full((400, 2), 30), np.ones((400, 1))])
    masks = RANDOM.normal(size=(400, 4, 4))

    def with_dead_masks(output, decoder):
        sides = [{"found": output, "masks": masks * factor} for factor in (1, 0)]
        return evaluate(quantgate, *sides, label, task="detection", decoder=decoder)

    assert "collapsed_output" in not_passed(quantgate.gate(evaluation=with_dead_masks(head, "yolo")).summary)
    assert "collapsed_output" in not_passed(quantgate.gate(evaluation=with_dead_masks(boxes, "boxes")).summary)


def test_a_percentage_of_an_error_is_a_share_of_the_references(quantgate):
    label = RANDOM.uniform(0, 0.1, (2000, 1))
    reference = label + 0.003 * RANDOM.normal(size=label.shape)
    evaluation = evaluate(quantgate, reference, 5 * reference - 4 * label, label, task="regression")
    assert "max_drop" in not_passed(quantgate.gate(evaluation=evaluation, max_drop="rmse=2%").summary)
    assert codes(quantgate.gate(evaluation=evaluation, max_drop="rmse=0.02").summary) == ["loose_budget"]
    with refused("min_reference_accuracy cannot apply to the RMSE"):
        quantgate.gate(evaluation=evaluation, min_reference_accuracy=0.5)


def forty_windows(row):
    return [{"x": np.array([float(row["x"]), place])} for place in range(40)]


def test_windows_are_still_one_piece_of_evidence_after_a_dataset_is_written_out(quantgate):
    table, written = quantgate.folder / "clips.csv", quantgate.folder / "windows.npz"
    table.write_text("x,label\n" + "".join(f"{row},{row % 10}\n" for row in range(20)))
    quantgate.dataset(source=table, preprocess=f"{__name__}:forty_windows", workers=1, output=written)
    sides = {side: quantgate.npz(side, y=scores_for(np.load(written)["label"])) for side in ("reference", "candidate")}
    assert quantgate.evaluate(**sides, dataset=written).summary["groups"] == 20
