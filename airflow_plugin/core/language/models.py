"""A language model that is open, in either format."""

import abc
import itertools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.gguf import programs
from airflow_plugin.core.backends.gguf.format import GGUF
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.runtime import PackedModel
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.base.llama_cpp_build import BUILT, SOURCE
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.dataset import TOKENIZER_FILE
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.tokenizers import HubTokenizer, TextTokenizer
from airflow_plugin.core.targets.link import Link, LocalPipes

STEP_TOKENS = 256
"""So many tokens are read at a time, which bounds the logits in memory."""
DEFAULT_MAX_TOKENS = 2048


class LanguageModel(abc.ABC):
    tokenizer: TextTokenizer | None
    """The one that its file holds, or that lies beside it."""
    vocabulary_size: int

    @abc.abstractmethod
    def prepare(self, max_tokens: int) -> None:
        """Make room for a text of that length. It is called once, before the first `read`."""

    @abc.abstractmethod
    def read(self, tokens: list[int], wanted: list[bool], position: int) -> Array:
        """Read up to STEP_TOKENS more, or at position 0 begin anew, and return the logits after each wanted token.

        They are valid until the next call.
        """

    def read_all(self, tokens: list[int], wanted: list[bool]) -> Iterator[Array]:
        for start in range(0, len(tokens), STEP_TOKENS):
            yield self.read(tokens[start : start + STEP_TOKENS], wanted[start : start + STEP_TOKENS], start)

    def write(self, prompt: list[int]) -> Iterator[int]:
        """Yield the likeliest next token, again and again."""
        *_, logits = self.read_all(prompt, [False] * (len(prompt) - 1) + [True])
        for position in itertools.count(len(prompt)):
            yield (token := int(logits[-1].argmax()))
            logits = self.read([token], [True], position)

    def __enter__(self) -> Self:
        return self

    @abc.abstractmethod
    def __exit__(self, *_: object) -> None: ...


def open_language_model(model: ModelFile, job: Job, threads: int | None = None) -> LanguageModel:
    """Without `threads`, it shares all the cores with another model that runs at the same time."""
    if model.format is GGUF:
        return LlamaCppModel(model.path, job, threads)
    if model.format is ONNX:
        return _OnnxModel(model, threads or usable_cores().number)
    raise no_language_model(model)


def no_language_model(model: ModelFile) -> InputError:
    kinds = "a .gguf, an .onnx or a causal model from the Hub"
    return InputError(f"a language model must be {kinds}, and not {model.format.description}")


def original_tokenizer(model: ModelFile, opened: LanguageModel) -> TextTokenizer:
    """An export from the Hub keeps the files of its tokenizer, since a conversion may change the one in a .gguf."""
    if tokenizer := (_tokenizer_beside(model) if model.format is GGUF else None) or opened.tokenizer:
        return tokenizer
    raise InputError(
        "the reference has no tokenizer; give it as tokenizer, or give a folder with model.onnx and tokenizer.json"
    )


def _tokenizer_beside(model: ModelFile) -> HubTokenizer | None:
    return HubTokenizer(model.extra_assets) if (model.extra_assets / TOKENIZER_FILE).is_file() else None


class _OnnxModel(LanguageModel):
    def __init__(self, model: ModelFile, threads: int) -> None:
        from airflow_plugin.core.backends.onnx.decoder import OnnxDecoder  # ONNX Runtime is an extra.

        self._decoder, self.tokenizer = OnnxDecoder(model.path, threads), _tokenizer_beside(model)
        self.vocabulary_size = self._decoder.read([0], 0).shape[-1]

    def prepare(self, max_tokens: int) -> None:
        pass

    def read(self, tokens: list[int], wanted: list[bool], position: int) -> Array:
        logits = self._decoder.read(tokens, position)
        return logits if all(wanted) else logits[wanted]

    def __exit__(self, *_: object) -> None:
        del self._decoder


class LlamaCppModel(LanguageModel, TextTokenizer):
    """A worker runs it, since llama.cpp aborts on a damaged file. The logits come back through shared memory."""

    def __init__(self, path: Path, job: Job, threads: int | None = None, only_describes: bool = False) -> None:
        tool, self._threads = programs.tool_folder(job), threads or usable_cores().number
        self._shared = os.fdopen(os.memfd_create("logits"), "r+b")
        variables = {"PYTHONPATH": str(tool / SOURCE), "LLAMA_CPP_LIB_PATH": str(tool / BUILT)}
        variables |= {} if threads else {"OMP_WAIT_POLICY": "PASSIVE"}  # A thread that waits leaves its core free.
        self._link = Link(LocalPipes(tool / "bin/python", variables, (self._shared.fileno(),)), "llama.cpp")
        settings = {"path": str(path), "only_describes": only_describes, "shared_memory": self._shared.fileno()}
        try:
            self._link.open(PackedModel(Path(programs.__file__).with_name("engine.py"), b"", settings))
            facts = self._link.ask("facts")[0]
        except BaseException:
            self.__exit__()
            raise
        self.tokenizer, self.vocabulary_size, self.template = self, facts["vocabulary_size"], facts["template"]
        self.start, self.end = (facts[name] if facts[name] >= 0 else None for name in ("start", "end"))
        self.stops, self.context_length = frozenset(facts["stops"]), facts["context_length"] or None
        self._start_that_is_added = self.text_of(self.start) if facts["adds_start"] else ""

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._link.ask("call", method=method, arguments=arguments)[0]["result"]

    def tensors(self) -> dict[str, tuple[str, int, int]]:
        """Return each one's type, weights and bytes."""
        return dict(self._call("tensors"))

    def encode(self, text: str, adds_special: bool = True) -> list[int]:
        return list(self._call("encode", text, adds_special))

    def decode(self, tokens: list[int]) -> str:
        return str(self._call("decode", tokens))

    def encode_chat(self, text: str) -> list[int]:
        """llama.cpp's server adds the start token here too, in place of one that the template wrote."""
        return self.encode(text.removeprefix(self._start_that_is_added))

    def prepare(self, max_tokens: int) -> None:
        self._shared.truncate(4 * STEP_TOKENS * self.vocabulary_size)
        self._logits = np.frombuffer(mmap.mmap(self._shared.fileno(), 0), np.float32).reshape(STEP_TOKENS, -1)
        self._call("prepare", max(max_tokens, STEP_TOKENS), STEP_TOKENS, self._threads)

    def read(self, tokens: list[int], wanted: list[bool], position: int) -> Array:
        self._call("read", tokens, wanted, position)
        return self._logits[: sum(wanted)]

    def __exit__(self, *_: object) -> None:
        self._link.close()
        self._shared.close()
