"""The stored result of comparing two recordings."""

from airflow_plugin.core.documents.base import Document, Json, Value
from airflow_plugin.core.evaluation.classification import Accuracy, Flip
from airflow_plugin.core.evaluation.differences import OutputErrors
from airflow_plugin.core.evaluation.intervals import paired_drop
from airflow_plugin.core.evaluation.layer_errors import LayerError
from airflow_plugin.core.evaluation.own_metric import MetricResult
from airflow_plugin.core.recording.reading import InputUse
from airflow_plugin.core.runtimes.facts import Calibration, ModelFacts

EVALUATION = "evaluation.json"


class Finding(Value):
    code: str
    title: str
    evidence: str
    next_step: str
    keep_float: list[str] | None = None


class Evaluation(Document):
    FORMAT = "quantgate.evaluation"

    count: int
    labelled: bool
    synthetic: bool
    classes: list[str] | None
    dataset_digest: str | None
    same_dataset: bool
    """False if the two recordings name different datasets."""
    settings: Json
    """Of the candidate's recording."""
    reference: ModelFacts | None
    candidate: ModelFacts | None
    calibration: Calibration | None
    inputs: dict[str, InputUse]
    outputs: dict[str, OutputErrors]
    scores_output: str | None
    agreement: float | None
    confidence: dict[str, float | None] | None
    accuracy: Accuracy | None
    metric: MetricResult | None
    flips: list[Flip]
    layers: list[LayerError]
    calibration_overlap: int | None
    findings: list[Finding] = []  # noqa: RUF012

    @property
    def size_ratio(self) -> float | None:
        return self.candidate.size_bytes / self.reference.size_bytes if self.candidate and self.reference else None

    def summary(self) -> Json:
        accuracy = self.accuracy and self.accuracy.model_dump(include={"reference", "candidate", "lost", "gained"})
        if accuracy and self.accuracy:
            accuracy["drop"] = paired_drop(self.accuracy.lost, self.accuracy.gained, self.count).model_dump()
        sizes: Json = {
            side: facts and {"bytes": facts.size_bytes, "compression_ratio": facts.size_bytes / facts.compressed_bytes}
            for side, facts in (("reference", self.reference), ("candidate", self.candidate))
        }
        lengthy = {"worst_channels", "worst_samples", "channels", "collapsed_channels"}
        return {
            "count": self.count,
            "accuracy": accuracy,
            "agreement": self.agreement,
            "confidence": self.confidence,
            "outputs": {
                name: errors.model_dump(exclude=lengthy) | {"collapsed_channels": errors.collapsed_channels[:20]}
                for name, errors in self.outputs.items()
            },
            "metric": self.metric and self.metric.model_dump(),
            "size": sizes | {"ratio": self.size_ratio},
            "calibration_overlap": self.calibration_overlap,
            "synthetic": self.synthetic,
            "findings": [finding.model_dump(exclude_none=True) for finding in self.findings],
        }
