import gzip
import io
import json
import struct
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from airflow_plugin.core.data import limits
from airflow_plugin.core.data.blocks import Block, join_blocks
from airflow_plugin.core.data.protobuf.tensorflow_messages import TENSORFLOW_MESSAGES
from airflow_plugin.core.data.recognise import Hints, recognise
from airflow_plugin.core.data.record_framing import frame_record, masked_checksum
from airflow_plugin.core.data.tensor_records import write_tensor_records
from airflow_plugin.core.wording.errors import InputError
from tests.support.running import refused

DTYPES = [
    "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool",
    "complex64", "complex128",
]  # fmt: skip
X = np.arange(30, dtype="f").reshape(5, 6)
reusing_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)


def records(**columns):
    file = io.BytesIO()
    meta = write_tensor_records(file, [Block(columns, np.arange(len(next(iter(columns.values())))))])
    return file.getvalue(), meta


def read(path):
    return join_blocks(list(recognise(path, Hints(None)).read())).arrays


def write(path, content):
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    "pack", [gzip.compress, zlib.compress, lambda b: gzip.compress(b[:90]) + gzip.compress(b[90:])]
)
def test_d1_compressed_records_are_read_under_any_name(qg, pack):
    source = write(qg.folder / "anything.bin", pack(records(x=X)[0]))
    np.testing.assert_array_equal(qg.arrays("dataset", source=source)["x"], X)


def test_d1_a_plain_file_that_starts_like_gzip_is_read_plain(qg):
    samples = (np.ones((1, size), "u1") for size in range(0x8B1F - 80, 0x8B1F))
    x = next(x for x in samples if records(x=x)[0].startswith(b"\x1f\x8b"))
    np.testing.assert_array_equal(read(write(qg.folder / "plain", records(x=x)[0]))["x"], x)


def test_d2_damage_is_refused_with_file_record_and_offset(qg):
    content, meta = records(x=X)
    size, path = len(content) // 5, qg.folder / "five.tfrec"
    np.testing.assert_array_equal(read(write(path, content))["x"], X)  # No .meta is no fault.
    with refused(path, "record 5", f"offset {4 * size}", "cut short"):
        qg.dataset(source=write(path, content[:-3]))
    flipped = bytearray(content)
    flipped[2 * size + 40] ^= 1
    with refused(path, "record 3", f"offset {2 * size}", "checksum"):
        qg.dataset(source=write(path, flipped))
    write(qg.folder / "five.tfrec.meta", json.dumps(meta).encode())
    with refused(path, "record 4", f"offset {4 * size}", "says that it has 5"):
        qg.dataset(source=write(path, content[: 4 * size]))
    done = qg.command("dataset", "--source", path)
    assert (done.returncode, done.stderr.count("\n"), qg.artifacts()) == (2, 1, [])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("x", [X, X.astype("f8"), X.astype(">f4"), np.asfortranarray(X)])
@pytest.mark.parametrize("label", [[2, 0, 1, 1, 2], [[2.0], [0], [1], [1], [2]], np.eye(3)[[2, 0, 1, 1, 2]]])
def test_d8_arrays_as_people_save_them(qg, save, x, label):
    save(qg.folder / "odd.npz", x=x, label=label)
    found = qg.arrays("dataset", source=qg.folder / "odd.npz")
    np.testing.assert_array_equal(found["x"], X)
    assert found["label"].tolist() == [2, 0, 1, 1, 2]


def test_d8_object_arrays_are_never_unpickled(qg):
    class Trap:
        def __reduce__(self):
            return open, (str(qg.folder / "unpickled"), "w")

    with refused("object array"):
        qg.dataset(source=qg.npz(x=np.array([Trap()], object)))
    assert not (qg.folder / "unpickled").exists()


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"x": X, "label": [1, 2]}, "has 2 rows"),
        ({"x": X[:0]}, "no samples"),
        ({"x": X, "label": [0.5] * 5}, "whole class numbers"),
        ({"x": X, "label": np.full((5, 2), 0.5)}, "not one-hot"),
        ({"x": X, "sample_id": [1, 1, 2, 3, 4]}, "unique"),
        ({"x": np.float32(1)}, "single value"),
    ],
)
def test_inconsistent_arrays_are_refused(qg, columns, cause):
    with refused(cause):
        qg.dataset(source=qg.npz(**columns))


