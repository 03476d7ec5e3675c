"""One pass over the samples of two recordings, which keeps only each sample's evidence."""

import math

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.user_code import load_function
from airflow_plugin.core.data.blocks import Array, Arrays, Block, fingerprint, is_text, row_count
from airflow_plugin.core.data.source import SomeRows
from airflow_plugin.core.documents.evaluation import OutputErrors, OwnMetricResult, SampleCosine
from airflow_plugin.core.documents.measurements import MetricLabel, PairedDrops
from airflow_plugin.core.job import Job
from airflow_plugin.core.metrics.definitions import Evidence, MeanOf, finite_or_none
from airflow_plugin.core.metrics.resampling import compare_metric
from airflow_plugin.core.stages.evaluate.output_errors import ErrorSums, FiniteCheck
from airflow_plugin.core.stages.evaluate.pairing import AlignedSource, Pairing, in_step, real_values
from airflow_plugin.core.stages.evaluate.samples import first_of_each_sample, groups_of
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.tasks.table import TASKS, choose_task
from airflow_plugin.core.tasks.task import Paired, TaskSetting, TooLittleDataError

_VALUES_AT_ONCE = 1 << 16
"""Few enough that the intermediate arrays stay in the processor's cache."""


class OwnMetric:
    def __init__(self, name: str, groups: Array | None) -> None:
        self._name, self._function, self._groups = name, load_function(name), groups
        self._scores: list[tuple[float, float]] = []
        """Kept only for samples in groups, which are not independent."""
        self._count = self._non_finite = 0
        self._mean_reference = self._mean_drop = self._drop_squares = 0.0
        self._lost = self._gained = 0
        self._is_hits_and_misses = True

    def add(self, reference: Arrays, candidate: Arrays, inputs: Arrays, labels: Array | None) -> None:
        for row in range(row_count(reference)):
            sample_inputs = _sample(inputs, row)
            label = None if labels is None else labels[row].item() if labels.ndim == 1 else labels[row]
            reference_score = self._score(_sample(reference, row), sample_inputs, label)
            self._add_scores(reference_score, self._score(_sample(candidate, row), sample_inputs, label))

    def _score(self, outputs: Arrays, inputs: Arrays, label: object) -> float:
        value = self._function(outputs, inputs, label)
        try:
            return float(value)
        except (TypeError, ValueError):
            raise InputError(f'"{self._name}" returned {value!r:.60}, but one number is needed') from None

    def _add_scores(self, reference: float, candidate: float) -> None:
        drop = reference - candidate
        self._count += 1
        if self._groups is not None:
            self._scores.append((reference, candidate))
        self._non_finite += not math.isfinite(drop)
        self._lost += drop > 0
        self._gained += drop < 0
        if not {reference, candidate} <= {0, 1}:
            self._is_hits_and_misses = False
        # Welford's updates, which keep a mean and a variance exact without holding the scores.
        self._mean_reference += (reference - self._mean_reference) / self._count
        step = drop - self._mean_drop
        self._mean_drop += step / self._count
        self._drop_squares += step * (drop - self._mean_drop)

    def result(self) -> OwnMetricResult:
        deviation = math.sqrt(max(0, self._drop_squares) / (self._count - 1)) if self._count > 1 else math.nan
        return OwnMetricResult(
            name=self._name,
            reference=finite_or_none(self._mean_reference),
            candidate=finite_or_none(self._mean_reference - self._mean_drop),
            drop=finite_or_none(self._mean_drop),
            deviation=finite_or_none(deviation),
            # Student's interval would have no width where such scores never disagree, so these get Tango's.
            lost_and_gained=(self._lost, self._gained) if self._is_hits_and_misses else None,
            non_finite=self._non_finite,
            grouped_drops=self._grouped_drops(),
        )

    def _grouped_drops(self) -> PairedDrops | None:
        if self._groups is None or self._non_finite:
            return None
        label = MetricLabel(name=self._name, title=self._name, unit="share" if self._is_hits_and_misses else "number")
        reference, candidate = ({"score": scores} for scores in np.array(self._scores).T)
        return compare_metric(MeanOf(label, "score"), reference, candidate, self._groups).overall.drops


def _sample(arrays: Arrays, row: int) -> Arrays:
    return {name: array[row] for name, array in arrays.items()}


