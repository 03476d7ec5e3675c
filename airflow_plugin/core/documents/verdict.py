"""verdict.json: the gate's decision, with all that the report shows."""

import datetime
from typing import Self

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.check import Check, Status
from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.evaluation import Evaluation, Finding, Sizes, findings_without_samples
from airflow_plugin.core.documents.history import (
    Change,
    KeyFigures,
    Night,
    OwnNight,
    Promotion,
    Provenance,
    with_warning_count,
)
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.documents.measurements import MetricSummary
from airflow_plugin.core.documents.model import ModelSource
from airflow_plugin.core.documents.repair import Repair
from airflow_plugin.core.documents.speed import Speed, SpeedSummary
from airflow_plugin.core.documents.target import HostComparison, TargetFacts

REPORT_FILE = "report.html"
"""The page that lies beside a verdict or a comparison."""
MARKDOWN_FILE = "report.md"
JUNIT_FILE = "junit.xml"
WITHOUT_SAMPLES = "without-samples"
"""A folder beside those, with the page and the verdict as they may be sent elsewhere. The other two hold no sample."""


class Origins(Value):
    """The user's own files from which the candidate and the data were made."""

    model: str | None = None
    reference: str | None = None
    weights: str | None = None
    data: str | None = None
    source_digest: str | None = None
    """Of the float model that the candidate was made from."""
    stored_candidate: str | None = None
    """Where the store holds the candidate's own file."""


class Verdict(Document):
    FORMAT = "quantgate.verdict"
    FILE_NAME = "verdict.json"
    VERSION = 3

    verdict: Status
    accepted: bool
    """A pass, or an inconclusive verdict that the user allowed."""
    reason: str
    pipeline: str | None
    date: str
    confidence: float
    checks: list[Check]
    warnings: list[Finding] = []
    symptoms: list[Finding] = []
    """What follows from the first of the evaluation's findings, in a model that has failed."""
    not_promotable: str | None = None
    """Why an accepted verdict promotes nothing: it rests on limits or on data that a run's parameters chose."""
    figures: KeyFigures
    provenance: Provenance
    last_good: Night | None
    changes: list[Change]
    promoted: Promotion | None
    own_night: OwnNight | None = None
    """What that model scored by the labels on its own night."""
    evaluation: Evaluation | None
    baseline_evaluation: Evaluation | None
    load_test: LoadTest | None
    speed: Speed | None = None
    compilation: Compilation | None
    inputs: dict[str, str]
    origins: Origins = Origins()
    repair: Repair | None = None

    def without_samples(self) -> Self:
        evaluations = {
            name: part.without_samples()
            for name in ("evaluation", "baseline_evaluation")
            if (part := getattr(self, name))
        }
        doubts = {name: findings_without_samples(getattr(self, name)) for name in ("warnings", "symptoms")}
        return self.model_copy(update=evaluations | doubts)

    @property
    def night(self) -> datetime.date:
        return datetime.date.fromisoformat(self.date)

    @property
    def float_digests(self) -> list[str]:
        return self.evaluation.float_digests if self.evaluation else []

    @property
    def headline(self) -> str:
        """The verdict in a few words. Only a pass that nothing casts doubt on is called good enough to ship."""
        if self.verdict == "fail":
            return "Fail: do not ship"
        if self.verdict == "inconclusive":
            return "Inconclusive: too few samples to tell"
        outcome = with_warning_count("Pass", len(self.warnings))
        if self.evaluation is None:
            return f"{outcome}: only speed was checked"
        if self.evaluation.candidate and self.evaluation.candidate.structure.simulated_int8:
            return f"{outcome}: INT8 was only simulated"
        return f"{outcome}: look before you ship" if self.warnings else "Pass: good enough to ship"

    @property
    def synthetic(self) -> list[str]:
        """The parts of the evidence that rest on made-up data."""
        parts = []
        if self.evaluation and self.evaluation.synthetic:
            parts.append("evaluation")
        if self.evaluation and self.evaluation.calibration and self.evaluation.calibration.synthetic:
            parts.append("calibration")
        if self.load_test and self.load_test.synthetic:
            parts.append("load test")
        return parts


class VerdictSummary(Summary):
    verdict: Status
    accepted: bool
    headline: str = ""
    reason: str
    warnings: list[Finding] = []
    symptoms: list[Finding] = []
    pipeline: str | None
    date: str
    checks: list[Check]
    figures: KeyFigures
    provenance: Provenance
    changes: list[Change]
    findings: list[Finding]
    last_good_date: str | None
    synthetic: list[str]
    source: ModelSource | None = None
    setup: dict[str, str] = {}
    metrics: dict[str, MetricSummary] = {}
    size: Sizes | None = None
    speed: SpeedSummary | None = None
    target: TargetFacts | None = None
    on_host: HostComparison | None = None
    to_label: int | None = None
    labelled: int | None = None

    def without_samples(self) -> Self:
        return self.model_copy(
            update={
                name: findings_without_samples(getattr(self, name)) for name in ("warnings", "symptoms", "findings")
            }
        )

    @staticmethod
    def of(verdict: Verdict) -> "VerdictSummary":
        findings = verdict.evaluation.findings if verdict.evaluation else []
        return VerdictSummary(
            **verdict.model_dump(include=set(VerdictSummary.model_fields)),
            headline=verdict.headline,
            findings=findings,
            last_good_date=verdict.last_good.date if verdict.last_good else None,
            synthetic=verdict.synthetic,
            source=verdict.provenance.source,
            target=verdict.provenance.target,
            on_host=verdict.evaluation.on_host if verdict.evaluation else None,
            setup=verdict.evaluation.setup if verdict.evaluation else {},
        )


def file_to_send(name: str, with_samples: bool) -> str:
    """Return the path, within a verdict's artifact, of the form of that file which may leave the store."""
    return name if with_samples or name in (MARKDOWN_FILE, JUNIT_FILE) else f"{WITHOUT_SAMPLES}/{name}"
