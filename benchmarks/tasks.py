"""The whole `quantgate evaluate` command, with its intervals, on large outputs of the tasks that cost the most."""

import numpy as np

from benchmarks.measuring import in_turn, middle, quantgate, ratio, report, seconds
from tests.support.coco import mean_average_precisions, random_scene


def evaluate(folder, task, memory=True):
    files = [word for name in ("reference", "candidate", "dataset") for word in (f"--{name}", folder / f"{name}.npz")]
    return quantgate("evaluate", "--task", task, *files, memory=memory)


def save(folder, reference, candidate, **labels):
    np.savez(folder / "reference.npz", y=reference)
    np.savez(folder / "candidate.npz", y=candidate)
    np.savez(folder / "dataset.npz", x=np.arange(len(reference)), **labels)


def report_cost(title, measured):
    report(f"{title}: {measured.seconds:.1f} s and {measured.megabytes:.0f} MB")


def run(folder):
    random = np.random.default_rng(0)
    label, reference = random_scene(random, 5000, 10, 100, 80)
    candidate = reference + np.float32([1, 1, 1, 1, 0.02, 0]) * random.standard_normal(reference.shape, "f")
    save(folder, reference, candidate, label=label)
    times = in_turn(
        own=lambda: evaluate(folder, "detection", memory=False).seconds,
        plain=lambda: seconds(lambda: [mean_average_precisions(label, side) for side in (reference, candidate)]),
    )
    report(f"mAP of 5,000 images: {middle(times['own']):.1f} s, {ratio(times['own'], times['plain'])} of pycocotools")

    label = random.integers(2, size=1_000_000)
    scores = 1 / (1 + np.exp(-random.normal(2 * label - 1.0)[:, None].astype("f")))
    save(folder, scores, np.round(scores * 256) / 256, label=label)
    report_cost("AUC of 1,000,000 samples", evaluate(folder, "binary"))

    masks = random.integers(21, size=(2000, 16, 16), dtype="u1").repeat(32, 1).repeat(32, 2)
    save(folder, np.roll(masks, 2, 1), np.roll(masks, 3, 1), label=masks)
    report_cost("2,000 masks of 512 × 512", evaluate(folder, "segmentation"))

    many_labels(folder, random)
    neighbours(folder, random)


def many_labels(folder, random):
    label = random.random((100_000, 80)) < 0.05
    scores = 1 / (1 + np.exp(-random.normal(4 * label - 2.0).astype("f")))
    save(folder, scores, np.round(scores * 256) / 256, label=label.astype("u1"))
    report_cost("100,000 samples with 80 labels each", evaluate(folder, "multilabel"))


def neighbours(folder, random):
    """The rival only multiplies each model's vectors with themselves, on all cores."""
    vectors = random.standard_normal((50_000, 512), "f")
    save(folder, vectors, np.round(vectors * 32) / 32)
    products = np.empty((1000, len(vectors)), "f")

    def multiply():
        for rows in np.split(vectors, len(vectors) // len(products)) * 2:
            np.matmul(rows, vectors.T, out=products)

    times = in_turn(own=lambda: evaluate(folder, "embedding", memory=False).seconds, plain=lambda: seconds(multiply))
    report(
        f"Neighbours among 50,000 embeddings of 512 values: {middle(times['own']):.1f} s, "
        f"{ratio(times['own'], times['plain'])} their matrix products"
    )
