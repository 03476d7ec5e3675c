"""Running Quantgate from tests."""

import contextlib
import dataclasses
import importlib
import io
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from airflow_plugin.cli.main import run
from airflow_plugin.core.actions.table import perform
from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.delivery.writing import deliver
from airflow_plugin.core.documents.base import plain
from airflow_plugin.core.environment.settings import Settings
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.execution.runner import Runner
from airflow_plugin.core.history.nights import AirflowRun
from airflow_plugin.core.specs.table import SPECS
from airflow_plugin.core.wording.errors import InputError

COMMAND = [sys.executable, "-m", "airflow_plugin.cli"]


class StandInChild(contextlib.nullcontext):
    """Runs the real stage in this process, which spares each test the import of TensorFlow."""

    def __init__(self, stage, reporter):
        super().__init__(self)
        self.run = importlib.import_module(f"airflow_plugin.core.stages.{stage}").run

    def call(self, request):
        request = json.loads(json.dumps(request))
        spec = self.run.__annotations__["spec"].build(request["spec"])
        if "deliver" in request:
            return deliver(spec, LocalInput.model_validate(request["deliver"]), Path(request["to"]))
        job = Job.model_validate(request["job"])
        return json.loads(json.dumps(plain({**self.run(spec, job), "notes": job.notes}), allow_nan=False))


def in_process():
    return mock.patch("airflow_plugin.core.execution.runner.Child", StandInChild)


class Quantgate:
    """A store in a folder. `qg.record(model=...)` runs a stage, and `qg.command(...)` the real command."""

    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "store"
        self.store = Store(dataclasses.replace(Settings.load(), store=str(self.root), roots=(str(folder / "data"),)))

    def __getattr__(self, name):
        spec = SPECS[name.replace("_", "-")]

        def stage(output=None, reuse=None, airflow_run=None, untrusted=(), credentials=None, **values):
            values = {key: _as_argument(value) for key, value in values.items()}
            runner = Runner(self.store, reuse=reuse, untrusted=untrusted)
            runner.credentials = credentials or runner.credentials
            with in_process():
                return perform(spec.build(values), runner, airflow_run or AirflowRun(), output)

        return stage

    def arguments(self, *words):
        return [*map(str, map(_as_argument, words)), "--store", str(self.root)]

    def command(self, *words, **options):
        return subprocess.run([*COMMAND, *self.arguments(*words)], capture_output=True, text=True, **options)

    def start(self, *words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*COMMAND, *self.arguments(*words)], **pipes | options)

    def main(self, *words):
        """The command line within this process: its status and what it printed."""
        with in_process(), contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            return run(self.arguments(*words)), out.getvalue()

    def npz(self, name="data", **arrays):
        np.savez(self.folder / f"{name}.npz", **arrays)
        return self.folder / f"{name}.npz"

    def arrays(self, stage, **values):
        """What the stage writes with --output."""
        getattr(self, stage)(output=self.folder / "out.npz", **values)
        with np.load(self.folder / "out.npz") as file:
            return dict(file)

    def artifacts(self, kind="*"):
        return sorted(self.root.glob(f"artifacts/{kind}/*/*"))


def _as_argument(value):
    if isinstance(value, list):
        return list(map(_as_argument, value))
    return str(value) if isinstance(value, Path) else getattr(value, "uri", value)


@contextlib.contextmanager
def refused(*parts):
    """Bad input, with a message that holds each of the parts."""
    with pytest.raises(InputError) as caught:
        yield
    for part in parts:
        assert str(part) in str(caught.value)


def stored(result, name):
    return json.loads(Path(result.uri, name).read_text())


def wait_for(condition, seconds=60, step=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(step)
    return found


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(running, processes))


def descendants(pid, text=""):
    """The processes below one of ours whose command line holds the text."""
    found = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] if text in " ".join(child.cmdline()) else []
    return found


def bare_outputs(model, rows, kernels=None):
    """The bare interpreter's outputs for one input: one sample at a time, each in a new interpreter's state."""
    from ai_edge_litert.interpreter import Interpreter

    options = {"experimental_op_resolver_type": kernels} if kernels else {}
    interpreter = Interpreter(str(model), **options)
    interpreter.allocate_tensors()
    outputs = []
    for row in rows:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], row[np.newaxis])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0])
    return np.stack(outputs)
