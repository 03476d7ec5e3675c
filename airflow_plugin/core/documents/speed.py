"""speed.json: how long a model takes beside another, on the machine that measured both."""

from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.base import Document, Summary


class SpeedSummary(Summary):
    model_digest: str
    milliseconds: float
    baseline_milliseconds: float
    """The times of one call."""
    latency_ratio: float
    pairs: int
    batch_size: int
    threads: int

    @property
    def comparison(self) -> str:
        call = "a sample" if self.batch_size == 1 else f"a batch of {self.batch_size:,}"
        return f"{show(self.milliseconds, 'ms')} for {call}, against {show(self.baseline_milliseconds, 'ms')} in float"

    @property
    def is_slower(self) -> bool:
        return self.latency_ratio > 1.05


class Speed(Document, SpeedSummary):
    FORMAT = "quantgate.speed"
    FILE_NAME = "speed.json"
