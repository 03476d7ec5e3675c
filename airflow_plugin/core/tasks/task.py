"""The interface of a task: a kind of model, with the metrics that measure it. A task never sees a budget."""

import abc
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar, NamedTuple

import numpy as np
from PIL import Image

from airflow_plugin.core.backends.feeding import dequantize
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array, Arrays, row_count, single_samples
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.evaluation import Evaluation, Finding, View
from airflow_plugin.core.documents.measurements import Measurement, MetricLabel
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.documents.tensor import Tensor, format_shape
from airflow_plugin.core.metrics.definitions import Evidence, MetricDefinition
from airflow_plugin.core.options.scoring import ScoringSpec

SAMPLES_TO_LOOK_AT = 32


class MisfitError(InputError):
    """The labels or the outputs are not those of the task. The message goes on from "the task does not fit:"."""


class TooLittleDataError(MisfitError):
    """More samples of the same kind could mend it."""


@dataclass(frozen=True)
class TaskSetting:
    """What a task may look at to decide whether it fits, and to set itself up."""

    reference: Source
    """The float model's outputs. `reference.description.tensors` gives their names and shapes."""
    labels: Array | None
    """Every sample's class number, if the labels are such."""
    dataset: Source | None
    inputs: list[Tensor]
    """The arrays that the models were fed, as far as they are known."""
    class_names: list[str] | None
    spec: ScoringSpec
    note: Callable[[str], None]
    card: ModelCard | None = None
    is_pooled: bool = False
    """Whether the outputs were pooled from token vectors."""

    @property
    def class_ids(self) -> list[int] | None:
        return self.dataset.description.class_ids if self.dataset else None

    @property
    def target(self) -> Tensor | None:
        """What each label is, where it is more than a class number: some values, a mask or boxes."""
        return self.dataset.description.target if self.dataset else None

    @property
    def has_text_labels(self) -> bool:
        return self.dataset is not None and self.dataset.description.has_text_labels

    def first_text_label(self) -> str:
        assert self.dataset
        return " ".join(np.ravel(next(self.dataset.read_targets())[0]).tolist())

    def is_unlabelled_for(self, task: str) -> bool:
        """Tell whether the data is known to have no labels, and the model to be of this kind."""
        is_named = (self.spec.task or (self.card and self.card.task)) == task
        return is_named and self.dataset is not None and self.labels is None and self.target is None

    def first_labels(self, needs: str) -> Array:
        """Return the labels of the first few samples, of whichever kind they are. `needs` says what the task takes."""
        if self.has_text_labels:
            raise MisfitError(f"it needs {needs}, but the labels are texts")
        if self.dataset and self.target:
            return next(self.dataset.read_targets())[:256]
        if self.labels is None:
            advice = "" if self.dataset else "; give dataset, since recordings keep only class numbers"
            raise MisfitError(f"it needs labels ({needs}), and there are none{advice}")
        return self.labels[:256]

    def class_numbers(self, needs: str) -> Array:
        labels = self.first_labels(needs)
        if self.labels is None and np.unique(labels).tolist() == [-1, 1]:
            raise MisfitError(f"it needs {needs}, but the labels are -1 and 1; write 0 for -1")
        if self.labels is None and self.dataset and labels.size == len(labels):
            values = np.concatenate(list(self.dataset.read_targets())).ravel()
            if (missing := np.flatnonzero(np.isnan(values))).size:
                raise MisfitError(
                    f"it needs {needs}, but {len(missing):,} of the labels are missing, first that of sample "
                    f'"{self.dataset.ids()[missing[0]]}"; fill them in, or remove those samples'
                )
            if values.min() < 0 and not (values % 1).any():
                raise MisfitError(
                    f"it needs {needs} from 0 up, but the labels run from {values.min():g} to {values.max():g}; "
                    "set label_offset, or remove the samples that have no class"
                )
        if self.labels is None:
            raise MisfitError(f"it needs {needs}, but each label is {labels.dtype} {format_shape(labels.shape[1:])}")
        return self.labels

    def first_outputs(self) -> list[Arrays]:
        """Return the reference's real values for each of the first few samples."""
        return [
            {
                tensor.name: dequantize(sample.arrays[tensor.name], tensor.scale, tensor.zero_point)[0]
                for tensor in self.reference.description.tensors
            }
            for sample in single_samples(self.reference.head(SAMPLES_TO_LOOK_AT))
        ]

    def find_output(self, needs: str, fits: Callable[[Tensor], bool]) -> Tensor:
        """Return the output that `scores_output` names, or else the only one that fits."""
        outputs, named = self.reference.description.tensors, self.spec.scores_output
        fitting = [tensor for tensor in outputs if fits(tensor) and (named is None or named in tensor.aliases)]
        if len(fitting) > 1:
            raise MisfitError(f"{quoted(tensor.name for tensor in fitting)} could each be meant; set scores_output")
        if not fitting:
            chosen = f', and scores_output is "{named}"' if named else ""
            raise MisfitError(f"it needs {needs}, but the outputs are {', '.join(map(str, outputs))}{chosen}")
        return fitting[0]


class Paired(NamedTuple):
    """Both models' evidence for all samples."""

    reference: Evidence
    candidate: Evidence
    first_rows: Array | None = None
    units: Array | None = None
    """Where several samples were merged into one row: the first sample of each row, and the row of each sample.

    That is -1 for a sample that belongs to no row.
    """
    counted_as: str | None = None
    """What a row is, in the plural."""


