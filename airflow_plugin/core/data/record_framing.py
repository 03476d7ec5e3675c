"""TFRecord framing: length, its checksum, payload, its checksum."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.compression import first_bytes, looks_compressed, open_stream
from airflow_plugin.core.data.limits import BLOCK_BYTES, MAX_RECORD_BYTES, check_record_size
from airflow_plugin.core.data.protobuf.builder import message
from airflow_plugin.core.wording.errors import InputError

_HEADER = struct.Struct("<QI")


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def starts_with_record(head: bytes) -> bool:
    return len(head) >= 12 and _masked(crc32c(head[:8])) == _HEADER.unpack_from(head)[1]


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join(
        [length, struct.pack("<I", _masked(crc32c(length))), payload, struct.pack("<I", _masked(crc32c(payload)))]
    )


@dataclass(frozen=True)
class Run:
    """Consecutive verified records of one length, one in each row."""

    path: Path
    payloads: Array
    number: int
    offset: int

    def where(self, row: int) -> str:
        return _where(self.path, self.number + row, self.offset + row * (self.payloads.shape[1] + 16))

    def features(self, row: int) -> Any:
        try:
            return message("Example").FromString(self.payloads[row].data).features.feature
        except DecodeError:
            raise InputError(f"{self.where(row)} is not a tf.train.Example") from None


def _where(path: Path, number: int, offset: int) -> str:
    return f"{path}, record {number + 1:,} at offset {offset:,}"


def read_runs(path: Path) -> Iterator[Run]:
    """Every record. A plain file is told from a compressed one by its first checksum, not by magic bytes."""
    from_start = first_bytes(path)
    compressed = not starts_with_record(from_start) and looks_compressed(from_start)
    number = offset = position = 0
    data = np.empty(0, np.uint8)
    with open_stream(path, compressed) as file:

        def have(size: int) -> bool:
            nonlocal data, position
            if (left := len(data) - position) < size:
                grown = np.empty(max(size, BLOCK_BYTES), np.uint8)
                grown[:left] = data[position:]
                data, position = grown[: left + file.readinto(grown[left:].data)], 0
            return len(data) - position >= size

        while have(1):
            if not have(12):
                raise InputError(f"{_where(path, number, offset)} is cut short")
            header = data[position : position + 12].tobytes()
            if not starts_with_record(header):
                raise InputError(f"{_where(path, number, offset)} is damaged: its length fails its checksum")
            size = _HEADER.unpack(header)[0] + 16
            if size > MAX_RECORD_BYTES:
                check_record_size(_where(path, number, offset), size - 16)
            if not have(size):
                raise InputError(f"{_where(path, number, offset)} is cut short")
            records = _same_length(data[position:], header, size)
            run = Run(path, records[:, 12:-4], number, offset)
            _verify(run, records[:, -4:])
            yield run
            number, offset, position = number + len(records), offset + records.size, position + records.size


def _same_length(data: Array, header: bytes, size: int) -> Array:
    """The leading records that share the header. The search widens, so that short runs stay cheap."""
    records = data[: len(data) // size * size].reshape(-1, size)
    if records[1:2, :12].tobytes() != header:
        return records[:1]
    end, wanted = 2, np.frombuffer(header, np.uint8)
    while end < len(records):
        same = (records[end : end * 16, :12] == wanted).all(axis=1)
        if not same.all():
            return records[: end + int(same.argmin())]
        end *= 16
    return records


def _verify(run: Run, checksums: Array) -> None:
    if len(checksums) == 1 and _masked(crc32c(run.payloads[0])) == int.from_bytes(checksums.tobytes(), "little"):
        return
    found = _masked(np.fromiter(map(crc32c, run.payloads), np.uint64, len(checksums)))
    if (wrong := found != np.frombuffer(checksums.tobytes(), "<u4")).any():
        raise InputError(f"{run.where(int(wrong.argmax()))} is damaged: its data fails its checksum")
