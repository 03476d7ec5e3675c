import gzip
import json
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from airflow_plugin.core.data.protobuf.messages import TENSORFLOW_MESSAGES
from airflow_plugin.core.data.record_framing import frame_record
from tests.support.data_files import read, records, same, write
from tests.support.running import refused

DTYPES = [
    "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool",
    "complex64", "complex128",
]  # fmt: skip


X = np.arange(30, dtype="f").reshape(5, 6)


reusing_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)


@pytest.mark.parametrize(
    "pack", [gzip.compress, zlib.compress, lambda b: gzip.compress(b[:90]) + gzip.compress(b[90:])]
)
def test_compressed_records_are_read_under_any_name(quantgate, pack):
    source = write(quantgate.folder / "anything.bin", pack(records(x=X)[0]))
    np.testing.assert_array_equal(quantgate.arrays("dataset", source=source)["x"], X)


def test_a_plain_file_that_starts_like_gzip_is_read_plain(quantgate):
    samples = (np.ones((1, size), "u1") for size in range(0x8B1F - 80, 0x8B1F))
    x = next(x for x in samples if records(x=x)[0].startswith(b"\x1f\x8b"))
    np.testing.assert_array_equal(read(write(quantgate.folder / "plain", records(x=x)[0]))["x"], x)


def test_damage_is_refused_with_file_record_and_offset(quantgate):
    content, meta = records(x=X)
    size, path = len(content) // 5, quantgate.folder / "five.tfrec"
    np.testing.assert_array_equal(read(write(path, content))["x"], X)  # No .meta is no fault.
    with refused(path, "record 5", f"offset {4 * size}", "cut short"):
        quantgate.dataset(source=write(path, content[:-3]))
    flipped = bytearray(content)
    flipped[2 * size + 40] ^= 1
    with refused(path, "record 3", f"offset {2 * size}", "checksum"):
        quantgate.dataset(source=write(path, flipped))
    write(quantgate.folder / "five.tfrec.meta", json.dumps(meta).encode())
    with refused(path, "record 4", f"offset {4 * size}", "says that it has 5"):
        quantgate.dataset(source=write(path, content[: 4 * size]))
    done = quantgate.command("dataset", "--source", path)
    assert (done.returncode, done.stderr.count("\n"), quantgate.artifacts()) == (2, 1, [])


def test_mlia_records_are_read_exactly(reference_data):
    folder = reference_data / "mlia-records"
    actual, expected = read(folder / "mixed.tfrec"), np.load(folder / "mixed.npz")
    assert len(actual) == len(expected) == 6
    for name, array in actual.items():
        wanted = expected[name if name in expected else name.replace(":", "_")]
        assert array.dtype == wanted.dtype
        np.testing.assert_array_equal(array, wanted)


def test_features_are_read_in_any_order_and_from_typed_fields(quantgate):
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
        actual = read(write(quantgate.folder / "any", b"".join(record(row, typed) for row in range(5))))
        np.testing.assert_array_equal(actual["a"], X)
        np.testing.assert_array_equal(actual["b"], -X)


@pytest.mark.slow
def test_tensorflow_reads_what_we_write(quantgate):
    import tensorflow as tf

    columns = {dtype: (np.arange(30).reshape(5, 2, 3) % 7).astype(dtype) for dtype in DTYPES}
    quantgate.dataset(source=quantgate.npz(**columns, label=np.arange(5)), output=quantgate.folder / "all.tfrec")
    meta = json.loads((quantgate.folder / "all.tfrec.meta").read_text())
    assert meta == {"type_map": {dtype: dtype for dtype in DTYPES}, "count": 5}
    features = {name: tf.io.FixedLenFeature([], tf.string) for name in DTYPES}
    rows = [
        tf.io.parse_single_example(item, features)
        for item in tf.data.TFRecordDataset(str(quantgate.folder / "all.tfrec"))
    ]
    for dtype, array in columns.items():
        np.testing.assert_array_equal(np.concatenate([tf.io.parse_tensor(row[dtype], dtype) for row in rows]), array)
    assert quantgate.arrays("dataset", source=quantgate.folder / "all.tfrec")["label"].tolist() == [0, 1, 2, 3, 4]


@st.composite
def datasets(draw):
    count = draw(st.integers(1, 9))
    names = draw(st.lists(st.text("ab:/é0", min_size=1, max_size=4), min_size=1, max_size=3, unique=True))
    shapes = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
    return {name: draw(arrays.arrays(draw(st.sampled_from(DTYPES)), (count, *draw(shapes)))) for name in names}


@reusing_tmp_path
@given(datasets())
def test_records_round_trip(tmp_path, columns):
    assert same(read(write(tmp_path / "round.tfrec", records(**columns)[0])), columns)
