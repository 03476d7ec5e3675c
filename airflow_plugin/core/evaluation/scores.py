"""Finding the output that holds class scores."""

import math
import re
from collections.abc import Callable

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.source import Description, Source
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.evaluation.classification import Classification, are_probabilities
from airflow_plugin.core.runtimes.quantization import dequantize
from airflow_plugin.core.wording.errors import InputError, quoted


def _width(tensor: Tensor) -> int:
    """The length of a sample that is one vector, and otherwise 0."""
    shape = tensor.shape
    return math.prod(shape) if shape is not None and -1 not in shape and sum(size != 1 for size in shape) <= 1 else 0


def choose_scores(
    tensors: list[Tensor], wanted: str | None, labels: Array | None, note: Callable[[str], None]
) -> Tensor | None:
    if wanted:
        tensor = next((tensor for tensor in tensors if wanted in tensor.aliases), None)
        if tensor is None or not _width(tensor):
            vectors = quoted(tensor.name for tensor in tensors if _width(tensor))
            raise InputError(
                f'scores_output is "{wanted}", but the outputs with one vector for each sample are {vectors}'
            )
        return tensor
    highest = None if labels is None else int(labels.max())
    options = [t for t in tensors if _width(t) > 1 or (_width(t) == 1 and highest is not None and highest <= 1)]
    filters: list[Callable[[Tensor], object]] = [
        lambda tensor: highest is not None and max(2, _width(tensor)) == highest + 1,
        lambda tensor: re.search("logit|prob|score|class", tensor.name, re.IGNORECASE),
    ]
    for fits in filters:
        options = list(filter(fits, options)) or options
    if labels is not None and len(options) != 1:
        note("there is no accuracy, since no one output is clearly the class scores; set scores_output")
    elif len(tensors) > 1 and len(options) == 1:
        note(f'"{options[0].name}" is taken as the class scores; set scores_output if it is not')
    return options[0] if len(options) == 1 else None


def start_classification(reference: Source, scores: Tensor, labels: Array | None, data: Description) -> Classification:
    width = _width(scores)
    if labels is not None and data.classes and len(data.classes) != max(2, width):
        raise InputError(
            f'the dataset has {len(data.classes):,} classes, but "{scores.name}" has {width:,} scores, so the labels '
            "may not be the model's; prepare the dataset with a classes file that lists all of the model's classes"
        )
    # One value alone may be a sigmoid or a logit, and only all of them can tell.
    blocks = reference.read() if width == 1 else reference.head(64)
    values = (dequantize(block.arrays[scores.name], scores.scale, scores.zero_point) for block in blocks)
    probabilities = are_probabilities(np.concatenate(list(values)).reshape(-1, width))
    return Classification(reference.total(), width, labels, probabilities)
