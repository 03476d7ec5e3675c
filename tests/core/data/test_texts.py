"""Texts become the same tokens and labels, however they were saved."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer

from airflow_plugin.core.data.class_numbers import places_in_list
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.store.inputs import InputFetcher
from tests.support.images import tree
from tests.support.running import refused
from tests.support.texts import WORDS, sentences, text_model, tokenizer, write_table

TEXTS, LABELS = sentences(300), [number % 2 for number in range(300)]


@pytest.fixture
def read(quantgate):
    def tokens_and_labels(source, **options):
        result = quantgate.dataset(
            source=source, **{"tokenizer": tokenizer(quantgate.folder / "tokenizer.json")} | options
        )
        with InputFetcher(quantgate.store) as fetcher:
            blocks = list(open_dataset(fetcher.fetch("dataset", result.uri)).read())
        assert all(block.targets is None for block in blocks)
        texts = [" ".join(WORDS[token] for token in row) for block in blocks for row in block.arrays["input_ids"]]
        return texts, [label for block in blocks if block.labels is not None for label in block.labels.tolist()]

    return tokens_and_labels


@pytest.mark.parametrize("heading", ["sentence\tlabel\n", "Review text\tLabel\n", "", "# Reviews\n"])
def test_a_table_gives_every_text_with_or_without_a_heading(read, tmp_path, heading):
    assert read(write_table(tmp_path / "dev.tsv", TEXTS, LABELS, heading)) == (TEXTS, LABELS)


def test_named_labels_may_come_first_in_a_table_with_no_heading(read, tmp_path):
    names = [("bad", "good")[label] for label in LABELS]
    assert read(write_table(tmp_path / "dev.tsv", names, TEXTS, "")) == (TEXTS, LABELS)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", " \r")])
def test_a_text_file_has_a_sample_on_each_line(read, tmp_path, encoding, end):
    (tmp_path / "sentences.txt").write_bytes(end.join(TEXTS).encode(encoding))
    assert read(tmp_path / "sentences.txt") == (TEXTS, [])


def test_a_folder_has_a_text_in_each_file(read, tmp_path):
    tree(tmp_path / "reviews", {f"{('bad', 'good')[row // 5]}/{row}.txt": TEXTS[row].encode() for row in range(10)})
    assert read(tmp_path / "reviews") == (TEXTS[:10], [0] * 5 + [1] * 5)


def test_a_pair_of_columns_is_one_sample_and_unclear_columns_are_refused(read, tmp_path):
    pairs = write_table(tmp_path / "pairs.tsv", TEXTS[:5], TEXTS[5:10], "premise\thypothesis\n")
    assert read(pairs)[0] == [f"{first} {second}" for first, second in zip(TEXTS[:5], TEXTS[5:10], strict=True)]
    unclear = write_table(tmp_path / "unclear.tsv", TEXTS[:5], TEXTS[5:10], "title\tbody\n")
    with refused("2 columns of text", "features"):
        read(unclear)
    assert read(unclear, features="body")[0] == TEXTS[5:10]


def test_texts_are_cut_or_padded_only_as_asked_and_take_few_files(read, quantgate, tmp_path):
    table = write_table(tmp_path / "dev.tsv", TEXTS, LABELS)
    assert read(table, max_tokens=5)[0] == [" ".join(text.split()[:5]) for text in TEXTS]
    assert len(list(quantgate.artifacts("dataset")[0].glob("part-*"))) == 3
    at_ten = [" ".join([*text.split(), *["[PAD]"] * 10][:10]) for text in TEXTS]
    assert read(table, model=text_model(tmp_path / "fixed.onnx", length=10))[0] == at_ten


def test_a_calibration_pool_takes_the_tokenizer_of_the_dataset_that_it_is_like(quantgate, tmp_path):
    like = quantgate.dataset(
        source=write_table(tmp_path / "dev.tsv", TEXTS, LABELS), tokenizer=tokenizer(tmp_path / "tokenizer.json")
    )
    (tmp_path / "pool.txt").write_text("\n".join(TEXTS[:10] + sentences(20, seed=1)))
    summary = quantgate.sample(dataset=tmp_path / "pool.txt", like=like, exclude=like, count=20).summary
    assert (summary["count"], summary["excluded"]) == (20, 10)


def test_the_class_names_of_a_parquet_file_count_and_not_its_numbers(read, tmp_path):
    features = {"label": {"names": ["good", "bad"], "_type": "ClassLabel"}, "text": {"dtype": "string"}}
    table = pyarrow.table(
        {"text": TEXTS, "label": LABELS}, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    pyarrow.parquet.write_table(table, tmp_path / "test.parquet")
    (tmp_path / "classes.txt").write_text("BAD\nGOOD")
    assert read(tmp_path / "test.parquet", classes=tmp_path / "classes.txt")[1] == (1 - np.array(LABELS)).tolist()


def test_imagenets_folders_and_other_spellings_are_found_among_a_models_names(reference_data):
    folders = (reference_data / "imagenet-500/classes.txt").read_text().split()
    names = ["tench, Tinca tinca", "tiger cat", "tiger, Panthera tigris", "dining table", "tv", *map(str, range(995))]
    assert list(places_in_list(folders, names).values()) == list(range(1000))
    assert list(places_in_list(["tiger", "Dining_Table", "tvmonitor", "dog"], names).values()) == [2, 3, 4, None]


def test_a_first_word_names_a_class_only_where_it_is_an_id():
    assert places_in_list(["horse", "fox"], ["horse cart", "fox squirrel", "lion"]) == {"horse": None, "fox": None}
    assert places_in_list(["n02", "b"], ["background", "n02 tench"]) == {"n02": 1, "b": None}
    assert places_in_list(["dog"], ["cat Katze", "dog Hund"]) == {"dog": 1}
    names = ["cardigan", "Cardigan, Cardigan Welsh corgi"]
    assert places_in_list(["Cardigan", "cardigan"], names) == {"Cardigan": 1, "cardigan": 0}


def test_a_readme_is_no_sample_and_a_few_files_of_many_lines_are_refused(read, tmp_path):
    tree(tmp_path / "one", {"README.txt": b"w1", "sentences.txt": "\n".join(TEXTS).encode()})
    assert read(tmp_path / "one") == (TEXTS, [])
    tree(tmp_path / "two", {"a.txt": "\n".join(TEXTS[:150]).encode(), "b.txt": "\n".join(TEXTS[150:]).encode()})
    with refused("2 files with 300 lines", "one file"):
        read(tmp_path / "two")


@pytest.mark.parametrize(
    ("first", "last", "problem"),
    [
        ("", "Total\t150\n", "seems to be a total"),
        ("w1 w2\t\n", "", "line 1"),
        ("Text of the customer review\tSentiment\n", "", "needs a heading"),
    ],
)
def test_a_table_with_no_heading_loses_no_row_and_gains_none(read, tmp_path, first, last, problem):
    table = write_table(tmp_path / "dev.tsv", TEXTS, [("bad", "good")[label] for label in LABELS], first)
    table.write_text(table.read_text() + last)
    with refused(problem):
        read(table)


def test_pairs_need_a_heading_and_a_separator_may_end_each_line(read, tmp_path):
    with refused("needs a heading"):
        read(write_table(tmp_path / "pairs.tsv", TEXTS[:6], TEXTS[6:7] * 6, ""))
    assert read(write_table(tmp_path / "dev.tsv", TEXTS, [f"{label}\t" for label in LABELS], "")) == (TEXTS, LABELS)


def test_a_test_split_whose_labels_are_withheld_has_none(read, tmp_path):
    assert read(write_table(tmp_path / "test.tsv", TEXTS, [-1] * 300)) == (TEXTS, [])


def test_a_text_is_cut_at_the_side_that_its_tokenizer_says(read, tmp_path):
    made = Tokenizer.from_file(str(tokenizer(tmp_path / "tokenizer.json")))
    made.enable_truncation(2, direction="left")
    made.save(str(tmp_path / "left.json"))
    (tmp_path / "texts.txt").write_text("w0 w1 w2")
    assert read(tmp_path / "texts.txt", tokenizer=tmp_path / "left.json")[0] == ["w1 w2"]
