"""Reading a file that may be compressed, with its faults worded for the user."""

import io
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from airflow_plugin.core.data.limits import check_expansion
from airflow_plugin.core.wording.errors import InputError


def looks_compressed(head: bytes) -> bool:
    """Whether these are the first bytes of a gzip or a zlib stream."""
    zlib_header = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return head.startswith(b"\x1f\x8b\x08") or zlib_header


class _Inflater(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("rb")
        self._state = zlib_ng.decompressobj(47)  # Either header.
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            left = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            packed = left or self._file.read(1 << 18)
            if self._state.eof:
                if not packed:
                    return 0
                self._state = zlib_ng.decompressobj(47)  # Gzip files can be concatenated.
            try:
                data = self._state.decompress(packed, min(len(buffer), 1 << 20))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise InputError(f"{self._path} is damaged near offset {self._file.tell():,}: {error}") from None
            if data:
                self._size += len(data)
                check_expansion(self._path, self._size)
                buffer[: len(data)] = data
                return len(data)
            if not packed and not self._state.eof:
                raise InputError(f"{self._path} is cut short: its compressed stream has no end")

    def close(self) -> None:
        self._file.close()
        super().close()


def open_stream(path: Path, compressed: bool) -> io.BufferedReader:
    return io.BufferedReader(_Inflater(path)) if compressed else path.open("rb")


def first_bytes(path: Path, count: int = 64, compressed: bool = False) -> bytes:
    with open_stream(path, compressed) as file:
        return file.read(count)
