"""Padding texts into batches as production does, and saying how a model was fed."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Block, single_samples
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.text.tokens import MASK, has_tokens, in_padded_groups, length_of, lengths_vary
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.options.models import FeedingSpec


class Padding(NamedTuple):
    batch_size: int
    pad_id: int
    length: str
    """A number of tokens, or "longest"."""

    @classmethod
    def of(cls, source: Source, spec: FeedingSpec, batch_size: int) -> "Padding | None":
        """Return None where the samples are fed as they are stored."""
        tensors, text = source.description.tensors, source.description.text
        if spec.padding and not has_tokens(tensors):
            raise InputError(f'padding is for texts, but the dataset has no "{MASK}" that tells their lengths')
        if spec.padding or (batch_size > 1 and lengths_vary(tensors)):
            return cls(batch_size, text.pad_id if text else 0, spec.padding or "longest")
        return None

    def apply(self, blocks: Iterable[Block]) -> Iterator[Block]:
        return in_padded_groups(blocks, self.batch_size, self.pad_id, self.length)


def without_answers_to_padding(answers: Block, samples: Block, outputs: list[Tensor]) -> list[Block]:
    """Cut each output that has a row for each token to its text's own length, so that any two batchings compare."""
    width = samples.arrays[MASK].shape[1]
    by_token = [
        tensor.name
        for tensor in outputs
        if (tensor.shape or ())[1:2] == (-1,) and answers.arrays[tensor.name].shape[1:-1] == (width,)
    ]
    if not by_token:
        return [answers]
    return [
        replace(answer, arrays=answer.arrays | {name: answer.arrays[name][:, : length_of(sample)] for name in by_token})
        for answer, sample in zip(single_samples([answers]), single_samples([samples]), strict=True)
    ]


def describe_batches(size: int, padding: Padding | None) -> str:
    """Complete "It was judged"."""
    how = "one sample at a time" if size == 1 else f"in batches of {size:,}"
    if padding is None or (size == 1 and padding.length == "longest"):
        return how
    return f"{how}, padded to " + ("the longest text" if padding.length == "longest" else f"{padding.length} tokens")
