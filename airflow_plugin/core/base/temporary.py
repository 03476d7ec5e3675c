"""Temporary folders that even a killed process leaves nothing of, and locks on files."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_NAME = re.compile(r"quantgate-tmp-[0-9a-f]{12}")
_SECONDS_TO_TAKE_THE_LOCK = 60
_REMOVE_AT_END_OF_FILE = """trap '' HUP INT TERM; read line || rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }"""
"""The second try is for files that a dying child still wrote during the first."""


@contextlib.contextmanager
def removed_if_killed(path: Path) -> Iterator[None]:
    """Have a shell remove the path if this process dies within the block, which no code of its own could do."""
    shell = subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE_AT_END_OF_FILE, "sh", path],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
    try:
        yield
    finally:
        shell.communicate(b"\n")


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a private folder. It is locked while in use, so that one which outlived even that shell can be told."""
    for abandoned in abandoned_temporary_folders():
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = system_temporary_folder() / f"quantgate-tmp-{uuid.uuid4().hex[:12]}"
    with removed_if_killed(folder):
        folder.mkdir(mode=0o700)
        with _trying_to_lock(folder):
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)


def system_temporary_folder() -> Path:
    """Return the machine's temporary folder, also in a stage's process, whose own is one of those above."""
    folder = Path(tempfile.gettempdir())
    return folder.parent if _NAME.fullmatch(folder.name) else folder


def abandoned_temporary_folders() -> Iterator[Path]:
    for folder in system_temporary_folder().glob("quantgate-tmp-*"):
        with contextlib.suppress(OSError):  # It is another user's, or has just been removed.
            status = folder.lstat()
            is_being_made = time.time() - status.st_mtime < _SECONDS_TO_TAKE_THE_LOCK and not any(folder.iterdir())
            if _NAME.fullmatch(folder.name) and status.st_uid == os.getuid() and not is_being_made:
                with _trying_to_lock(folder) as is_unused:
                    if is_unused:
                        yield folder


@contextlib.contextmanager
def _trying_to_lock(folder: Path) -> Iterator[bool]:
    """Yield False if another process has the lock, or the file system has no locks."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Hold the lock file. Yields False if `wait` is off and another process has it.

    Whoever holds the lock exclusively may delete the file; waiters then lock a new one.
    """
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, mode)
            except OSError as error:
                # Some network file systems have no locks. Attempts stay safe there, but may repeat work.
                if error.errno not in (errno.EWOULDBLOCK, errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
                    raise
                is_held = error.errno != errno.EWOULDBLOCK
            else:
                is_held = True
                if os.fstat(file.fileno()).st_nlink == 0:  # The last holder deleted the file while we waited.
                    continue
            yield is_held
            return
