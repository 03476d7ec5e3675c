"""Storing samples as a dataset artifact."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from airflow_plugin.core.data.blocks import Block
from airflow_plugin.core.data.parts import DATASET_INDEX, DatasetIndex, PartWriter
from airflow_plugin.core.data.source import Description
from airflow_plugin.core.data.survey import Survey
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.wording.errors import InputError


def save_dataset(
    job: Job, description: Description, blocks: Iterable[Block], expected: int | None, survey: Survey
) -> Json:
    """Write the parts and the index, and return the summary."""

    def surveyed() -> Iterator[Block]:
        for block in survey.watch(blocks):
            yield replace(block, fingerprints=block.source_fingerprints())
            job.progress(survey.count, expected)

    writer = PartWriter(job.output, expected)
    writer.write(surveyed())
    if not survey.count:
        raise InputError("no usable samples are left")
    description = description.model_copy(update={"tensors": writer.tensors})
    (job.output / DATASET_INDEX).write_bytes(DatasetIndex(description=description, parts=writer.parts).to_bytes())
    for name, found in survey.ranges.items():
        if found.non_finite:
            job.note(f'"{name}" holds {found.non_finite:,} values that are NaN or infinite')
    details = None if survey.find_outliers else {"min", "max", "non_finite"}
    return {
        "count": survey.count,
        "inputs": {
            tensor.name: {"dtype": tensor.dtype, "shape": tensor.shape}
            | survey.ranges[tensor.name].model_dump(include=details)
            for tensor in writer.tensors
        },
        "labelled": description.labelled,
        "classes": len(survey.labels) or None,
        "synthetic": description.synthetic,
        "preprocessing": description.preprocessing and description.preprocessing.model_dump(exclude_none=True),
    }
