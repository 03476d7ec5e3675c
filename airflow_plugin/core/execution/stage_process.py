"""The parent's end of a stage's process. `stages/__main__.py` is the other end.

Requests go to its stdin, and events come back on a pipe of their own, since libraries print to stdout at will.
"""

import contextlib
import json
import threading
from collections import deque

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.environment.processes import describe_exit
from airflow_plugin.core.execution.child import start_child
from airflow_plugin.core.execution.job import Event, StageRequest
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.wording.errors import InputError, QuantgateError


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
