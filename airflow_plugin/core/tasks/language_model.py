"""A model that predicts the next token. `language` runs two of them side by side, and gathers this task's evidence."""

from dataclasses import dataclass

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.language import KL_DIVERGENCE, PERPLEXITY, TOP_TOKEN_AGREEMENT
from airflow_plugin.core.documents.model import LANGUAGE_MODEL
from airflow_plugin.core.metrics.definitions import Evidence, Measure, MetricDefinition, as_columns, divide, shares_of
from airflow_plugin.core.tasks.task import MisfitError, Task, TaskSetting


@dataclass(frozen=True)
class PerToken(MetricDefinition):
    """The sum of one array of the evidence, over that of `tokens`."""

    array: str
    is_exponent: bool = False

    def measure(self, evidence: Evidence) -> Measure:
        sums, tokens = as_columns(evidence[self.array]), as_columns(evidence["tokens"])
        return lambda kept: (np.exp if self.is_exponent else np.asarray)(divide(kept @ sums, kept @ tokens))

    def sample_weights(self, evidence: Evidence) -> list[Array]:
        """A divergence has no bound, so a document that the samples happen not to show is taken to double it."""
        if self.label.unit == "share":
            return [shares_of(as_columns(evidence["tokens"]))]
        weights = np.nan_to_num(as_columns(evidence["at_stake"])) / evidence["tokens"].sum()
        return [weights * (self.value(evidence) if self.is_exponent else 1)]


def evidence_of_both(
    tokens: Array, divergence: Array, surprises: tuple[Array, Array], agreeing: Array
) -> tuple[Evidence, Evidence]:
    """Each array has a sum for each piece of text. A surprise is the negative logarithm of a token's probability."""
    shared = {"tokens": tokens, "at_stake": divergence}
    return (
        shared | {"divergence": np.zeros_like(divergence), "surprise": surprises[0], "agreeing": tokens},
        shared | {"divergence": divergence, "surprise": surprises[1], "agreeing": agreeing},
    )


class NextToken(Task):
    name = LANGUAGE_MODEL
    metrics = (
        PerToken(KL_DIVERGENCE, "divergence"),
        PerToken(PERPLEXITY, "surprise", is_exponent=True),
        PerToken(TOP_TOKEN_AGREEMENT, "agreeing"),
    )

    def __init__(self, setting: TaskSetting) -> None:
        raise MisfitError("it takes the two models themselves, and no recordings")
