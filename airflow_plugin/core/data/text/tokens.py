"""Texts as tokens: opening a tokenizer, and padding samples of different lengths to one."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from airflow_plugin.core.base.errors import InputError, first_line
from airflow_plugin.core.base.tools import require_modules
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays, Block, join_blocks, single_samples
from airflow_plugin.core.documents.dataset import TextForm
from airflow_plugin.core.documents.tensor import Tensor

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
_USUAL_MAX_TOKENS = 512
_NO_LIMIT_FROM = 10**9


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: Any
    form: TextForm
    has_types: bool
    """Whether the model is told which text of a pair each token is from."""

    @classmethod
    def of(cls, path: Path, max_tokens: int | None, inputs: Sequence[Tensor]) -> "Tokenizing":
        """`inputs` are the model's, if they are known. A length that they fix is the one that every text gets."""
        tokenizer = _load_tokenizer(path, max_tokens)
        fixed = next((max(0, tensor.shape[-1]) for tensor in inputs if tensor.name == IDS and tensor.shape), 0)
        cutting = tokenizer.truncation or {"max_length": _USUAL_MAX_TOKENS}
        limit = fixed or max_tokens or cutting["max_length"]
        usual_pad_id = tokenizer.token_to_id("<pad>") or tokenizer.token_to_id("[PAD]") or 0
        pad_id = (tokenizer.padding or {}).get("pad_id", usual_pad_id)
        tokenizer.enable_truncation(**cutting | {"max_length": min(limit, max_tokens or limit), "stride": 0})
        tokenizer.enable_padding(length=fixed or 1, pad_id=pad_id)  # At a length of 1 it pads nothing.
        digest = blake3(tokenizer.to_str().encode()).hexdigest()[:12]
        title = f"{type(tokenizer.model).__name__} with {tokenizer.get_vocab_size():,} tokens ({digest})"
        form = TextForm(
            tokenizer=title, max_tokens=tokenizer.truncation["max_length"], pad_id=pad_id, is_padded=bool(fixed)
        )
        return cls(tokenizer, form, any(tensor.name == TYPES for tensor in inputs))

    def encode(self, texts: Sequence[Any]) -> Iterator[tuple[Arrays, Any]]:
        """Yield each text's arrays as a batch of one, and the tokenizer's own account of it. A text may be a pair."""
        for tokens in self.tokenizer.encode_batch(list(texts)):
            arrays = {IDS: tokens.ids or [self.form.pad_id], MASK: tokens.attention_mask or [1]}
            if self.has_types:
                arrays[TYPES] = tokens.type_ids or [0]
            yield {name: np.array([values], np.int64) for name, values in arrays.items()}, tokens


def _load_tokenizer(path: Path, max_tokens: int | None) -> Any:
    require_modules("tokenizers", *(["transformers"] if path.is_dir() else []))
    from tokenizers import Tokenizer

    try:
        return _tokenizer_of_a_model(path, max_tokens) if path.is_dir() else Tokenizer.from_file(str(path))
    except InputError:
        raise
    except Exception as error:  # It raises no class of its own.
        raise InputError(f"tokenizer is no tokenizer.json, and no model that has one: {first_line(error)}") from None


def _tokenizer_of_a_model(folder: Path, max_tokens: int | None) -> Any:
    """A model's other files override its tokenizer.json, which it need not even have."""
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    if len(loaded) == len(loaded.all_special_ids):
        raise ValueError("it has no vocabulary")
    if max_tokens and max_tokens > loaded.model_max_length:
        raise InputError(f"max_tokens is {max_tokens:,}, but the model takes at most {loaded.model_max_length:,}")
    limit = loaded.model_max_length if loaded.model_max_length < _NO_LIMIT_FROM else _USUAL_MAX_TOKENS
    if (of_an_embedder := folder / "sentence_bert_config.json").is_file():
        limit = json.loads(of_an_embedder.read_bytes()).get("max_seq_length") or limit
    loaded.backend_tokenizer.enable_truncation(limit, direction=loaded.truncation_side)
    loaded.backend_tokenizer.enable_padding(pad_id=loaded.pad_token_id or 0)
    return loaded.backend_tokenizer


def has_tokens(tensors: Iterable[Tensor]) -> bool:
    return any(tensor.name == MASK and len(tensor.shape or ()) == 1 for tensor in tensors)


def lengths_vary(tensors: Iterable[Tensor]) -> bool:
    return any(tensor.name == MASK and tensor.shape == (-1,) for tensor in tensors)


def in_padded_groups(blocks: Iterable[Block], size: int, pad_id: int, padding: str = "longest") -> Iterator[Block]:
    """Yield `size` samples at a time, at one length: that of the longest text, or the number in `padding`."""
    samples = single_samples(blocks)
    while group := list(islice(samples, size)):
        length = max(map(length_of, group))
        if padding.isdecimal():
            if length > int(padding):
                raise InputError(
                    f"padding is {padding}, but a text has {length:,} tokens; "
                    f"to cut the texts there, add {option('max_tokens', int(padding))}"
                )
            length = int(padding)
        yield join_blocks([_at_length(sample, length, pad_id) for sample in group])


def without_padding(blocks: Iterable[Block]) -> Iterator[Block]:
    return (_at_length(sample, length_of(sample), 0) for sample in single_samples(blocks))


def length_of(sample: Block) -> int:
    return int(1 + np.flatnonzero(sample.arrays[MASK]).max(initial=0))


def _at_length(sample: Block, length: int, pad_id: int) -> Block:
    def resized(name: str, array: Array) -> Array:
        if array.shape[:2] != sample.arrays[MASK].shape:
            return array
        result = np.full((1, length, *array.shape[2:]), pad_id if name == IDS else 0, array.dtype)
        result[:, : array.shape[1]] = array[:, :length]
        return result

    return replace(sample, arrays={name: resized(name, array) for name, array in sample.arrays.items()})
