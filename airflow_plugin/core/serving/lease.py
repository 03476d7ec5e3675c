"""The lease of a server that Quantgate started: tasks renew it while they use the server, and withdraw it to stop it.

Airflow can skip a teardown task, so a server whose lease runs out ends by itself. `keeper.py` is the other side.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from airflow_plugin.core.documents.endpoint import Endpoint
from airflow_plugin.core.environment.processes import describe_exit, last_lines
from airflow_plugin.core.serving.keeper import EXIT_STATUS_FILE, LEASE_FILE, LOG_FILE
from airflow_plugin.core.wording.errors import InputError, QuantgateError

_CLEANUP_TIMEOUT_SECONDS = 20


def check_host(endpoint: Endpoint) -> None:
    """Refuse a server that was started on another machine, where this one cannot reach its socket or its lease."""
    if endpoint.host and endpoint.host != socket.gethostname():
        raise InputError(
            f'the server was started on the host "{endpoint.host}", and this task runs on "{socket.gethostname()}"; '
            "where tasks share no host, use LoadTestOperator(model=...) or a standing server. "
            "That server ends with its lease"
        )


def describe_crash(folder: Path) -> str | None:
    """Return how the server ended, with its last output, or None if it has not ended."""
    with contextlib.suppress(FileNotFoundError):
        status = int((folder / EXIT_STATUS_FILE).read_text())
        return f"the server {describe_exit(status)}. Its log:\n{last_lines(folder / LOG_FILE)}"
    return None


@contextlib.contextmanager
def renewing(folder: Path) -> Iterator[None]:
    """Keep the lease from running out until the block ends."""
    if not (folder / LEASE_FILE).exists():
        raise InputError(
            "the server is gone: it was stopped, or its lease ran out; run the task that starts it again, "
            "with a longer lease_seconds if this one waits for long"
        )
    done = threading.Event()

    def renew() -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(folder / LEASE_FILE)
            while not done.wait(0.25):
                os.utime(folder / LEASE_FILE)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def withdraw(folder: Path) -> bool:
    """End the lease, and wait for the keeper to clean up. Returns False if the server was gone already."""
    try:
        (folder / LEASE_FILE).unlink()
    except FileNotFoundError:
        return False
    deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
    while folder.exists():
        if time.monotonic() > deadline:
            raise QuantgateError(f"the server's keeper did not remove {folder}; it may have been killed")
        time.sleep(0.02)
    return True
