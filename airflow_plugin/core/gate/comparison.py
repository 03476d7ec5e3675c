"""The stored comparison of several verdicts."""

from airflow_plugin.core.documents.base import Document, Value
from airflow_plugin.core.history.nights import Figures

COMPARISON = "comparison.json"


class Entry(Value):
    name: str
    uri: str
    model_digest: str
    verdict: str
    accepted: bool
    reason: str
    synthetic: bool
    figures: Figures


class Comparison(Document):
    FORMAT = "quantgate.comparison"

    smallest_passing: str | None
    models: list[Entry]
    """The smallest first."""
