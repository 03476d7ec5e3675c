"""Entity F1 against seqeval's, with word pieces aligned to words, however the sentences were saved."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from seqeval import metrics as seqeval

from airflow_plugin import api
from airflow_plugin.core.tasks.tagging import entities_in
from tests.support.running import in_process, refused
from tests.support.texts import TAGS, tagged_sentences, tagger, write_conll

WORDS, TRUTHS = tagged_sentences(150)
ANSWERS = [
    ["B-LOC" if word == "w1" else tag for word, tag in zip(*sentence, strict=True)]
    for sentence in zip(WORDS, TRUTHS, strict=True)
]


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entities_are_seqevals_even_in_sequences_that_break_the_scheme(prefixes):
    tags = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("PER", "WORK-OF-ART"))]
    for row in np.random.default_rng(0).choice(tags, (500, 6)).tolist():
        expected = {(kind, start, end + 1) for kind, start, end in seqeval.sequence_labeling.get_entities(row)}
        assert entities_in(row) == expected


def rows(path, heading, rows, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([heading, *rows])
    return path


def json_lines(path, tags):
    path.write_text(
        "\n".join(json.dumps({"tokens": words, "ner_tags": own}) for words, own in zip(WORDS, tags, strict=True))
    )
    return path


def numbered(names):
    return [list(map(names.index, tags)) for tags in TRUTHS]


def parquet_in_an_order_of_its_own(path):
    features = {"info": {"features": {"ner_tags": {"feature": {"names": TAGS[::-1]}}}}}
    table = pyarrow.table(
        {"tokens": WORDS, "ner_tags": numbered(TAGS[::-1])}, metadata={"huggingface": json.dumps(features)}
    )
    pyarrow.parquet.write_table(table, path)
    return path


def with_documents(path):
    text = write_conll(path, WORDS, TRUTHS, "{word} NNP B-NP {tag}").read_text()
    path.write_text("-DOCSTART- -X- -X- O\n\n" + text)
    return path


def with_comments(path):
    text = write_conll(path, WORDS, TRUTHS, "{place}\t{word}\t{tag}\tO\t-").read_text()
    path.write_text("# sent_id = 1\n" + text.replace("\n\n", "\n\n# text = O dear\n"))
    return path


SENTENCES = list(zip(WORDS, TRUTHS, strict=True))
FORMS = {
    "test.txt": with_documents,
    "test.iob2": with_comments,
    "test.tsv": lambda path: write_conll(path, WORDS, TRUTHS, "{word}\t{tag}"),
    "names.jsonl": lambda path: json_lines(path, TRUTHS),
    "numbers.jsonl": lambda path: json_lines(path, numbered(TAGS)),
    "test.parquet": parquet_in_an_order_of_its_own,
    "lists.csv": lambda path: rows(path, ["tokens", "tags"], SENTENCES),
    "spaces.tsv": lambda path: rows(path, ["text", "labels"], [map(" ".join, each) for each in SENTENCES], "\t"),
    "words.csv": lambda path: rows(
        path,
        ["Sentence #", "Word", "Tag"],
        [
            ("" if place else f"Sentence: {number}", *pair)
            for number, each in enumerate(SENTENCES)
            for place, pair in enumerate(zip(*each, strict=True))
        ],
    ),
}


def evaluate(quantgate, source, **more):
    options = tagger(quantgate.folder)
    dataset = quantgate.dataset(source=source, **options, task="tagging", **more)
    recording = quantgate.record(model=options["model"], dataset=dataset, layer_samples=0)
    return quantgate.evaluate(reference=recording, candidate=recording, dataset=dataset, slice_by="class").summary


@pytest.mark.parametrize("name", FORMS)
def test_the_figures_are_seqevals_however_the_sentences_were_saved(quantgate, tmp_path, name):
    summary = evaluate(quantgate, FORMS[name](tmp_path / name))
    assert summary["metrics"]["entity_f1"]["reference"] == pytest.approx(seqeval.f1_score(TRUTHS, ANSWERS))
    assert summary["metrics"]["tag_accuracy"]["reference"] == pytest.approx(seqeval.accuracy_score(TRUTHS, ANSWERS))
    by_type = seqeval.classification_report(TRUTHS, ANSWERS, output_dict=True)
    found = {part["value"]: part["reference"] for part in summary["slices"]}
    assert found == pytest.approx({kind: by_type[kind]["f1-score"] for kind in ("PER", "LOC")})


def test_a_word_that_is_cut_off_counts_as_missed(quantgate, tmp_path):
    source = write_conll(tmp_path / "a.conll", [["w0", "w3", "w11"]], [["O", "B-LOC", "B-PER"]])
    assert evaluate(quantgate, source, max_tokens=3)["metrics"]["entity_f1"]["reference"] == pytest.approx(2 / 3)


def test_labels_that_are_not_the_models_are_refused_or_named(quantgate, tmp_path):
    renamed = [[tag.replace("PER", "PERSON") for tag in tags] for tags in TRUTHS]
    with refused('the types "PERSON"', '"LOC", "PER"'):
        evaluate(quantgate, json_lines(tmp_path / "a.jsonl", renamed))
    swapped = json_lines(tmp_path / "b.jsonl", numbered(["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]))
    assert evaluate(quantgate, swapped)["findings"][0]["code"] == "class_order"
    with refused("c.jsonl, row 1", "tags"):
        evaluate(quantgate, json_lines(tmp_path / "c.jsonl", [tags[1:] for tags in TRUTHS]))
    (tmp_path / "d.conll").write_text("w1 O\nw2\nw3 O\n")
    with refused("d.conll, line 2"):
        evaluate(quantgate, tmp_path / "d.conll")


def test_a_check_judges_a_tagger_in_padded_batches_too(quantgate, tmp_path):
    source = write_conll(tmp_path / "test.conll", *tagged_sentences(700))
    with in_process():
        result = api.check(**tagger(tmp_path), dataset=source, mode="dynamic", store=quantgate.root)
    assert (result.summary["verdict"], result.metric) == ("pass", "entity_f1")
    assert "in batches of 32" in result.summary["reason"]
