"""Stop a server that Quantgate started, or take a staged version off a standing one."""

from pathlib import Path

from airflow_plugin.core.documents.base import Summary
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.serving import supervisor
from airflow_plugin.core.stages.serve.action import standing_model_folder, unstage_version
from airflow_plugin.core.stages.stop.spec import StopSpec


class StopSummary(Summary):
    stopped: bool
    """False if the server was gone already."""


def perform(spec: StopSpec, invocation: Invocation) -> Result:
    endpoint, stopped = spec.endpoint, False  # A teardown gets no endpoint if the start failed.
    if endpoint and endpoint.staged:
        model_folder = standing_model_folder(invocation.store, invocation.credentials, endpoint.name)
        unstage_version(model_folder, endpoint.version)
        stopped = True
    elif endpoint and endpoint.folder:
        supervisor.check_host(endpoint)
        stopped = supervisor.withdraw(Path(endpoint.folder))
    return Result(StopSummary(stopped=stopped).to_json())
