import os

import numpy as np
import pytest
from scipy import special

from tests.support.outputs import evaluate
from tests.support.running import stored


def test_every_figure_equals_its_plain_definition(quantgate):
    random = np.random.default_rng(0)
    reference, label = random.normal(size=(3000, 50)).astype("f"), random.integers(0, 50, 3000)
    candidate = reference + random.normal(scale=0.3, size=reference.shape).astype("f")
    summary = evaluate(quantgate, reference, candidate, label).summary
    a, b = reference.astype(float).ravel(), candidate.astype(float).ravel()
    expected = {
        "max_error": (a - b).max(),
        "max_absolute_error": abs(a - b).max(),
        "max_percentage_error": 100 * abs((a - b) / a).max(),
        "mean_absolute_error": abs(a - b).mean(),
        "rmse": np.sqrt(((a - b) ** 2).mean()),
        "cosine": a @ b / np.linalg.norm(a) / np.linalg.norm(b),
        "sqnr_db": 10 * np.log10((a**2).sum() / ((a - b) ** 2).sum()),
    }
    assert {name: summary["outputs"]["y"][name] for name in expected} == pytest.approx(expected, rel=1e-9)
    for side, scores in (("reference", reference), ("candidate", candidate)):
        hits = np.argsort(-scores, axis=1) == label[:, None]
        assert summary["accuracy"][side] == pytest.approx(
            {"top1": hits[:, 0].mean(), "top5": hits[:, :5].any(1).mean()}
        )
        assert summary["confidence"][side] == pytest.approx(special.softmax(scores, 1).max(1).mean(), rel=1e-5)
    assert summary["agreement"] == (reference.argmax(1) == candidate.argmax(1)).mean()
    worst = stored(evaluate(quantgate, reference, candidate, label), "evaluation.json")["outputs"]["y"]["worst_samples"]
    assert [sample["id"] for sample in worst] == np.argsort(-abs(reference - candidate).max(1))[:5].tolist()


def test_identical_outputs_with_zeros_have_no_error(quantgate):
    actual = evaluate(quantgate, [[0.0, 1], [0, 0]], [[0.0, 1], [0, 0]]).summary["outputs"]["y"]
    names = ("max_error", "max_absolute_error", "max_percentage_error", "zero_references", "sqnr_db", "cosine")
    assert [actual[name] for name in names] == [0, 0, 0, 3, 200, 1]


def test_the_largest_error_is_given_signed_absolute_and_as_a_percentage(quantgate):
    actual = evaluate(quantgate, [[1.0, 2]], [[101.0, 2]]).summary["outputs"]["y"]
    assert (actual["max_absolute_error"], actual["max_percentage_error"], actual["max_error"]) == (100, 10_000, 0)


def test_evaluation_imports_no_framework(quantgate):
    for name in ("tensorflow", "torch", "ai_edge_litert", "airflow"):
        (quantgate.folder / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    scores = quantgate.npz(y=np.eye(3))
    done = quantgate.command(
        "evaluate", "--reference", scores, "--candidate", scores, env=os.environ | {"PYTHONPATH": str(quantgate.folder)}
    )
    assert done.returncode == 0, done.stderr
    assert "agreement  100.00%" in done.stdout
