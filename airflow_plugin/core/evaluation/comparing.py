"""From two recordings that are lined up to their evaluation."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.converters.calibration import calibration_fingerprints
from airflow_plugin.core.data.blocks import join_arrays
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.model import Calibration, ModelFacts
from airflow_plugin.core.evaluation.findings import diagnose
from airflow_plugin.core.evaluation.layer_errors import compare_layers
from airflow_plugin.core.evaluation.lineup import Lineup
from airflow_plugin.core.evaluation.pictures import add_pictures
from airflow_plugin.core.evaluation.sample_content import (
    compare_recorded_content,
    input_fingerprints,
    refuse_other_dataset,
)
from airflow_plugin.core.evaluation.tally import Tally
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.recording.reading import Recording
from airflow_plugin.core.specs.judging import EvaluateSpec


def compare_recordings(lineup: Lineup, calibration: Calibration | None, spec: EvaluateSpec, job: Job) -> Evaluation:
    if calibration:
        lineup.check_classes_of("the calibration set", calibration.classes)
    if lineup.dataset and "different_data" not in (spec.ignore or ()):
        refuse_other_dataset(lineup, job.inputs["dataset"].origin.digest)
    tally = Tally(lineup, spec, job)
    tally.read_all_samples()
    evaluation = _assemble(lineup, tally, calibration, job)
    if tally.task:
        tally.task.add_results(evaluation, join_arrays(tally.reference_evidence), join_arrays(tally.candidate_evidence))
    for flip in evaluation.flips:  # The task saw only the distinct samples, and numbered those.
        flip.row = flip.row if tally.rows is None else int(tally.rows[flip.row])
    if lineup.dataset:
        add_pictures(evaluation.flips, lineup.dataset)
    evaluation.findings = diagnose(evaluation)
    evaluation.left_out = list(_diagnoses_left_out(lineup, evaluation))
    return evaluation


def _assemble(lineup: Lineup, tally: Tally, calibration: Calibration | None, job: Job) -> Evaluation:
    """Return the evaluation without the task's part. The calibration set is described once, and in brief."""
    reference, candidate = lineup.reference, lineup.candidate
    recorded_on = [recording.index.dataset_digest for recording in (reference, candidate) if recording.index]
    given_dataset = job.inputs["dataset"].origin.digest if lineup.dataset else None
    content = compare_recorded_content(lineup)
    return Evaluation(
        count=tally.count,
        copies=None if tally.rows is None else reference.source.total() - tally.count,
        distinct_outputs=tally.distinct_outputs(),
        labelled=lineup.labels is not None,
        synthetic=lineup.is_synthetic,
        classes=lineup.class_names,
        dataset_digest=recorded_on[0] if recorded_on else given_dataset,
        same_dataset=content.is_same,
        different_samples=content.different_samples,
        only_reference_is_quantized=_is_quantized(reference) and not _is_quantized(candidate),
        settings=candidate.index.settings if candidate.index else {},
        reference=_without_calibration(reference.model),
        candidate=_without_calibration(candidate.model),
        calibration=calibration.model_copy(update={"fingerprints": "", "classes": None}) if calibration else None,
        inputs=candidate.index.inputs if candidate.index else {},
        outputs=tally.output_errors(),
        worst_cosines=tally.worst_cosines(),
        metric=tally.own_metric.result() if tally.own_metric else None,
        # Each recording traced its own first samples, which are the same ones only if the two are in step.
        layers=compare_layers(reference, candidate) if lineup.candidate_outputs.order is None else [],
        calibration_overlap=_count_overlap(calibration, lineup),
    )


def _is_quantized(recording: Recording) -> bool:
    if recording.model:
        return recording.model.structure.quantized
    return any(tensor.scale for tensor in recording.source.description.tensors)


def _without_calibration(model: ModelFacts | None) -> ModelFacts | None:
    return model.model_copy(update={"calibration": None}) if model else None


def _count_overlap(calibration: Calibration | None, lineup: Lineup) -> int | None:
    samples = input_fingerprints(lineup) if calibration else None
    if calibration is None or samples is None:
        return None
    return int(np.isin(samples, calibration_fingerprints(calibration)).sum())


def _diagnoses_left_out(lineup: Lineup, evaluation: Evaluation) -> Iterator[str]:
    plain_sides = [side for side in ("reference", "candidate") if getattr(lineup, side).index is None]
    if plain_sides:
        lacking = "errors by layer"
        if "candidate" in plain_sides:
            lacking += ", input ranges, clipping and saturation"
        yield (
            f"The diagnosis leaves out {lacking}, since a plain file of outputs does not describe its model. "
            f"To get them, give the {' and the '.join(plain_sides)} as the URI that `quantgate record` prints."
        )
    if plain_sides and lineup.dataset is None and evaluation.copies is None:
        yield "Copies of a sample and overlap with the calibration set are not looked for, since no dataset was given."
