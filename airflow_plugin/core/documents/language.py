"""What an evaluation of two language models holds besides its metrics."""

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.measurements import MetricLabel

KL_DIVERGENCE = MetricLabel(name="kl_divergence", title="KL divergence", higher_is_better=False, by_labels=False)
PERPLEXITY = MetricLabel(name="perplexity", title="perplexity", higher_is_better=False)
TOP_TOKEN_AGREEMENT = MetricLabel(
    name="top_token_agreement", title="agreement on the top token", unit="share", by_labels=False
)


class Passage(Value):
    """A stretch of one document on which the two models' predictions differ much."""

    document: int | str
    tokens: list[str]
    divergences: list[float | None]
    """None for a token that is not scored, such as one of a user's turn."""


class Continuation(Value):
    prompt: str
    reference: str
    candidate: str


class LanguageResults(Value):
    tokens: int
    """Those that were scored."""
    non_finite: int
    borrows_tokenizer: bool
    """Whether the candidate has none of its own to compare."""
    passages: list[Passage] = []
    continuations: list[Continuation] = []
