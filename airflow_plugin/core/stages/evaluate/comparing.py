"""From two recordings that are lined up to their evaluation."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array, fingerprints_from_text, slice_arrays
from airflow_plugin.core.data.source import column_names
from airflow_plugin.core.documents.evaluation import CLASS_COLUMN, CLASS_NAMES, Evaluation
from airflow_plugin.core.documents.measurements import Measurement, Scope, class_name
from airflow_plugin.core.documents.model import Calibration
from airflow_plugin.core.job import Job
from airflow_plugin.core.metrics.definitions import RANK, finite_or_none
from airflow_plugin.core.metrics.intervals import has_interval
from airflow_plugin.core.metrics.resampling import compare_metric, rank_by_content
from airflow_plugin.core.stages.evaluate.disagreeing import Labelling
from airflow_plugin.core.stages.evaluate.examples import add_pictures, worst_examples
from airflow_plugin.core.stages.evaluate.findings import diagnose
from airflow_plugin.core.stages.evaluate.layers import compare_layers
from airflow_plugin.core.stages.evaluate.pairing import Pairing
from airflow_plugin.core.stages.evaluate.reading import Totals
from airflow_plugin.core.stages.evaluate.samples import (
    Column,
    calibrated_on,
    compare_recorded_content,
    input_fingerprints,
    read_column,
    refuse_other_dataset,
    tuned_on,
)
from airflow_plugin.core.stages.evaluate.setup import describe_setup
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.record.reading import Recording
from airflow_plugin.core.tasks.decisions import at_threshold
from airflow_plugin.core.tasks.task import MisfitError, Paired, Task

_MAX_SLICES = 1000
_TASK_SETTINGS = {"task", "threshold", "decoder", "group_by", "slice_by"}
_UNDEFINED_SLICES_NOTED = 5


def measure(task: Task, paired: Paired, groups: Array | None, class_names: list[str] | None) -> Iterator[Measurement]:
    """Yield all but the slices. `groups` has a number for each row of the evidence."""
    chances = task.chance(paired.reference)
    compared = [compare_metric(definition, paired.reference, paired.candidate, groups) for definition in task.metrics]
    for metric, _ in compared:
        if metric.drops and paired.first_rows is not None:
            metric.drops.are_groups = True
        if metric.drops:
            metric.drops.counted_as = None if groups is not None else paired.counted_as
        if metric.name in chances:
            metric.chance = finite_or_none(chances[metric.name])
        yield metric
    if task.class_counts and compared:
        sizes = np.count_nonzero(paired.reference[task.class_counts], axis=0).tolist()
        for label, metric in compared[0].by_class.items():
            name = class_name(class_names, label) or str(label)
            metric.scope = Scope(kind="class", column=CLASS_COLUMN, value=name, samples=sizes[label])
            yield metric
    yield from task.more_measurements(paired, groups)


def measure_slices(
    name: str, column: Column, task: Task, paired: Paired, groups: Array | None
) -> Iterator[Measurement]:
    if len(column.values) > _MAX_SLICES:
        raise InputError(
            f'slice_by is "{name}", which has {len(column.values):,} different values, and {_MAX_SLICES:,} is the '
            "most; if it marks samples that belong together, give it as group_by"
        )
    for place, value in enumerate(column.values):
        if (rows := np.flatnonzero(column.places == place)).size:
            sides = slice_arrays(paired.reference, rows), slice_arrays(paired.candidate, rows)
            main, *decisions = (
                compare_metric(definition, *sides, None if groups is None else groups[rows]).overall
                for definition in (task.metrics[0], *task.decision_metrics)
            )
            main.why_undefined = task.why_undefined if main.reference is None else None
            for found in (main, *at_threshold(decisions)):
                found.scope = Scope(kind="slice", column=name, value=value, samples=len(rows))
                yield found


def by_row_of_evidence(cells: Array, paired: Paired, argument: str) -> Array:
    """Return a column for the rows of evidence, each of which may stand for several samples that must then agree."""
    if paired.first_rows is None:
        return cells
    assert paired.units is not None
    if not np.all((cells[paired.first_rows][paired.units] == cells) | (paired.units < 0)):
        raise InputError(f"{argument} names a column that varies among the windows that make up one score")
    return np.asarray(cells[paired.first_rows])


def compare_recordings(
    pairing: Pairing, calibration: Calibration | None, spec: EvaluateSpec, job: Job, pool: Pairing | None = None
) -> Evaluation:
    """`pool` holds unlabelled samples, where those of `pairing` have labels."""
    labelling = Labelling(spec, job)
    evaluation = _compare(pairing, calibration, spec, job, pool, labelling)
    if in_batches := pairing.in_batches():
        evaluation.in_batches = _compare(
            in_batches, calibration, spec, job, pool and (pool.in_batches() or pool), labelling
        )
    labelling.write_into_the_output(evaluation)
    return evaluation


def _compare(
    pairing: Pairing,
    calibration: Calibration | None,
    spec: EvaluateSpec,
    job: Job,
    pool: Pairing | None,
    labelling: Labelling,
) -> Evaluation:
    if calibration:
        pairing.check_classes_of("the calibration set", calibration.classes)
    if pairing.dataset and "different_data" not in (spec.ignore or ()):
        refuse_other_dataset(pairing, _dataset_digest(job))
    was_calibrated_on = calibrated_on(calibration, pairing, spec.group_by) if calibration else None
    were_set_aside = bool(calibration and calibration.set_aside)
    is_allowed = "calibration_overlap" in (spec.ignore or ()) and not were_set_aside
    counts_those = was_calibrated_on is None or is_allowed
    totals = Totals(pairing, spec, job, None if counts_those else was_calibrated_on)
    columns = _columns_to_slice_by(pairing, totals, spec)
    try:
        totals.read_all_samples()
        evaluation = _assemble(pairing, totals, calibration, job)
        if was_calibrated_on is not None:
            evaluation.calibration_overlap = int(was_calibrated_on.sum())
            is_all = bool((was_calibrated_on | pairing.is_background).all())
            evaluation.only_calibration_samples = is_all and not counts_those
        evaluation.task_settings = spec.model_dump(include=_TASK_SETTINGS, exclude_none=True)
        if totals.task:
            _add_task_results(evaluation, totals, pairing, columns, job)
    except MisfitError as misfit:
        raise type(misfit)(f"the task {totals.task and totals.task.name} does not fit: {misfit}") from None
    for flip in evaluation.flips:  # The task saw only the distinct samples, and numbered those.
        flip.row = flip.row if totals.rows is None else int(totals.rows[flip.row])
    if pairing.dataset:
        add_pictures(evaluation.flips, pairing.dataset)
    evaluation.findings = diagnose(evaluation)
    evaluation.left_out += _diagnoses_left_out(pairing, evaluation)
    if totals.missing_values:
        samples = f", as are the {totals.unlabelled:,} samples that have no other" if totals.unlabelled else ""
        evaluation.left_out.append(
            f"{totals.missing_values:,} values of the labels are missing, and are left out{samples}."
        )
    if uncompared := [name for name in evaluation.outputs if name in totals.incomparable_outputs]:
        evaluation.left_out.append(
            f"The raw values of {quoted(uncompared)} are not compared, since their differences mean nothing."
        )
    evaluation.setup = {**dict(describe_setup(evaluation, pairing)), **(totals.task.setup if totals.task else {})}
    if spec.counts_disagreements:
        labelling.add_to(evaluation, totals.task, pairing, totals.rows, pool, calibration)
    return evaluation


def _columns_to_slice_by(pairing: Pairing, totals: Totals, spec: EvaluateSpec) -> dict[str, Column | None]:
    """Read the columns first, so that a misspelt one costs no time. None stands for the task's own classes."""
    if spec.slice_by and not (totals.task and totals.task.metrics):
        raise InputError(
            "slice_by needs a metric to judge the slices by: give a dataset with labels"
            + ", or set task" * (totals.task is None)
        )
    own_classes = CLASS_NAMES if totals.task and totals.task.class_counts else ()
    usual = totals.task.usual_slices if totals.task else ()
    at_hand = column_names(pairing.dataset.source) if pairing.dataset else []
    return {
        name: None if name in own_classes else read_column(pairing, name, "slice_by").of_rows(totals.rows)
        for name in (*(spec.slice_by or ()), *usual)
        if name in at_hand or name not in usual
    }


