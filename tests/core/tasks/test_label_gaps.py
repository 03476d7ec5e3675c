"""Labels that are partly unknown, against scikit-learn on the known ones."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from tests.support.running import refused

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.normal(size=(200, 3)).astype("f")
VALUES = SCORES + RANDOM.normal(0, 0.5, SCORES.shape)
KNOWN = RANDOM.random(SCORES.shape) > 0.3


def evaluate(quantgate, dataset, task, scores=SCORES):
    sides = quantgate.npz("float", y=scores), quantgate.npz("int8", y=scores.round(1))
    return quantgate.evaluate(reference=sides[0], candidate=sides[1], dataset=dataset, task=task).summary


def table(quantgate, labels, **more):
    frame = pd.DataFrame(labels).add_prefix("y")
    frame.assign(x=range(len(frame))).to_csv(path := quantgate.folder / "data.csv", index=False, **more)
    return quantgate.dataset(source=path, label_feature=",".join(frame.columns))


def test_gaps_in_several_labels_are_left_out_and_counted(quantgate):
    summary = evaluate(quantgate, table(quantgate, np.where(KNOWN, VALUES > 0, np.nan)), "multilabel")
    known = [(VALUES[rows, label] > 0, SCORES[rows, label]) for label, rows in enumerate(KNOWN.T)]
    expected = {
        "average_precision": np.mean([sk.average_precision_score(*pair) for pair in known]),
        "auc": np.mean([sk.roc_auc_score(*pair) for pair in known]),
        "f1": np.mean([sk.f1_score(truth, scores >= 0) for truth, scores in known]),
    }
    assert {name: found["reference"] for name, found in summary["metrics"].items()} == pytest.approx(expected)
    left_out = (
        f"{(~KNOWN).sum()} values of the labels are missing, and are left out, as are the {(~KNOWN).all(1).sum()}"
    )
    assert left_out in " ".join(summary["left_out"])


@pytest.mark.parametrize("columns", [slice(None), slice(1)])
def test_a_regressions_errors_are_pooled_over_the_known_values(quantgate, columns):
    values, scores, known = VALUES[:, columns], SCORES[:, columns], KNOWN[:, columns]
    found = evaluate(quantgate, table(quantgate, np.where(known, values, np.nan), na_rep="NA"), "regression", scores)[
        "metrics"
    ]
    assert found["rmse"]["reference"] == pytest.approx(sk.root_mean_squared_error(values[known], scores[known]))
    assert found["mae"]["reference"] == pytest.approx(sk.mean_absolute_error(values[known], scores[known]))


@pytest.mark.parametrize("suffix", ["npz", "tfrec"])
def test_negative_whole_numbers_are_values(quantgate, suffix):
    labels, written = np.rint(VALUES[:, 0]).astype(int), quantgate.folder / f"written.{suffix}"
    quantgate.dataset(source=quantgate.npz(x=SCORES, label=labels), output=written)
    found = evaluate(quantgate, quantgate.dataset(source=written), "regression", SCORES[:, 0])["metrics"]["mae"]
    assert found["reference"] == pytest.approx(sk.mean_absolute_error(labels, SCORES[:, 0]))


@pytest.mark.parametrize(
    ("labels", "task", "cause"),
    [
        (np.where(VALUES > 0, 1, np.nan), "multilabel", "only 1s and gaps"),
        (np.where(KNOWN[:, 0], VALUES.argmax(axis=1), np.nan), "classification", "of the labels are missing, first"),
        (VALUES.argmax(axis=1) - 1, "classification", "run from -1 to 1"),
    ],
)
def test_gaps_that_would_mislead_are_refused(quantgate, labels, task, cause):
    with refused(cause):
        evaluate(quantgate, quantgate.npz(x=SCORES, label=labels), task)
