"""How a model's text becomes tokens: its tokenizer, its start and end tokens, and its chat template."""

import abc
import datetime
import itertools
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from airflow_plugin.core.base.errors import InputError, first_line
from airflow_plugin.core.base.text_files import decode_text
from airflow_plugin.core.base.tools import require_modules
from airflow_plugin.core.data.text.documents import ASSISTANT, TextDocument
from airflow_plugin.core.documents.dataset import TOKENIZER_FILE

TOKENIZER_FILES = (TOKENIZER_FILE, "tokenizer_config.json", "chat_template.jinja", "generation_config.json")
Messages = list[dict[str, Any]]
_END_OF_A_TURN = "\U0010fffd"
"""No text holds this character, so it can mark a place in what a template makes of a message."""
_A_FIXED_DAY = datetime.date(2025, 1, 1)
_NO_LIMIT_FROM = 10**9


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """Return how many tokens or characters the two begin with alike."""
    return sum(itertools.takewhile(bool, (one == other for one, other in zip(first, second, strict=False))))


class TemplateError(InputError):
    """The chat template is missing or broken, or it refuses these messages."""


class TextTokenizer(abc.ABC):
    template: str | None
    start: int | None
    end: int | None
    stops: frozenset[int]
    """All tokens at which the model stops writing."""
    context_length: int | None

    @abc.abstractmethod
    def encode(self, text: str, adds_special: bool = True) -> list[int]:
        """`adds_special` gives a plain text whatever start token it should have."""

    @abc.abstractmethod
    def decode(self, tokens: list[int]) -> str: ...

    def encode_chat(self, text: str) -> list[int]:
        """Encode what the template gave, as the model's own runtime does."""
        return self.encode(text, adds_special=False)

    def text_of(self, token: int | None) -> str:
        return "" if token is None else self.decode([token])

    def pieces(self, tokens: list[int]) -> list[str]:
        """Return each token's text. A character that takes several belongs to the last of them."""
        texts = [self.decode(tokens[:count]).rstrip("\ufffd") for count in range(len(tokens) + 1)]
        return [after[shared_start(before, after) :] for before, after in itertools.pairwise(texts)]

    def chat(self, messages: Messages, asks_for_an_answer: bool = False) -> str:
        try:
            return self._compiled.render(messages=messages, add_generation_prompt=asks_for_an_answer)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise TemplateError(f"the chat template fails: {first_line(error)}") from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """It gets what transformers offers a template. A model's file is no code of the user's, so it is sandboxed."""
        if not self.template:
            raise TemplateError("the model has no chat template; give it plain text")

        def refuse(message: str) -> None:
            raise jinja2.TemplateError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        values = {"bos_token": self.text_of(self.start), "eos_token": self.text_of(self.end), "tools": None}
        functions = {"raise_exception": refuse, "strftime_now": _A_FIXED_DAY.strftime}
        # The tag `generation` only marks the assistant's text.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", self.template)
        return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration", r"\1endif", source), values | functions)

    def scored_tokens(self, document: TextDocument) -> tuple[list[int], list[bool]]:
        """Return the document's tokens, and which of them count: in a chat, the assistant's with their end token."""
        if document.messages is None:
            tokens = self.encode(document.text)
            return tokens, [True] * len(tokens)
        try:
            text, spans = self._answers_in(document.messages)
        except TemplateError as error:
            raise InputError(f'dataset: for the chat "{document.id}", {error}') from None
        tokens = self.encode_chat(text)
        is_scored = [False] * len(tokens)
        for start, end in spans:
            first = shared_start(self.encode_chat(text[:start]), tokens)
            last = min(len(tokens), len(self.encode_chat(text[:end])))
            last += next((place + 1 for place, token in enumerate(tokens[last : last + 2]) if token in self.stops), 0)
            is_scored[first:last] = [True] * (last - first)
        return tokens, is_scored

    def _answers_in(self, messages: Messages) -> tuple[str, list[tuple[int, int]]]:
        """Return the chat's text, and where each answer lies in it. A template may trim an answer, or cut its start."""
        answers, marked = [], []
        for turn in messages:
            if turn["role"] == ASSISTANT and (answer := turn["content"].rstrip()):
                answers.append(answer)
                turn = turn | {"content": answer + _END_OF_A_TURN + turn["content"][len(answer) :]}
            marked.append(turn)
        text, parts = self.chat(messages), self.chat(marked).split(_END_OF_A_TURN)
        if "".join(parts) != text or len(parts) != len(answers) + 1:
            raise TemplateError("the template rewrites the assistant's turns, so they cannot be found in its text")
        spans, end = [], 0
        for part, answer in zip(parts, answers, strict=False):
            end += len(part)
            spans.append((end - shared_start(part[::-1], answer[::-1]), end))
        return text, spans


class HubTokenizer(TextTokenizer):
    """The files that transformers saves. Importing that library would take longer than a short evaluation."""

    def __init__(self, folder: Path) -> None:
        require_modules("tokenizers")
        from tokenizers import Tokenizer

        _, config, template, generation = (
            decode_text(path.read_bytes(), path) if path.is_file() and name != TOKENIZER_FILE else None
            for name in TOKENIZER_FILES
            for path in [folder / name]
        )
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
            settings, ends = json.loads(config or "{}"), json.loads(generation or "{}").get("eos_token_id")
        except Exception as error:  # It raises no class of its own.
            raise InputError(f"the model's tokenizer files are damaged: {first_line(error)}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        templates = template or settings.get("chat_template")
        if isinstance(templates, list):
            templates = next((each["template"] for each in templates if each["name"] == "default"), None)
        self.template = templates
        self.start, self.end = self._token(settings.get("bos_token")), self._token(settings.get("eos_token"))
        self.stops = frozenset(
            end for end in (self.end, *(ends if isinstance(ends, list) else [ends])) if end is not None
        )
        limit = settings.get("model_max_length") or _NO_LIMIT_FROM
        self.context_length = int(limit) if limit < _NO_LIMIT_FROM else None

    def _token(self, named: Any) -> int | None:
        token: int | None = (
            self._tokenizer.token_to_id(named["content"] if isinstance(named, dict) else named) if named else None
        )
        return token

    def encode(self, text: str, adds_special: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=adds_special).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))
