"""The TFRecord container, whatever its records hold. Each is: length, its checksum, payload, its checksum.

Records of equal length are handed on together as the rows of one array, so that they can be decoded at once.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import MAX_RECORD_BYTES, Array, check_record_size
from airflow_plugin.core.data.compression import first_bytes, looks_compressed, open_stream
from airflow_plugin.core.data.protobuf.messages import TENSORFLOW_MESSAGES

_HEADER = struct.Struct("<QI")
_READ_BYTES = 2 << 20
"""From 4 MB on, NumPy asks the system for fresh huge pages, and reading takes twice as long."""
_FOOTER_BYTES = 4
_FRAMING_BYTES = _HEADER.size + _FOOTER_BYTES


def masked_checksum(crc: Any) -> Any:
    """Return the form in which TFRecords store a CRC-32C. It takes one number or an array."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def starts_with_record(head: bytes) -> bool:
    return len(head) >= _HEADER.size and masked_checksum(crc32c(head[:8])) == _HEADER.unpack_from(head)[1]


def frame_record(payload: bytes) -> bytes:
    header = _HEADER.pack(len(payload), masked_checksum(crc32c(struct.pack("<Q", len(payload)))))
    return b"".join([header, payload, struct.pack("<I", masked_checksum(crc32c(payload)))])


@dataclass(frozen=True)
class RecordGroup:
    """Consecutive records of one length, whose checksums are right."""

    path: Path
    payloads: Array
    """One row of bytes for each record."""
    first_number: int
    first_offset: int

    def __len__(self) -> int:
        return len(self.payloads)

    def offset_of(self, row: int) -> int:
        return self.first_offset + row * (int(self.payloads.shape[1]) + _FRAMING_BYTES)

    def where(self, row: int) -> str:
        return _where(self.path, self.first_number + row, self.offset_of(row))

    def features(self, row: int) -> Any:
        """Parse the record as a tf.train.Example, and return its features by name."""
        try:
            return TENSORFLOW_MESSAGES.Example.FromString(self.payloads[row].data).features.feature
        except DecodeError:
            raise InputError(f"{self.where(row)} is not a tf.train.Example") from None


def _where(path: Path, number: int, offset: int) -> str:
    return f"{path}, record {number + 1:,} at offset {offset:,}"


def read_record_groups(*paths: Path) -> Iterator[RecordGroup]:
    """Yield every record of the files, which may be compressed."""
    for path in paths:
        head = first_bytes(path)
        # A record's length can look like a gzip header, so a valid checksum there is the better sign.
        is_compressed = not starts_with_record(head) and looks_compressed(head)
        with open_stream(path, is_compressed) as file:
            yield from _read_groups(path, _ReadAhead(file))


class _ReadAhead:
    """The bytes that come next in a file, as an array that can be cut into records without a copy."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.unread: Array = np.empty(0, np.uint8)

    def fill_to(self, size: int) -> bool:
        """Read on until `unread` holds at least `size` bytes, and tell whether the file had that many."""
        buffered_bytes = len(self.unread)
        if buffered_bytes < size:
            buffer = np.empty(max(size, _READ_BYTES), np.uint8)
            buffer[:buffered_bytes] = self.unread
            self.unread = buffer[: buffered_bytes + self._file.readinto(buffer[buffered_bytes:].data)]
        return len(self.unread) >= size


def _read_groups(path: Path, ahead: _ReadAhead) -> Iterator[RecordGroup]:
    number = offset = 0
    while ahead.fill_to(1):
        if not ahead.fill_to(_HEADER.size):
            raise InputError(f"{_where(path, number, offset)} is cut short")
        header = ahead.unread[: _HEADER.size].tobytes()
        if not starts_with_record(header):
            raise InputError(f"{_where(path, number, offset)} is damaged: its length fails its checksum")
        payload_bytes = _HEADER.unpack(header)[0]
        if payload_bytes > MAX_RECORD_BYTES:
            check_record_size(_where(path, number, offset), payload_bytes)
        if not ahead.fill_to(payload_bytes + _FRAMING_BYTES):
            raise InputError(f"{_where(path, number, offset)} is cut short")
        records = _leading_records(ahead.unread, header, payload_bytes + _FRAMING_BYTES)
        group = RecordGroup(path, records[:, _HEADER.size : -_FOOTER_BYTES], number, offset)
        _verify(group, records[:, -_FOOTER_BYTES:].tobytes())
        yield group
        number, offset = number + len(records), offset + records.size
        ahead.unread = ahead.unread[records.size :]


def _leading_records(data: Array, header: bytes, record_bytes: int) -> Array:
    """Return the records at the start that share the header. The search widens, so that small groups stay cheap."""
    records = data[: len(data) // record_bytes * record_bytes].reshape(-1, record_bytes)
    if records[1:2, : _HEADER.size].tobytes() != header:
        return records[:1]
    checked_count, header_bytes = 2, np.frombuffer(header, np.uint8)
    while checked_count < len(records):
        same = (records[checked_count : checked_count * 16, : _HEADER.size] == header_bytes).all(axis=1)
        if not same.all():
            return records[: checked_count + int(same.argmin())]
        checked_count *= 16
    return records


def _verify(group: RecordGroup, stored_checksums: bytes) -> None:
    if len(group) == 1 and masked_checksum(crc32c(group.payloads[0])) == int.from_bytes(stored_checksums, "little"):
        return  # Images all differ in length, and arrays of one number would only slow them down.
    computed = masked_checksum(np.fromiter(map(crc32c, group.payloads), np.uint64, len(group)))
    if (wrong := computed != np.frombuffer(stored_checksums, "<u4")).any():
        raise InputError(f"{group.where(int(wrong.argmax()))} is damaged: its data fails its checksum")
