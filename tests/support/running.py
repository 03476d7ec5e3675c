"""Running Quantgate from tests."""

import contextlib
import dataclasses
import io
import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from airflow_plugin.cli.main import run
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.settings import Settings
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.execution.invocation import AirflowRun, Invocation
from airflow_plugin.core.execution.launcher import Launcher
from airflow_plugin.core.execution.untrusted import refuse_untrusted
from airflow_plugin.core.job import StageRequest
from airflow_plugin.core.stages.__main__ import answer
from airflow_plugin.core.stages.performing import perform
from airflow_plugin.core.stages.stop.spec import StopSpec
from airflow_plugin.core.stages.table import SPECS
from airflow_plugin.core.store.store import Store

COMMAND = [sys.executable, "-m", "airflow_plugin.cli"]


class StageInThisProcess(contextlib.nullcontext):
    """Runs the real stage without a child process, which spares each test the import of TensorFlow."""

    _turn = threading.RLock()  # A stage counts on having its interpreter to itself.

    def __init__(self, stage, reporter):
        super().__init__(self)

    def send(self, request):
        request = StageRequest.model_validate(json.loads(json.dumps(request.to_json())))
        with self._turn:
            return json.loads(json.dumps(answer(request, lambda event: None), allow_nan=False))


def in_process():
    return mock.patch.object(Launcher, "start", StageInThisProcess)


class Quantgate:
    """A store in a folder. `quantgate.record(model=...)` runs a stage, and `.command(...)` the real command."""

    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "store"
        self.store = Store(dataclasses.replace(Settings.load(), store=str(self.root), roots=(str(folder / "data"),)))

    def __getattr__(self, name):
        spec_class = StopSpec if name == "stop" else SPECS[name.replace("_", "-")]

        def run_command(
            output=None, reuse=None, airflow_run=None, untrusted=(), authors_values=None, credentials=None, **values
        ):
            spec = spec_class.build({key: _as_argument(value) for key, value in values.items()})
            refuse_untrusted(spec, untrusted, self.store)
            invocation = Invocation(
                self.store,
                reuse=reuse,
                untrusted=untrusted,
                authors_values=authors_values or {},
                credentials=credentials or Credentials(),
                airflow_run=airflow_run or AirflowRun(),
                output=output,
            )
            with in_process():
                return perform(spec, invocation)

        return run_command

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

    def recipe_file(self, **recipe):
        path = self.folder / "recipe.json"
        path.write_text(json.dumps({"format": "quantgate.recipe", "format_version": 1, "recipe": recipe}))
        return path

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
    assert count_sentences(str(caught.value).splitlines()[0]) <= 2, caught.value


def count_sentences(text):
    return 1 + len(re.findall(r"[.?] [A-Z]", re.sub(r'"[^"]*"', "", text)))


def evaluate_models(quantgate, reference, candidate, data, **options):
    """Record both models on the data, and compare the recordings."""
    expected, actual = (quantgate.record(model=model, dataset=data) for model in (reference, candidate))
    return quantgate.evaluate(reference=expected, candidate=actual, dataset=data, **options)


def stored(result, name):
    return json.loads(Path(result.uri, name).read_text())


def wait_for(condition, seconds=60, step=0.05):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(step)
    return outcome


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(running, processes))


def descendants(pid, text=""):
    """Return the processes below this one whose command line holds the text."""
    matching = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if text in " ".join(child.cmdline()):
                    matching.append(child)
    return matching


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


def is_gone(endpoint):
    return not Path(endpoint["folder"]).exists() and not psutil.pid_exists(endpoint["pid"])
