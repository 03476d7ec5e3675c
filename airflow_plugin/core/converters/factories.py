"""The `model` argument of a stage that also takes a PyTorch function."""

from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.model_files import ModelFile, find_model
from airflow_plugin.core.runtimes.opening import require_torch
from airflow_plugin.core.wording.errors import InputError


def load_model(model: str, job: Job, examples: str, batch_size: int | None = None) -> ModelFile:
    """The file that `model` names, or its function's module as a .pt2, traced on the input `examples`."""
    if "model" in job.inputs:
        if "weights" in job.inputs:
            raise InputError("weights is for a model given as module:function; a model file holds its own")
        return find_model(job.inputs["model"])
    require_torch()
    from airflow_plugin.core.converters.pytorch import export_function

    path = job.scratch / "function.pt2"
    export_function(model, job.inputs.get("weights"), job.inputs.get(examples), batch_size, path)
    return ModelFile("pt2", path)
