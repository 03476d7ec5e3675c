"""verdict.json: the gate's decision, with all that the report shows."""

import datetime

from airflow_plugin.core.documents.base import Document, Summary, Value, omitted_when
from airflow_plugin.core.documents.check import Check, Status
from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.evaluation import Evaluation, FindingSummary
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.documents.night import Change, KeyFigures, Night, Provenance, with_warning_count
from airflow_plugin.core.documents.promotion import Promotion
from airflow_plugin.core.documents.repair import Repair

REPORT_FILE = "report.html"
"""The page that lies beside a verdict or a comparison."""
MARKDOWN_FILE = "report.md"
JUNIT_FILE = "junit.xml"


class Origins(Value):
    """The user's own files from which the candidate and the data were made."""

    model: str | None = None
    data: str | None = None
    stored_candidate: str | None = omitted_when(None)
    """Where the store holds the candidate's own file."""


class Verdict(Document):
    FORMAT = "quantgate.verdict"
    FILE_NAME = "verdict.json"
    VERSION = 2

    verdict: Status
    accepted: bool
    """A pass, or an inconclusive verdict that the user allowed."""
    reason: str
    pipeline: str | None
    date: str
    confidence: float
    checks: list[Check]
    warnings: list[FindingSummary] = omitted_when([])
    not_promotable: str | None = omitted_when(None)
    """Why an accepted verdict promotes nothing: it rests on limits that a run's parameters loosened."""
    figures: KeyFigures
    provenance: Provenance
    last_good: Night | None
    changes: list[Change]
    promoted: Promotion | None
    evaluation: Evaluation | None
    baseline_evaluation: Evaluation | None
    load_test: LoadTest | None
    compilation: Compilation | None
    inputs: dict[str, str]
    origins: Origins = omitted_when(Origins())
    repair: Repair | None = omitted_when(None)

    def oldest_version(self) -> int:
        return max((part.oldest_version() for part in (self.evaluation, self.baseline_evaluation) if part), default=1)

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
    warnings: list[FindingSummary] = []
    pipeline: str | None
    date: str
    checks: list[Check]
    figures: KeyFigures
    provenance: Provenance
    changes: list[Change]
    findings: list[FindingSummary]
    last_good_date: str | None
    synthetic: list[str]

    @staticmethod
    def of(verdict: Verdict) -> "VerdictSummary":
        findings = verdict.evaluation.findings if verdict.evaluation else []
        return VerdictSummary(
            **verdict.model_dump(include=set(VerdictSummary.model_fields)),
            headline=verdict.headline,
            findings=FindingSummary.of_each(findings),
            last_good_date=verdict.last_good.date if verdict.last_good else None,
            synthetic=verdict.synthetic,
        )
