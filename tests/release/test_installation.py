"""Installing into a new environment outside the checkout, with no extras but the demo's."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.documents import ROOT, commands

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def repository(folder):
    """The git URL of the files as they are now, whether or not they are committed."""
    shutil.copytree(ROOT, folder, ignore=lambda _, names: [n for n in names if n[0] == "." and n != ".gitignore"])
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        subprocess.run(["git", *author, *words], cwd=folder, check=True, capture_output=True)
    return f"git+file://localhost{folder}"


def installed_files(folder):
    (packages,) = folder.glob("venv/lib/python*/site-packages")
    paths = [*packages.glob("airflow_plugin/**/*.*"), *packages.glob("airflow_provider_quantgate-*/METADATA")]
    return {path: path.read_bytes() for path in paths if path.suffix != ".pyc"}


def test_the_demo_passes_from_a_wheel_and_a_second_run_from_git_reuses_every_derived_stage(tmp_path):
    environment = os.environ | {"QUANTGATE_HOME": str(tmp_path / "home"), "QUANTGATE_STORE": str(tmp_path / "results")}
    environment.pop("PYTHONPATH", None)

    def run(program, *words, status=0):
        done = subprocess.run(
            [tmp_path / "venv/bin" / program, *map(str, words)],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout if status == 0 else done.stderr

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    run("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    install = ["install", "--constraint", ROOT / "constraints.txt"]
    run("pip", *install, f"airflow-provider-quantgate[demo] @ {next(tmp_path.glob('*.whl')).as_uri()}")
    first = json.loads(run("quantgate", "demo", "--json"))

    # The git URL must give the same files and requirements, so the libraries need not be installed twice.
    from_wheel = installed_files(tmp_path)
    run("pip", "uninstall", "--yes", "airflow-provider-quantgate")
    assert not installed_files(tmp_path)
    run("pip", *install, f"airflow-provider-quantgate[demo] @ {repository(tmp_path / 'repository')}")
    assert installed_files(tmp_path) == from_wheel
    second = json.loads(run("quantgate", "demo", "--json"))

    assert first["summary"]["verdict"] == second["summary"]["verdict"] == "pass"
    assert first["uri"].startswith(str(tmp_path / "results"))
    assert not any(first["summary"]["reused_tasks"].values())
    assert {task for task, reused in second["summary"]["reused_tasks"].items() if not reused} == {
        "serving.load_test",
        "gate",
    }

    environment["AIRFLOW_HOME"] = str(tmp_path / "airflow")
    run("airflow", "db", "migrate")
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "nightly_tflite.py").write_text("# mine")
    run("quantgate", *commands(ROOT / "docs" / "running.md", "quantgate")[0])
    assert len(list(tmp_path.glob("dags/*.py"))) == 4
    assert (tmp_path / "dags" / "nightly_tflite.py").read_text() == "# mine"
    assert "quantgate_load_test" in run("airflow", "pools", "list", "-o", "plain")
    assert "not installed: pip install '.[torch]'" in run("quantgate", "doctor")
    assert 'extra "torch"' in run("quantgate", "export", "--model", "networks:mine", "--format", "pt2", status=2)
    assert 'extra "arm"' in run("quantgate", "compile", "--model", tmp_path / "home/data/demo/model.keras", status=2)
