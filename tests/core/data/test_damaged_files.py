import gzip
import io
import json
import struct
import zipfile

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data import blocks as limits
from airflow_plugin.core.data.record_framing import masked_checksum
from tests.support.data_files import read, records, same, write
from tests.support.running import refused

X = np.arange(30, dtype="f").reshape(5, 6)


reusing_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)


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
        actual = read(write(path, damaged if mask else damaged[:offset]))
    except InputError as error:
        assert path.name in str(error)
    else:  # A byte such as a time stamp carries no data.
        assert form != "tfrec"
        assert same(actual, columns)


def test_claims_of_huge_sizes_are_refused_before_any_allocation(quantgate, monkeypatch):
    from google_crc32c import value

    length = struct.pack("<Q", 1 << 40)
    with refused("the limit is 268,435,456"):
        read(write(quantgate.folder / "huge.tfrec", length + struct.pack("<I", masked_checksum(value(length)))))
    with (quantgate.folder / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 4)})
    with refused("cut short"):
        read(quantgate.folder / "huge.npy")
    monkeypatch.setattr(limits, "MIN_EXPANSION_LIMIT_BYTES", 1 << 20)
    np.savez_compressed(quantgate.folder / "bomb.npz", x=np.zeros((64, 1 << 16), "f"))
    write(quantgate.folder / "bomb.gz", gzip.compress(records(x=np.zeros((64, 1 << 16), "f"))[0]))
    for name in ("bomb.npz", "bomb.gz"):
        with refused("expands to more than"):
            read(quantgate.folder / name)


def test_files_that_are_no_dataset_are_named(quantgate):
    with zipfile.ZipFile(quantgate.folder / "photos.zip", "w") as archive:
        archive.writestr("a.jpg", b"")
    for path, cause in [
        (quantgate.folder / "photos.zip", "unpack it"),
        (write(quantgate.folder / "notes.txt", b"x^2 and so on"), "is not a dataset"),
        (write(quantgate.folder / "empty.tfrec", b""), "holds no samples"),
        (quantgate.folder / "missing.npz", "does not exist"),
    ]:
        with refused(path, cause):
            quantgate.dataset(source=path)
