"""Digests of files. They use BLAKE3, because inputs of many gigabytes are hashed on every run."""

import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

from airflow_plugin.core.environment.host import usable_cores

_READ_BYTES = 1 << 20
_LARGE_BYTES = 64 << 20


def digest_file(path: Path) -> str:
    # Plain reads, since a mapped file that another process truncates would crash this one.
    with open(path, "rb", buffering=0) as file:
        file_size = os.fstat(file.fileno()).st_size
        if file_size > _LARGE_BYTES:
            return _digest_large_file(file)
        hasher, buffer = blake3(), memoryview(bytearray(min(_READ_BYTES, file_size + 1)))
        while size := file.readinto(buffer):
            hasher.update(buffer[:size])
    return hasher.hexdigest()


def _digest_large_file(file: io.FileIO) -> str:
    """Hash one buffer on all cores while the next is read, since a stage cannot start before its inputs are hashed."""
    hasher = blake3(max_threads=min(8, usable_cores().number))
    full, spare = memoryview(bytearray(4 * _READ_BYTES)), memoryview(bytearray(4 * _READ_BYTES))
    with ThreadPoolExecutor(1) as reader:
        size = file.readinto(full)
        while size:
            reading = reader.submit(file.readinto, spare)
            hasher.update(full[:size])
            size = reading.result()
            full, spare = spare, full
    return hasher.hexdigest()


def digest_files(paths: Sequence[Path]) -> list[str]:
    """Return the files' digests in order. Each thread takes every nth file, since a task for each costs more."""
    if len(paths) < 2:
        return [digest_file(path) for path in paths]
    workers = min(4, len(paths))
    digests = [""] * len(paths)

    def digest_share(first: int) -> None:
        digests[first::workers] = [digest_file(path) for path in paths[first::workers]]

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(digest_share, range(workers)))
    return digests
