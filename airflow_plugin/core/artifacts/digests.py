"""Content digests. BLAKE3, because inputs of many gigabytes are hashed on every run."""

import io
import json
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
        if (size := os.fstat(file.fileno()).st_size) > _LARGE_BYTES:
            return _digest_large(file)
        hasher, buffer = blake3(), memoryview(bytearray(min(_READ_BYTES, size + 1)))
        while size := file.readinto(buffer):
            hasher.update(buffer[:size])
    return hasher.hexdigest()


def _digest_large(file: io.FileIO) -> str:
    """A stage waits for its key, so all cores hash one buffer while the next is read."""
    hasher = blake3(max_threads=min(8, usable_cores()[0]))
    full, spare = (memoryview(bytearray(4 * _READ_BYTES)) for _ in range(2))
    with ThreadPoolExecutor(1) as reader:
        size = file.readinto(full)
        while size:
            reading = reader.submit(file.readinto, spare)
            hasher.update(full[:size])
            size, full, spare = reading.result(), spare, full
    return hasher.hexdigest()


def digest_files(paths: Sequence[Path]) -> list[str]:
    if len(paths) < 2:
        return [digest_file(path) for path in paths]
    workers = min(4, len(paths))
    digests = [""] * len(paths)
    with ThreadPoolExecutor(workers) as pool:
        shares = pool.map(lambda first: [digest_file(path) for path in paths[first::workers]], range(workers))
        for first, share in enumerate(shares):
            digests[first::workers] = share
    return digests


def digest_json(value: object) -> str:
    return blake3(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
