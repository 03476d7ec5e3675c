"""One pass over the samples of two recordings, in memory that hardly grows with their number."""

import numpy as np

from airflow_plugin.core.data.blocks import Array, Block, fingerprint
from airflow_plugin.core.data.source import SomeRows
from airflow_plugin.core.documents.evaluation import OutputErrors, SampleCosine
from airflow_plugin.core.evaluation.lineup import Lineup
from airflow_plugin.core.evaluation.output_errors import ErrorSums
from airflow_plugin.core.evaluation.output_pairing import real_values
from airflow_plugin.core.evaluation.own_metric import OwnMetric
from airflow_plugin.core.evaluation.sample_content import first_of_each_sample
from airflow_plugin.core.evaluation.sample_pairing import in_step
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.specs.judging import EvaluateSpec
from airflow_plugin.core.tasks.metrics import Evidence
from airflow_plugin.core.tasks.table import choose_task
from airflow_plugin.core.tasks.task import TaskSetting

_VALUES_AT_ONCE = 1 << 16
"""Few enough that the intermediate arrays stay in the processor's cache."""


class Tally:
    """What has been gathered from the samples so far. Copies of a sample are passed over."""

    def __init__(self, lineup: Lineup, spec: EvaluateSpec, job: Job) -> None:
        self._lineup, self._job = lineup, job
        counts_copies = "identical_samples" in (spec.ignore or ())
        self.rows = None if counts_copies else first_of_each_sample(lineup)
        """The reference's rows that are judged. None stands for all, with no knowledge of which are copies."""
        self._output_hashes: list[Array] | None = [] if self.rows is None and not counts_copies else None
        self._reference, self._labels = lineup.reference.source, lineup.labels
        self._some_rows = None  # Slicing by row numbers copies, so it is done only where a row is left out.
        if self.rows is not None and len(self.rows) < self._reference.total():
            self._some_rows, self._reference = self.rows, SomeRows(self._reference, self.rows)
            self._labels = None if self._labels is None else self._labels[self.rows]
        self.task = choose_task(TaskSetting(self._reference, self._labels, lineup.class_names, spec, job.note))
        self.own_metric = OwnMetric(spec.metric) if spec.metric else None
        limits = lineup.candidate.model.structure.output_limits if lineup.candidate.model else {}
        self._errors = {pair.reference.name: ErrorSums(limits.get(pair.candidate.name)) for pair in lineup.output_pairs}
        self.reference_evidence: list[Evidence] = []
        self.candidate_evidence: list[Evidence] = []
        self.count = 0

    def read_all_samples(self) -> None:
        lineup = self._lineup
        streams = [self._reference.read(), lineup.candidate_outputs.read(self._some_rows)]
        if lineup.dataset and self.own_metric:  # Only the user's function needs the models' inputs.
            streams.append(lineup.dataset.read(self._some_rows))
        for blocks in in_step(streams, _VALUES_AT_ONCE):
            self._add(*blocks)
            self._job.progress(self.count, self._reference.count)

    def _add(self, reference_block: Block, candidate_block: Block, inputs: Block | None = None) -> None:
        reference, candidate = real_values(self._lineup.output_pairs, reference_block, candidate_block)
        rows = slice(self.count, self.count + len(reference_block))
        labels = None if self._labels is None else self._labels[rows]
        for name, errors in self._errors.items():
            errors.add(reference_block.ids, reference[name], candidate[name])
        if self.task:
            self.reference_evidence.append(self.task.evidence(reference, labels))
            self.candidate_evidence.append(self.task.evidence(candidate, labels))
        if self.own_metric:
            self.own_metric.add(reference, candidate, inputs.arrays if inputs else {}, labels)
        if self._output_hashes is not None:
            self._output_hashes.append(fingerprint(reference_block.arrays) + fingerprint(candidate_block.arrays))
        self.count = rows.stop

    def output_errors(self) -> dict[str, OutputErrors]:
        probabilities = self.task.probability_outputs if self.task else ()
        return {name: errors.result(name in probabilities) for name, errors in self._errors.items()}

    def worst_cosines(self) -> dict[str, SampleCosine]:
        return {name: errors.worst_cosine for name, errors in self._errors.items() if errors.worst_cosine}

    def distinct_outputs(self) -> int | None:
        """Count the different pairs of outputs, which is all that can hint at copies where the inputs are not known."""
        return len(np.unique(np.concatenate(self._output_hashes))) if self._output_hashes else None
