"""Failures that have a message for the user, and so need no traceback."""

import errno
from collections.abc import Iterable


class QuantgateError(Exception):
    """Something failed that may work on another try."""

    exit_status = 3


class InputError(QuantgateError):
    """An argument or an input is wrong, so another try would fail the same way."""

    exit_status = 2


def from_os_error(error: OSError) -> QuantgateError:
    """Word an operating system failure, keeping the user's mistakes apart from passing faults."""
    text = f"{error.strerror}: {error.filename}" if error.strerror and error.filename else str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return QuantgateError(f"the disk is full ({text}); free some space, for example with `quantgate prune`")
    mistakes = (errno.EACCES, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EROFS, errno.EEXIST)
    return InputError(text) if error.errno in mistakes else QuantgateError(text)


def quoted(names: Iterable[object], limit: int = 8) -> str:
    """List names for a message."""
    items = [f'"{name}"' for name in names]
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return (", ".join(items[:limit]) or "none") + more


def first_line(error: BaseException, limit: int = 400) -> str:
    """The start of a library's message, without its stack dump."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return (lines[0] if lines else type(error).__name__)[:limit]
