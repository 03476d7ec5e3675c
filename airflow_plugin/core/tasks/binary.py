"""Models that answer yes or no by a score."""

from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.base.wording import show
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.evaluation import Chart, Evaluation, Series
from airflow_plugin.core.documents.measurements import RIGHT_DECISIONS, Measurement
from airflow_plugin.core.metrics.definitions import (
    AUC,
    AVERAGE_PRECISION,
    Evidence,
    MetricDefinition,
    Ranking,
    ranking_scores,
)
from airflow_plugin.core.tasks.class_scores import are_probabilities, vector_length
from airflow_plugin.core.tasks.decisions import (
    F1,
    PRECISION,
    RECALL,
    agreement_by_class,
    at_threshold,
    best_balanced_accuracy,
    measure_classes,
    right_decisions,
    threshold_shift,
)
from airflow_plugin.core.tasks.task import Answers, MisfitError, Paired, Task, TaskSetting

_CURVE_POINTS = 200
NAMES = ("negative", "positive")


class ScoringTask(Task):
    """What `binary` and `anomaly` share. Their evidence holds `score` and `is_positive`."""

    decision_metrics = (RECALL, PRECISION)
    why_undefined = "its samples are all of one class"
    has_natural_threshold = True

    def __init__(self, setting: TaskSetting) -> None:
        if self.decided and setting.is_unlabelled_for(self.name):
            self.metrics = ()
        elif (found := np.unique(setting.class_numbers("0 or 1 for each sample")).tolist()) != [0, 1]:
            raise MisfitError(f"it needs the labels 0 and 1, but the data has {', '.join(map(str, found[:5]))}")
        self.setting, self.threshold = setting, setting.spec.threshold
        if setting.class_names and len(setting.class_names) == 2:
            setting.note(f'"{setting.class_names[1]}" is the positive class; a classes file sets the order')

    def more_measurements(self, paired: Paired, groups: Array | None) -> Iterator[Measurement]:
        if not self.metrics:
            yield from agreement_by_class(paired.reference["fires"], paired.candidate["fires"], list(NAMES), groups)
            return
        yield from best_balanced_accuracy(paired.reference)
        decisions = paired.reference["is_positive"], paired.reference["fires"], paired.candidate["fires"]
        yield from at_threshold(measure_classes(*decisions, NAMES.__getitem__, groups))
        if self.has_natural_threshold or self.setting.spec.threshold is not None:
            yield from at_threshold([right_decisions(paired, groups)])

    def add_results(self, evaluation: Evaluation, reference: Evidence, candidate: Evidence) -> None:
        if not self.metrics:
            return
        if self.threshold is not None:
            is_given = self.setting.spec.threshold is not None
            evaluation.threshold = threshold_shift(self.threshold, is_given, reference, candidate)
        curves = [_roc_curve("reference", reference), _roc_curve("candidate", candidate)]
        evaluation.charts = [Chart(title="ROC curves", x_title="false alarm rate", y_title="recall", series=curves)]

    def chance(self, reference: Evidence) -> dict[str, float]:
        return {AUC.label.name: 0.5}

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        """Return how far each sample moved the wrong way in the ranking. Those that cross the threshold come first."""
        if not self.metrics:
            return super().damage(reference, candidate)
        ranks = [np.searchsorted(np.sort(side["score"]), side["score"]) for side in (reference, candidate)]
        fall = (ranks[0] - ranks[1]) / len(ranks[0])
        if self.threshold is not None:
            fall += (reference["score"] >= self.threshold).astype(int) - (candidate["score"] >= self.threshold)
        return np.where(reference["is_positive"], fall, -fall)

    def describe_label(self, evidence: Evidence) -> str:
        return "positive" if evidence["is_positive"] else "negative"

    def describe_answer(self, evidence: Evidence) -> str:
        return f"score {show(float(evidence['score']))}"


class Binary(ScoringTask):
    name = "binary"
    metrics: tuple[MetricDefinition, ...] = (AUC, AVERAGE_PRECISION, RECALL, PRECISION, F1)
    decided, class_count = RIGHT_DECISIONS, 2

    def __init__(self, setting: TaskSetting) -> None:
        super().__init__(setting)
        scores = setting.find_output(
            "one score for each sample, or two", lambda tensor: vector_length(tensor) in (1, 2)
        )
        self.output, self._are_probabilities = scores.name, are_probabilities(setting.reference, scores)
        self.probability_outputs = [scores.name] if self._are_probabilities else []
        if self.threshold is None:
            self.threshold = 0.5 if self._are_probabilities else 0.0

    def evidence(self, outputs: Arrays, labels: Array | None, inputs: Arrays) -> Evidence:
        assert self.threshold is not None
        decisions, scores = self.answers(outputs)
        if labels is None:
            return {"fires": decisions}
        return {"score": scores, "is_positive": labels == 1, "fires": scores >= self.threshold}

    def answers(self, outputs: Arrays) -> Answers:
        assert self.output and self.threshold is not None
        values = outputs[self.output].reshape(len(outputs[self.output]), -1).astype(np.float64)
        are_two_logits = values.shape[1] == 2 and not self._are_probabilities
        scores = ranking_scores(values[:, 1] - values[:, 0] if are_two_logits else values[:, -1])
        return Answers((scores >= self.threshold).astype(np.int8)[:, np.newaxis], scores)


def _roc_curve(name: str, evidence: Evidence) -> Series:
    everything = np.ones(len(evidence["score"]), bool)
    positives, negatives = Ranking(evidence["score"], evidence["is_positive"]).counts(everything)
    x, y = negatives / max(1, negatives[-1]), positives / max(1, positives[-1])
    evenly_along = np.unique(np.searchsorted(x + y, np.linspace(0, 2, _CURVE_POINTS)).clip(max=len(x) - 1))
    return Series(name=name, x=x[evenly_along].round(4).tolist(), y=y[evenly_along].round(4).tolist())