def _add_task_results(
    evaluation: Evaluation, totals: Totals, pairing: Pairing, columns: dict[str, Column | None], job: Job
) -> None:
    task, paired = totals.task, totals.take_evidence()
    assert task
    evaluation.task, evaluation.scores_output = task.name, task.output
    evaluation.classes = task.class_names or evaluation.classes
    groups = None if totals.groups is None else by_row_of_evidence(totals.groups, paired, "group_by")
    if groups is not None and pairing.is_background.any():
        evaluation.groups = len(np.unique(groups))
    if groups is not None and len(np.unique(groups)) == len(groups):
        groups = None  # Each row is a group of its own.
    sample_rows = np.arange(totals.count) if totals.rows is None else totals.rows
    sample_rows = sample_rows if paired.first_rows is None else sample_rows[paired.first_rows]
    inputs = input_fingerprints(pairing)
    paired.reference[RANK] = rank_by_content(
        paired.reference, paired.candidate, None if inputs is None else inputs[sample_rows]
    )
    evaluation.measurements = list(measure(task, paired, groups, evaluation.classes))
    for name in task.usual_slices:
        if name in paired.reference and name not in columns:
            columns[name] = Column.of(paired.reference[name])
    for name, column in columns.items():
        if column is None:
            evaluation.measurements += [
                found.model_copy(update={"scope": found.scope.model_copy(update={"kind": "slice"})})
                for found in evaluation.measurements_of("class")
                if not found.is_side
            ]
        else:
            column = Column(column.values, by_row_of_evidence(column.places, paired, "slice_by"))
            if name in evaluation.task_settings.get("slice_by", ()):
                evaluation.measurements += measure_slices(name, column, task, paired, groups)
            elif (
                1 < len(column.values) <= _MAX_SLICES
            ):  # Nobody asked, so nobody is warned of those that are too small.
                slices = measure_slices(name, column, task, paired, groups)
                evaluation.measurements += (found for found in slices if has_interval(found.drops))
    for found in [found for found in evaluation.measurements if found.why_undefined][:_UNDEFINED_SLICES_NOTED]:
        job.note(f"{found.scope.title} has no {found.title}, since {found.why_undefined}")
    task.add_results(evaluation, paired.reference, paired.candidate)
    evaluation.examples = list(worst_examples(task, paired, pairing, sample_rows))


