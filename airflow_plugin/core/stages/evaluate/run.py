"""Compare a candidate's recording with a reference's."""

import math

from airflow_plugin.core.backends.calibration import describe_calibration
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.documents.dataset import SPEECH
from airflow_plugin.core.documents.evaluation import (
    Evaluation,
    EvaluationSummary,
    JudgedSlice,
    ModelSize,
    OutputErrors,
    OutputErrorsSummary,
    SampleCosine,
    Sizes,
)
from airflow_plugin.core.documents.measurements import Interval, Measurement
from airflow_plugin.core.documents.model import LANGUAGE_MODEL, Calibration, ModelFacts
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.harness import evaluate_harness_samples, holds_harness_samples
from airflow_plugin.core.metrics.intervals import (
    share_interval,
    widened_intervals,
    with_interval,
)
from airflow_plugin.core.stages.evaluate.comparing import compare_recordings
from airflow_plugin.core.stages.evaluate.on_host import compare_with_the_host
from airflow_plugin.core.stages.evaluate.pairing import Pairing
from airflow_plugin.core.stages.evaluate.samples import compare_recorded_content, refuse_other_dataset
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.evaluate.transcripts import pair_transcripts
from airflow_plugin.core.stages.evaluate.unlabelled import refuse_other_models
from airflow_plugin.core.stages.record.reading import Recording, open_recording
from airflow_plugin.core.store.inputs import LocalInput

_SLICES_LISTED = 100
_COLLAPSED_CHANNELS_LISTED = 20


def summarise_evaluation(evaluation: Evaluation) -> EvaluationSummary:
    metrics = [with_interval(metric) for metric in evaluation.metrics]
    accuracy, unlabelled = None, evaluation.unlabelled_data
    if evaluation.accuracy:  # With too few groups for an interval, any drop is possible.
        unknown = Interval(
            estimate=(evaluation.accuracy.lost - evaluation.accuracy.gained) / evaluation.count, lower=-1, upper=1
        )
        accuracy = evaluation.accuracy.summary(metrics[0].drop or unknown)
    return EvaluationSummary(
        count=evaluation.total,
        distinct=None if evaluation.copies is None else evaluation.total - evaluation.copies,
        judged=evaluation.count,
        accuracy=accuracy,
        groups=evaluation.groups,
        tokens=evaluation.language.tokens if evaluation.language else None,
        task=evaluation.task if metrics or evaluation.agreement is not None else None,
        metrics={metric.name: metric for metric in metrics},
        slices=list_slices(evaluation.measurements_of("slice"), 0.95)[:_SLICES_LISTED],
        threshold=evaluation.threshold,
        agreement=evaluation.agreement,
        agreement_interval=None
        if evaluation.agreement is None
        else share_interval(evaluation.agreement, evaluation.independent_count),
        confidence=evaluation.confidence,
        outputs={
            name: _in_brief(errors, evaluation.worst_cosines.get(name)) for name, errors in evaluation.outputs.items()
        },
        metric=evaluation.metric,
        size=Sizes(
            reference=_size(evaluation.reference), candidate=_size(evaluation.candidate), ratio=evaluation.size_ratio
        ),
        calibration_overlap=evaluation.calibration_overlap,
        synthetic=evaluation.synthetic,
        findings=evaluation.findings,
        left_out=evaluation.left_out,
        to_label=unlabelled.to_label if unlabelled else None,
        labelled=unlabelled.labelled if unlabelled else None,
        target=evaluation.target,
        on_host=evaluation.on_host,
        batches=evaluation.batches,
        in_batches=evaluation.in_batches and summarise_evaluation(evaluation.in_batches),
    )


def list_slices(measurements: list[Measurement], confidence: float) -> list[JudgedSlice]:
    """Return each slice's or class's main metric, worst first by the loss that it is shown to have."""
    listed = [
        JudgedSlice(
            **dict(found), column=found.scope.column, value=found.scope.value, samples=found.scope.samples, drop=drop
        )
        for found, drop in zip(measurements, widened_intervals(measurements, confidence), strict=True)
        if found.scope.value is not None and not found.is_side
    ]

    def badness(part: JudgedSlice) -> tuple[float, float]:
        return max(0, part.drop.lower if part.drop else 0), part.drops.mean if part.drops else -math.inf

    return sorted(listed, key=badness, reverse=True)


def _in_brief(errors: OutputErrors, worst_cosine: SampleCosine | None) -> OutputErrorsSummary:
    listed = errors.collapsed_channels[:_COLLAPSED_CHANNELS_LISTED]
    return OutputErrorsSummary.model_validate(
        dict(errors) | {"collapsed_channels": listed, "worst_cosine": worst_cosine}
    )


def _size(model: ModelFacts | None) -> ModelSize | None:
    if model is None:
        return None
    return ModelSize(bytes=model.size_bytes, compression_ratio=model.size_bytes / model.compressed_bytes)


def run(spec: EvaluateSpec, job: Job) -> EvaluationSummary:
    if holds_harness_samples(job.inputs["reference"]):
        if given := [name for name in ("dataset", "slice_by", "group_by", "metric") if getattr(spec, name)]:
            raise InputError(f"{given[0]} does not apply to the samples of lm-evaluation-harness; leave it out")
        evaluation = evaluate_harness_samples(job.inputs["reference"], job.inputs["candidate"])
    elif spec.task == LANGUAGE_MODEL:
        from airflow_plugin.core.stages.evaluate.language import evaluate_models_on_text

        evaluation = evaluate_models_on_text(spec, job)
    else:
        evaluation = _evaluate_recordings(spec, job)
    evaluation.write_into(job.output)
    return summarise_evaluation(evaluation)


def _evaluate_recordings(spec: EvaluateSpec, job: Job) -> Evaluation:
    if spec.max_tokens:
        raise InputError("max_tokens is for a language model; the texts of recordings are cut already")

    def paired(reference: str, candidate: str, dataset: str) -> Pairing:
        recordings = (_open_whole_recording(job.inputs[name]) for name in (reference, candidate))
        source = open_dataset(job.inputs[dataset], job.note, task=spec.task) if dataset in job.inputs else None
        return Pairing(next(recordings), next(recordings), source, spec.output_map)

    pool = paired("unlabelled_reference", "unlabelled_candidate", "unlabelled") if spec.unlabelled_reference else None
    pairing = pair_transcripts(job) if spec.task == SPEECH else None
    pairing = pairing or paired("reference", "candidate", "dataset" if pool or spec.dataset else "unlabelled")
    if pool:
        refuse_other_models(pool, pairing)
        if pool.dataset and "different_data" not in (spec.ignore or ()):
            refuse_other_dataset(pool, job.inputs["unlabelled"].origin.digest, "unlabelled")
        if compare_recorded_content(pool).different_samples:
            raise InputError("unlabelled_reference and unlabelled_candidate were recorded on different samples")
    calibration = _calibration_of(pairing.candidate, job)
    evaluation = compare_recordings(pairing, calibration, spec, job, pool)
    if evaluation.target:
        on_host = _open_whole_recording(job.inputs["on_host"]) if spec.on_host else None
        compare_with_the_host(evaluation, pairing, on_host, calibration, spec, job)
    return evaluation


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
