"""nDCG against scikit-learn's and Spearman's correlation against SciPy's, on the bare runtime's vectors."""

import json

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score

from airflow_plugin import api
from airflow_plugin.core.stages.evaluate import reading
from tests.support.running import in_process, refused
from tests.support.texts import bare_answers, sentences, text_model, tokenizer, write_search_data

DOCUMENTS = sentences(300)
QUERIES = [" ".join(text.split()[:-2]) for text in DOCUMENTS[:120]]
GRADES = [{number: 2, 299 - number: 1, 150: 0} for number in range(120)]


@pytest.fixture
def models(quantgate, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_VALUES_AT_ONCE", 16 * 7)  # A batch then ends within a pair, or among the queries.
    model = text_model(tmp_path / "float.onnx", gives_tokens=True)
    quantgate.quantize(model=model, mode="int4", output=tmp_path / "int4.onnx")
    return model, tmp_path / "int4.onnx"


def vectors(model, texts):
    means = np.array([tokens.mean(axis=0) for tokens in bare_answers(model, texts)], float)
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def evaluate(quantgate, models, source, **more):
    dataset = quantgate.dataset(source=source, tokenizer=tokenizer(quantgate.folder / "t.json"), task="retrieval")
    before, after = (
        quantgate.record(model=model, dataset=dataset, pooling="mean", layer_samples=0) for model in models
    )
    return quantgate.evaluate(reference=before, candidate=after, dataset=dataset, **more)


def standard_ndcg(for_queries, for_documents, queries=QUERIES, documents=DOCUMENTS, grades=GRADES):
    truth = [[own.get(number, 0) for number in range(len(documents))] for own in grades]
    return ndcg_score(truth, vectors(for_queries, queries) @ vectors(for_documents, documents).T, k=10)


def test_a_search_gives_the_standard_figures_also_on_the_float_index(quantgate, models, tmp_path):
    before, after = models
    source = write_search_data(tmp_path / "data", [*QUERIES, "w1 was never judged"], DOCUMENTS, GRADES)
    summary = evaluate(quantgate, models, source, slice_by="topic").summary
    ndcg, recall, mixed = summary["metrics"].values()
    expected = [standard_ndcg(before, before), standard_ndcg(after, after), standard_ndcg(after, before)]
    assert [ndcg["reference"], ndcg["candidate"], mixed["candidate"]] == pytest.approx(expected)
    assert (len(set(expected)), mixed["reference"], summary["judged"]) == (3, ndcg["reference"], 120)
    found = np.argsort(-vectors(after, QUERIES) @ vectors(after, DOCUMENTS).T)[:, :10]
    hits = [np.isin([number, 299 - number], row) for number, row in enumerate(found)]
    assert recall["candidate"] == pytest.approx(np.mean(hits))
    odd = next(part for part in summary["slices"] if part["value"] == "1")
    assert odd["reference"] == pytest.approx(standard_ndcg(before, before, QUERIES[1::2], grades=GRADES[1::2]))


def test_a_query_that_is_itself_a_document_does_not_find_itself(quantgate, models, tmp_path):
    documents = [*DOCUMENTS[:40], *(f"{text} {text} w1" for text in DOCUMENTS[:40])]
    source = write_search_data(tmp_path / "data", DOCUMENTS[:40], documents, [{40 + row: 1} for row in range(40)])
    assert evaluate(quantgate, models, source).summary["metrics"]["ndcg10"]["reference"] == 1


def test_a_candidate_with_a_space_of_its_own_passes_but_cannot_search_the_float_index(quantgate, tmp_path):
    source = write_search_data(tmp_path / "data", QUERIES, DOCUMENTS, GRADES)
    dataset = quantgate.dataset(source=source, tokenizer=tokenizer(tmp_path / "t.json"))
    before = vectors(text_model(tmp_path / "float.onnx", gives_tokens=True), QUERIES + DOCUMENTS)

    def verdict(after, **limits):
        sides = {"reference": quantgate.npz("before", y=before), "candidate": quantgate.npz("after", y=after)}
        return quantgate.gate(
            evaluation=quantgate.evaluate(**sides, dataset=dataset), max_accuracy_drop="5%", **limits
        ).summary

    assert "keep their float vectors? Yes" in verdict(before * 1.001)["reason"]
    turned = verdict(before[:, ::-1])
    assert turned["verdict"] == "pass" and "keep their float vectors? No" in turned["reason"]
    assert verdict(before[:, ::-1], max_drop="mixed_ndcg10=5%")["verdict"] == "fail"


@pytest.mark.parametrize("options", [{}, {"repair": True, "max_trials": 1}])
def test_no_document_is_lost_to_calibration_or_tuning(quantgate, tmp_path, options):
    source = write_search_data(tmp_path / "data", QUERIES, DOCUMENTS, GRADES)
    model = text_model(tmp_path / "float.onnx", gives_tokens=True)
    with in_process():
        summary = api.check(
            model=model,
            dataset=source,
            tokenizer=tokenizer(tmp_path / "t.json"),
            pooling="mean",
            store=quantgate.root,
            **options,
        ).summary
    assert summary["setup"]["corpus"].startswith("300 documents")
    assert 50 < summary["figures"]["samples"] < 110


@pytest.mark.parametrize("heading", ["sentence1,sentence2,score\n", ""])
def test_pairs_give_spearmans_correlation(quantgate, models, tmp_path, heading):
    scores = np.arange(120) % 5
    seconds = [
        " ".join(text.split()[: 2 * score] + other.split())
        for text, other, score in zip(DOCUMENTS, sentences(120, 1), scores, strict=False)
    ]
    rows = zip(DOCUMENTS, seconds, scores, strict=False)
    (tmp_path / "pairs.csv").write_text(heading + "".join(f"{one},{other},{score}\n" for one, other, score in rows))
    evaluation = evaluate(quantgate, models, tmp_path / "pairs.csv")
    own, mixed = evaluation.summary["metrics"].values()
    printed = quantgate.main("gate", "--evaluation", evaluation, "--output", tmp_path / "report.html")[1]
    assert "candidate, on 120 pairs" in printed
    assert ", on 120 pairs" in (tmp_path / "report.html").read_text()
    expected = [
        spearmanr((vectors(models[one], DOCUMENTS[:120]) * vectors(models[other], seconds)).sum(axis=1), scores)[0]
        for one, other in ((0, 0), (1, 1), (1, 0))
    ]
    assert [own["reference"], own["candidate"], mixed["candidate"]] == pytest.approx(expected)


def test_judgements_that_do_not_fit_are_refused(quantgate, models, tmp_path):
    with refused("most are not in the corpus"):
        evaluate(quantgate, models, write_search_data(tmp_path / "a", QUERIES, DOCUMENTS[:50], GRADES))
    with refused('judges the queries "119"'):
        evaluate(quantgate, models, write_search_data(tmp_path / "b", QUERIES[:-1], DOCUMENTS, GRADES))
    (tmp_path / "c.jsonl").write_text(json.dumps({"sentence1": "w1 w2", "sentence2": "w3 w4"}))
    with refused('no column "score"'):
        evaluate(quantgate, models, tmp_path / "c.jsonl")


@pytest.mark.parametrize("kind", ["pairs", "queries"])
def test_a_repair_is_judged_although_texts_recur(quantgate, tmp_path, kind):
    """The tokenizer makes nothing of a second space, and each query is a document too."""
    if kind == "pairs":
        others = sentences(300, seed=1)
        rows = [f"{text},{text if row % 2 else others[row]},{row % 2}\n" for row, text in enumerate(DOCUMENTS)]
        rows += [row.replace(" ", "  ") for row in rows[:40]]
        (source := tmp_path / "pairs.csv").write_text("sentence1,sentence2,score\n" + "".join(rows))
    else:
        source = write_search_data(tmp_path / "data", DOCUMENTS[:120], DOCUMENTS, GRADES)
    options = {"tokenizer": tokenizer(tmp_path / "t.json"), "pooling": "mean", "task": "retrieval", "max_trials": 1}
    model = text_model(tmp_path / "float.onnx", gives_tokens=True)
    with in_process():
        result = api.check(model=model, dataset=source, repair=True, store=quantgate.root, **options)
    assert result.summary["metrics"][result.metric]["drops"]["counted_as"] == kind
