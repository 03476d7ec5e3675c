"""A report shows samples where the data is anyway, and takes none along to anywhere else."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from airflow_plugin.core.store.store import Store

PICTURE, ID = "data:image/png", "patient-"


@pytest.mark.parametrize(
    ("setting", "in_the_store", "written_out"),
    [(None, True, False), ("everywhere", True, True), ("nowhere", False, False)],
)
def test_one_setting_says_which_reports_hold_samples(quantgate, setting, in_the_store, written_out):
    if setting:
        quantgate.store = Store(dataclasses.replace(quantgate.store.settings, show_samples=setting))
    label, ids = np.arange(60) % 3, np.array([f"{ID}{row}" for row in range(60)])
    images = np.random.default_rng(0).integers(256, size=(60, 16, 16, 3), dtype="u1")
    evaluation = quantgate.evaluate(
        reference=quantgate.npz("reference", y=np.eye(3)[label], sample_id=ids),
        candidate=quantgate.npz("candidate", y=np.eye(3)[label // 2], sample_id=ids),
        dataset=quantgate.npz(image=images, label=label, sample_id=ids),
        output=quantgate.folder / "evaluation.json",
    )
    assert (ID in (quantgate.folder / "evaluation.json").read_text()) == written_out
    for suffix in (".html", ".json", ".md", ".xml"):
        verdict = quantgate.gate(evaluation=evaluation, output=(path := quantgate.folder / f"report{suffix}"))
        assert (ID in path.read_text()) == (written_out and suffix in (".html", ".json"))
    assert (PICTURE in (quantgate.folder / "report.html").read_text()) == written_out
    assert (PICTURE in Path(verdict.uri, "report.html").read_text()) == in_the_store
