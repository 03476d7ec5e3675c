"""This end of the line to one worker, which is a process on this machine or on a device."""

import abc
import contextlib
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from airflow_plugin.core.backends.runtime import ModelError, PackedModel
from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.processes import child_environment, describe_exit
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.targets import worker

_PROGRAM = Path(worker.__file__).read_bytes()
PYTHON_ARGUMENTS = [
    "-B",
    "-c",
    f"import sys; sys.path[:] = filter(None, sys.path); exec(sys.stdin.buffer.read({len(_PROGRAM)}))",
]
"""The worker arrives on standard input. It caches no bytecode, and imports nothing from the working folder."""
_ABORTED = (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGFPE)


class Pipes(abc.ABC):
    """The standard streams of a Python that was started with PYTHON_ARGUMENTS. At their end, reads come up short."""

    @abc.abstractmethod
    def write(self, content: bytes) -> None: ...

    @abc.abstractmethod
    def readline(self) -> bytes: ...

    @abc.abstractmethod
    def read(self, size: int) -> bytes: ...

    @abc.abstractmethod
    def ending(self) -> tuple[int | None, str]:
        """Return its exit status, or None if the way to it is lost, and the end of what it printed."""

    @abc.abstractmethod
    def close(self) -> None: ...


class LocalPipes(Pipes):
    def __init__(
        self, python: Path | None = None, variables: dict[str, str] | None = None, shared: tuple[int, ...] = ()
    ) -> None:
        """`shared` are open files that it inherits."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: Any = subprocess.Popen(
            [python or sys.executable, *PYTHON_ARGUMENTS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=child_environment(str(python) if python else None) | (variables or {}),
            pass_fds=shared,
            pipesize=1 << 20,
        )

    def write(self, content: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(content)
            self._process.stdin.flush()

    def readline(self) -> bytes:
        return bytes(self._process.stdout.readline())

    def read(self, size: int) -> bytes:
        return bytes(self._process.stdout.read(size))

    def ending(self) -> tuple[int | None, str]:
        status = self._process.wait()
        self._log.seek(0)
        return status, self._log.read().decode(errors="replace")

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._log, self._process:
            pass


class Link:
    """Several threads may ask at once. The worker answers in order, and reads the next request as it works."""

    def __init__(self, pipes: Pipes, where: str) -> None:
        """`where` names the target in errors."""
        self._pipes, self._where = pipes, where
        self._sending, self._last_turn = threading.Lock(), threading.Event()
        self._last_turn.set()
        self._has_greeted = False
        self.close = weakref.finalize(self, pipes.close)
        pipes.write(_PROGRAM)

    def open(self, packed: PackedModel) -> Self:
        content = np.frombuffer(packed.content, np.uint8)
        self.ask("open", [{"model": content}], engine=packed.engine.read_text(), settings=packed.settings)
        return self

    def ask(self, request: str, calls: list[Arrays] | None = None, **fields: Any) -> tuple[Json, list[Arrays]]:
        try:
            with self._turn_to_read(worker.encode({"do": request, **fields}, calls or [])):
                answer, outputs = worker.decode(self._pipes)
        except EOFError:
            raise self._explain_ending() from None
        if "error" in answer:
            raise (ModelError if answer["is_lasting"] else QuantgateError)(f"on {self._where}, {answer['error']}")
        return answer, outputs

    @contextlib.contextmanager
    def _turn_to_read(self, message: bytes) -> Iterator[None]:
        with self._sending:
            while not self._has_greeted:  # A login may print lines of its own first.
                if not (line := self._pipes.readline()):
                    raise EOFError
                self._has_greeted = line.endswith(worker.GREETING)
            self._pipes.write(message)
            earlier_turn, self._last_turn = self._last_turn, threading.Event()
            own_turn = self._last_turn
        try:
            earlier_turn.wait()
            yield
        finally:
            own_turn.set()

    def _explain_ending(self) -> QuantgateError:
        status, printed = self._pipes.ending()
        last_words = " ".join(printed.strip().splitlines()[-1:])[:300]
        if not status:  # A worker ends by itself when it hears nothing more.
            return QuantgateError(f"the connection to {self._where} was lost; another try goes on from where this got")
        if not self._has_greeted and status > 0:
            return InputError(
                f"{self._where} needs Python 3.8 or later with NumPy, and says: {last_words}. "
                "To use a virtual environment, name its interpreter, as in ssh://HOST/home/pi/venv/bin/python"
            )
        failure = ModelError if status in _ABORTED else QuantgateError
        return failure(f"on {self._where}, the model's process {describe_exit(status)}. {last_words}".strip())
