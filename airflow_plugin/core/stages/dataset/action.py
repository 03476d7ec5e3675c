"""Prepare a dataset for a stored model by that model's inputs alone, so that new weights do not prepare it again."""

from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.stages.dataset.spec import DatasetSpec, FittedDatasetSpec
from airflow_plugin.core.store.artifact import Artifact
from airflow_plugin.core.store.mlflow_models import is_mlflow_uri


def perform(spec: DatasetSpec, invocation: Invocation) -> Result:
    if spec.source and spec.model and not is_mlflow_uri(spec.model):
        model = Artifact.at(invocation.store.locate(spec.model))
        if model and model.manifest.kind == "model":
            facts = model.read_document(ModelFacts)
            fitted = {"model": None, "model_inputs": facts.inputs, "model_card": facts.card}
            spec = FittedDatasetSpec.build(spec.to_json() | fitted)
    return run_stage(spec, invocation)
