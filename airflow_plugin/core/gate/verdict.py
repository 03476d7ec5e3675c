"""The stored verdict: all that the report shows."""

from airflow_plugin.core.converters.arm import Compilation
from airflow_plugin.core.documents.base import Document, Json
from airflow_plugin.core.evaluation.evaluation import Evaluation
from airflow_plugin.core.gate.checks import Check, Status
from airflow_plugin.core.history.changes import Change, Provenance
from airflow_plugin.core.history.nights import Figures, Night
from airflow_plugin.core.history.promotions import Promotion
from airflow_plugin.core.load_testing.results import LoadTest

VERDICT = "verdict.json"


class Verdict(Document):
    FORMAT = "quantgate.verdict"

    verdict: Status
    accepted: bool
    """A pass, or an inconclusive verdict that the user allowed."""
    reason: str
    pipeline: str | None
    date: str
    confidence: float
    checks: list[Check]
    figures: Figures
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
        """What rests on made-up data."""
        found = self.evaluation
        uses = {
            "evaluation": found and found.synthetic,
            "calibration": found and found.calibration and found.calibration.synthetic,
            "load test": self.load_test and self.load_test.synthetic,
        }
        return [name for name, is_synthetic in uses.items() if is_synthetic]

    def summary(self) -> Json:
        fields = {"verdict", "accepted", "reason", "pipeline", "date", "checks", "figures", "changes", "provenance"}
        findings = self.evaluation.findings if self.evaluation else []
        return self.model_dump(mode="json", include=fields) | {
            "findings": [finding.model_dump(exclude_none=True) for finding in findings],
            "last_good_date": self.last_good and self.last_good.date,
            "synthetic": self.synthetic,
        }
