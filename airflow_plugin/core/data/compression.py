"""Reading a file that may be compressed, with its faults worded for the user."""

import io
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import check_expansion


def looks_compressed(head: bytes) -> bool:
    """Tell whether these are the first bytes of a gzip or a zlib stream."""
    # By RFC 1950, a zlib stream names the method 8, and its first two bytes are a multiple of 31.
    zlib_header = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return head.startswith(b"\x1f\x8b\x08") or zlib_header


_GZIP_OR_ZLIB = 47
"""The value of `wbits` with which zlib takes either header."""


class _Inflater(io.RawIOBase):
    """Decompresses as it is read. The gzip module would not read the zlib streams that TensorFlow also writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("rb")
        self._decompressor = zlib_ng.decompressobj(_GZIP_OR_ZLIB)
        self._expanded_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            unread = self._decompressor.unused_data if self._decompressor.eof else self._decompressor.unconsumed_tail
            packed = unread or self._file.read(1 << 18)
            if self._decompressor.eof:
                if not packed:
                    return 0
                self._decompressor = zlib_ng.decompressobj(_GZIP_OR_ZLIB)  # Gzip files can be concatenated.
            try:
                data = self._decompressor.decompress(packed, min(len(buffer), 1 << 20))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise InputError(f"{self._path} is damaged near offset {self._file.tell():,}: {error}") from None
            if data:
                self._expanded_bytes += len(data)
                check_expansion(self._path, self._expanded_bytes)
                buffer[: len(data)] = data
                return len(data)
            if not packed and not self._decompressor.eof:
                raise InputError(f"{self._path} is cut short: its compressed stream has no end")

    def close(self) -> None:
        self._file.close()
        super().close()


def open_stream(path: Path, compressed: bool) -> io.BufferedReader:
    return io.BufferedReader(_Inflater(path)) if compressed else path.open("rb")


def first_bytes(path: Path, count: int = 64, compressed: bool = False) -> bytes:
    with open_stream(path, compressed) as file:
        return file.read(count)
