"""Starting a stage's process. It needs only the standard library, so the command can do it before its own imports."""

import contextlib
import os
import subprocess
from typing import BinaryIO, NamedTuple

from airflow_plugin.core.base.processes import GuardedProcess, child_environment, module_command
from airflow_plugin.core.base.temporary import temporary_folder


class Child(NamedTuple):
    guarded: GuardedProcess
    events: BinaryIO
    leftovers: contextlib.ExitStack
    """Closing it removes the child's temporary folder. A child is always killed, so its libraries never tidy up."""


_started_ahead: list[Child] = []


def start_ahead(stage: str) -> None:
    """Start the next stage's process now. If no stage takes it, it ends with this process."""
    _started_ahead.append(start_child(stage, python=None))


def start_child(stage: str | None, python: str | None) -> Child:
    if _started_ahead and python is None:
        return _started_ahead.pop()
    events_in, events_out = os.pipe()
    events = os.fdopen(events_in, "rb")
    try:
        with contextlib.ExitStack() as leftovers:
            guarded = GuardedProcess(
                module_command("airflow_plugin.core.stages", stage or "", str(events_out), python=python),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[events_out],
                env=child_environment(python) | {"TMPDIR": str(leftovers.enter_context(temporary_folder()))},
            )
            return Child(guarded, events, leftovers.pop_all())
    finally:
        os.close(events_out)
