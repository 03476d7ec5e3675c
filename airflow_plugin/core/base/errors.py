"""Failures that have a message for the user, and so need no traceback."""

import contextlib
import errno
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_WRONG_PATH = (errno.EACCES, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EROFS, errno.EEXIST)


class QuantgateError(Exception):
    """Something failed that may work on another try, so Airflow retries the task."""

    exit_status = 3


class InputError(QuantgateError):
    """An argument or an input is wrong. Another try would fail the same way, so Airflow does not retry."""

    exit_status = 2


def from_os_error(error: OSError) -> QuantgateError:
    """Turn an operating system failure into one of the two errors above, by whether a retry could help."""
    text = f"{error.strerror}: {error.filename}" if error.strerror and error.filename else str(error)
    if error.errno in _DISK_FULL:
        return QuantgateError(f"the disk is full ({text}); free some space, for example with `quantgate prune`")
    return InputError(text) if error.errno in _WRONG_PATH else QuantgateError(text)


def with_argument_names(message: str, names: Mapping[str, str]) -> str:
    """Call the argument at fault what the user calls it. It begins a message, and further on the word may mean more."""
    return re.sub(
        r"(?:^|(?<=; ))\w+(?=:| is | has | names | comes )", lambda word: names.get(word[0], word[0]), message
    )


@contextlib.contextmanager
def naming_arguments_as(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except QuantgateError as error:
        error.args = (with_argument_names(str(error), names),)
        raise


def quoted(names: Iterable[object], limit: int = 8) -> str:
    """List names for a message, as in `"a", "b" and 3 more`."""
    items = [f'"{name}"' for name in names]
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return (", ".join(items[:limit]) or "none") + more


def first_line(error: BaseException, limit: int = 400) -> str:
    """Return the start of a library's message, without its stack dump."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return (lines[0] if lines else type(error).__name__)[:limit]


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) (?=[A-Z])", text, maxsplit=1)[0]


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return the end of a message that suggests the nearest name, if one is near."""
    return "".join(f'; did you mean "{name}"?' for name in get_close_matches(word, list(known), 1))
