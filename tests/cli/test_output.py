import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.running import COMMAND

X = np.arange(4000, dtype="f").reshape(-1, 4)


def test_the_command_itself_leaves_the_slow_imports_to_its_stage():
    script = "import sys, airflow_plugin.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "grpc", "rich", "jinja2"} & set(loaded) == set()


@pytest.mark.parametrize("stage", ["baseline", "promote"])
def test_what_runs_in_airflows_own_process_needs_no_numpy(stage):
    script = f"import sys, airflow_plugin.core.stages.{stage}.action; print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_the_command_prints_one_object_and_honours_the_store_variable(quantgate):
    environment = os.environ | {"QUANTGATE_STORE": str(quantgate.folder / "by variable")}
    printed = json.loads(
        subprocess.check_output([*COMMAND, "dataset", "--source", quantgate.npz(x=X), "--json"], env=environment)
    )
    assert list(printed) == ["uri", "reused", "summary"]
    assert "by variable" in printed["uri"]
