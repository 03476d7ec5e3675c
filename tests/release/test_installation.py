"""Installing both distributions into new environments outside the checkout, from a wheel and from a git URL."""

import json

import pytest

from tests.support.documents import ROOT, commands
from tests.support.environments import VirtualEnvironment, build_wheel
from tests.support.zoo import tflite_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def installed_files(environment):
    (packages,) = environment.folder.glob("lib/python*/site-packages")
    paths = [*packages.glob("airflow_plugin/**/*.*"), *packages.glob("airflow_provider_quantgate*/METADATA")]
    return {path: path.read_bytes() for path in paths if path.suffix != ".pyc"}


def reinstall_from_git(environment, name, extra, url):
    """The git URL must give the same files and requirements, so the libraries need not be installed twice."""
    from_wheel = installed_files(environment)
    environment.pip("uninstall", "--yes", name)
    assert not installed_files(environment)
    environment.pip("install", f"{name}[{extra}] @ {url}")
    assert installed_files(environment) == from_wheel


def test_the_demo_passes_from_a_wheel_and_git_installs_the_same_files(tmp_path, git_url):
    environment = VirtualEnvironment(tmp_path / "venv")
    environment.variables |= {"QUANTGATE_HOME": str(tmp_path / "home"), "QUANTGATE_STORE": str(tmp_path / "results")}
    run = environment.run
    environment.install("--constraint", ROOT / "constraints.txt", f"{build_wheel(ROOT, tmp_path / 'wheel')}[demo]")
    first = json.loads(run("quantgate", "demo", "--json"))
    reinstall_from_git(environment, "airflow-provider-quantgate", "demo", git_url)

    assert first["summary"]["verdict"] == "pass"
    assert first["uri"].startswith(str(tmp_path / "results"))
    reused = [task for task, is_reused in first["summary"]["reused_tasks"].items() if is_reused]
    assert reused == ["export_float"]  # The task before it has made its result, while TensorFlow was loaded.

    environment.variables["AIRFLOW_HOME"] = str(tmp_path / "airflow")
    run("airflow", "db", "migrate")
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "nightly_tflite.py").write_text("# mine")
    run("quantgate", *commands(ROOT / "docs/how-to/installing.md", "quantgate")[0])
    assert len(list(tmp_path.glob("dags/*.py"))) == 5
    assert (tmp_path / "dags" / "nightly_tflite.py").read_text() == "# mine"
    assert "quantgate_load_test" in run("airflow", "pools", "list", "-o", "plain")

    assert "not installed: pip install '.[torch]'" in run("quantgate", "doctor")
    assert 'extra "torch"' in run("quantgate", "export", "--model", "networks:mine", "--format", "pt2", status=2)
    assert 'extra "arm"' in run("quantgate", "compile", "--model", tmp_path / "home/data/demo/model.keras", status=2)


def test_slim_with_litert_alone_checks_two_tflite_files(tmp_path, slim_wheel, git_url, digits):
    environment = VirtualEnvironment(tmp_path / "venv").install(slim_wheel)
    environment.variables["QUANTGATE_HOME"] = str(tmp_path / "home")
    check = ["check", "--dataset", digits.data, "--candidate", tflite_of(digits.int8), "--json", "--model"]
    assert 'extra "stages"' in environment.run("quantgate", *check, tflite_of(digits.float), status=2)
    assert 'extra "airflow"' in environment.run("quantgate", "demo", status=2)

    environment.install("--constraint", ROOT / "constraints.txt", f"{slim_wheel}[litert]")
    reinstall_from_git(environment, "airflow-provider-quantgate-slim", "litert", f"{git_url}#subdirectory=slim")
    assert not {"tensorflow", "torch", "apache-airflow"} & set(environment.versions())
    result = json.loads(environment.run("quantgate", *check, tflite_of(digits.float), "--requests", 100))
    assert result["summary"]["verdict"] == "pass"
    assert "pip install './slim[tensorflow]'" in environment.run("quantgate", *check, digits.keras, status=2)
