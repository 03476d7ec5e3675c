"""What a reader wants to see: the passages that changed most, and how each model goes on from their start."""

import itertools
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.text.documents import TextDocument
from airflow_plugin.core.documents.language import Continuation, Passage
from airflow_plugin.core.language.models import LanguageModel
from airflow_plugin.core.language.tokenizers import TextTokenizer

_PASSAGES, _PASSAGE_TOKENS = 5, 48
_CONTINUATIONS, _WRITTEN_TOKENS, _PROMPT_TOKENS, _PROMPT_CHARACTERS_SHOWN = 3, 24, 256, 400


class _Stretch(NamedTuple):
    divergence: float
    document: int | str
    tokens: list[int]
    divergences: list[float | None]
    prompt: list[int]


class WorstPassages:
    def __init__(self) -> None:
        self._worst: list[_Stretch] = []

    def look_at(self, document: TextDocument, tokens: list[int], places: Array, divergence: Array) -> None:
        """`places` are those of the scored tokens, each of which has a divergence."""
        by_token = np.zeros(len(tokens))
        by_token[places] = np.nan_to_num(divergence)
        sums = np.convolve(by_token, np.ones(min(_PASSAGE_TOKENS, len(tokens))), "valid")
        shown = range(start := int(sums.argmax()), min(len(tokens), start + _PASSAGE_TOKENS))
        values = [round(by_token[place], 4) if place in places else None for place in shown]
        # A chat goes on from its first question, and a text from the middle of the passage.
        prompt = tokens[: places[0]] if document.messages else tokens[start : start + (len(shown) + 1) // 2]
        stretch = _Stretch(sums[start], document.id, tokens[start : shown.stop], values, prompt[-_PROMPT_TOKENS:])
        if stretch.divergence > 0:
            self._worst = sorted([*self._worst, stretch], key=lambda each: -each.divergence)[:_PASSAGES]

    def passages(self, tokenizer: TextTokenizer) -> list[Passage]:
        return [
            Passage(document=each.document, tokens=tokenizer.pieces(each.tokens), divergences=each.divergences)
            for each in self._worst
        ]

    def continuations(
        self, reference: LanguageModel, candidate: LanguageModel, tokenizer: TextTokenizer, max_tokens: int
    ) -> list[Continuation]:
        def written(model: LanguageModel, prompt: list[int]) -> str:
            tokens = []
            for token in itertools.islice(model.write(prompt), min(_WRITTEN_TOKENS, max_tokens - len(prompt))):
                tokens.append(token)
                if token in tokenizer.stops:
                    break
            return tokenizer.decode(tokens)

        return [
            Continuation(
                prompt=tokenizer.decode(each.prompt)[-_PROMPT_CHARACTERS_SHOWN:],
                reference=written(reference, each.prompt),
                candidate=written(candidate, each.prompt),
            )
            for each in self._worst[:_CONTINUATIONS]
        ]
