"""Start a server for a model, or wait for the version that was staged on a standing one."""

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.serving.launch import facts_of, ready, start_server, with_model
from airflow_plugin.core.specs.serving import Endpoint, ServeSpec


def run(spec: ServeSpec, job: Job) -> Json:
    if spec.conn_id:
        staged = Endpoint(target=str(job.credentials.target), name=spec.name, conn_id=spec.conn_id, staged=True)
        endpoint = with_model(staged, facts_of(job.inputs.get("model")), job.context["version"])
        endpoint = ready(endpoint, spec.startup_timeout_seconds, job.credentials, job)
    else:
        endpoint = start_server(spec, job.inputs.get("model"), job, job.context.get("owner"))
    return endpoint.model_dump(mode="json", exclude_none=True)
