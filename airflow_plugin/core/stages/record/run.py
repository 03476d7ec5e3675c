"""Run a dataset through a model, or through a server, and store the outputs."""

import contextlib
from collections.abc import Iterator

from airflow_plugin.core.backends.facts import deflating, describe_model, stored_facts
from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.backends.table import find_or_build_model
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.documents.recording import RecordSummary
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.record.engine import plan_cores
from airflow_plugin.core.stages.record.recorder import DescribeModel, record
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.targets.table import open_target


def run(spec: RecordSpec, job: Job) -> RecordSummary:
    model = None if spec.endpoint else find_or_build_model(str(spec.model), job, "dataset")
    if spec.target:  # A device is timed as it records, and so gets no more threads than production was said to have.
        spec = spec.model_copy(update={"threads": spec.threads if spec.is_on_a_device and spec.threads else 1})
    if model and model.format.rounds_by_machine_with and plan_cores(spec.workers, spec.threads, None).threads > 1:
        job.note(f"each worker has one thread, since {model.format.description} can give other bits with more")
        spec = spec.model_copy(update={"threads": 1})
    with _open_model(model, spec, job) if model else _open_server(spec, job) as (runtime, describe):
        source = open_dataset(job.inputs["dataset"], job.note, runtime.inputs, runtime.card)
        return record(runtime, describe, source, spec, job)


@contextlib.contextmanager
def _open_server(spec: RecordSpec, job: Job) -> Iterator[tuple[Runtime, DescribeModel]]:
    from airflow_plugin.core.serving.served_runtime import connect, example_from  # Only a server needs gRPC imported.

    assert spec.endpoint
    with connect(spec.endpoint, job.credentials, example_from(job, spec.input_map)) as served:
        yield served, lambda: None


@contextlib.contextmanager
def _open_model(model: ModelFile, spec: RecordSpec, job: Job) -> Iterator[tuple[Runtime, DescribeModel]]:
    threads = plan_cores(spec.workers, spec.threads, sample_count=None).threads
    options = RuntimeOptions.of(spec, spec.signature, threads)
    facts = stored_facts(job.inputs.get("model"))
    compressed_bytes = None if facts else deflating(model)
    with open_target(spec, job) as target:
        runtime = target.open(model, options)
        yield runtime, lambda: facts or describe_model(model, runtime, compressed_bytes)
