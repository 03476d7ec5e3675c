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
    elif task == "retrieval":
        label = x[:, 0]
        outputs = random.normal(label, 0.5)[:, None]
    elif task in ("speech", "tagging"):
        outputs, label = (_spoken if task == "speech" else _tagged)(random, count)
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


CLASSES = {"speech": ["<blank>", "|", *"abcdef"], "tagging": ["B-PER", "I-PER", "O", "B-LOC", "B-ORG"]}


def _spoken(random, count):
    """Four words of two letters. Each letter has a frame, and then a blank or a space has one."""
    frames = np.stack([random.integers(2, 8, (count, 8)), np.tile([0, 1], (count, 4))], axis=2).reshape(count, -1)
    label = ["".join(CLASSES["speech"][token] for token in row if token).replace("|", " ") for row in frames]
    return random.normal(5 * np.eye(8)[frames]), np.array(label)


def _tagged(random, count):
    tags = random.choice(5, (count, 8), p=[0.15, 0.05, 0.6, 0.1, 0.1])
    return random.normal(4 * np.eye(5)[tags]), np.array(CLASSES["tagging"])[tags]


def dataset_of(quantgate, task, arrays):
    if task not in CLASSES:
        return quantgate.npz(**arrays)
    (quantgate.folder / "classes.txt").write_text("\n".join(CLASSES[task]))
    return quantgate.dataset(source=quantgate.npz(**arrays), classes=quantgate.folder / "classes.txt", task=task)


def evaluate_example(quantgate, reference, candidate, arrays, **arguments):
    return quantgate.evaluate(
        reference=quantgate.npz("reference", y=reference),
        candidate=quantgate.npz("candidate", y=candidate),
        dataset=dataset_of(quantgate, arguments.get("task"), arrays),
        **arguments,
    )
