"""Reducing two models' logits to a few numbers for each token, while both run."""

from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.language.models import LanguageModel

_LOGITS_AT_ONCE = 1 << 16
"""Few enough that the intermediate arrays stay in the processor's cache."""
_LOWEST_LOGIT = -1e4
"""A model may rule a token out with minus infinity, which has no difference from another such."""


class TokenScores(NamedTuple):
    """Each has a value for every token that is scored."""

    divergence: Array
    reference_surprise: Array
    candidate_surprise: Array
    agrees: Array


def compare_logits(reference: Array, candidate: Array, next_tokens: Array) -> Array:
    """Return the fields of `TokenScores` as rows. Equal logits give a divergence of exactly 0."""
    rows = np.arange(len(next_tokens))
    tops = [logits.argmax(axis=1) for logits in (reference, candidate)]
    with np.errstate(invalid="ignore"):
        expected, actual = (
            np.maximum(logits - logits[rows, top][:, None], _LOWEST_LOGIT)
            for logits, top in zip((reference, candidate), tops, strict=True)
        )
        odds = np.exp(expected)
        totals = [odds.sum(axis=1).astype(np.float64), np.exp(actual).sum(axis=1).astype(np.float64)]
        surprises = [
            np.log(total) - side[rows, next_tokens] for total, side in zip(totals, (expected, actual), strict=True)
        ]
        expected -= actual
        expected *= odds
        divergence = expected.sum(axis=1) / totals[0] + np.log(totals[1] / totals[0])
    return np.stack([np.maximum(divergence, 0), *surprises, tops[0] == tops[1]])


def score_window(
    reference: LanguageModel, candidate: LanguageModel, tokens: list[int], is_scored: list[bool], threads: Executor
) -> TokenScores:
    """Both models predict each scored token from those before it. The first token has none, and is never scored."""
    last = max(place for place, counts in enumerate(is_scored) if counts)
    given, wanted = tokens[:last], is_scored[1 : last + 1]
    next_tokens = np.array(tokens[1 : last + 1])[wanted]

    def steps() -> Iterator[Array]:
        done, readers = 0, [model.read_all(given, wanted) for model in (reference, candidate)]
        while done < len(next_tokens):
            expected, actual = threads.map(next, readers)
            arrays = (expected, actual, next_tokens[done : done + len(expected)])
            rows = max(1, _LOGITS_AT_ONCE // expected.shape[1])
            parts = ([array[at : at + rows] for at in range(0, len(expected), rows)] for array in arrays)
            yield from threads.map(compare_logits, *parts)
            done += len(expected)

    return TokenScores(*np.concatenate(list(steps()), axis=1))
