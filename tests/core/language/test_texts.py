import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from scipy.special import log_softmax, rel_entr, softmax

from airflow_plugin.core.data.text.documents import read_documents
from airflow_plugin.core.language.scoring import compare_logits
from tests.support.language import chat, write_rows
from tests.support.running import refused
from tests.support.simulation import STATED_RATE, passes_at_its_divergence


def read(path):
    return [(document.text, document.messages) for document in read_documents(path, print)]


def test_logits_are_reduced_as_scipy_does():
    random = np.random.default_rng(0)
    reference = random.normal(0, 4, (6, 5000)).astype("f4")
    candidate, tokens = reference + random.normal(0, 0.3, reference.shape).astype("f4"), np.arange(1, 7)
    reference[:, 0] = candidate[:, 0] = -np.inf
    divergence, *surprises, _ = compare_logits(reference, candidate, tokens)
    both = reference.astype(float), candidate.astype(float)
    np.testing.assert_allclose(divergence, rel_entr(*(softmax(side, axis=1) for side in both)).sum(axis=1), rtol=1e-3)
    np.testing.assert_allclose(surprises, [-log_softmax(side, axis=1)[range(6), tokens] for side in both], rtol=1e-5)


def test_every_form_of_a_file_gives_the_same_documents(tmp_path):
    rows = [{"messages": chat(1), "text": None}, {"messages": None, "text": "Größe\nund mehr"}]
    expected = [("", chat(1)), ("Größe\nund mehr", None)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    lines = "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "windows.jsonl").write_text(lines + "\r\n\r\n", encoding="utf-8-sig")
    for path in (write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "rows.parquet", tmp_path / "windows.jsonl"):
        assert read(path) == expected
    (folder := tmp_path / "texts").mkdir()
    for name, content in {"a.txt": "\ufeffOne\r\nline", "b.md": "Two", "README.md": "No", ".DS_Store": "No"}.items():
        (folder / name).write_bytes(content.encode())
    assert read(folder) == [("One\nline", None), ("Two", None)]


@pytest.mark.parametrize(
    ("row", "words"),
    [({"prompt": "a"}, 'needs "text" or "messages"'), ({"messages": "a"}, 'row 1: "messages" must be a list')],
)
def test_a_row_of_another_layout_is_named(tmp_path, row, words):
    with refused(words):
        read(write_rows(tmp_path / "rows.jsonl", [row]))


@pytest.mark.parametrize("documents", [10, 100, 600])
def test_a_model_at_its_budget_seldom_passes(documents):
    """The figures are SmolLM2-135M's in Q4_K_M, from `figures_by_document` of the benchmark."""
    figures = json.loads(Path(__file__).with_name("figures_by_document.json").read_text())
    assert passes_at_its_divergence(figures, documents, 400) <= STATED_RATE
