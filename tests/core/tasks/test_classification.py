import numpy as np
import pytest

from tests.support.outputs import evaluate


def test_accuracy_holds_with_few_classes_one_sigmoid_ties_and_several_outputs(quantgate):
    tied = np.array([[0.4, 0.4, 0.2]] * 2)
    assert evaluate(quantgate, tied, tied, [0, 1]).summary["accuracy"]["reference"] == {"top1": 0.5, "top5": 1}
    flat = np.zeros((2, 8))
    assert evaluate(quantgate, flat, flat, [4, 5]).summary["accuracy"]["candidate"] == {"top1": 0, "top5": 0.5}
    for scores in ([[0.9], [0.2], [0.5], [0.7]], [2.0, -1, 0, 0.3]):
        assert evaluate(quantgate, scores, scores, [1, 0, 0, 0]).summary["accuracy"]["reference"]["top1"] == 0.75
    outputs = {"head.boxes": np.ones((2, 5, 4)), "head.logits": np.eye(2, 3), "embedding": np.eye(2, 9)[::-1]}
    summary = evaluate(quantgate, outputs, outputs, [0, 1]).summary
    assert set(summary["outputs"]) == set(outputs)
    assert summary["accuracy"]["reference"]["top1"] == 1


def test_labels_off_by_one_never_pass(quantgate):
    label = np.arange(2000) % 9
    scores = np.eye(10, dtype="f")[label + 1]
    verdict = quantgate.gate(evaluation=evaluate(quantgate, scores, scores, label)).summary
    assert (verdict["verdict"], verdict["figures"]["drop"]) == ("fail", 0)
    assert "off by one" in verdict["reason"]
    assert "label_offset changed by +1" in verdict["findings"][0]["next_step"]


def test_a_reference_that_always_names_the_commonest_class_is_at_chance(quantgate):
    label = (np.arange(2000) % 10 == 0).astype(int)
    for scores, verdict in ((np.tile([0.9, 0.1], (2000, 1)), "fail"), (np.eye(2)[label], "pass")):
        assert quantgate.gate(evaluation=evaluate(quantgate, scores, scores, label)).summary["verdict"] == verdict


@pytest.mark.parametrize(("order", "failed"), [(range(10), []), ([0, 1, 2, 7, 3, 4, 9, 5, 8, 6], ["class_order"])])
def test_classes_that_are_numbered_in_another_order_than_the_models_fail(quantgate, order, failed):
    random = np.random.default_rng(0)
    classes = np.arange(2000) % 10
    scores = (3 * np.eye(10)[classes] + random.normal(size=(2000, 10))).astype("f")
    evaluation = quantgate.evaluate(
        reference=quantgate.npz("reference", y=scores),
        candidate=quantgate.npz("candidate", y=scores + 1e-4),
        dataset=quantgate.npz(x=scores[:, :2], label=np.array(order)[classes]),
    )
    verdict = quantgate.gate(evaluation=evaluation).summary
    assert [check["name"] for check in verdict["checks"] if check["status"] == "fail"] == failed