def test_npy_files_alone_and_one_for_each_input(qg):
    (folder := qg.folder / "arrays").mkdir()
    for name, array in {"a": X, "b": -X, "labels": np.array(list("bacab"))}.items():
        np.save(folder / name, array)
    found = qg.arrays("dataset", source=folder)
    assert (sorted(found), found["label"].tolist()) == (["a", "b", "label"], [1, 0, 2, 0, 1])
    np.testing.assert_array_equal(qg.arrays("dataset", source=folder / "b.npy")["input"], -X)


def test_idx_files_find_their_labels_and_take_preprocessing(qg):
    pixels = np.arange(3 * 4 * 4, dtype="u1").reshape(3, 4, 4)
    images = write(
        qg.folder / "t-images-idx3-ubyte.gz", gzip.compress(struct.pack(">4I", 0x803, 3, 4, 4) + pixels.tobytes())
    )
    write(qg.folder / "t-labels-idx1-ubyte.gz", gzip.compress(struct.pack(">2I", 0x801, 3) + bytes([7, 0, 3])))
    found = qg.arrays("dataset", source=images, divide_by=255, shape="4,4,1")
    np.testing.assert_array_equal(found["image"], pixels[..., None].astype("f") / 255)
    assert found["label"].tolist() == [7, 0, 3]


def test_mlia_records_are_read_exactly(reference_data):
    folder = reference_data / "mlia-records"
    found, expected = read(folder / "mixed.tfrec"), np.load(folder / "mixed.npz")
    assert len(found) == len(expected) == 6
    for name, array in found.items():
        wanted = expected[name if name in expected else name.replace(":", "_")]
        assert array.dtype == wanted.dtype
        np.testing.assert_array_equal(array, wanted)


def test_features_in_any_order_and_in_typed_fields(qg):
    def record(row, typed):
        entries = []
        for name in ("a", "b") if row % 3 else ("b", "a"):
            tensor, values = TENSORFLOW_MESSAGES.TensorProto(dtype=1), X[row] * (1 if name == "a" else -1)
            tensor.tensor_shape.dim.add(size=1), tensor.tensor_shape.dim.add(size=6)
            tensor.MergeFrom(type(tensor)(**{"float_val": values} if typed else {"tensor_content": values.tobytes()}))
            example = TENSORFLOW_MESSAGES.Example()
            example.features.feature[name].bytes_list.value.append(tensor.SerializeToString())
            entries.append(example.features.SerializeToString())
        return frame_record(b"\n" + bytes([sum(map(len, entries))]) + b"".join(entries))

    for typed in (False, True):
        found = read(write(qg.folder / "any", b"".join(record(row, typed) for row in range(5))))
        np.testing.assert_array_equal(found["a"], X)
        np.testing.assert_array_equal(found["b"], -X)


@pytest.mark.slow
def test_tensorflow_reads_what_we_write(qg):
    import tensorflow as tf

    columns = {dtype: (np.arange(30).reshape(5, 2, 3) % 7).astype(dtype) for dtype in DTYPES}
    qg.dataset(source=qg.npz(**columns, label=np.arange(5)), output=qg.folder / "all.tfrec")
    meta = json.loads((qg.folder / "all.tfrec.meta").read_text())
    assert meta == {"type_map": {dtype: dtype for dtype in DTYPES}, "count": 5}
    features = {name: tf.io.FixedLenFeature([], tf.string) for name in DTYPES}
    rows = [
        tf.io.parse_single_example(item, features) for item in tf.data.TFRecordDataset(str(qg.folder / "all.tfrec"))
    ]
    for dtype, array in columns.items():
        np.testing.assert_array_equal(np.concatenate([tf.io.parse_tensor(row[dtype], dtype) for row in rows]), array)
    assert qg.arrays("dataset", source=qg.folder / "all.tfrec")["label"].tolist() == [0, 1, 2, 3, 4]


