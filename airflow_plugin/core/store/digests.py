"""The digests of files that were hashed before, so that an unchanged file is not read again to learn that.

A file counts as unchanged while its state is: its inode, its size and its times. Wherever the state could stay the same
while the content changes, nothing is remembered.
"""

import contextlib
import functools
import io
import json
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from blake3 import blake3

from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.store.onnx_files import named_data_files
from airflow_plugin.core.store.shards import PART_FILE_PATTERN

_READ_BYTES = 1 << 20
_LARGE_BYTES = 64 << 20
_SETTLING_SECONDS = 60
"""A program that has mapped a file can write to it without moving its times, until the system next flushes it."""
_SETTLING_SECONDS_OF_A_PART = 2
"""Nothing writes to a finished part, so it only has to be older than one tick of the coarsest clock."""
_KEPT_SECONDS = 7 * 86400
"""After this a file is read again, which finds damage by the disk itself."""
_INEXACT_FILE_SYSTEMS = ("tmpfs", "ramfs", "fuse", "9p", "virtiofs", "vboxsf", "cifs", "smb", "vfat", "exfat", "msdos")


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


class KnownDigests:
    def __init__(self, database: Path) -> None:
        self._database = database

    def digest(self, folder: Path, names: Sequence[str], in_artifact: bool = False) -> list[str]:
        """Return the digests of the named files in order, and read only those whose state is new."""
        states = [_lasting_state(folder, name, in_artifact) for name in names]
        known = self._look_up([state for state in states if state])
        digests = [known.get(state, "") for state in states]
        unknown = [place for place, digest in enumerate(digests) if not digest]
        learnt = {}
        for place, digest in zip(unknown, digest_files([folder / names[place] for place in unknown]), strict=True):
            digests[place] = digest
            if (state := states[place]) and state == _lasting_state(folder, names[place], in_artifact):
                learnt[state] = digest
        self._remember(learnt)
        return digests

    def named_data_files(self, model: Path) -> list[str]:
        """Return the data files that an .onnx names. Finding them also takes a reading of the whole file."""
        state = _lasting_state(model.parent, model.name, in_artifact=False)
        key = f"data files of {state}"
        if known := self._look_up([key]):
            return list(json.loads(known[key]))
        names = named_data_files(model)
        if state and state == _lasting_state(model.parent, model.name, in_artifact=False):
            self._remember({key: json.dumps(names)})
        return names

    def forget(self, folder: Path, names: Sequence[str]) -> None:
        """Have an artifact's files read again when they are next needed."""
        with contextlib.suppress(sqlite3.Error, OSError), self._connect() as connection:
            states = [[_lasting_state(folder, name, in_artifact=True)] for name in names]
            connection.executemany("DELETE FROM digests WHERE state = ?", states)

    def _look_up(self, states: list[str]) -> dict[str, str]:
        known: dict[str, str] = {}
        if states:
            with contextlib.suppress(sqlite3.Error, OSError), self._connect() as connection:
                query, now = "SELECT state, digest FROM digests WHERE state = ? AND expires > ?", time.time()
                for state in states:
                    known.update(connection.execute(query, (state, now)))
        return known

    def _remember(self, digests: dict[str, str]) -> None:
        if digests:  # A database that is locked, damaged or read-only costs time, and nothing else.
            with contextlib.suppress(sqlite3.Error, OSError), self._connect() as connection:
                now = time.time()
                connection.execute("DELETE FROM digests WHERE expires <= ?", (now,))
                rows = [(state, digest, now + _KEPT_SECONDS) for state, digest in digests.items()]
                connection.executemany("REPLACE INTO digests VALUES (?, ?, ?)", rows)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        self._database.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(self._database, timeout=1)) as connection, connection:
            connection.execute("CREATE TABLE IF NOT EXISTS digests (state PRIMARY KEY, digest, expires) WITHOUT ROWID")
            connection.execute("BEGIN")
            yield connection


def file_state(name: str, status: os.stat_result, in_artifact: bool) -> str:
    """Return what changes when the file is written to or replaced.

    Datasets share unchanged parts through hard links, and each new link moves the inode's change time, so a part goes
    without that. It has a checksum of its own, which is verified whenever it is read.
    """
    change_time = 0 if _is_part(name, in_artifact) else status.st_ctime_ns
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {change_time}"


def _is_part(name: str, in_artifact: bool) -> bool:
    return in_artifact and PART_FILE_PATTERN.fullmatch(name) is not None


def _lasting_state(folder: Path, name: str, in_artifact: bool) -> str:
    """Return the file's state, or an empty text if a later write might leave it as it is."""
    descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)  # NFS may answer a mere `stat` from its own cache.
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if _is_part(name, in_artifact):
        settled_at = status.st_mtime + _SETTLING_SECONDS_OF_A_PART
    else:
        settled_at = max(status.st_mtime, status.st_ctime) + _SETTLING_SECONDS
    if time.time() < settled_at or status.st_dev in _devices_with_inexact_times():
        return ""
    return file_state(name, status, in_artifact)


@functools.cache
def _devices_with_inexact_times() -> set[int]:
    devices = set()
    for mount in psutil.disk_partitions(all=True):
        if mount.fstype.startswith(_INEXACT_FILE_SYSTEMS):
            with contextlib.suppress(OSError):
                devices.add(os.stat(mount.mountpoint).st_dev)
    return devices
