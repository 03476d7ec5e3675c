"""Adding what unlabelled samples show to an evaluation, and asking for the labels that it still lacks."""

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.evaluation import Evaluation, Unlabelled
from airflow_plugin.core.documents.labels import LIST_FILE, PAGE_FILE, Labels, LabelsFile
from airflow_plugin.core.documents.model import Calibration
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.evaluate.labelling import Classes, known_labels, list_to_label
from airflow_plugin.core.stages.evaluate.labelling_page import Question, labelling_page
from airflow_plugin.core.stages.evaluate.pairing import Pairing
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.evaluate.unlabelled import (
    Answered,
    answered,
    bound_the_drop,
    misfit_of_the_labels,
    rank,
    rows_that_may_judge,
    sample_hashes,
    sample_name,
    why_unlike,
)
from airflow_plugin.core.tasks.class_scores import names_of_classes
from airflow_plugin.core.tasks.decisions import agreement_by_class
from airflow_plugin.core.tasks.task import Task

_MOST_LISTED = 10_000


class Labelling:
    """It serves both recordings of a candidate whose answers depend on the batch, so that they share one list."""

    def __init__(self, spec: EvaluateSpec, job: Job) -> None:
        self._spec, self._job = spec, job
        self._open: dict[str, Question] = {}
        self._asked_of: tuple[Pairing, Classes, Labels] | None = None

    def add_to(
        self,
        evaluation: Evaluation,
        task: Task | None,
        pairing: Pairing,
        rows: Array | None,
        pool: Pairing | None,
        calibration: Calibration | None,
    ) -> None:
        """`pool` holds the unlabelled samples, unless `pairing` does."""
        if evaluation.labelled != (pool is not None):
            raise InputError(
                "the samples have labels already; give others as unlabelled, with both models' recordings of them"
                if evaluation.labelled
                else "dataset has no labels; give it as unlabelled, and leave dataset out"
            )
        if task is None or task.decided is None:
            self._say_that_they_bound_nothing(evaluation, pool)
            return
        own = answered(pairing, task, rows, self._spec)
        if pool and not len(rows := rows_that_may_judge(pool, pairing, calibration, self._spec)):
            raise InputError("unlabelled has only samples that are labelled, or that were calibrated or tuned on")
        unlabelled, labelled = (answered(pool, task, rows, self._spec), own) if pool else (own, None)
        names = names_of_classes(evaluation.classes, pairing.card, task.class_count)
        has_flags = own.reference.decisions.dtype == bool
        classes = Classes(task.class_count, names, has_flags)
        given = self._labels_for(unlabelled, classes)
        disagreements = unlabelled.disagreements()
        evaluation.unlabelled_data = facts = Unlabelled(
            samples=len(unlabelled.rows),
            digest=pool.reference.index.dataset_digest if pool and pool.reference.index else None,
            disagreements=len(disagreements),
            labelled=sum(name in given for name, _ in disagreements),
        )
        if labelled:  # They can show damage that the labelled samples do not, whether or not the two are pooled.
            facts.non_finite, sides = unlabelled.non_finite, (unlabelled.reference, unlabelled.candidate)
            by_class = agreement_by_class(sides[0].decisions, sides[1].decisions, classes.names, unlabelled.groups)
            evaluation.measurements += [found.model_copy(update={"is_side": True}) for found in by_class]
        if labelled and (difference := why_unlike(labelled, unlabelled)):
            facts.are_unlike, facts.why_unused = True, f"they seem to come from another source: {difference}"
            return
        self._ask_for([item for item in disagreements if item[0] not in given], unlabelled)
        evaluation.findings[:0] = filter(None, [misfit_of_the_labels(unlabelled, given, task.class_count)])
        metric = next((found for found in evaluation.measurements_of("whole") if found.name == task.decided.name), None)
        if metric is None:
            metric = task.decided.model_copy(update={"by_labels": False}).measured(None, None)
            evaluation.measurements.insert(0, metric)
            facts.has_one_answer = bool((own.reference.decisions == own.reference.decisions[0]).all())
        metric.drops, metric.is_side = bound_the_drop(unlabelled, given, labelled, metric.drops), False

    def _say_that_they_bound_nothing(self, evaluation: Evaluation, pool: Pairing | None) -> None:
        if pool:
            metric = evaluation.main_metric.title if evaluation.main_metric else "loss of this model"
            why = f"disagreements do not bound the {metric}"
            evaluation.unlabelled_data = Unlabelled(samples=pool.reference.source.total(), why_unused=why)
        elif not evaluation.metrics:
            why = f"only decisions can be bounded; if this model makes some, add {option('task', 'binary')}"
            evaluation.unlabelled_data = Unlabelled(samples=evaluation.count, why_unused=why)

    def _labels_for(self, unlabelled: Answered, classes: Classes) -> dict[str, Array]:
        names = map(sample_name, sample_hashes(unlabelled.pairing).tolist())
        by_id = dict(zip(_ids(unlabelled.pairing), names, strict=True))
        known, new = known_labels(classes, by_id, self._job)
        self._asked_of = unlabelled.pairing, classes, new
        return {name: classes.as_decisions(numbers) for name, numbers in known.items()}

    def _ask_for(self, disagreements: list[tuple[str, int]], unlabelled: Answered) -> None:
        ids = _ids(unlabelled.pairing)
        for name, place in disagreements[:_MOST_LISTED]:
            both = np.stack([side.decisions[place] for side in (unlabelled.reference, unlabelled.candidate)])
            answers = np.flatnonzero(both.any(axis=0)) if both.dtype == bool else np.unique(both[both >= 0])
            row = int(unlabelled.rows[place])
            self._open.setdefault(name, Question(ids[row], row, answers.tolist()))

    def write_into_the_output(self, evaluation: Evaluation) -> None:
        if self._asked_of is None:
            return
        (pairing, classes, new), job = self._asked_of, self._job
        asked = {name: self._open[name] for name in sorted(self._open, key=rank)}
        for each in filter(None, (evaluation, evaluation.in_batches)):
            if each.unlabelled_data:
                each.unlabelled_data.to_label = len(asked)
        questions = list(asked.values())
        LabelsFile(labels=new, asked={question.id: name for name, question in asked.items()}).write_into(job.output)
        (job.output / LIST_FILE).write_bytes(list_to_label([question.id for question in questions]))
        if questions and pairing.dataset and job.context.keeps_samples:
            page = labelling_page(
                questions, classes, pairing.dataset, job.inputs.get("unlabelled") or job.inputs["dataset"]
            )
            (job.output / PAGE_FILE).write_text(page, encoding="utf-8")


def _ids(pairing: Pairing) -> list[str]:
    """A plain file of outputs has only row numbers, where the dataset may know the files' names."""
    dataset, source = pairing.dataset, pairing.reference.source
    ids = dataset.in_order(dataset.source.ids()) if dataset and not source.description.has_ids else source.ids()
    return list(map(str, ids.tolist()))
