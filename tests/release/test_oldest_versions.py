"""The oldest Airflow with the slim distribution, and its stages in an environment with the oldest TensorFlow."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from airflow_plugin.core.base.host import free_port
from tests.support.airflow_site import Site
from tests.support.documents import readme_dag
from tests.support.environments import VirtualEnvironment
from tests.support.images import write_digit_photos
from tests.support.running import Quantgate, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
AIRFLOW, ITS_RELEASE_DAY, TENSORFLOW = "3.1.1", "2025-10-28", "2.16.2"


@pytest.fixture(scope="module")
def scheduler_environment(tmp_path_factory):
    """Airflow's constraints file holds the newest versions of its release day, and these are resolved in that way.

    QUANTGATE_TEST_AIRFLOW_CONSTRAINTS can name the file itself, on a machine that reaches it.
    """
    constraints = os.environ.get("QUANTGATE_TEST_AIRFLOW_CONSTRAINTS")
    of_that_day = ["--exclude-newer", ITS_RELEASE_DAY, "structlog<25.5"]  # That one came on the very day, and broke it.
    pins = ["--constraint", constraints] if constraints else of_that_day
    environment = VirtualEnvironment(tmp_path_factory.mktemp("scheduler") / "venv")
    return environment.install(f"apache-airflow[openlineage]=={AIRFLOW}", *pins)


@pytest.fixture(scope="module")
def installation(scheduler_environment, slim_wheel):
    before, size_before = scheduler_environment.versions(), scheduler_environment.size_bytes()
    scheduler_environment.pip("install", slim_wheel)
    grown_bytes = scheduler_environment.size_bytes() - size_before
    return SimpleNamespace(before=before, after=scheduler_environment.versions(), grown_bytes=grown_bytes)


class SiteOfTheUiCommand(Site):
    def __init__(self, folder, process):
        login = json.loads(process.stdout.readline() or pytest.fail((folder / "ui.log").read_text()))["summary"]
        self.quantgate = Quantgate(folder)
        self.airflow = SimpleNamespace(
            url=login["address"], home=folder / "ui", password=lambda _: login["password"], check_running=lambda: None
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory, scheduler_environment, installation, slim_wheel, digits):
    folder = tmp_path_factory.mktemp("oldest")
    stages = VirtualEnvironment(folder / "venv").install(f"{slim_wheel}[tensorflow]", f"tensorflow=={TENSORFLOW}")
    assert "apache-airflow" not in stages.versions()
    shutil.copytree(digits.folder, folder / "data/demo", ignore=shutil.ignore_patterns("store"))
    shutil.copy(digits.keras, folder / "data")
    write_digit_photos(digits, folder / "data")
    (folder / "ui/dags").mkdir(parents=True)
    (folder / "ui/dags/my_model.py").write_text(readme_dag())
    lineage = {"transport": {"type": "file", "log_file_path": str(folder / "lineage.jsonl"), "append": True}}
    (folder / "openlineage.yml").write_text(json.dumps(lineage))
    variables = scheduler_environment.variables | {
        "QUANTGATE_HOME": str(folder),
        "QUANTGATE_PYTHON": str(stages.python),
        "OPENLINEAGE_URL": "unused",  # Airflow's provider is off without an address. The file's transport comes first.
        "OPENLINEAGE_CONFIG": str(folder / "openlineage.yml"),
    }
    command = [scheduler_environment.folder / "bin/quantgate", "ui", "--json", "--port", str(free_port())]
    with (
        (folder / "ui.log").open("w") as log,
        subprocess.Popen(command, env=variables, cwd=folder, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            yield SiteOfTheUiCommand(folder, process)
        finally:
            process.terminate()


def scheduled_run(site, dag_id):
    site.unpause(dag_id)
    run = wait_for(lambda: site.runs(dag_id), 120, 1)[0]
    assert run.succeeds()
    return run


@pytest.fixture(scope="module")
def nightly(site):
    return scheduled_run(site, "nightly_tflite")


def test_the_slim_wheel_changes_no_version_and_adds_little(installation):
    assert installation.before["apache-airflow"] == AIRFLOW
    assert installation.after.items() >= installation.before.items()
    assert set(installation.after) - set(installation.before) == {"airflow-provider-quantgate-slim", "blake3"}
    assert installation.grown_bytes < 100e6


def test_a_night_passes_with_its_stages_in_the_other_environment(site, nightly):
    assert nightly.xcom("gate")["verdict"] == "pass"
    assert nightly.xcom("gate")["provenance"]["libraries"]["tensorflow"] == TENSORFLOW
    assert (site.quantgate.root / "promoted/nightly_tflite/1/model.tflite").is_file()


def test_the_readmes_dag_promotes_a_model(site):
    assert scheduled_run(site, "my_model").xcom("promote")["version"] == 1


def test_the_pages_work(site, nightly, browser):
    page = site.logged_in(browser, "admin", "dags/nightly_tflite")
    page.get_by_role("link", name="Quantgate trend").click()
    assert "Pass on" in page.frame_locator("iframe").locator("h1").inner_text()
    page.goto(f"{site.airflow.url}/dags/nightly_tflite/runs/{quote(nightly.run_id)}")
    page.get_by_role("link", name="Quantgate report").click()
    assert "good enough to ship" in page.frame_locator("iframe").locator("h1").inner_text()
    (link,) = site.api(f"{nightly.path}/taskInstances/quantize/links")["extra_links"].values()
    assert "Float operators" in site.client("admin").get(link).text


def test_lineage_leads_from_the_users_files_to_the_promoted_version(site, nightly):
    def completed():
        events = map(json.loads, (site.quantgate.folder / "lineage.jsonl").read_text().splitlines())
        by_job = {event["job"]["name"]: event for event in events if event["eventType"] == "COMPLETE"}
        return "nightly_tflite.promote" in by_job and by_job

    events = wait_for(completed, 30, 1)
    (version,) = events["nightly_tflite.promote"]["outputs"]
    assert (version["namespace"], version["name"]) == ("file", str(site.quantgate.root / "promoted/nightly_tflite/1"))
    assert version["facets"]["version"]["datasetVersion"] == nightly.xcom("quantize")["digest"]

    def sources(name):
        makers = [event for event in events.values() if name in [output["name"] for output in event["outputs"]]]
        inputs = [dataset["name"] for event in makers for dataset in event["inputs"]]
        return set().union(*map(sources, inputs)) if inputs else {Path(name).name}

    assert sources(version["name"]) == {"model.keras", "evaluation.npz", "pool.npz"}
