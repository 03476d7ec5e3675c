"""Finding the output that holds a classifier's scores, and reading each sample's decision from them."""

import math
import re

import numpy as np

from airflow_plugin.core.backends.feeding import dequantize
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.documents.tensor import Tensor, format_shape
from airflow_plugin.core.tasks.task import MisfitError, TaskSetting

NO_CLASS = -1
"""The decision on a sample whose scores hold NaN. It is never right."""
_MIN_LENGTH_OF_A_RECONSTRUCTION = 64
_MIN_LENGTH_OF_AN_EMBEDDING = 8


def vector_length(tensor: Tensor) -> int:
    """Return the length of a sample that is one vector, and otherwise 0."""
    shape = tensor.shape
    if shape is None or -1 in shape or sum(size != 1 for size in shape) > 1:
        return 0
    return math.prod(shape)


def why_no_classifier(setting: TaskSetting) -> str | None:
    """Say what shows that a model for which no task was named is no classifier, though its outputs could be read so."""
    if setting.target:
        return f"each label is {setting.target.dtype} {format_shape(setting.target.shape)}, and not a class number"
    outputs = setting.reference.description.tensors
    if setting.spec.scores_output or len(outputs) > 1 or (length := vector_length(outputs[0])) < 2:
        return None
    labels_span_it = setting.labels is not None and 2 * (setting.labels.max() + 1) > length
    if labels_span_it or length < _MIN_LENGTH_OF_AN_EMBEDDING or are_probabilities(setting.reference, outputs[0]):
        return None
    if length >= _MIN_LENGTH_OF_A_RECONSTRUCTION and length in [
        math.prod(array.shape or ()) for array in setting.inputs
    ]:
        return f"its output {outputs[0]} has the size of its input, as an autoencoder's does"
    norms = [np.linalg.norm(sample[outputs[0].name]) for sample in setting.first_outputs()]
    if len(norms) > 1 and np.allclose(norms, 1, atol=0.02):
        return f"its output {outputs[0]} has the length 1 for every sample, as an embedding does"
    return None


def find_scores(setting: TaskSetting) -> Tensor:
    """Return the output that `scores_output` names, or else the only one that could hold the scores."""
    outputs, labels = setting.reference.description.tensors, setting.labels
    if setting.spec.scores_output:
        return _named_scores(outputs, setting.spec.scores_output)
    highest_label = None if labels is None else int(labels.max())
    shortest = 1 if highest_label is not None and highest_label <= 1 else 2  # One value can decide between two classes.
    options = [tensor for tensor in outputs if vector_length(tensor) >= shortest]
    if highest_label is not None:
        options = [tensor for tensor in options if max(2, vector_length(tensor)) == highest_label + 1] or options
    options = [tensor for tensor in options if re.search("logit|prob|score|class", tensor.name, re.I)] or options
    if len(options) != 1:
        raise MisfitError("no one output is clearly the class scores" + ("; set scores_output" if options else ""))
    if len(outputs) > 1:
        setting.note(f'"{options[0].name}" is taken as the class scores; set scores_output if it is not')
    return options[0]


def _named_scores(outputs: list[Tensor], name: str) -> Tensor:
    tensor = next((tensor for tensor in outputs if name in tensor.aliases), None)
    if tensor is None or not vector_length(tensor):
        vectors = quoted(tensor.name for tensor in outputs if vector_length(tensor))
        raise InputError(f'scores_output is "{name}", but the outputs with one vector for each sample are {vectors}')
    return tensor


def are_probabilities(reference: Source, scores: Tensor) -> bool:
    """Tell a softmax's or a sigmoid's results from logits. For a single value, only all the samples can tell."""
    length = vector_length(scores)
    blocks = reference.read() if length == 1 else reference.head(64)
    values = np.concatenate(
        [dequantize(block.arrays[scores.name], scores.scale, scores.zero_point) for block in blocks]
    )
    rows = values.reshape(-1, length)
    rows = rows[np.isfinite(rows).all(axis=1)]
    if not rows.size or rows.min() < 0 or rows.max() > 1.001:
        return False
    return length == 1 or bool(np.abs(rows.sum(axis=1) - 1).max() < 0.5)


def as_score_rows(output: Array, probabilities: bool) -> Array:
    """Return [samples, classes] in float. One sigmoid or logit becomes two scores, with class 0 at the threshold."""
    scores = output.reshape(len(output), -1)
    if scores.dtype != np.float32:
        scores = scores.astype(np.float64)
    if scores.shape[1] == 1:
        return np.concatenate([1 - scores if probabilities else np.zeros_like(scores), scores], axis=1)
    return scores


def decide(scores: Array, probabilities: bool) -> tuple[Array, Array]:
    """Return each sample's top class, which is the lowest among equal scores, and its probability."""
    top_class = scores.argmax(axis=1)  # NaN comes before all.
    best = scores[np.arange(len(scores)), top_class]
    with np.errstate(invalid="ignore"):
        confidence = best if probabilities else 1 / np.exp(scores - best[:, None]).sum(axis=1)
    return np.where(np.isnan(best), NO_CLASS, top_class).astype(np.int32), confidence.astype(np.float32)


def is_among_five_best(scores: Array, top_class: Array, labels: Array) -> Array:
    can_be_right = (labels >= 0) & (labels < scores.shape[1]) & (top_class != NO_CLASS)
    result: Array = can_be_right & (top_class == labels)
    rows = np.flatnonzero(can_be_right & ~result)  # Only these need ranking.
    all_scores, label_scores = scores[rows], scores[rows, labels[rows]][:, None]
    is_lower_class = np.arange(scores.shape[1]) < labels[rows][:, None]
    ranks_higher = (all_scores > label_scores) | ((all_scores == label_scores) & is_lower_class)
    result[rows] = np.count_nonzero(ranks_higher, axis=1) < 5
    return result


def names_of_classes(of_the_data: list[str] | None, card: ModelCard | None, count: int) -> list[str] | None:
    """Return the data's names or else the model's own, if there is one for each of the model's classes."""
    names = of_the_data or (card.classes if card else [])
    return names if len(names) == count else None
