"""The key and the manifest describe the environment that runs a stage, whichever that is."""

import dataclasses

import numpy as np

from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.execution.launcher import LocalLauncher
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.specs.data import DatasetSpec
from tests.support.running import in_process


class OlderEnvironment(LocalLauncher):
    """A stand-in for a launcher whose stages run with another NumPy than the parent has."""

    def describe(self, libraries):
        return dataclasses.replace(super().describe(libraries), libraries={"numpy": "1.0"})


def test_a_result_is_keyed_by_the_launchers_libraries(quantgate):
    spec = DatasetSpec.build({"source": str(quantgate.npz(x=np.eye(3)))})
    with in_process():
        results = [
            run_stage(spec, Invocation(quantgate.store, launcher=launcher))
            for launcher in (LocalLauncher(), OlderEnvironment(), OlderEnvironment())
        ]
    assert [result.reused for result in results] == [False, False, True]
    assert [result.artifact.manifest.libraries["numpy"] for result in results] == [np.__version__, "1.0", "1.0"]


def test_a_missing_library_is_named():
    environment = LocalLauncher().describe(["numpy", "no-such-library"])
    assert (list(environment.libraries), environment.missing_libraries) == (["numpy"], ["no-such-library"])
