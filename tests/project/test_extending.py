"""The examples of docs/developing.md, applied to a copy of the package, work with no other change."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.documents import ROOT, blocks
from tests.support.running import Quantgate

pytestmark = pytest.mark.slow
GUIDE = ROOT / "docs" / "developing.md"


def apply_hunk(path, hunk):
    before = "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] != "+")
    after = "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] != "-")
    assert path.read_text().count(before) == 1, f"{path.name} does not hold {before!r}"
    path.write_text(path.read_text().replace(before, after))


@pytest.fixture(scope="module")
def extended_package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    shutil.copytree(ROOT / "airflow_plugin", folder / "airflow_plugin")
    for language in ("python", "diff"):
        for block in blocks(GUIDE, language):
            heading, content = block.split("\n", 1)
            path = folder / heading.removeprefix("# ")
            if language == "python":
                path.parent.mkdir(exist_ok=True)
                path.write_text(content)
            else:
                for hunk in content.split("@@\n"):
                    apply_hunk(path, hunk)
    return folder


class ExtendedQuantgate(Quantgate):
    def __init__(self, folder, package):
        super().__init__(folder)
        self._options = {"cwd": package, "env": os.environ | {"PYTHONPATH": f"{package}{os.pathsep}{ROOT}"}}

    def printed(self, *words):
        done = self.command(*words, **self._options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def result(self, *words):
        return json.loads(self.printed(*words, "--json"))

    def python(self, code):
        return subprocess.check_output([sys.executable, "-c", code], text=True, **self._options)


@pytest.fixture
def extended(tmp_path, extended_package):
    return ExtendedQuantgate(tmp_path, extended_package)


def test_the_examples_keep_to_the_layers_and_the_style(extended_package):
    shutil.copy(ROOT / "pyproject.toml", extended_package)
    programs = Path(sys.executable).parent
    for command in ([programs / "lint-imports", "--no-cache"], [programs / "ruff", "check", "--no-cache"]):
        done = subprocess.run(command, cwd=extended_package, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_a_new_stage_has_a_command_an_operator_and_reuse(extended):
    dataset = extended.npz(x=np.zeros((7, 2)))
    first, second = (extended.result("count", "--dataset", dataset) for _ in range(2))
    assert (first["summary"]["samples"], first["reused"], second["reused"]) == (7, False, True)
    code = "from airflow_plugin.operators import *; print(CountSamplesOperator(task_id='a', dataset='b').dataset)"
    assert extended.python(code).split()[-1] == "b"


def test_a_new_task_is_gated_and_shown_under_its_own_name(extended):
    truth = np.arange(400) % 7
    reference = extended.npz("reference", count=truth + 0.25)
    candidate = extended.npz("candidate", count=truth + np.where(np.arange(400) % 2, 0.5, 0.25))
    dataset = extended.npz(x=np.arange(400), label=truth)
    files = ["--reference", reference, "--candidate", candidate, "--dataset", dataset]
    evaluation = extended.result("evaluate", "--task", "counting", *files)
    metric = evaluation["summary"]["metrics"]["count_error"]
    assert (metric["reference"], metric["candidate"], metric["drop"]["estimate"]) == (0.25, 0.375, 0.125)

    gate = ["gate", "--evaluation", evaluation["uri"], "--pipeline", "counts", "--no-fail-if-rejected"]
    failed, passed = (extended.result(*gate, "--max-drop", f"count_error={budget}") for budget in (0.1, 0.15))
    assert (failed["summary"]["verdict"], passed["summary"]["verdict"]) == ("fail", "pass")
    trend = (
        "from tests.support.running import *; from airflow_plugin.core.report.trend import trend_panels; "
        "from airflow_plugin.core.history.nights import History; "
        f"print(trend_panels(History(Quantgate(Path('{extended.folder}')).store, 'counts').nights())[0].title)"
    )
    report = Path(passed["uri"], "report.html").read_text()
    for text in (report, extended.printed("history"), extended.printed("show", "counts"), extended.python(trend)):
        assert "count error" in text.lower()
        assert "top-1" not in text.lower()


def test_a_new_format_is_recorded_served_and_load_tested(extended):
    model = extended.folder / "doubling.matrix"
    model.write_text('{"matrix": [[1, 0], [0, 2]]}')
    dataset, output = extended.npz(x=np.array([[3, 4], [5, 6]], "f")), extended.folder / "outputs.npz"
    recording = extended.result("record", "--model", model, "--dataset", dataset, "--output", output)
    assert np.load(output)["y"].tolist() == [[3, 8], [5, 12]]
    options = ["--dataset", dataset, "--recording", recording["uri"], "--requests", 100]
    summary = extended.result("load-test", "--model", model, *options)["summary"]
    assert (summary["valid"], summary["answers_checked"]) == (True, 100)


def test_a_new_option_reaches_its_stage_and_the_chain(extended):
    images, output = np.arange(24, dtype="f").reshape(2, 3, 4, 1), extended.folder / "mirrored.npz"
    extended.result("dataset", "--source", extended.npz(x=images), "--mirror", "--output", output)
    assert np.load(output)["x"].tolist() == np.flip(images, axis=2).tolist()
    assert "--mirror" in extended.printed("check", "--help-all")
