"""The process that owns a server, and ends it when its lease is withdrawn or runs out.

It lives in a session of its own, so it outlasts the task that started it. If it is killed, the server dies too.
"""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from airflow_plugin.core.environment.processes import GuardedProcess

LAUNCH, LEASE, LOG, PID, EXIT = "launch.json", "lease", "server.log", "pid", "exit"


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def keep(folder: Path) -> None:
    launch = json.loads((folder / LAUNCH).read_bytes())
    owner = psutil.Process(launch["owner"]) if launch["owner"] else None
    with (
        (folder / LOG).open("ab") as log,
        GuardedProcess(launch["command"], stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder) as server,
    ):
        _publish(folder / PID, server.process.pid)
        renewal, renewed = 0, time.monotonic()
        while True:
            try:
                if (latest := (folder / LEASE).stat().st_mtime_ns) != renewal:
                    renewal, renewed = latest, time.monotonic()
            except FileNotFoundError:
                return
            if not (is_running(owner) if owner else time.monotonic() - renewed < launch["lease_seconds"]):
                return
            # After a crash the folder stays to the end of the lease, for its log.
            if server.process.returncode is None and (status := server.process.poll()) is not None:
                _publish(folder / EXIT, status)
            time.sleep(0.1)


def _publish(path: Path, number: int) -> None:
    path.with_suffix(".partial").write_text(str(number))
    path.with_suffix(".partial").replace(path)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        keep(Path(sys.argv[1]))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
