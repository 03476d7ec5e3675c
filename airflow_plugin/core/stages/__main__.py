"""A stage's process. `execution/launcher.py` is the parent's end.

Usage: python -m airflow_plugin.core.stages STAGE EVENTS_DESCRIPTOR

STAGE is the one to import while the parent fetches the inputs. It may be empty, and each request names its own.
"""

import contextlib
import faulthandler
import importlib
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable

from airflow_plugin.core.base.errors import InputError, QuantgateError, first_line, from_os_error
from airflow_plugin.core.base.processes import without_collecting
from airflow_plugin.core.base.tools import missing_module_error
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.base import Summary
from airflow_plugin.core.job import Event, StageRequest


def answer(request: StageRequest, emit: Callable[[Event], None]) -> Json:
    """Run the request's job and return its summary, or do what else it asks."""
    if request.delivery:
        from airflow_plugin.core.stages.delivering import deliver

        deliver(request.delivery)
        return {}
    if request.identify_with:
        from airflow_plugin.core.options.models import TargetSpec
        from airflow_plugin.core.targets.table import connect

        with connect(TargetSpec.build(request.spec), request.identify_with) as target:
            return dict(target.identity)
    assert request.job
    stage = importlib.import_module(f"{__package__}.{request.stage}.run")
    spec = stage.run.__annotations__["spec"].build(request.spec)
    sys.path += [folder for folder in request.import_path if folder not in sys.path]
    request.job.send_events_to(emit)
    summary: Summary = stage.run(spec, request.job)
    return summary.to_json() | {"notes": request.job.notes}


def _explain(error: Exception) -> QuantgateError:
    if isinstance(error, QuantgateError):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    if isinstance(error, ModuleNotFoundError) and (missing := missing_module_error(error.name or "")):
        return missing
    if isinstance(error, ImportError):  # As when a library was built for another NumPy.
        return InputError(f"a library of {sys.executable} cannot be imported: {first_line(error)}")
    traceback.print_exception(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return QuantgateError(f"unexpected {type(error).__name__} at {frame.filename}:{frame.lineno}: {first_line(error)}")


def main(stage_name: str, events_descriptor: int) -> None:
    """Answer each line of stdin, until the parent closes it."""
    faulthandler.enable(all_threads=False)  # A crash in native code then prints where it happened.
    os.set_inheritable(events_descriptor, False)
    events, writing = os.fdopen(events_descriptor, "w"), threading.Lock()
    if stage_name:
        with without_collecting(), contextlib.suppress(ImportError):  # The request imports it again, and reports that.
            importlib.import_module(f"{__package__}.{stage_name}.run")

    def emit(event: Event) -> None:
        with writing:
            print(json.dumps(event.to_json()), file=events, flush=True)

    for line in sys.stdin.buffer:
        try:
            emit(Event(answer=answer(StageRequest.model_validate(json.loads(line)), emit)))
        except Exception as error:
            failure = _explain(error)
            emit(Event(error=str(failure), is_bad_input=isinstance(failure, InputError)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
