"""Compare a candidate's recording with a reference's."""

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.converters.calibration import describe_calibration
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.documents.evaluation import EvaluationSummary
from airflow_plugin.core.documents.model import Calibration
from airflow_plugin.core.evaluation.comparing import compare_recordings
from airflow_plugin.core.evaluation.lineup import Lineup
from airflow_plugin.core.evaluation.summary import summarise_evaluation
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.recording.reading import Recording, open_recording
from airflow_plugin.core.specs.judging import EvaluateSpec
from airflow_plugin.core.wording.errors import InputError, quoted


def run(spec: EvaluateSpec, job: Job) -> EvaluationSummary:
    reference = _open_whole_recording(job.inputs["reference"])
    candidate = _open_whole_recording(job.inputs["candidate"])
    dataset = open_dataset(job.inputs["dataset"], job.note) if "dataset" in job.inputs else None
    lineup = Lineup(reference, candidate, dataset, spec.output_map)
    evaluation = compare_recordings(lineup, _calibration_of(candidate, job), spec, job)
    evaluation.write_into(job.output)
    return summarise_evaluation(evaluation)


def _open_whole_recording(item: LocalInput) -> Recording:
    recording = open_recording(item)
    if recording.index and recording.index.shard_count > 1:
        raise InputError(f"{item.argument} is one of {recording.index.shard_count} shards; join them first")
    if names := [tensor.name for tensor in recording.source.description.tensors if "complex" in tensor.dtype]:
        raise InputError(
            f"{item.argument} has the complex outputs {quoted(names)}; give their real and imaginary parts"
        )
    return recording


def _calibration_of(candidate: Recording, job: Job) -> Calibration | None:
    """Describe the calibration set that was given, or else return what the candidate's model knows of its own."""
    if item := job.inputs.get("calibration"):
        return describe_calibration(item, open_dataset(item, job.note))
    return candidate.model.calibration if candidate.model else None
