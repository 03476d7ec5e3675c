"""Comparing two recordings in one pass over their samples, in memory that hardly grows with their number."""

import numpy as np

from airflow_plugin.core.converters.calibration import calibration_fingerprints
from airflow_plugin.core.data.blocks import Block, join_arrays
from airflow_plugin.core.documents.evaluation import Evaluation, OutputErrors
from airflow_plugin.core.documents.model import Calibration, ModelFacts
from airflow_plugin.core.evaluation.findings import diagnose
from airflow_plugin.core.evaluation.layer_errors import compare_layers
from airflow_plugin.core.evaluation.lineup import Lineup
from airflow_plugin.core.evaluation.output_errors import ErrorSums
from airflow_plugin.core.evaluation.output_pairing import real_values
from airflow_plugin.core.evaluation.own_metric import OwnMetric
from airflow_plugin.core.evaluation.pictures import add_pictures
from airflow_plugin.core.evaluation.sample_pairing import AlignedSource, in_step
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.specs.judging import EvaluateSpec
from airflow_plugin.core.tasks.metrics import Evidence
from airflow_plugin.core.tasks.table import choose_task
from airflow_plugin.core.tasks.task import Task, TaskSetting

_VALUES_AT_ONCE = 1 << 16
"""Few enough that the intermediate arrays stay in the processor's cache."""


def compare_recordings(lineup: Lineup, calibration: Calibration | None, spec: EvaluateSpec, job: Job) -> Evaluation:
    if calibration:
        lineup.check_classes_of("the calibration set", calibration.classes)
    task = choose_task(TaskSetting(lineup.reference.source, lineup.labels, lineup.class_names, spec, job.note))
    tally = _Tally(lineup, task, OwnMetric(spec.metric) if spec.metric else None)
    tally.read_all_samples(job)
    evaluation = _assemble(lineup, tally, calibration, job)
    if task:
        task.add_results(evaluation, join_arrays(tally.reference_evidence), join_arrays(tally.candidate_evidence))
    if lineup.dataset:
        add_pictures(evaluation.flips, lineup.dataset)
    evaluation.findings = diagnose(evaluation)
    return evaluation


class _Tally:
    """What has been gathered from the samples so far."""

    def __init__(self, lineup: Lineup, task: Task | None, own_metric: OwnMetric | None) -> None:
        self._lineup, self._task, self.own_metric = lineup, task, own_metric
        limits = lineup.candidate.model.structure.output_limits if lineup.candidate.model else {}
        self._errors = {pair.reference.name: ErrorSums(limits.get(pair.candidate.name)) for pair in lineup.output_pairs}
        self.reference_evidence: list[Evidence] = []
        self.candidate_evidence: list[Evidence] = []
        self.count = 0

    def read_all_samples(self, job: Job) -> None:
        lineup = self._lineup
        streams = [lineup.reference.source.read(), lineup.candidate_outputs.read()]
        if lineup.dataset and self.own_metric:  # Only the user's function needs the models' inputs.
            streams.append(lineup.dataset.read())
        for blocks in in_step(streams, _VALUES_AT_ONCE):
            self._add(*blocks)
            job.progress(self.count, lineup.reference.source.count)

    def _add(self, reference_block: Block, candidate_block: Block, inputs: Block | None = None) -> None:
        reference, candidate = real_values(self._lineup.output_pairs, reference_block, candidate_block)
        rows = slice(self.count, self.count + len(reference_block))
        labels = None if self._lineup.labels is None else self._lineup.labels[rows]
        for name, errors in self._errors.items():
            errors.add(reference_block.ids, reference[name], candidate[name])
        if self._task:
            self.reference_evidence.append(self._task.evidence(reference, labels))
            self.candidate_evidence.append(self._task.evidence(candidate, labels))
        if self.own_metric:
            self.own_metric.add(reference, candidate, inputs.arrays if inputs else {}, labels)
        self.count = rows.stop

    def output_errors(self) -> dict[str, OutputErrors]:
        probabilities = self._task.probability_outputs if self._task else ()
        return {name: errors.result(name in probabilities) for name, errors in self._errors.items()}


def _assemble(lineup: Lineup, tally: _Tally, calibration: Calibration | None, job: Job) -> Evaluation:
    """Return the evaluation without the task's part. The calibration set is described once, and in brief."""
    reference, candidate = lineup.reference, lineup.candidate
    recorded_on = [recording.index.dataset_digest for recording in (reference, candidate) if recording.index]
    given_dataset = job.inputs["dataset"].origin.digest if lineup.dataset else None
    return Evaluation(
        count=tally.count,
        labelled=lineup.labels is not None,
        synthetic=lineup.is_synthetic,
        classes=lineup.class_names,
        dataset_digest=recorded_on[0] if recorded_on else given_dataset,
        same_dataset=len(set(recorded_on)) < 2,
        settings=candidate.index.settings if candidate.index else {},
        reference=_without_calibration(reference.model),
        candidate=_without_calibration(candidate.model),
        calibration=calibration.model_copy(update={"fingerprints": "", "classes": None}) if calibration else None,
        inputs=candidate.index.inputs if candidate.index else {},
        outputs=tally.output_errors(),
        metric=tally.own_metric.result() if tally.own_metric else None,
        # Each recording traced its own first samples, which are the same ones only if the two are in step.
        layers=compare_layers(reference, candidate) if lineup.candidate_outputs.order is None else [],
        calibration_overlap=_count_overlap(calibration, lineup.dataset),
    )


def _without_calibration(model: ModelFacts | None) -> ModelFacts | None:
    return model.model_copy(update={"calibration": None}) if model else None


def _count_overlap(calibration: Calibration | None, dataset: AlignedSource | None) -> int | None:
    if calibration is None or dataset is None:
        return None
    return int(np.isin(dataset.catalog.source_fingerprints(), calibration_fingerprints(calibration)).sum())
