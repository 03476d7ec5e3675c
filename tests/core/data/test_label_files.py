import unicodedata

import pytest

from airflow_plugin.core.data.class_lists import read_classes
from airflow_plugin.core.data.class_numbers import number_named_labels
from airflow_plugin.core.data.labels.tables import read_label_table
from tests.support.images import tree
from tests.support.running import refused


@pytest.mark.parametrize(
    "content",
    [
        "cat\ndög\nsea lion\n".encode(),
        "\ufeffcat\r\n\r\n dög \r\nsea lion".encode(),
        "class\ncat\ndög\nsea lion\n\n".encode("cp1252"),
        "cat\ndög\nsea lion\n".encode("utf-16"),
        unicodedata.normalize("NFD", "cat;dög;sea lion").encode(),
        "cat;\ndög;\nsea lion;\n".encode(),
        "index;name\n2;sea lion\n0;cat\n1;dög\n".encode(),
        '"cat",0\n"dög",1\n"sea lion",2\n'.encode(),
        "Our classes\n\nid,name,note\n0,cat,a\n1,dög,\n2,sea lion,b\n".encode(),
        "0 cat\n1 dög\n2 sea lion\n".encode(),
    ],
)
def test_a_class_list_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read_classes(tree(tmp_path, {"list": content}) / "list").names == ["cat", "dög", "sea lion"]


@pytest.mark.parametrize(
    "text",
    [
        "0.png,1\n1.png,1\nsub/2.png,0\n",
        "\ufefffile;label\r\n\r\n1.png;1\r\n0.png;1\r\nsub\\2.png;0\r\n",
        "Labels of May\n\nlabel\tfile\tnote\n1\t./0.png\tx\n1\t1.png\t\n0\t2.png\ty\n",
        ",file,y\n0,0.png,1\n1,1.png,1\n2,sub/2.png,0\n",
        "id,label\n0,1\n1,1\n2,0\n",
        "0.png 1\n1.png 1\nsub/2.png 0",
    ],
)
def test_a_label_table_reads_the_same_however_it_was_saved(tmp_path, text):
    table = tree(tmp_path, {"table": text.encode()}) / "table"
    assert read_label_table(table, ["0.png", "1.png", "sub/2.png"], [])[0].tolist() == [["1"], ["1"], ["0"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,cat\n", 'no label for "b.png"'),
        ("a.png,cat\nb.png,dog\nc.png,cat\n", 'line 3: there is no file "c.png"'),
        ("a.png,cat\nb.png,dog\na.png,dog\n", 'both "cat" and "dog"'),
        ("a.png,cat,x\nb.png,dog,y\n", "2 columns"),
    ],
)
def test_a_label_table_that_does_not_match_the_folder_is_refused(tmp_path, text, cause):
    with refused(cause):
        read_label_table(tree(tmp_path, {"table": text.encode()}) / "table", ["a.png", "b.png"], [])


def test_a_slip_in_a_label_does_not_become_a_class():
    assert number_named_labels("table", ["0", "1.1E+01", "\uff12", "3.0"], None)[0].tolist() == [0, 11, 2, 3]
    with refused('"n/a"'):
        number_named_labels("table", ["0", "1", "2", "n/a"], None)
    with refused('"Cat" and "cat"'):
        number_named_labels("table", ["Cat", "cat", "dog"], None)
    assert number_named_labels("table", ["Cat", "cat", "dog"], ["dog", "cat"])[0].tolist() == [1, 1, 0]
