"""A causal language model in an .onnx, with the inputs that Optimum and ONNX Runtime GenAI give one."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from airflow_plugin.core.backends.onnx.runtime import open_session, run_session
from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array, Arrays

_PAST = re.compile(r"past_key_values\.")
_KNOWN_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")
_TYPES = {"tensor(float)": "float32", "tensor(bool)": "bool"}


class OnnxDecoder:
    def __init__(self, path: Path, threads: int) -> None:
        self._session = open_session(str(path), RuntimeOptions(threads=threads))
        self._inputs = {value.name: value for value in self._session.get_inputs()}
        self._past_names = list(filter(_PAST.match, self._inputs))
        others = [name for name in self._inputs if name not in (*_KNOWN_INPUTS, *self._past_names)]
        if (
            others
            or "input_ids" not in self._inputs
            or "logits" not in [each.name for each in self._session.get_outputs()]
        ):
            raise InputError(
                f"the .onnx is no causal language model: one takes {quoted(_KNOWN_INPUTS[:3])} and past_key_values, "
                f'and gives "logits", but this takes {quoted(self._inputs, 4)}'
            )
        self._tokens: list[int] = []
        self._past: Arrays = {}

    def read(self, tokens: list[int], position: int) -> Array:
        """Go on from that position, and return the logits after each token."""
        if position == 0:
            self._tokens, self._past = [], {name: self._empty_past(self._inputs[name]) for name in self._past_names}
        self._tokens += tokens
        first = position if self._past_names else 0  # A model that keeps no past reads all of its text again.
        given: dict[str, Any] = {
            "input_ids": [self._tokens[first:]],
            "attention_mask": [[1] * len(self._tokens)],
            "position_ids": [range(first, len(self._tokens))],
            "use_cache_branch": [position > 0],
        }
        inputs = {name: np.array(given[name], _type_of(value)) for name, value in self._inputs.items() if name in given}
        present = [_PAST.sub("present.", name) for name in self._past_names]
        logits, *past = run_session(self._session, ["logits", *present], inputs | self._past).values()
        self._past = dict(zip(self._past_names, past, strict=True))
        if logits.shape[:2] != inputs["input_ids"].shape:
            raise InputError("the .onnx gives logits only after its last token; export it with those of every token")
        return np.asarray(logits[0, -len(tokens) :], np.float32)

    @staticmethod
    def _empty_past(value: Any) -> Array:
        if len(value.shape) != 4 or not all(isinstance(size, int) for size in value.shape[1::2]):
            raise InputError(
                f'the input "{value.name}" must be [batch, heads, tokens, size], with heads and size fixed'
            )
        return np.zeros((1, value.shape[1], 0, value.shape[3]), _type_of(value))


def _type_of(value: Any) -> str:
    return _TYPES.get(value.type, value.type.removeprefix("tensor(").removesuffix(")"))
