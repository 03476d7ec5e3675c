"""comparison.json: several verdicts side by side, as a sweep of quantisation settings gives them."""

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.documents.history import KeyFigures


class ComparedModel(Value):
    name: str
    uri: str
    model_digest: str
    model_file: str | None = None
    verdict: str
    accepted: bool
    reason: str
    warnings: list[Finding] = []
    synthetic: bool
    figures: KeyFigures


class ComparisonSummary(Summary):
    smallest_passing: str | None
    warnings: list[Finding] = []
    """Those of the comparison itself, and those of the smallest passing model."""
    models: list[ComparedModel]
    """The smallest first."""

    @property
    def winner(self) -> ComparedModel | None:
        return next((model for model in self.models if model.accepted), None)


class Comparison(Document, ComparisonSummary):
    """The file holds what the summary does."""

    FORMAT = "quantgate.comparison"
    FILE_NAME = "comparison.json"