@st.composite
def datasets(draw):
    count = draw(st.integers(1, 9))
    names = draw(st.lists(st.text("ab:/é0", min_size=1, max_size=4), min_size=1, max_size=3, unique=True))
    shapes = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
    return {name: draw(arrays.arrays(draw(st.sampled_from(DTYPES)), (count, *draw(shapes)))) for name in names}


def same(found, columns):
    return {n: (a.dtype, a.shape, a.tobytes()) for n, a in found.items()} == {
        n: (a.dtype, a.shape, a.tobytes()) for n, a in columns.items()
    }


@reusing_tmp_path
@given(datasets())
def test_records_round_trip(tmp_path, columns):
    assert same(read(write(tmp_path / "round.tfrec", records(**columns)[0])), columns)


@reusing_tmp_path
@given(st.sampled_from(["tfrec", "gzip", "npz", "deflated"]), st.floats(0, 0.9999), st.integers(0, 255))
def test_damaged_bytes_are_refused_and_never_misread(tmp_path, form, place, mask):
    columns = {"a": X, "b": X.astype("i2")}
    content, meta = records(**columns)
    if form in ("npz", "deflated"):
        (np.savez if form == "npz" else np.savez_compressed)(file := io.BytesIO(), **columns)
        content, path = file.getvalue(), tmp_path / "damaged.npz"
    else:
        content, path = gzip.compress(content, mtime=0) if form == "gzip" else content, tmp_path / "damaged.tfrec"
        write(tmp_path / "damaged.tfrec.meta", json.dumps(meta).encode())
    damaged, offset = bytearray(content), int(place * len(content))
    damaged[offset] ^= mask
    try:
        found = read(write(path, damaged if mask else damaged[:offset]))
    except InputError as error:
        assert path.name in str(error)
    else:  # A byte such as a time stamp carries no data.
        assert form != "tfrec" and same(found, columns)


def test_claims_of_huge_sizes_are_refused_before_any_allocation(qg, monkeypatch):
    from google_crc32c import value

    length = struct.pack("<Q", 1 << 40)
    with refused("the limit is 268,435,456"):
        read(write(qg.folder / "huge.tfrec", length + struct.pack("<I", masked_checksum(value(length)))))
    with (qg.folder / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 4)})
    with refused("cut short"):
        read(qg.folder / "huge.npy")
    monkeypatch.setattr(limits, "MIN_EXPANSION_LIMIT_BYTES", 1 << 20)
    np.savez_compressed(qg.folder / "bomb.npz", x=np.zeros((64, 1 << 16), "f"))
    write(qg.folder / "bomb.gz", gzip.compress(records(x=np.zeros((64, 1 << 16), "f"))[0]))
    for name in ("bomb.npz", "bomb.gz"):
        with refused("expands to more than"):
            read(qg.folder / name)


def test_files_that_are_no_dataset_are_named(qg):
    with zipfile.ZipFile(qg.folder / "photos.zip", "w") as archive:
        archive.writestr("a.jpg", b"")
    for path, cause in [
        (qg.folder / "photos.zip", "unpack it"),
        (write(qg.folder / "notes.txt", b"x^2 and so on"), "is not a dataset"),
        (write(qg.folder / "empty.tfrec", b""), "holds no samples"),
        (qg.folder / "missing.npz", "does not exist"),
    ]:
        with refused(path, cause):
            qg.dataset(source=path)


@pytest.mark.parametrize("distribution", ["truncated_normal", "uniform"])
def test_synthetic_data_is_seeded_and_marked(qg, distribution):
    from scipy import stats

    def draw(**more):
        return qg.arrays("dataset", synthetic=distribution, shape="20,20", count=50, reuse=False, **more)["input"]

    law = stats.truncnorm(-2, 2, 127, 60) if distribution == "truncated_normal" else stats.uniform(0, 255)
    assert stats.kstest(draw().ravel(), law.cdf).pvalue > 0.01
    assert np.array_equal(draw(), draw()) and not np.array_equal(draw(), draw(seed=1))
    assert draw(dtype="uint8").dtype == np.uint8
    assert qg.sample(dataset=qg.dataset(synthetic=distribution, shape=[3], count=9), count=2).summary["synthetic"]
