"""Measure an importance matrix."""

from airflow_plugin.core.backends.table import find_model
from airflow_plugin.core.documents.base import Summary
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.quantizing import measure_importance
from airflow_plugin.core.stages.importance.spec import ImportanceSpec


class ImportanceSummary(Summary):
    documents: int


def run(spec: ImportanceSpec, job: Job) -> ImportanceSummary:
    importance = measure_importance(find_model(job.inputs["model"]), job.inputs["calibration"], job.output, job)
    return ImportanceSummary(documents=importance.calibration.count)
