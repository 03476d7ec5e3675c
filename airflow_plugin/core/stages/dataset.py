"""Read a source once, preprocess it and store it."""

from airflow_plugin.core.data.opening import open_prepared, skipped_images
from airflow_plugin.core.data.prepared import Prepared
from airflow_plugin.core.data.saving import save_dataset
from airflow_plugin.core.data.source import Preprocessing
from airflow_plugin.core.data.survey import Survey
from airflow_plugin.core.data.synthetic import SyntheticSource, samples_of
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.model_files import find_model
from airflow_plugin.core.runtimes.opening import open_runtime
from airflow_plugin.core.specs.data import DatasetSpec
from airflow_plugin.core.wording.errors import InputError


def run(spec: DatasetSpec, job: Job) -> Json:
    inputs = open_runtime(find_model(job.inputs["model"])).inputs if "model" in job.inputs else []
    source = _synthetic(spec, inputs) if spec.synthetic else open_prepared(job.inputs["source"], spec, job, inputs)
    if spec.count and spec.count > source.total():
        raise InputError(f"count is {spec.count:,}, but the source has only {source.total():,} samples")
    survey = Survey()
    blocks = source.read(range(spec.count) if spec.count else None)
    summary = save_dataset(job, source.description, blocks, spec.count or source.count, survey)
    if (
        len(survey.labels) > 1
        and min(survey.labels) == 1
        and spec.label_offset is None
        and not source.description.classes
    ):
        job.note("the labels start at 1; if the model counts its classes from 0, set label_offset to -1")
    return summary | {"skipped": len(skipped_images(source))}


def _synthetic(spec: DatasetSpec, inputs: list[Tensor]) -> Prepared:
    assert spec.synthetic and spec.count
    unused = {*Preprocessing.model_fields, "like", "classes", "labels"} - {"shape", "dtype"}
    if given := sorted(name for name in unused if getattr(spec, name) is not None):
        raise InputError(f"{given[0]} does not apply to synthetic data; use shape, dtype and value_range")
    if spec.shape and len(inputs) > 1:
        raise InputError("shape describes one input, but the model has several; leave it out")
    if spec.shape:
        tensors = [Tensor(name=inputs[0].name if inputs else "input", dtype="float32", shape=tuple(spec.shape))]
    else:
        tensors = samples_of(inputs)
    if spec.dtype:
        tensors = [tensor.model_copy(update={"dtype": spec.dtype}) for tensor in tensors]
    return Prepared(SyntheticSource(tensors, spec.count, spec.seed, spec.synthetic, spec.value_range), None, 0)
