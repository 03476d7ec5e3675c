"""Child processes that cannot outlive their parent."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

_AIRFLOWS_OWN_VARIABLES = ("AIRFLOW__", "AIRFLOW_CONN_", "AIRFLOW_VAR_", "_AIRFLOW_")
"""Their prefixes. They hold the database's password, the Fernet key and every connection, which no child needs."""


class GuardedProcess:
    """A process in a group of its own, which is killed as a whole when this object closes or its owner dies.

    The group's leader is a shell that blocks on a pipe from the owner, and kills the group at end of file.
    Unlike a thread in the child, it works while native code holds the GIL, and it covers grandchildren.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self.process = subprocess.Popen(command, process_group=self._guard.pid, **options)
        except BaseException:
            self._guard.communicate()
            raise

    def send_line(self, text: str) -> None:
        """Write a line to the process's stdin. If it has died, the caller finds out on reading its answer."""
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(text.encode() + b"\n")
            self.process.stdin.flush()

    def kill(self) -> None:
        """Kill the whole group. This is safe in a signal handler."""
        if self._guard.returncode is None:  # Until `close` reaps the guard, no other group can get its id.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.process.wait()
        if self._guard.returncode is None:
            self._guard.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def module_command(module: str, *arguments: str, python: str | None = None) -> list[str]:
    """Return the command for `python -m`, with the working folder kept off the import path."""
    return [python or sys.executable, "-P", "-m", module, *arguments]


def child_environment(python: str | None = None) -> dict[str, str]:
    """Return this process's variables without Airflow's secrets, so that a child finds this package and stays quiet.

    Another interpreter, named in `python`, must find only its own libraries, so it is told of none of this one's.
    """
    defaults = {"TF_CPP_MIN_LOG_LEVEL": "2", "GRPC_VERBOSITY": "ERROR", "OPENBLAS_NUM_THREADS": "1"}
    defaults["ORT_DISABLE_TELEMETRY"] = "1"  # Its function of that name comes too late to stop the uploader.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_AIRFLOWS_OWN_VARIABLES)}
    # Children start programs but never fork themselves, so gRPC's fork handlers are only a hazard.
    environment = {**defaults, **inherited, "PYTHONUNBUFFERED": "1", "GRPC_ENABLE_FORK_SUPPORT": "0"}
    if python:
        return {name: value for name, value in environment.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    package_parent = Path(__file__).parents[3]
    if package_parent.name not in ("site-packages", "dist-packages"):  # A checkout, or Airflow's plugins folder.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(package_parent), os.environ.get("PYTHONPATH")]))
    return environment


def describe_exit(status: int) -> str:
    """Word a process's exit status, to follow its name in a sentence."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((member.name for member in signal.Signals if member == -status), str(-status))
    return f"was killed by {name}" + (" (out of memory?)" if -status == signal.SIGKILL else "")


def last_lines(log: Path, count: int = 15) -> str:
    """Return the end of a log, indented for an error message."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 16_384))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        lines = []
    return "\n".join(f"  {line}" for line in lines[-count:]) or "  (nothing)"


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """What a process imports at its start lives until its end, so looking for garbage in it only costs time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
