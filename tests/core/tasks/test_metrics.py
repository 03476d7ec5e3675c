"""Every metric against scikit-learn or pycocotools, on seeded data whose scores are rounded, and so tie."""

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.neighbors import NearestNeighbors

from airflow_plugin.core.tasks.embedding import nearest_neighbours
from tests.support.coco import mean_average_precisions, random_scene
from tests.support.outputs import evaluate


@pytest.fixture(params=range(5))
def random(request):
    return np.random.default_rng(request.param)


def rounded(random, values):
    steps = random.choice([4, 16, 256])
    return np.round(values * steps) / steps


def assert_metrics(evaluation, sides, expected_of, tolerance=1e-6):
    measured = evaluation.summary["metrics"]
    for name, outputs in zip(("reference", "candidate"), sides, strict=True):
        expected = expected_of(outputs)
        assert {key: metric[name] for key, metric in measured.items()} == pytest.approx(expected, abs=tolerance)
        assert list(measured) == list(expected)
    for metric in measured.values():
        worse = (metric["reference"] - metric["candidate"]) * (1 if metric["higher_is_better"] else -1)
        assert metric["drop"]["lower"] <= metric["drop"]["estimate"] <= metric["drop"]["upper"]
        assert metric["drop"]["estimate"] == pytest.approx(worse, abs=1e-9)


def test_classification(quantgate, random):
    label = random.integers(10, size=300)
    sides = random.normal(size=(2, 300, 10)) + 2 * np.eye(10)[label]
    assert_metrics(
        evaluate(quantgate, *sides, label, task="classification"),
        sides,
        lambda scores: {f"top{k}": sk.top_k_accuracy_score(label, scores, k=k) for k in (1, 5)},
    )


@pytest.mark.parametrize("form", ["sigmoid", "logit", "softmax"])
def test_binary(quantgate, random, form):
    label = (random.random(400) < random.uniform(0.1, 0.6)).astype(int)
    logits = random.normal(2 * label - 1.0, size=(2, 400))
    sides = rounded(random, logits if form == "logit" else 1 / (1 + np.exp(-logits)))
    outputs = np.stack([1 - sides, sides], axis=2) if form == "softmax" else sides[..., None]
    threshold = {"sigmoid": 0.25, "logit": 0, "softmax": 0.5}[form]
    assert_metrics(
        evaluate(quantgate, *outputs, label, task="binary", threshold=0.25 if form == "sigmoid" else None),
        sides,
        lambda scores: {
            "auc": sk.roc_auc_score(label, scores),
            "average_precision": sk.average_precision_score(label, scores),
            "recall": sk.recall_score(label, scores >= threshold),
            "precision": sk.precision_score(label, scores >= threshold),
            "f1": sk.f1_score(label, scores >= threshold),
        },
    )


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_multilabel(quantgate, random, is_one_hot):
    label = np.eye(5)[random.integers(4, size=200)] if is_one_hot else random.random((200, 5)) < [0.1, 0.2, 0.5, 0.7, 0]
    sides = rounded(random, 1 / (1 + np.exp(-random.normal(2.0 * label - 1, size=(2, 200, 5)))))
    present = label[:, :4]  # No sample has the last class.
    assert_metrics(
        evaluate(quantgate, *sides, label, task="multilabel"),
        sides[..., :4],
        lambda scores: {
            "average_precision": sk.average_precision_score(present, scores),
            "auc": sk.roc_auc_score(present, scores),
            "f1": sk.f1_score(present, scores >= 0.5, average="macro"),
        },
    )


@pytest.mark.parametrize("shape", [(), (3,), (4, 2)])
def test_regression(quantgate, random, shape):
    label = random.normal(0, 10, (200, *shape)).round(random.integers(2))
    sides = rounded(random, random.normal(label, size=(2, *label.shape))).reshape(2, 200, *(shape or (1,)))
    assert_metrics(
        evaluate(quantgate, *sides, label, task="regression"),
        sides,
        lambda values: {
            "rmse": sk.root_mean_squared_error(label.ravel(), values.ravel()),
            "mae": sk.mean_absolute_error(label.ravel(), values.ravel()),
        },
    )


