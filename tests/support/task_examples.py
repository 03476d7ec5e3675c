"""For each task, a healthy pair of models' outputs and their dataset's arrays."""

import numpy as np


def example(task, count=4000):
    """Return the reference's outputs, the candidate's, and the arrays."""
    random = np.random.default_rng(0)
    x, label = random.normal(size=(count, 8)), random.integers(2, size=count)
    if task in ("classification", "embedding"):
        label = random.integers(8, size=count)
        outputs = x + 3 * np.eye(8)[label]
    elif task in ("binary", "multilabel"):
        label = random.integers(2, size=(count, 1 if task == "binary" else 3))
        outputs = 1 / (1 + np.exp(-random.normal(4 * label - 2)))
    elif task == "regression":
        label = 10 * x[:, 0]
        outputs = random.normal(label)[:, None]
    elif task == "anomaly":
        outputs = random.normal(x, 1 + label[:, None])
    elif task == "segmentation":
        label = np.kron(random.integers(3, size=(count, 2, 2)), np.ones((4, 4), "u1"))
        outputs, x = random.normal(3 * np.eye(3)[label]), random.random(label.shape)
    else:
        corners = random.uniform(0, 80, (count, 2, 2))
        label = np.dstack(
            [random.integers(3, size=(count, 2)), corners, corners + random.uniform(20, 40, corners.shape)]
        )
        outputs = np.dstack([random.normal(label[..., 1:]), random.uniform(0.2, 1, (count, 2)), label[..., 0]])
        x = random.random((count, 8, 8))
    noise = 1e-4 * random.normal(size=outputs.shape) * (np.arange(6) == 4 if task == "detection" else 1)
    return outputs, outputs + noise / (10 if task == "detection" else 1), {"x": x, "label": label}


def evaluate_example(quantgate, reference, candidate, arrays, **arguments):
    return quantgate.evaluate(
        reference=quantgate.npz("reference", y=reference),
        candidate=quantgate.npz("candidate", y=candidate),
        dataset=quantgate.npz(**arrays),
        **arguments,
    )
