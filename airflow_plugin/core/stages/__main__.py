"""The child's end of a stage's process: requests on stdin, events on the descriptor that it is given."""

import faulthandler
import importlib
import json
import os
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.documents.base import Json, plain
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.wording.errors import InputError, QuantgateError, first_line, from_os_error


class Session:
    def __init__(self, stage: ModuleType, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._stage = stage
        self._events = os.fdopen(descriptor, "w")
        self._lock = threading.Lock()

    def emit(self, event: Json) -> None:
        with self._lock:
            self._events.write(json.dumps(plain(event)) + "\n")
            self._events.flush()

    def answer(self, request: Json) -> Json:
        spec = self._stage.run.__annotations__["spec"].build(request["spec"])
        if "deliver" in request:
            from airflow_plugin.core.delivery.writing import deliver

            deliver(spec, LocalInput.model_validate(request["deliver"]), Path(request["to"]))
            return {}
        sys.path.extend(entry for entry in [*request["import_path"], os.getcwd()] if spec.calls_user_code())
        job = Job.model_validate(request["job"])
        job.listen(self.emit)
        return {**self._stage.run(spec, job), "notes": job.notes}

    def serve(self) -> None:
        for line in sys.stdin.buffer:
            try:
                self.emit({"result": self.answer(json.loads(line))})
            except Exception as error:
                failure = _explain(error)
                self.emit({"error": str(failure), "bad_input": isinstance(failure, InputError)})


def _explain(error: Exception) -> QuantgateError:
    if isinstance(error, QuantgateError):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    traceback.print_exception(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return QuantgateError(f"unexpected {type(error).__name__} at {frame.filename}:{frame.lineno}: {first_line(error)}")


if __name__ == "__main__":
    faulthandler.enable(all_threads=False)
    Session(importlib.import_module(f"{__package__}.{sys.argv[1]}"), int(sys.argv[2])).serve()
