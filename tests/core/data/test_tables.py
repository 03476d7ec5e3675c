"""Tables, columns, and the author's own preprocessing."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.images import shade, tree
from tests.support.running import refused

TABLE = "age,income,site,label\n31,1.5,007,2.5\n47,-0.25,yard,-1\n"
OWN = "tests.support.own_code"


def table(quantgate, text, name="table.csv", encoding="utf-8"):
    return tree(quantgate.folder, {name: text.encode(encoding)}) / name


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        ("Export of May\r\n\r\n" + TABLE.replace(",", ";").replace(".", ",").replace("\n", "\r\n"), "utf-8-sig"),
        (TABLE.replace(",", "\t") + "\t\t\t\n", "utf-16"),
        (",age,income,site,label\n0,31,1.5,007,2.5\n1,47,-2.5E-01,yard,-1\n", "utf-8"),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(quantgate, text, encoding):
    arrays = quantgate.arrays("dataset", source=table(quantgate, text, encoding=encoding))
    assert {name: values.tolist() for name, values in arrays.items()} == {
        "input": [[31, 1.5], [47, -0.25]],
        "label": [2.5, -1],
        "site": ["007", "yard"],
    }


def test_parquet_has_lists_and_a_pool_gets_the_datasets_order_of_features(quantgate):
    columns = {"b": [2, 4], "a": [1.0, 3.0], "shift": [1, 2], "tokens": [[5, 6], [7, 8]], "label": ["cat", "ant"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), path := quantgate.folder / "rows.parquet")
    arrays = quantgate.arrays("dataset", source=path, columns="shift")
    assert {name: values.tolist() for name, values in arrays.items()} == {
        "tokens": [[5, 6], [7, 8]],
        "input": [[2, 1], [4, 3]],
        "label": [1, 0],
        "shift": ["1", "2"],
    }
    like = quantgate.dataset(source=path, features="a,b")
    pool = table(quantgate, "b,extra,a\n20,0,10\n")
    assert quantgate.arrays("sample", dataset=pool, count=1, like=like)["input"].tolist() == [[10, 20]]


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        (TABLE + "5O,1,a,1\n", {}, 'line 4: "age" is "5O", but the column holds numbers'),
        (TABLE + "50,,a,1\n", {}, 'line 4: "income" is ""'),
        ("age,label\n1,cat\n2,\n", {}, "line 3: the label is empty"),
        (TABLE + "50,1,5,a,1\n", {}, "line 4: it has 5 cells"),
        (TABLE, {"features": "age,height"}, 'has no column "height"'),
        ("age;income\n1;1.250,5\n2;0,25\n", {}, 'line 2: "income" is "1.250,5"'),
        ("1,2\n3,4\n", {}, "needs a heading"),
        ("text,label\nhello,1\n", {}, "set preprocess"),
        (
            "text,label\nhello,1\n",
            {"preprocess": f"{OWN}:not_arrays"},
            "preprocess failed on \"0\": it returned 'hello'",
        ),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_the_cause(quantgate, text, arguments, cause):
    with refused(cause):
        quantgate.dataset(source=table(quantgate, text), **arguments)


def test_a_label_table_gives_several_values_and_columns(quantgate):
    photos = tree(quantgate.folder / "photos", {"a.png": shade(1), "b.png": shade(2)})
    labels = table(quantgate, "camera,file,cat,dog\nyard,b.png,1,1\ndoor,a.png,0,1\n")
    metadata = table(quantgate, "file,hour\na.png,9\nb.png,23\n", "hours.csv")
    arrays = quantgate.arrays("dataset", source=photos, labels=labels, label_feature="cat,dog", metadata=metadata)
    assert [arrays[name].tolist() for name in ("label", "camera", "hour")] == [
        [[0, 1], [1, 1]],
        ["door", "yard"],
        ["9", "23"],
    ]


def test_a_tfrec_keeps_labels_that_are_values(quantgate):
    label, path = np.array([[1, 2], [0.5, 3]]), quantgate.folder / "values.tfrec"
    quantgate.dataset(source=quantgate.npz(x=np.eye(2), label=label), output=path)
    np.testing.assert_array_equal(quantgate.arrays("dataset", source=path)["label"], label)


def test_preprocess_runs_in_other_processes_in_order_and_only_for_the_author(quantgate):
    import os

    source = table(quantgate, "text,label\n" + "".join(f"w{number},{number % 2}\n" for number in range(60)))
    arrays = quantgate.arrays("dataset", source=source, preprocess=f"{OWN}:letters", workers=2)
    assert [bytes(ids.tolist()).decode().strip() for ids in arrays["ids"]] == [f"w{number}" for number in range(60)]
    assert os.getpid() not in arrays["process"]
    with refused("preprocess is for the DAG's author"):
        quantgate.dataset(source=source, preprocess=f"{OWN}:letters", untrusted=["preprocess"])


@pytest.mark.slow
def test_columns_beside_an_input_of_another_name_do_not_confuse_a_model(quantgate, zoo):
    data = quantgate.npz(rows=np.ones((3, 4), "f"), camera=[1, 2, 1], site=["a", "b", "c"], label=[0.5, 1, 2])
    assert (
        quantgate.record(model=zoo.dense(), dataset=quantgate.dataset(source=data, divide_by=2)).summary["count"] == 3
    )
