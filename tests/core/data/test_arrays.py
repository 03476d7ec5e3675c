import ast
import gzip
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from airflow_plugin.core.data.sources.arrays import open_npz
from tests.support.data_files import write
from tests.support.running import refused

X = np.arange(30, dtype="f").reshape(5, 6)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("x", [X, X.astype("f8"), X.astype(">f4"), np.asfortranarray(X)])
@pytest.mark.parametrize("label", [[2, 0, 1, 1, 2], [[2.0], [0], [1], [1], [2]], np.eye(3)[[2, 0, 1, 1, 2]]])
def test_arrays_read_the_same_however_they_were_saved(quantgate, save, x, label):
    save(quantgate.folder / "odd.npz", x=x, label=label)
    actual = quantgate.arrays("dataset", source=quantgate.folder / "odd.npz")
    np.testing.assert_array_equal(actual["x"], X)
    assert actual["label"].tolist() == [2, 0, 1, 1, 2]


def test_object_arrays_are_never_unpickled(quantgate):
    class Trap:
        def __reduce__(self):
            return open, (str(quantgate.folder / "unpickled"), "w")

    with refused("object array"):
        quantgate.dataset(source=quantgate.npz(x=np.array([Trap()], object)))
    assert not (quantgate.folder / "unpickled").exists()


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"x": X, "label": [1, 2]}, "has 2 rows"),
        ({"x": X[:0]}, "no samples"),
        ({"x": X, "words": np.full((5, 2), "a")}, "one text for each sample"),
        ({"x": X, "sample_id": [1, 1, 2, 3, 4]}, "unique"),
        ({"x": np.float32(1)}, "single value"),
    ],
)
def test_inconsistent_arrays_are_refused(quantgate, columns, cause):
    with refused(cause):
        quantgate.dataset(source=quantgate.npz(**columns))


def test_npy_files_are_read_alone_or_as_one_for_each_input(quantgate):
    (folder := quantgate.folder / "arrays").mkdir()
    for name, array in {"a": X, "b": -X, "labels": np.array(list("bacab"))}.items():
        np.save(folder / name, array)
    actual = quantgate.arrays("dataset", source=folder)
    assert (sorted(actual), actual["label"].tolist()) == (["a", "b", "label"], [1, 0, 2, 0, 1])
    np.testing.assert_array_equal(quantgate.arrays("dataset", source=folder / "b.npy")["input"], -X)


def test_idx_files_find_their_labels_and_take_preprocessing(quantgate):
    pixels = np.arange(3 * 4 * 4, dtype="u1").reshape(3, 4, 4)
    images = write(
        quantgate.folder / "t-images-idx3-ubyte.gz",
        gzip.compress(struct.pack(">4I", 0x803, 3, 4, 4) + pixels.tobytes()),
    )
    write(quantgate.folder / "t-labels-idx1-ubyte.gz", gzip.compress(struct.pack(">2I", 0x801, 3) + bytes([7, 0, 3])))
    actual = quantgate.arrays("dataset", source=images, divide_by=255, shape="4,4,1")
    np.testing.assert_array_equal(actual["image"], pixels[..., None].astype("f") / 255)
    assert actual["label"].tolist() == [7, 0, 3]


def test_two_threads_can_open_arrays_at_once(quantgate, monkeypatch):
    """Garbage that is collected within one thread's parsing lets the other one in, unless they take turns."""
    path = quantgate.npz(x=np.zeros((3, 2)))
    parse, parsing, most_at_once = ast.parse, [], []

    def parse_slowly(*arguments, **options):
        parsing.append(None)
        time.sleep(0.01)
        most_at_once.append(len(parsing))
        parsing.pop()
        return parse(*arguments, **options)

    monkeypatch.setattr(ast, "parse", parse_slowly)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: open_npz(path)["x"].shape, range(8))) == {(3, 2)}
    assert max(most_at_once) == 1
