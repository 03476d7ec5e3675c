"""The parent's end of a stage's process."""

import contextlib
import json
import os
import subprocess
import threading
from collections import deque
from typing import Self

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.environment.processes import GuardedProcess, child_environment, describe_exit, module_command
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.wording.errors import InputError, QuantgateError


class Child:
    """Starts at once, so that its imports overlap with the hashing of inputs."""

    def __init__(self, stage: str, reporter: Reporter) -> None:
        self._stage = stage
        self._reporter = reporter
        self._tail: deque[str] = deque(maxlen=25)
        reading, writing = os.pipe()
        self._events = os.fdopen(reading, "rb")
        try:
            self._guarded = GuardedProcess(
                module_command("airflow_plugin.core.stages", stage, str(writing)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[writing],
                env=child_environment(),
            )
        finally:
            os.close(writing)
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def call(self, request: Json) -> Json:
        """Send one request and relay events until its answer."""
        process = self._guarded.process
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        for line in self._events:
            if not line.endswith(b"\n"):
                break
            event = json.loads(line)
            if "result" in event:
                return dict(event["result"])
            if "error" in event:
                raise (InputError if event["bad_input"] else QuantgateError)(event["error"])
            if "note" in event:
                self._reporter.note(event["note"])
            else:
                self._reporter.progress(**event)
        status = process.wait()
        self._guarded.kill()
        self._reader.join(2)
        output = "\n".join(f"  {line}" for line in self._tail) or "  (nothing)"
        raise QuantgateError(f"the {self._stage} process {describe_exit(status)}. Its last output:\n{output}")

    def kill(self) -> None:
        self._guarded.kill()

    def _read_output(self) -> None:
        assert self._guarded.process.stdout
        with self._guarded.process.stdout as lines:
            for line in lines:
                if text := line.decode(errors="replace").rstrip()[:2000]:
                    self._tail.append(text[:300])
                    self._reporter.output(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._guarded.close()
        self._reader.join(2)
        self._events.close()
        assert self._guarded.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._guarded.process.stdin.close()