def _assemble(pairing: Pairing, totals: Totals, calibration: Calibration | None, job: Job) -> Evaluation:
    """Return the evaluation without the task's part. The calibration set is described once, and in brief."""
    reference, candidate = pairing.reference, pairing.candidate
    recorded_on = [recording.index.dataset_digest for recording in (reference, candidate) if recording.index]
    given_dataset = _dataset_digest(job) if pairing.dataset else None
    content = compare_recorded_content(pairing)
    tuning = candidate.model.tuning_fingerprints if candidate.model else ""
    return Evaluation(
        count=totals.count - int(pairing.is_background.sum()),
        copies=totals.copies,
        calibration_left_out=reference.source.total() - totals.count - (totals.copies or 0) - totals.unlabelled,
        unlabelled=totals.unlabelled,
        identical_outputs=totals.are_identical,
        are_whole_numbers=totals.are_identical and totals.are_whole_numbers,
        measurements=[],
        distinct_outputs=totals.distinct_outputs(),
        groups=None if totals.groups is None else len(np.unique(totals.groups)),
        labelled=pairing.labels is not None or pairing.targets is not None,
        synthetic=pairing.is_synthetic,
        classes=pairing.class_names,
        dataset_digest=recorded_on[0] if recorded_on else given_dataset,
        same_dataset=content.is_same,
        different_samples=content.different_samples,
        only_reference_is_quantized=_is_quantized(reference) and not _is_quantized(candidate),
        settings=candidate.index.settings if candidate.index else {},
        target=candidate.index.target if candidate.index else None,
        reference=reference.model and reference.model.without_its_samples(),
        candidate=candidate.model and candidate.model.without_its_samples(),
        calibration=calibration.model_copy(update={"fingerprints": "", "classes": None}) if calibration else None,
        batches=candidate.index.batches if candidate.index else None,
        inputs=candidate.index.inputs if candidate.index else {},
        can_overflow=bool(candidate.index and candidate.index.can_overflow),
        outputs=totals.output_errors(),
        worst_cosines=totals.worst_cosines(),
        metric=totals.own_metric.result() if totals.own_metric else None,
        # Each recording traced its own first samples, which are the same ones only if the two are in step.
        layers=compare_layers(reference, candidate) if pairing.candidate_outputs.order is None else [],
        calibration_overlap=None,
        tuning_overlap=int(tuned_on(pairing, fingerprints_from_text(tuning)).sum()) if tuning else 0,
    )


def _dataset_digest(job: Job) -> str:
    return (job.inputs.get("dataset") or job.inputs["unlabelled"]).origin.digest


def _is_quantized(recording: Recording) -> bool:
    if recording.model:
        return recording.model.structure.quantized
    return any(tensor.scale for tensor in recording.source.description.tensors)


def _diagnoses_left_out(pairing: Pairing, evaluation: Evaluation) -> Iterator[str]:
    plain_sides = [side for side in ("reference", "candidate") if getattr(pairing, side).index is None]
    if plain_sides:
        lacking = "errors by layer"
        if "candidate" in plain_sides:
            lacking += ", input ranges, clipping and saturation"
        yield (
            f"The diagnosis leaves out {lacking}, since a plain file of outputs does not describe its model. "
            f"To get them, give the {' and the '.join(plain_sides)} as the URI that `quantgate record` prints."
        )
    if plain_sides and pairing.dataset is None and evaluation.copies is None:
        yield "Copies of a sample and overlap with the calibration set are not looked for, since no dataset was given."
