"""verdict.json: the gate's decision, with all that the report shows."""

from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.check import Check, Status
from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.evaluation import Evaluation, FindingSummary
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.documents.night import Change, KeyFigures, Night, Provenance
from airflow_plugin.core.documents.promotion import Promotion

REPORT_FILE = "report.html"
"""The page that lies beside a verdict or a comparison."""


class Verdict(Document):
    FORMAT = "quantgate.verdict"
    FILE_NAME = "verdict.json"

    verdict: Status
    accepted: bool
    """A pass, or an inconclusive verdict that the user allowed."""
    reason: str
    pipeline: str | None
    date: str
    confidence: float
    checks: list[Check]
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
    reason: str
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
            findings=[FindingSummary(**dict(finding)) for finding in findings],
            last_good_date=verdict.last_good.date if verdict.last_good else None,
            synthetic=verdict.synthetic,
        )