class Answers(NamedTuple):
    """What a model decides for some samples, which takes no labels."""

    decisions: Array
    """[samples, decisions]: one class number, or for a multilabel model a flag for each class."""
    sureness: Array
    """A score for each sample. It shows whether two sets of samples are alike."""


def marked(words: Sequence[str], wrong: Collection[int], caption: str = "") -> View:
    """Show a text, with the words at some places marked."""
    stretches = [list(places) for _, places in groupby(range(len(words)), wrong.__contains__)]
    pieces = [" ".join(words[place] for place in stretch) for stretch in stretches]
    return View(text=caption, pieces=[""] * (0 in wrong) + pieces)


class Task(abc.ABC):
    """One instance measures one pair of models. The static methods later read its result from a stored evaluation.

    Only `__init__`, `evidence` and the first two attributes are required.
    """

    name: ClassVar[str]
    metrics: tuple[MetricDefinition, ...]
    """The first is the main one, which is gated by default."""
    decision_metrics: tuple[MetricDefinition, ...] = ()
    """Where the main metric sees only a ranking: the figures at the threshold that are watched in each slice."""
    class_counts: ClassVar[str | None] = None
    """Where the main metric is a mean over classes: the array of the evidence that counts each in a sample's label."""
    usual_slices: ClassVar[tuple[str, ...]] = ()
    """Columns of the dataset, or else arrays of the evidence, that it is sliced by without being asked."""
    setup: Mapping[str, str] = {}
    """How it reads the answers, in words, for the report."""
    class_names: list[str] | None = None
    """The names of the labels, where the task has found them to be others than its setting had."""
    needs_inputs: bool = False
    takes_gaps: ClassVar[bool] = False
    """Whether a label may have NaN for a value that nobody knows. A sample with no other value is then left out."""
    why_undefined: ClassVar[str] = "it has no sample that counts"
    """Why a slice can have no value of the main metric."""
    decided: ClassVar[MetricLabel | None] = None
    """The metric that only a sample on which the models' `answers` differ can change."""
    class_count: int = 0
    output: str | None = None
    """The one output that it reads. None stands for all."""
    probability_outputs: Collection[str] = ()
    """Outputs in which a channel may rightly be near 0 for every sample, and so has not collapsed."""
    incomparable_outputs: Collection[str] = ()
    """Class numbers and lists of boxes, whose differences value by value mean nothing."""
    outputs_by_box: Collection[str] = ()
    """Outputs with a row for each box in a list, which are compared once `pair_boxes` has lined them up."""

    @abc.abstractmethod
    def __init__(self, setting: TaskSetting) -> None:
        """Raise MisfitError unless the outputs and the labels are of this kind."""

    def evidence(self, outputs: Arrays, labels: Array | None, inputs: Arrays) -> Evidence:
        """Reduce a batch of one model's outputs, which are dequantised already, to what the metrics need."""
        raise NotImplementedError

    def evidence_of_both(
        self, reference: Arrays, candidate: Arrays, labels: Array | None, inputs: Arrays
    ) -> tuple[Evidence, Evidence]:
        """Override it where one model's evidence depends on the other's answers. The batches come in their order."""
        return self.evidence(reference, labels, inputs), self.evidence(candidate, labels, inputs)

    def answers(self, outputs: Arrays) -> Answers:
        raise NotImplementedError

    def pair_boxes(self, reference: Arrays, candidate: Arrays) -> tuple[Array, Array, Array]:
        """Return, for each box that both models found in a batch, its sample's row and its place in each list."""
        raise NotImplementedError

    def combine(self, reference: Evidence, candidate: Evidence, windows: Array | None) -> Paired:
        """Do what needs all samples at once. `windows` numbers the file, or else the group, that each is a part of."""
        return Paired(reference, candidate)

    def chance(self, reference: Evidence) -> dict[str, float]:
        """Return what a model that knows nothing would score, by metric. The reference must clearly beat it."""
        return {}

    def more_measurements(self, paired: Paired, groups: Array | None) -> Iterable[Measurement]:
        """Measure what the main metric is blind to. The gate's rules judge each by its scope."""
        return ()

    def add_results(self, evaluation: Evaluation, reference: Evidence, candidate: Evidence) -> None:  # noqa: B027
        """Add what the report shows beyond the metrics, which the evaluation holds already, and any findings."""

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        """Return how much worse the candidate did on each sample. The report shows the worst of those above 0."""
        return np.zeros(row_count(reference))

    def describe_label(self, evidence: Evidence) -> str:
        """Put one sample's label in a few words, given its row of the evidence."""
        return ""

    def describe_answer(self, evidence: Evidence) -> str:
        return ""

    def views(self, reference: Evidence, candidate: Evidence) -> list[View]:
        """Show one sample's label and both answers."""
        texts = self.describe_label(reference), self.describe_answer(reference), self.describe_answer(candidate)
        return [View(text=text) for text in texts]

    def draw_label(self, image: Image.Image, label: Array) -> Image.Image:
        return image

    def draw_answer(self, image: Image.Image, outputs: Arrays, label: Array) -> Image.Image | None:
        """Draw a model's answer on a copy of the sample's picture. `outputs` is a batch of that one sample."""
        return None

    @staticmethod
    def warnings(evaluation: Evaluation) -> list[Finding]:
        """Return the reasons to doubt a pass that only this task can see."""
        return []

    @staticmethod
    def findings(evaluation: Evaluation) -> list[Finding]:
        """Return the likely causes of damage that only this task can see."""
        return []
