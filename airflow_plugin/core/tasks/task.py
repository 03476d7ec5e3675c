"""The interface of a task."""

import abc
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ClassVar, Self

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.specs.judging import EvaluateSpec, GateSpec
from airflow_plugin.core.tasks.metrics import Evidence, MetricDefinition


@dataclass(frozen=True)
class TaskSetting:
    """What a task may look at to decide whether it fits, and to set itself up."""

    reference: Source
    """The float model's outputs. `reference.description.tensors` gives their names and shapes."""
    labels: Array | None
    class_names: list[str] | None
    spec: EvaluateSpec
    note: Callable[[str], None]


class Task(abc.ABC):
    """One instance judges one pair of models. The static methods later read its result from a stored evaluation."""

    name: ClassVar[str]
    metrics: ClassVar[tuple[MetricDefinition, ...]]
    """The first is the main one, which the gate's accuracy budgets apply to."""
    probability_outputs: Collection[str] = ()
    """Outputs in which a channel may rightly be near 0 for every sample, and so has not collapsed."""

    @classmethod
    @abc.abstractmethod
    def if_it_fits(cls, setting: TaskSetting) -> Self | None:
        """Return the task, if these outputs and labels are of its kind."""

    @abc.abstractmethod
    def evidence(self, outputs: Arrays, labels: Array | None) -> Evidence:
        """Reduce a batch of one model's outputs, which are dequantised already, to what the metrics need."""

    def add_results(self, evaluation: Evaluation, reference: Evidence, candidate: Evidence) -> None:
        """Fill in the task's part of the evaluation, from both models' evidence for all samples."""
        evaluation.task = self.name
        evaluation.task_metrics = [metric.compare(reference, candidate) for metric in self.metrics]

    @staticmethod
    def sanity_checks(evaluation: Evaluation, spec: GateSpec) -> list[Check]:
        """Return the task's own checks, such as those that the reference must pass for a drop to mean anything."""
        return []

    @staticmethod
    def warnings(evaluation: Evaluation, spec: GateSpec) -> list[Finding]:
        """Return the reasons to doubt a pass that only this task can see."""
        return []

    @staticmethod
    def findings(evaluation: Evaluation) -> list[Finding]:
        """Return the likely causes of damage that only this task can see."""
        return []
