"""Advisory locks, which the kernel releases when their holder dies."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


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
