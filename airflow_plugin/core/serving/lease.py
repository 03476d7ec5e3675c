"""Renewing and ending the lease of a server that we started."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from airflow_plugin.core.environment.processes import describe_exit, last_lines
from airflow_plugin.core.serving.keeper import EXIT, LEASE, LOG
from airflow_plugin.core.specs.serving import Endpoint
from airflow_plugin.core.wording.errors import InputError, QuantgateError


def check_host(endpoint: Endpoint) -> None:
    if endpoint.host and endpoint.host != socket.gethostname():
        raise InputError(
            f'the server was started on the host "{endpoint.host}", and this task runs on "{socket.gethostname()}"; '
            "where tasks share no host, use LoadTestOperator(model=...) or a standing server. "
            "That server ends with its lease"
        )


def crash(folder: Path) -> str | None:
    """How the server ended and its last output, or None if it has not."""
    with contextlib.suppress(FileNotFoundError):
        return f"the server {describe_exit(int((folder / EXIT).read_text()))}. Its log:\n{last_lines(folder / LOG)}"
    return None


@contextlib.contextmanager
def renewing(folder: Path) -> Iterator[None]:
    if not (folder / LEASE).exists():
        raise InputError(
            "the server is gone: it was stopped, or its lease ran out; run the task that starts it again, "
            "with a longer lease_seconds if this one waits for long"
        )
    done = threading.Event()

    def renew() -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(folder / LEASE)
            while not done.wait(0.25):
                os.utime(folder / LEASE)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def withdraw(folder: Path) -> bool:
    """End the lease and wait for the keeper to clean up. False if the server was gone already."""
    try:
        (folder / LEASE).unlink()
    except FileNotFoundError:
        return False
    deadline = time.monotonic() + 20
    while folder.exists():
        if time.monotonic() > deadline:
            raise QuantgateError(f"the server's keeper did not remove {folder}; it may have been killed")
        time.sleep(0.02)
    return True
