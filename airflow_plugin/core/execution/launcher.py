"""Launchers: where a stage runs.

A result depends on the libraries that made it, so the runner asks the launcher for their versions, and never looks
at its own.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from airflow_plugin import __version__
from airflow_plugin.core.base import libraries as libraries_script
from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.host import Host, describe_host, integer_instructions
from airflow_plugin.core.base.processes import child_environment, describe_exit
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.execution.child import start_child
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.job import Event, StageRequest


class StageProcess(contextlib.AbstractContextManager["StageProcess"]):
    """The child process that runs one stage. It starts early, so that it imports while the inputs are hashed."""

    def __init__(self, stage: str | None, reporter: Reporter, python: str | None = None) -> None:
        self._reporter = reporter
        self._last_output: deque[str] = deque(maxlen=25)
        self._guarded, self._events, self._leftovers = start_child(stage, python)
        self._output_reader = threading.Thread(target=self._read_output, daemon=True)
        self._output_reader.start()

    def send(self, request: StageRequest) -> Json:
        """Send one request, pass its notes and progress on to the reporter, and return its answer."""
        self._guarded.send_line(json.dumps(request.to_json()))
        for line in self._events:
            if not line.endswith(b"\n"):  # The process died while writing.
                break
            event = Event.model_validate(json.loads(line))
            if event.answer is not None:
                return event.answer
            if event.error is not None:
                raise InputError(event.error) if event.is_bad_input else QuantgateError(event.error)
            if event.note:
                self._reporter.note(event.note)
            if event.progress:
                self._reporter.progress(*event.progress)
        raise self._crash_error(request.stage or "writing")

    def kill(self) -> None:
        self._guarded.kill()

    def _crash_error(self, stage: str) -> QuantgateError:
        status = self._guarded.process.wait()
        self._guarded.kill()
        self._output_reader.join(2)
        output = "\n".join(f"  {line}" for line in self._last_output) or "  (nothing)"
        return QuantgateError(f"the {stage} process {describe_exit(status)}. Its last output:\n{output}")

    def _read_output(self) -> None:
        assert self._guarded.process.stdout
        with self._guarded.process.stdout as lines:
            for line in lines:
                if text := line.decode(errors="replace").rstrip()[:2000]:
                    self._last_output.append(text[:300])
                    self._reporter.output(text)

    def __exit__(self, *_: object) -> None:
        self._guarded.close()
        self._leftovers.close()
        self._output_reader.join(2)
        self._events.close()
        assert self._guarded.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._guarded.process.stdin.close()


@dataclass(frozen=True)
class Environment:
    """The Python installation and the machine that will run a stage."""

    python: str
    architecture: str
    host: Host
    instructions: str
    libraries: dict[str, str]
    missing_libraries: list[str]
    """Those that were asked about and are not installed. A stage may list some that this model does not need."""


class Launcher:
    """Runs each stage in a child process: of this very interpreter, or of the one that `python` names."""

    def __init__(self, python: str | None = None) -> None:
        self._python = python
        self._process: StageProcess | None = None
        self._answers: dict[tuple[str, ...], Json] = {}

    def describe(self, libraries: Sequence[str]) -> Environment:
        """Describe the environment in which `start` runs stages, with the versions of the named libraries."""
        answer = self._ask_interpreter(tuple(libraries))
        return Environment(
            python=answer["python"],
            architecture=answer["architecture"],
            host=describe_host(),
            instructions=integer_instructions(),
            libraries=answer["libraries"],
            missing_libraries=[name for name in libraries if name not in answer["libraries"]],
        )

    def folders_of_user_code(self) -> list[str]:
        """Return where a stage should look for the user's modules, such as the DAG folder."""
        folders = [*sys.path, os.getcwd()]
        return [folder for folder in folders if not (self._python and _holds_libraries(Path(folder)))]

    def start(self, stage: str | None, reporter: Reporter) -> contextlib.AbstractContextManager[StageProcess]:
        """Start a process, which imports the named stage at once. Leaving the context ends all that it started."""
        if self._python and not self._answers:
            self._ask_interpreter(())
        self._process = StageProcess(stage, reporter, self._other_interpreter() if self._python else None)
        return self._process

    def kill(self) -> None:
        """End the running stage, if there is one. It is called from a signal handler or another thread."""
        if self._process:
            self._process.kill()

    def _other_interpreter(self) -> str:
        if program := shutil.which(os.path.expanduser(str(self._python))):
            return os.path.abspath(program)  # A virtual environment's is a link, which must not be followed.
        raise InputError(f'python is "{self._python}", but there is no such program; name one such as venv/bin/python')

    def _ask_interpreter(self, libraries: tuple[str, ...]) -> Json:
        if libraries not in self._answers and not self._python:
            self._answers[libraries] = libraries_script.describe_interpreter(libraries)
        elif libraries not in self._answers:
            python = self._other_interpreter()
            command, environment = [python, "-P", libraries_script.__file__, *libraries], child_environment(python)
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
            try:
                answer = json.loads(done.stdout.splitlines()[-1])
            except (ValueError, IndexError):
                said = done.stderr.decode(errors="replace").strip()[-300:]
                raise InputError(
                    f'python is "{python}", which does not answer as Python 3.11 or later does: '
                    f"it {describe_exit(done.returncode)}. {said}"
                ) from None
            _refuse_other_release(python, answer["quantgate"])
            self._answers[libraries] = answer
        return self._answers[libraries]


class OneProcessLauncher(Launcher):
    """Runs one stage after another in the same child, so that a framework is imported once. Use it as a context."""

    def __init__(self, python: str | None = None) -> None:
        super().__init__(python)
        self._cleanup = contextlib.ExitStack()
        self._running: StageProcess | None = None

    def start(self, stage: str | None, reporter: Reporter) -> contextlib.AbstractContextManager[StageProcess]:
        self._running = self._running or self._cleanup.enter_context(super().start(stage, reporter))
        return contextlib.nullcontext(self._running)

    def end_process(self) -> None:
        """End the child. The next stage gets a new one."""
        self._running = None
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_process()


def _holds_libraries(folder: Path) -> bool:
    """Tell this interpreter's own libraries, which would stand in unnoticed for those that another one lacks."""
    standard_library = Path(os.__file__).parent
    return folder.name in ("site-packages", "dist-packages") or folder.is_relative_to(standard_library)


def _refuse_other_release(python: str, release: str | None) -> None:
    if release != __version__:
        found = f"Quantgate {release}" if release else "no Quantgate"
        raise InputError(
            f'python is "{python}", which has {found}, but Quantgate {__version__} is calling it; '
            "install that same release there, with `pip install './slim[tensorflow]'` or another extra"
        )
