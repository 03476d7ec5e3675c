"""Two files of transcripts from any runtime, as if they were recordings."""

from dataclasses import replace

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import hash_rows
from airflow_plugin.core.data.opening import holds_arrays, open_dataset
from airflow_plugin.core.data.source import InMemory, Source
from airflow_plugin.core.data.text.transcripts import (
    ANSWER_HEADINGS,
    TRANSCRIPT_HEADINGS,
    Transcripts,
    named_as,
    read_transcripts,
)
from airflow_plugin.core.documents.dataset import SPEECH
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.evaluate.pairing import Pairing
from airflow_plugin.core.stages.record.reading import Recording


def pair_transcripts(job: Job) -> Pairing | None:
    """Return None where both sides are outputs that have yet to be decoded."""
    are_arrays = [holds_arrays(job.inputs[side]) for side in ("reference", "candidate")]
    if all(are_arrays):
        return None
    if any(are_arrays):
        raise InputError("one side is a file of transcripts, and the other a model's outputs; give two of one kind")
    sides = {side: _read(side, job, ANSWER_HEADINGS) for side in ("reference", "candidate")}
    dataset = _open_truths(job) if "dataset" in job.inputs else None
    has_ids = dataset is not None and dataset.description.has_ids
    known = dataset.ids() if dataset and has_ids else sides["reference"].rows.ids
    recordings = []
    for side, found in sides.items():
        rows, has_ids = named_as(found, known.astype(str).tolist(), side)
        assert rows.targets is not None
        texts = replace(rows, arrays={"transcript": rows.targets}, targets=None, columns={})
        recordings.append(Recording(InMemory(texts, has_ids)))
    return Pairing(recordings[0], recordings[1], dataset)


def _read(argument: str, job: Job, headings: tuple[str, ...]) -> Transcripts:
    if (found := read_transcripts(job.inputs[argument].path, job.note, headings)) is None:
        raise InputError(f"{argument} holds no transcripts; give a table, or a file with a line for each recording")
    return found


def _open_truths(job: Job) -> Source:
    """The sound itself is not needed."""
    if holds_arrays(job.inputs["dataset"]):
        return open_dataset(job.inputs["dataset"], job.note, task=SPEECH)
    found = _read("dataset", job, TRANSCRIPT_HEADINGS)
    rows, has_ids = named_as(found, found.rows.ids.astype(str).tolist(), "dataset")
    return InMemory(replace(rows, fingerprints=hash_rows(rows.ids.astype(np.str_))), has_ids)
