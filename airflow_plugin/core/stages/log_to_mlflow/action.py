"""Copy a finished verdict to an MLflow run. It only reads the store, so no failure here can change a verdict."""

import time
from pathlib import Path
from typing import Any

from airflow_plugin.core.documents.base import Summary
from airflow_plugin.core.documents.verdict import JUNIT_FILE, MARKDOWN_FILE, REPORT_FILE, Verdict, file_to_send
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.history.origins import Ancestry
from airflow_plugin.core.stages.log_to_mlflow.spec import MlflowSpec
from airflow_plugin.core.store.artifact import Artifact
from airflow_plugin.core.store.mlflow_models import mlflow_client

_PREFIX = "quantgate"
"""Of every name that is logged, since the run may hold a training's own figures and files too."""


class MlflowSummary(Summary):
    mlflow_run_id: str
    model_logged: bool


def perform(spec: MlflowSpec, invocation: Invocation) -> Result:
    store = invocation.store
    artifact = store.open_in_this_store(spec.verdict, argument="verdict", kind="verdict")
    model = Ancestry(store).model(artifact.uri)
    with store.local_copy(artifact) as folder, mlflow_client("log the verdict to MLflow") as client:
        verdict = Verdict.read_from(folder)
        run_id = spec.mlflow_run_id or _own_run(client, spec.experiment, verdict, artifact)
        _log_figures(client, run_id, verdict)
        for name in (REPORT_FILE, MARKDOWN_FILE, JUNIT_FILE, Verdict.FILE_NAME):
            if (path := folder / file_to_send(name, store.settings.show_samples == "everywhere")).is_file():
                client.log_artifact(run_id, str(path), _PREFIX)
        if model:
            with store.local_copy(model) as model_folder:
                client.log_artifacts(run_id, str(Path(model_folder, "1")), f"{_PREFIX}/model")
        # The verdict's tags come last, so that a run which has them has everything.
        for name, value in {"reason": verdict.reason, "uri": artifact.uri, "verdict": verdict.verdict}.items():
            client.set_tag(run_id, f"{_PREFIX}.{name}", value)
        if not spec.mlflow_run_id:
            client.set_terminated(run_id)
    if not model:
        invocation.reporter.note("the model is not logged, since the verdict is about files from outside the store")
    return Result(MlflowSummary(mlflow_run_id=run_id, model_logged=model is not None).to_json())


def _own_run(client: Any, experiment_name: str | None, verdict: Verdict, artifact: Artifact) -> str:
    """Return a new run for this verdict, or the one that an earlier try began."""
    name = experiment_name or verdict.pipeline or _PREFIX
    experiment = client.get_experiment_by_name(name)
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
    tag, attempt = f"{_PREFIX}.attempt", artifact.location.name
    earlier = client.search_runs([experiment_id], f"tags.`{tag}` = '{attempt}'")
    run = earlier[0] if earlier else client.create_run(experiment_id, tags={tag: attempt}, run_name=verdict.date)
    return str(run.info.run_id)


def _log_figures(client: Any, run_id: str, verdict: Verdict) -> None:
    from mlflow.entities import Metric

    figures = verdict.figures.numbers() | {"accepted": float(verdict.accepted)}
    for metric in verdict.evaluation.metrics if verdict.evaluation else ():
        figures |= {f"reference_{metric.name}": metric.reference, f"candidate_{metric.name}": metric.candidate}
    now_ms = time.time_ns() // 1_000_000
    metrics = [Metric(f"{_PREFIX}.{name}", value, now_ms, 0) for name, value in figures.items() if value is not None]
    client.log_batch(run_id, metrics=metrics)
