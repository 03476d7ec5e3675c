"""The whole `quantgate evaluate` command on outputs of 1,000 classes."""

import numpy as np

from benchmarks.measuring import quantgate, report


def run(folder):
    random = np.random.default_rng(0)
    scores = random.standard_normal((50_000, 1000), "f")
    for repeats in (1, 10):
        labels = np.tile(np.where(np.arange(50_000) % 4, scores.argmax(1), 0), repeats)
        np.savez(folder / "reference.npz", y=np.tile(scores, (repeats, 1)))
        np.savez(folder / "data.npz", x=np.arange(len(labels)), label=labels)
        np.savez(folder / "candidate.npz", y=np.tile(np.round(scores * 16) / 16, (repeats, 1)))
        measured = quantgate(
            "evaluate",
            "--reference",
            folder / "reference.npz",
            "--candidate",
            folder / "candidate.npz",
            "--dataset",
            folder / "data.npz",
            memory=True,
        )
        report(f"{measured.summary['count']:,} samples: {measured.seconds:.1f} s and {measured.megabytes:.0f} MB")
