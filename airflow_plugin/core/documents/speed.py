"""speed.json: how long a model takes beside another, on the machine that measured both."""

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.target import TargetFacts


class TokenRates(Value):
    """Tokens a second."""

    reading: float
    writing: float


class SpeedSummary(Summary):
    model_digest: str
    milliseconds: float
    baseline_milliseconds: float | None
    """The times of one call. A device may be unable to run the float model."""
    latency_ratio: float | None
    pairs: int
    batch_size: int
    threads: int
    target: TargetFacts | None = None
    tokens_per_second: TokenRates | None = None
    baseline_tokens_per_second: TokenRates | None = None
    """Of language models, whose call writes one token."""

    @property
    def call(self) -> str:
        if self.tokens_per_second:
            return "a token"
        return "a sample" if self.batch_size == 1 else f"a batch of {self.batch_size:,}"

    @property
    def comparison(self) -> str:
        if (rates := self.tokens_per_second) and (others := self.baseline_tokens_per_second):
            return (
                f"writes {rates.writing:,.0f} and reads {rates.reading:,.0f} tokens a second, "
                f"against {others.writing:,.0f} and {others.reading:,.0f} in float"
            )
        own = f"{show(self.milliseconds, 'ms')} for {self.call}{' on the device' if self.target else ''}"
        if self.latency_ratio is None:
            return own
        ratio = f"{show(self.latency_ratio, 'ratio')} the time"
        return f"{own}, against {show(self.baseline_milliseconds, 'ms')} in float ({ratio})"

    @property
    def is_slower(self) -> bool:
        return (self.latency_ratio or 0) > 1.05


class Speed(Document, SpeedSummary):
    FORMAT = "quantgate.speed"
    FILE_NAME = "speed.json"
