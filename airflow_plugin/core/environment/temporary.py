"""Folders that are removed even if their owner is killed. It needs only the standard library."""

import contextlib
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
