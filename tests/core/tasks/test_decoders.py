"""Each built-in decoder, given the same boxes in its own form, finds all of them."""

import numpy as np
import pytest

from tests.support.running import refused

RANDOM = np.random.default_rng(0)
CORNERS = np.array([[4.0, 2, 20, 12], [30, 14, 60, 30]]) + RANDOM.uniform(0, 1, (8, 1, 1))
SHARES = CORNERS / [64, 32, 64, 32]
CLASSES, SCORES = np.tile([0.0, 2], (8, 1)), RANDOM.uniform(0.5, 1, (8, 2))
LABELS = np.dstack([CLASSES, CORNERS])


def post_processed():
    """A slot beyond the count holds a leftover, which would be a sure and false box."""
    boxes = np.concatenate([SHARES[..., [1, 0, 3, 2]], np.full((8, 1, 4), [0, 0, 0.1, 0.1])], axis=1)
    scores, classes = (np.column_stack([values, [last] * 8]) for values, last in ((SCORES, 1), (CLASSES, 0)))
    return {"a": scores, "b": boxes, "c": np.full((8, 1), 2.0), "d": classes}


def yolo_head(corners):
    """Each box is proposed twice, so that a duplicate of one would outrank the other if it were not suppressed."""
    head = np.zeros((8, 7, 20))
    boxes = np.dstack([(corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]])
    head[:, :, :4] = np.dstack([boxes, np.eye(3)[CLASSES.astype(int)] * SCORES[..., None]]).repeat(2, 1).swapaxes(1, 2)
    return {"y": head}


def evaluate(quantgate, outputs, label=LABELS, **more):
    path, data = quantgate.npz("outputs", **outputs), quantgate.npz(image=RANDOM.random((8, 32, 64, 3)), label=label)
    return quantgate.evaluate(reference=path, candidate=path, dataset=data, task="detection", **more)


@pytest.mark.parametrize(
    ("decoder", "outputs"),
    [
        ("boxes", {"y": np.dstack([CORNERS, SCORES, CLASSES])}),
        ("tflite", post_processed()),
        (None, post_processed()),
        ("yolo", yolo_head(CORNERS)),
        ("yolo", {"y": yolo_head(SHARES)["y"].swapaxes(1, 2)}),
    ],
)
def test_a_perfect_detector_scores_1(quantgate, decoder, outputs):
    assert evaluate(quantgate, outputs, decoder=decoder).summary["metrics"]["map"]["reference"] == pytest.approx(1)


def test_a_decoder_names_the_task(quantgate):
    path, data = (
        quantgate.npz("outputs", y=np.dstack([CORNERS, SCORES, CLASSES])),
        quantgate.npz(x=SCORES, label=LABELS),
    )
    assert "map" in quantgate.evaluate(reference=path, candidate=path, dataset=data, decoder="boxes").summary["metrics"]


def test_boxes_in_other_units_or_in_another_form_are_refused(quantgate):
    in_shares = {"y": np.dstack([SHARES, SCORES, CLASSES])}
    with refused("the model's boxes are in shares of the image, but the labels' are in pixels"):
        evaluate(quantgate, in_shares)
    with refused("as if it gave a width and a height"):
        evaluate(quantgate, in_shares, np.dstack([CLASSES, CORNERS[..., :2], np.full((8, 2, 2), 9)]))


def test_slots_are_not_compared_and_only_the_author_names_a_function(quantgate):
    evaluation = evaluate(quantgate, post_processed())
    assert "is not known" in quantgate.gate(evaluation=evaluation, min_sqnr_db=1).summary["checks"][-1]["detail"]
    with refused("decoder is for the DAG's author"):
        evaluate(quantgate, post_processed(), decoder="os:getcwd", untrusted=["decoder"])
    assert evaluate(quantgate, post_processed(), decoder="tflite", untrusted=["decoder"]).uri
