"""Fashion-MNIST with its labels hidden: whether the intervals hold the drop that all labels show."""

import csv
import gzip
from pathlib import Path

import numpy as np
from sklearn.neural_network import MLPClassifier

from benchmarks.measuring import report
from tests.support.running import Quantgate

FOLDER = Path("/usr/share/datasets/fashion-mnist")
TRAINED_ON, DRAWN, NIGHTS = 10_000, 30_000, 20
ROUNDS = (0, 50, 100, 300)


def read(kind, header_bytes):
    parts = [gzip.decompress(next(FOLDER.glob(f"{split}-{kind}-*")).read_bytes()) for split in ("train", "t10k")]
    return np.concatenate([np.frombuffer(part, np.uint8, offset=header_bytes) for part in parts])


def scores(network, images, bits=None):
    """Its weights are rounded to so many bits, with one scale for each layer."""
    values = images
    for place, (weights, biases) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        step = np.abs(weights).max() / (2 ** (bits - 1) - 1) if bits else None
        values = (np.maximum(values, 0) if place else values) @ (
            np.rint(weights / step) * step if step else weights
        ) + biases
    return values


def night(store, rows, before, after, images, labels):
    """Yield the interval after each round of labels."""
    given = {"reference": store.npz("before", y=before[rows]), "candidate": store.npz("after", y=after[rows])}
    given |= {"unlabelled": store.npz("pool", image=images[rows])}
    listed, answers = store.folder / "to_label.csv", store.folder / "labelled.csv"
    for count in ROUNDS:
        if count:
            ids = [int(row["sample_id"]) for row in csv.DictReader(listed.read_text().splitlines())][:count]
            answers.write_text("\n".join(["sample_id,label", *(f"{row},{labels[rows[row]]}" for row in ids)]))
        drop = store.evaluate(**given, **{"labelled": answers} if count else {"to_label": listed}).summary["metrics"][
            "top1"
        ]["drop"]
        yield drop["lower"], drop["upper"]


def run(folder):
    images, labels = read("images", 16).reshape(-1, 784), read("labels", 8)
    network = MLPClassifier((64,), max_iter=15, random_state=0).fit(
        images[:TRAINED_ON] / np.float32(255), labels[:TRAINED_ON]
    )
    images, labels, store = images[TRAINED_ON:], labels[TRAINED_ON:], Quantgate(folder)
    before = scores(network, images / np.float32(255))
    for bits in (8, 5, 3):
        after = scores(network, images / np.float32(255), bits)
        drop = np.mean(before.argmax(1) == labels) - np.mean(after.argmax(1) == labels)
        draws = (np.random.default_rng(seed).permutation(len(labels))[:DRAWN] for seed in range(NIGHTS))
        lower, upper = np.array([list(night(store, rows, before, after, images, labels)) for rows in draws]).T
        holding, passing, failing = (
            each.sum(1) for each in ((lower <= drop) & (drop <= upper), upper <= 0.01, lower > 0.01)
        )
        report(f"{bits} bits: {np.mean(before.argmax(1) != after.argmax(1)):.1%} differ, and the drop is {drop:.2%}")
        report(f"  Of {NIGHTS} nights with {ROUNDS} labels, {holding} hold it, {passing} pass and {failing} fail")