@pytest.mark.parametrize("windows", [1, 3])
def test_anomaly(quantgate, random, windows):
    label, x = (random.random(150) < 0.3).astype(int), random.integers(-99, 99, (150 * windows, 8)).astype("f")
    sides = x + np.round(random.normal(0, 1 + label.repeat(windows)[:, None], (2, *x.shape)))
    evaluation = quantgate.evaluate(
        reference=quantgate.npz("reference", y=sides[0]),
        candidate=quantgate.npz("candidate", y=sides[1]),
        dataset=quantgate.npz(x=x, label=label.repeat(windows), clip=np.arange(150).repeat(windows)),
        task="anomaly",
        group_by="clip" if windows > 1 else None,
    )
    assert_metrics(
        evaluation,
        np.square(sides - x).reshape(2, 150, -1).mean(axis=2),
        lambda scores: {
            "auc": sk.roc_auc_score(label, scores),
            "partial_auc": sk.roc_auc_score(label, scores, max_fpr=0.1),
        },
    )


def test_vectors_that_are_only_rounded_to_int8_pass_the_default_budget_and_blurred_ones_fail(quantgate):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(3000, 64)) + 2 * random.normal(size=(30, 64)).repeat(100, axis=0)
    step = np.abs(vectors).max() / 127
    rounded, blurred = (
        evaluate(quantgate, vectors, other, np.arange(3000) // 100, task="embedding")
        for other in (np.rint(vectors / step) * step, vectors + 0.5 * random.normal(size=vectors.shape))
    )
    assert rounded.summary["metrics"]["same_neighbours"]["candidate"] < 0.99
    assert [quantgate.gate(evaluation=each).summary["verdict"] for each in (rounded, blurred)] == ["pass", "fail"]


def test_embedding(quantgate, random):
    label = random.integers(4, size=random.choice([20, 700]))
    reference = random.normal(size=(len(label), 16)) + 2 * np.eye(16)[label]
    sides = reference, np.round(reference * 8 + random.normal(size=reference.shape))  # Cosines still do not tie.
    wanted, found = (NearestNeighbors(metric="cosine").fit(side).kneighbors(None, 10, False) for side in sides)
    cosines = sk.pairwise.cosine_similarity(reference)

    def kept(row, nearest):
        missing, replacing = (
            sorted(cosines[row, list({*a} - {*b})]) for a, b in ((wanted[row], nearest), (nearest, wanted[row]))
        )
        slack = 0.02 * max(0, cosines[row, wanted[row, -1]] - cosines[row].mean())
        return 1 - sum(np.subtract(missing, replacing) > slack) / 10

    assert_metrics(
        evaluate(quantgate, *sides, label, task="embedding"),
        (wanted, found),
        lambda nearest: {
            "neighbour_recall": np.mean([kept(*pair) for pair in enumerate(nearest)]),
            "same_neighbours": np.mean([len({*a} & {*b}) / 10 for a, b in zip(wanted, nearest, strict=True)]),
            "top1": np.mean(label[nearest[:, 0]] == label),
        },
    )


def test_among_equally_near_neighbours_the_earlier_row_wins():
    """scikit-learn leaves this open."""
    vectors = np.concatenate([np.eye(3), [[2, 2, 0]] * 12, [[1, 0.1, 0]]])
    assert nearest_neighbours(vectors, 10)[0].tolist() == [15, *range(3, 12)]


@pytest.mark.parametrize("form", ["channels last", "channels first", "class numbers"])
def test_segmentation(quantgate, random, form):
    label = random.choice([0, 1, 3, 255], (40, 9, 12), p=[0.6, 0.2, 0.1, 0.1]).astype("u1")
    scores = rounded(random, random.normal(1.5 * np.eye(256, 5)[label], size=(2, *label.shape, 5)))
    outputs = {"channels last": scores, "channels first": np.moveaxis(scores, 4, 2), "class numbers": scores.argmax(4)}
    counted = label != 255
    assert_metrics(
        evaluate(quantgate, *outputs[form], label, task="segmentation"),
        scores.argmax(4),
        lambda answers: {
            "miou": sk.jaccard_score(label[counted], answers[counted], labels=[0, 1, 3], average="macro"),
            "pixel_accuracy": sk.accuracy_score(label[counted], answers[counted]),
        },
    )


@pytest.mark.parametrize(("detections", "classes"), [(12, 4), (160, 1)])
def test_detection(quantgate, random, detections, classes):
    label, reference = random_scene(random, 30, 6, detections, classes)
    candidate = random.permutation(reference[:, 2:], axis=1)  # Its slots are fewer, and in another order.
    candidate[..., 4] = np.ceil(candidate[..., 4] * 4) / 4
    assert_metrics(
        evaluate(quantgate, reference, candidate, label, task="detection"),
        (reference, candidate),
        lambda found: dict(zip(("map", "map50"), mean_average_precisions(label, found), strict=True)),
    )