class Totals:
    """What has been gathered from the samples so far. Copies of a sample are passed over."""

    def __init__(self, pairing: Pairing, spec: EvaluateSpec, job: Job, left_out: Array | None = None) -> None:
        """`left_out` marks further rows to pass over, unless that would leave none."""
        self._pairing, self._job = pairing, job
        dataset = pairing.dataset.source if pairing.dataset else None
        windows, groups = groups_of(pairing, None), groups_of(pairing, spec.group_by)
        counts_copies = "identical_samples" in (spec.ignore or ())
        self.rows = None if counts_copies else first_of_each_sample(pairing, groups)
        """The reference's rows that are judged. None stands for all."""
        self._output_hashes: list[Array] | None = [] if self.rows is None and not counts_copies else None
        self._reference = pairing.reference.source
        self.copies = None if self.rows is None else self._reference.total() - len(self.rows)
        self.missing_values = self.unlabelled = 0
        if pairing.targets and spec.task in TASKS and TASKS[spec.task].takes_gaps:
            self._leave_out_samples_with_no_label(pairing.targets)
        if left_out is not None:
            self._leave_out(left_out)
        self._some_rows = None  # Slicing by row numbers copies, so it is done only where a row is left out.
        if self.rows is not None and len(self.rows) < self._reference.total():
            self._some_rows, self._reference = self.rows, SomeRows(self._reference, self.rows)
        self._labels, self.groups, self._windows = map(self._judged, (pairing.labels, groups, windows))
        setting = TaskSetting(
            self._reference,
            self._labels,
            dataset,
            pairing.inputs,
            pairing.class_names,
            spec,
            job.note,
            pairing.card,
            pairing.pooling is not None,
        )
        self.task = choose_task(setting)
        self.own_metric = OwnMetric(spec.metric, self.groups) if spec.metric else None
        limits = pairing.candidate.model.structure.output_limits if pairing.candidate.model else {}
        self.incomparable_outputs = self.task.incomparable_outputs if self.task else ()
        self._errors = {
            before.name: FiniteCheck()
            if before.name in self.incomparable_outputs
            else ErrorSums(limits.get(after.name))
            for before, after in pairing.output_pairs
        }
        self.are_identical = self.are_whole_numbers = True
        self._evidence: tuple[Evidence, Evidence] = {}, {}
        self.count = 0

    def _leave_out(self, is_unwanted: Array) -> int:
        """Return how many more rows that drops. It drops none if none would be left."""
        rows = np.arange(len(is_unwanted)) if self.rows is None else self.rows
        if not 0 < (count := int(is_unwanted[rows].sum())) < np.count_nonzero(~self._pairing.is_background[rows]):
            return 0
        self.rows = rows[~is_unwanted[rows]]
        return count

    def _leave_out_samples_with_no_label(self, targets: AlignedSource) -> None:
        is_unlabelled = []
        for block in targets.read():
            gaps = np.isnan(block.arrays["label"]).reshape(len(block), -1)
            self.missing_values += int(gaps.sum())
            is_unlabelled.append(gaps.all(axis=1))
        if np.concatenate(is_unlabelled).all():
            raise TooLittleDataError("every label is missing; give a dataset whose labels are filled in")
        self.unlabelled = self._leave_out(np.concatenate(is_unlabelled))

    def _judged(self, column: Array | None) -> Array | None:
        return column if column is None or self._some_rows is None else column[self._some_rows]

    def read_all_samples(self) -> None:
        pairing = self._pairing
        streams = {"reference": self._reference.read(), "candidate": pairing.candidate_outputs.read(self._some_rows)}
        if pairing.dataset and (self.own_metric or (self.task and self.task.needs_inputs)):
            streams["inputs"] = pairing.dataset.read(self._some_rows)
        if pairing.targets:
            streams["targets"] = pairing.targets.read(self._some_rows)
        for blocks in in_step(list(streams.values()), _VALUES_AT_ONCE):
            more = {name: block.arrays for name, block in zip(streams, blocks, strict=True)}
            self._add(blocks[0], blocks[1], more.get("inputs", {}), more.get("targets", {}).get("label"))
            self._job.progress(self.count, self._reference.count)

    def _add(self, reference_block: Block, candidate_block: Block, inputs: Arrays, targets: Array | None) -> None:
        any_shape = [*self.incomparable_outputs, *(self.task.outputs_by_box if self.task else ())]
        reference, candidate = real_values(self._pairing.output_pairs, reference_block, candidate_block, any_shape)
        rows = slice(self.count, self.count + len(reference_block))
        labels = targets if self._labels is None else self._labels[rows]
        self._add_errors(reference_block.ids, reference, candidate)
        if self.task:
            both = self.task.evidence_of_both(reference, candidate, labels, inputs)
            for of_all, of_these in zip(self._evidence, both, strict=True):
                self._keep(of_these, of_all, rows)
        if self.own_metric:
            self.own_metric.add(reference, candidate, inputs, labels)
        if self._output_hashes is not None:
            self._output_hashes.append(fingerprint(reference_block.arrays) + fingerprint(candidate_block.arrays))
        self.count = rows.stop

    def _keep(self, of_these: Evidence, of_all: Evidence, rows: slice) -> None:
        """Joining pieces at the end would take their memory twice."""
        for name, array in of_these.items():
            if name not in of_all:
                of_all[name] = np.zeros((self._reference.total(), *array.shape[1:]), array.dtype)
            of_all[name] = of_all[name].astype(np.result_type(of_all[name], array), copy=False)
            of_all[name][rows] = array

    def _add_errors(self, ids: Array, reference: Arrays, candidate: Arrays) -> None:
        by_box = self.task.outputs_by_box if self.task else ()
        for name, errors in self._errors.items():
            if name not in by_box:
                errors.add(ids, reference[name], candidate[name])
            if self.are_identical:
                self.are_identical = np.array_equal(reference[name], candidate[name])
                self.are_whole_numbers &= is_text(reference[name]) or not (reference[name] % 1).any()
        if self.task and by_box:
            rows, places_before, places_after = self.task.pair_boxes(reference, candidate)
            for name in by_box if len(rows) else ():
                self._errors[name].add(
                    ids[rows], reference[name][rows, places_before], candidate[name][rows, places_after]
                )

    def take_evidence(self) -> Paired:
        """Return both models' evidence for all samples."""
        assert self.task
        sides, self._evidence = self._evidence, ({}, {})
        return self.task.combine(sides[0], sides[1], self.groups if self._windows is None else self._windows)

    def output_errors(self) -> dict[str, OutputErrors]:
        probabilities = self.task.probability_outputs if self.task else ()
        return {name: errors.result(name in probabilities) for name, errors in self._errors.items()}

    def worst_cosines(self) -> dict[str, SampleCosine]:
        return {name: errors.worst_cosine for name, errors in self._errors.items() if errors.worst_cosine}

    def distinct_outputs(self) -> int | None:
        """Count the different pairs of outputs, which is all that can hint at copies where the inputs are not known."""
        return len(np.unique(np.concatenate(self._output_hashes))) if self._output_hashes else None
