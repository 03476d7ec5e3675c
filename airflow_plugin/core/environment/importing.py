"""Importing quickly, since every command and every stage starts a new interpreter."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """What a process imports at its start lives until its end, so looking for garbage in it only costs time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
