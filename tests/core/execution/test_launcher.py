"""The key and the manifest describe the environment that runs a stage, whichever that is."""

import dataclasses
import venv
from pathlib import Path

import numpy as np
import pytest

from airflow_plugin import __version__
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.execution.launcher import Launcher
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.stages.dataset.spec import DatasetSpec
from tests.support.documents import ROOT
from tests.support.images import tree
from tests.support.running import in_process, refused


class OlderEnvironment(Launcher):
    """A stand-in for a launcher whose stages run with another NumPy than the parent has."""

    def describe(self, libraries):
        return dataclasses.replace(super().describe(libraries), libraries={"numpy": "1.0"})


def test_a_result_is_keyed_by_the_launchers_libraries(quantgate):
    spec = DatasetSpec.build({"source": str(quantgate.npz(x=np.eye(3)))})
    with in_process():
        results = [
            run_stage(spec, Invocation(quantgate.store, launcher=launcher))
            for launcher in (Launcher(), OlderEnvironment(), OlderEnvironment())
        ]
    assert [result.reused for result in results] == [False, False, True]
    assert [result.artifact.manifest.libraries["numpy"] for result in results] == [np.__version__, "1.0", "1.0"]


def test_a_missing_library_is_named():
    environment = Launcher().describe(["numpy", "no-such-library"])
    assert (list(environment.libraries), environment.missing_libraries) == (["numpy"], ["no-such-library"])


def other_environment(folder, **files):
    """A real virtual environment, with only these files installed."""
    venv.create(folder / "venv", symlinks=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    tree(packages, {name: text.encode() for name, text in files.items()})
    return folder / "venv/bin/python"


@pytest.mark.parametrize(
    ("files", "found"), [({}, "no Quantgate"), ({"airflow_plugin/__init__.py": "__version__ = '0.1'"}, "Quantgate 0.1")]
)
def test_an_interpreter_with_another_release_is_refused(quantgate, tmp_path, monkeypatch, files, found):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # It must not stand in for an installation there.
    done = quantgate.command("dataset", "--source", "any.npz", "--python", other_environment(tmp_path, **files))
    assert done.returncode == 2
    assert f"which has {found}, but Quantgate {__version__} is calling it" in done.stderr


@pytest.mark.parametrize(("python", "message"), [("absent", "no such program"), ("true", "does not answer as Python")])
def test_what_is_no_interpreter_is_refused(python, message):
    with refused(message):
        Launcher(python).describe([])


def test_another_interpreter_reports_its_own_libraries_and_borrows_none(tmp_path):
    files = {
        "airflow_plugin/__init__.py": f"__version__ = {__version__!r}",
        "tensorflow_cpu-2.17.0.dist-info/METADATA": "Name: tensorflow-cpu\nVersion: 2.17.0\n",
    }
    launcher = Launcher(str(other_environment(tmp_path, **files)))
    assert launcher.describe(["tensorflow", "numpy"]).libraries == {"tensorflow": "2.17.0 (tensorflow-cpu)"}
    assert str(ROOT) in launcher.folders_of_user_code()
    assert not {str(Path(module.__file__).parents[1]) for module in (np, venv)} & set(launcher.folders_of_user_code())
