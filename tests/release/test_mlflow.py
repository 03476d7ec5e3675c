"""Against a real MLflow server, which has an environment of its own."""

import json
import os
import urllib.request
from pathlib import Path

import pytest

from airflow_plugin import api
from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.host import free_port
from airflow_plugin.core.base.processes import GuardedProcess
from tests.support.environments import VirtualEnvironment
from tests.support.running import in_process, refused, wait_for
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    variables = {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }

    def answers():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200
        except OSError:
            return False

    with pytest.MonkeyPatch.context() as patch, (folder / "server.log").open("w") as log:
        for name, value in variables.items():
            patch.setenv(name, value)
        import mlflow

        environment = VirtualEnvironment(folder / "venv").install(f"mlflow=={mlflow.__version__}")
        command = [environment.folder / "bin/mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
        command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
        with GuardedProcess(command, cwd=folder, env=environment.variables, stdout=log, stderr=log):
            wait_for(answers, 240, 0.5)
            yield mlflow.MlflowClient()


@pytest.fixture(scope="module")
def training_run(client, digits):
    """It logs a Keras model as MLflow's own flavour does, which becomes version 1 of "digits"."""
    import mlflow.keras

    with mlflow.start_run() as run:
        mlflow.keras.log_model(digits.model, name="model", registered_model_name="digits", pip_requirements=[])
        mlflow.log_artifact(str(tflite_of(digits.float)), "exports")
    client.create_model_version("digits", f"{run.info.artifact_uri}/exports", run.info.run_id)
    client.set_registered_model_alias("digits", "champion", 1)
    return run.info.run_id


def test_an_alias_is_pinned_to_its_version_in_the_report_and_when_it_is_reproduced(
    quantgate, client, training_run, digits
):
    with in_process():
        result = api.check(
            model="models:/digits@champion", calibration=digits.pool, dataset=digits.data, store=quantgate.root
        )
    assert result.verdict == "pass"
    assert "<code>models:/digits/1</code>" in result.html
    client.set_registered_model_alias("digits", "champion", 2)
    status, printed = quantgate.main("reproduce", result.model)
    assert (status, printed.split()[-2:]) == (0, ["identical", "yes"])


def test_a_runs_file_and_the_latest_version_are_the_model_that_was_logged(quantgate, training_run, digits):
    for uri, pinned in {f"runs:/{training_run}/exports/model.tflite": None, "models:/digits/latest": "2"}.items():
        result = quantgate.export(model=uri, format="tflite")
        assert tflite_of(result).read_bytes() == tflite_of(digits.float).read_bytes()
        assert result.inputs["model"].uri == (f"models:/digits/{pinned}" if pinned else uri)


@pytest.mark.parametrize("uri", ["models:/nothing/1", "models:/digits@nobody", "models:/digits/9", "runs:/0/model"])
def test_a_model_that_mlflow_lacks_is_bad_input(quantgate, training_run, uri):
    with refused(f"could not get {uri} from MLflow"):
        quantgate.export(model=uri, format="tflite")


def test_a_verdict_is_logged_once_with_its_figures_report_and_model(quantgate, client, training_run, digits, tmp_path):
    model = quantgate.quantize(model=tflite_of(digits.int8))
    verdict = quantgate.gate(evaluation=digits.evaluate(quantgate, model), pipeline="nights")
    first, second = (quantgate.log_to_mlflow(verdict=verdict).summary["mlflow_run_id"] for _ in range(2))
    run = client.get_run(first)
    assert (second, run.info.status, run.data.tags["quantgate.verdict"]) == (first, "FINISHED", "pass")
    assert client.get_experiment(run.info.experiment_id).name == "nights"
    assert run.data.metrics["quantgate.candidate_top1"] == verdict.summary["figures"]["candidate_top1"]
    logged = Path(client.download_artifacts(first, "quantgate", str(tmp_path)))
    assert (logged / "model/model.tflite").read_bytes() == tflite_of(digits.int8).read_bytes()
    assert (logged / "report.html").read_bytes() == Path(verdict.uri, "without-samples/report.html").read_bytes()

    quantgate.log_to_mlflow(verdict=verdict, mlflow_run_id=training_run)
    assert client.get_run(training_run).data.metrics["quantgate.accepted"] == 1


def test_an_outage_is_worth_a_retry_and_changes_no_verdict(quantgate, client, digits):
    verdict = quantgate.gate(evaluation=digits.evaluate(quantgate, digits.int8), pipeline="p")
    history = quantgate.main("history", "--json")[1]
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}"}
    done = quantgate.command("log-to-mlflow", "--verdict", verdict, env=environment)
    assert done.returncode == QuantgateError.exit_status
    assert "could not log the verdict to MLflow" in done.stderr
    assert quantgate.main("history", "--json")[1] == history
    assert json.loads(history)["nights"][0]["verdict"] == "pass"

    del environment["MLFLOW_TRACKING_URI"]
    done = quantgate.command("log-to-mlflow", "--verdict", verdict, env=environment, cwd=quantgate.folder)
    assert (done.returncode, "set MLFLOW_TRACKING_URI" in done.stderr) == (InputError.exit_status, True)


def test_an_outage_of_the_artifact_store_is_no_wrong_path(quantgate, client, digits, monkeypatch):
    from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

    def fail(*_, **__):
        raise ConnectionError("Connection reset by peer")

    run = client.create_run("0").info.run_id
    client.log_artifact(run, str(model := tflite_of(digits.int8)))
    for broken in ("_download_file", "list_artifacts"):
        monkeypatch.setattr(HttpArtifactRepository, broken, fail)
        with pytest.raises(QuantgateError) as caught:
            quantgate.quantize(model=f"runs:/{run}/{model.name}")
        assert type(caught.value) is QuantgateError  # A task retries this.
