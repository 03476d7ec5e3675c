"""The supervisor: a process that owns one server, and ends it when its lease is withdrawn or runs out.

It lives in a session of its own, so it outlasts the task that started it. If it is killed, the server dies too.
Tasks and the supervisor talk through the files below, in one folder for each server.

Usage: python -m airflow_plugin.core.serving.supervisor FOLDER
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.processes import GuardedProcess, describe_exit, last_lines
from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.endpoint import Endpoint

ORDER_FILE = "launch.json"
LEASE_FILE = "lease"
"""Touching it renews the lease, and deleting it ends the server."""
LOG_FILE = "server.log"
PID_FILE = "pid"
EXIT_STATUS_FILE = "exit"
_CLEANUP_TIMEOUT_SECONDS = 20


class SupervisorOrder(Value):
    command: list[str]
    lease_seconds: float
    owner_pid: int | None
    """With an owner, the server lives as long as that process, and the lease does not run out."""


def keep(folder: Path) -> None:
    order = SupervisorOrder.model_validate_json((folder / ORDER_FILE).read_bytes())
    owner = psutil.Process(order.owner_pid) if order.owner_pid else None
    with (
        (folder / LOG_FILE).open("ab") as log,
        GuardedProcess(order.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder) as server,
    ):
        write_number(folder / PID_FILE, server.process.pid)
        for seconds_unused in _watch_lease(folder / LEASE_FILE):
            is_wanted = _is_running(owner) if owner else seconds_unused < order.lease_seconds
            if not is_wanted:
                return
            # After a crash the folder stays to the end of the lease, for its log.
            if server.process.returncode is None and (status := server.process.poll()) is not None:
                write_number(folder / EXIT_STATUS_FILE, status)


def _watch_lease(lease: Path) -> Iterator[float]:
    """Yield the seconds since the last renewal, ten times a second, until the file is gone.

    They are counted on the monotonic clock, so that a change of the system's time ends no server.
    """
    last_touch, renewed_at = 0, time.monotonic()
    with contextlib.suppress(FileNotFoundError):
        while True:
            if (touch := lease.stat().st_mtime_ns) != last_touch:
                last_touch, renewed_at = touch, time.monotonic()
            yield time.monotonic() - renewed_at
            time.sleep(0.1)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def write_number(path: Path, number: int) -> None:
    """Write the file whole, since another process is waiting for it to appear."""
    path.with_suffix(".partial").write_text(str(number))
    path.with_suffix(".partial").replace(path)


def check_host(endpoint: Endpoint) -> None:
    """Refuse a server that was started on another machine, where this one cannot reach its socket or its lease."""
    if endpoint.host and endpoint.host != socket.gethostname():
        raise InputError(
            f'the server was started on the host "{endpoint.host}", and this task runs on "{socket.gethostname()}"; '
            "where tasks share no host, use LoadTestOperator(model=...) or a standing server. "
            "That server ends with its lease"
        )


def crash_of(folder: Path) -> QuantgateError | None:
    """Return how the server ended, with its last output, or None if it has not ended."""
    with contextlib.suppress(FileNotFoundError):
        status = int((folder / EXIT_STATUS_FILE).read_text())
        failure = InputError if status == InputError.exit_status else QuantgateError
        return failure(f"the server {describe_exit(status)}. Its log:\n{last_lines(folder / LOG_FILE)}")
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
    """End the lease, and wait for the supervisor to clean up. Returns False if the server was gone already."""
    try:
        (folder / LEASE_FILE).unlink()
    except FileNotFoundError:
        return False
    deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
    while folder.exists():
        if time.monotonic() > deadline:
            raise QuantgateError(f"the server's supervisor did not remove {folder}; it may have been killed")
        time.sleep(0.02)
    return True


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        keep(Path(sys.argv[1]))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
