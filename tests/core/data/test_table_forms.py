"""One table gives the same samples in every format, and no row is lost to a guess."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.images import shade, tree
from tests.support.running import refused

FRAME = pd.DataFrame(
    {"a": [0.5, 1, 2, 3], "b": [1, 2, 3, 4], "day": ["2026-05-01"] * 4, "label": ["cat", "ant", "cat", "bee"]}
)
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "csv.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.to_csv(index=False).encode())),
}


def row_as_arrays(row):
    return {"input": np.float32([row["a"], row["b"]])}


def text_as_bytes(row):
    return {"bytes": np.frombuffer(row["text"].encode().ljust(40), "u1")}


def texts_in(quantgate, name, content):
    source = tree(quantgate.folder, {name: content.encode()}) / name
    rows = quantgate.arrays("dataset", source=source, preprocess=f"{__name__}:text_as_bytes", workers=1)["bytes"]
    return [row.tobytes().decode().strip() for row in rows]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_shards_and_a_folder_give_the_same_samples(quantgate, suffix):
    (folder := quantgate.folder / "data").mkdir()
    (folder / "README.md").write_text("# Our data")
    WRITERS[suffix](FRAME, whole := quantgate.folder / f"test-00000-of-00001.{suffix}")
    for number in range(2):
        WRITERS[suffix](FRAME[2 * number : 2 * number + 2], folder / f"test-0000{number}-of-00002.{suffix}")
    own = {"preprocess": f"{__name__}:row_as_arrays", "workers": 1}
    for source, more in [(whole, {}), (folder, {}), (folder / "test", {}), (whole, own), (folder, own)]:
        arrays = quantgate.arrays("dataset", source=source, **more)
        assert arrays["input"].tolist() == FRAME[["a", "b"]].to_numpy().tolist()
        assert (arrays["label"].tolist(), arrays["day"][0]) == ([2, 0, 2, 1], "2026-05-01")
    (folder / f"test-00001-of-00002.{suffix}").unlink()
    with refused("1 of 2 shards"):
        quantgate.dataset(source=folder, **own)


def test_a_column_in_the_folders_names_is_read(quantgate):
    FRAME.to_parquet(quantgate.folder / "data", partition_cols=["label"])
    arrays = quantgate.arrays("dataset", source=quantgate.folder / "data")
    assert dict(zip(arrays["input"][:, 1], arrays["label"], strict=True)) == {1: 2, 2: 0, 3: 2, 4: 1}


def test_images_in_a_parquet_file_are_decoded(quantgate):
    images = [{"bytes": shade(level), "path": "x.png"} for level in (10, 200)]
    pd.DataFrame({"image": images, "label": [1, 0]}).to_parquet(path := quantgate.folder / "test.parquet")
    arrays = quantgate.arrays("dataset", source=path)
    assert (arrays["image"].mean(axis=(1, 2, 3)).tolist(), arrays["label"].tolist()) == ([10, 200], [1, 0])


@pytest.mark.parametrize(
    "sentences",
    [
        [f"good, but long {number}" if number % 3 else f"fine {number}" for number in range(40)],
        [f"good, but long {number}" for number in range(4)],
        ['"Hello, he said', "nothing", 'a 5" disk', '"So" it goes'],
        ["# A heading", "one; two", "three; four", "text"],
    ],
)
def test_every_sentence_of_a_tsv_is_a_sample(quantgate, sentences):
    assert texts_in(quantgate, "one.tsv", "\n".join(["text", *sentences])) == sentences
    assert texts_in(quantgate, "two.tsv", "\t1\n".join(["text\tlabel\nfirst", *sentences, ""])) == ["first", *sentences]
    assert texts_in(quantgate, "one.csv", pd.DataFrame({"text": sentences}).to_csv(index=False)) == sentences


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text\nfine\ngood, but long\nbad\n", "line 3: it has 2 cells, and the heading 1"),
        ("a.csv", 'a,text\n1,"open\n2,shut\n', "line 2: a cell starts with a quotation mark"),
        ("a.csv", 'a,text\n1,"two\nlines"\nx,y\n2,z\n', 'line 4: "a" is "x"'),
        ("a.csv", "site,a\nyard,1\ndock,2\nTotal,3\n", "line 4: it seems to be a total"),
        ("a.tsv", 'text\tlabel\n"one\tx\ntwo"\ty\n', "line 2: quotation marks may join"),
        ("a.csv", "5.1,3.5,setosa\n4.9,3,setosa\n", "needs a heading"),
        ("a.csv", "a,label,Label\n1,0,1\n", "set label_feature"),
        ("a.csv", "a,label\n1,\n2,\n", "the column of labels is empty"),
        ("a.jsonl", '{"a": 1}\n{"a": "x"}\n', "in row 2"),
        ("a.jsonl", '{"a": 1}\n{"b": 2}\n', 'row 2: "a" is empty'),
        ("a.jsonl", '{"a": 1, "label": [1]}\n{"a": 2, "label": [1, 2]}\n', "lists of different lengths"),
    ],
)
def test_an_unclear_table_is_refused_with_its_cause(quantgate, name, content, cause):
    with refused(cause):
        quantgate.dataset(source=tree(quantgate.folder, {name: content.encode()}) / name)


def test_json_may_quote_its_numbers_and_write_nan_for_a_gap(quantgate):
    lines = b'{"a": "1.5", "site": "NaN 1", "label": NaN}\n{"a": "2", "site": "yard", "label": 0.5}\n'
    arrays = quantgate.arrays("dataset", source=tree(quantgate.folder, {"a.jsonl": lines}) / "a.jsonl")
    np.testing.assert_equal(arrays, {"input": [[1.5], [2]], "site": ["NaN 1", "yard"], "label": [np.nan, 0.5]})


def test_the_first_sample_never_becomes_the_heading(quantgate):
    assert texts_in(quantgate, "a.csv", ",text\n0,hello\n1,world\n2,again") == ["hello", "world", "again"]
    assert texts_in(quantgate, "b.csv", "# of rooms,text\n1,paris\n2,rome") == ["paris", "rome"]
    assert texts_in(quantgate, "c.tsv", 'text\tlabel\n"a\tb\nc\nd"\t1\ne\t0') == ["a\tb\nc\nd", "e"]


def test_each_guess_is_stated(quantgate):
    source = tree(quantgate.folder, {"a.csv": b"May\n\na;b\n1,250;1\n2,500;2\n"}) / "a.csv"
    notes = " ".join(quantgate.dataset(source=source).summary["notes"])
    assert ("line 3 is taken for the heading" in notes, '"a" are taken for decimal ones' in notes) == (True, True)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_an_empty_label_column_is_never_passed_over_and_a_guessed_one_is_named(quantgate, suffix):
    photos, labels = (
        tree(quantgate.folder / "in", {"a.png": shade(1), "b.png": shade(2)}),
        quantgate.folder / f"l.{suffix}",
    )
    frame = pd.DataFrame({"file": ["a.png", "b.png"], "label": None, "site": ["yard", "dock"]})
    WRITERS[suffix](frame, labels)
    with refused("the column of labels is empty"):
        quantgate.dataset(source=photos, labels=labels)
    WRITERS[suffix](frame.drop(columns="label"), labels)
    assert '"site" is taken for the label' in quantgate.dataset(source=photos, labels=labels).summary["notes"][0]


CELLS = st.text(alphabet='ab ,;|\t"\n#é1', max_size=8).map(lambda text: f"x{text}y")


@settings(max_examples=60)
@given(st.lists(st.lists(CELLS, min_size=1, max_size=4), min_size=1, max_size=6), st.sampled_from(",;|"), st.booleans())
def test_what_pythons_own_writer_wrote_is_split_back(rows, delimiter, quotes_all):
    from airflow_plugin.core.data.text.delimited import split_text

    quoting = csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL
    csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator="\n", quoting=quoting).writerows(rows)
    found = split_text("table", file.getvalue(), delimiter).rows()
    assert [row.cells for row in found] == rows
    assert found[-1].line == 1 + sum(1 + "".join(row).count("\n") for row in rows[:-1])


@settings(max_examples=60)
@given(
    st.lists(st.tuples(CELLS, st.floats(-1e9, 1e9), st.integers(-999, 999)), min_size=1, max_size=6),
    st.sampled_from([",.", ";.", ";,", "|."]),
)
def test_what_pandas_wrote_is_read_back(tmp_path_factory, rows, marks):
    from airflow_plugin.core.data.text.table_files import read_table

    frame, path = pd.DataFrame(rows, columns=["text", "real", "whole"]), tmp_path_factory.getbasetemp() / "written.csv"
    frame.to_csv(path, sep=marks[0], decimal=marks[1])
    columns = read_table([path], (), lambda note: None).columns
    assert {name: cells.tolist() for name, cells in columns.items()} == frame.to_dict("list")
