"""Models that turn a sample into a vector for search, judged by whether its neighbours stay its neighbours."""

import math
from dataclasses import dataclass

import numpy as np

from airflow_plugin.core.base.host import map_in_order, usable_cores
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays, fingerprint
from airflow_plugin.core.documents.measurements import MetricLabel
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.metrics.definitions import Evidence, MeanOf, MetricDefinition
from airflow_plugin.core.tasks.class_scores import vector_length
from airflow_plugin.core.tasks.task import MisfitError, Paired, Task, TaskSetting, TooLittleDataError

_SIMILARITIES_AT_ONCE, _MAX_WORKERS = 1 << 24, 8
"""Each worker holds so many."""
_VALUES_AT_ONCE = 1 << 22
_SPARE = 6
"""Further candidates that are kept from the search in float32, whose rounding could misorder close ones."""
_BUNDLE = 32
_NEIGHBOURS = 10
_AS_GOOD_WITHIN = 0.02
"""As a share of how much nearer a sample's tenth neighbour is than the average sample."""


def nearest_neighbours(vectors: Array, count: int) -> Array:
    """Return the rows of each vector's `count` nearest others, nearest first. Among equals the earlier row wins."""
    total, wanted = len(vectors), min(count + _SPARE, len(vectors) - 1)
    norms = np.sqrt(np.einsum("nd,nd->n", vectors, vectors, dtype=np.float64)).clip(min=1e-30)
    bundles = -(-total // _BUNDLE)
    directions = np.zeros((bundles * _BUNDLE, vectors.shape[1]), np.float32)
    np.divide(vectors, norms[:, None], out=directions[:total], casting="same_kind")
    workers = min(_MAX_WORKERS, usable_cores().number)
    step = max(1, _SIMILARITIES_AT_ONCE // max(total, wanted * vectors.shape[1]))
    neighbours = np.empty((total, count), np.int32)

    def search_share(worker: int) -> None:
        room = np.empty((min(total, step), len(directions)), np.float32)
        for start in range(worker * step, total, workers * step):
            rows = np.arange(start, min(total, start + step))
            similarities = np.matmul(directions[rows], directions.T, out=room[: len(rows)])
            similarities[:, total:] = similarities[rows - start, rows] = -np.inf
            shortlist = np.sort(_highest(similarities, wanted), axis=1)
            exact = np.einsum("nkd,nd->nk", vectors[shortlist], vectors[rows], dtype=np.float64) / norms[shortlist]
            nearest = np.argsort(-exact, axis=1, kind="stable")[:, :count]
            neighbours[rows] = np.take_along_axis(shortlist, nearest, axis=1)

    list(map_in_order(search_share, range(workers), workers))
    return neighbours


def _highest(similarities: Array, count: int) -> Array:
    """Return the columns of each row's highest values. They lie in the bundles whose own highest values are highest."""
    bundles = similarities.shape[1] // _BUNDLE
    best_of_bundle = similarities.reshape(len(similarities), _BUNDLE, bundles).max(axis=1)
    kept = min(count, bundles)
    best_bundles = np.argpartition(best_of_bundle, -kept, axis=1)[:, -kept:]
    columns = (best_bundles[:, :, None] + bundles * np.arange(_BUNDLE)).reshape(len(similarities), -1)
    best = np.argpartition(np.take_along_axis(similarities, columns, axis=1), -count, axis=1)[:, -count:]
    return np.take_along_axis(columns, best, axis=1)


def shares_kept(vectors: Array, wanted: Array, found: Array) -> Array:
    """Return the share of each sample's wanted neighbours that were found, or replaced by one almost as near.

    Nearness is by the reference's `vectors`. The best that is missing is held against the best of the replacements.
    """
    norms = np.sqrt(np.einsum("nd,nd->n", vectors, vectors, dtype=np.float64)).clip(min=1e-30)
    mean_direction, shares = np.einsum("nd,n->d", vectors, 1 / norms, dtype=np.float64) / len(vectors), []
    for rows in np.array_split(np.arange(len(vectors)), math.ceil(vectors.size * _NEIGHBOURS / _VALUES_AT_ONCE)):
        queries = vectors[rows] / norms[rows, None]
        before, after = (
            np.einsum("nkd,nd->nk", vectors[side[rows]], queries) / norms[side[rows]] for side in (wanted, found)
        )
        is_the_same = wanted[rows][:, :, None] == found[rows][:, None, :]
        missing = np.sort(np.where(is_the_same.any(axis=2), -2, before), axis=1)
        replacing = np.sort(np.where(is_the_same.any(axis=1), -2, after), axis=1)
        slack = _AS_GOOD_WITHIN * np.maximum(0, before[:, -1] - queries @ mean_direction)
        shares.append(np.mean(missing - replacing <= slack[:, None], axis=1))
    return np.concatenate(shares)


@dataclass(frozen=True)
class _MeanOverNeighbours(MeanOf):
    """A sample that moves loses its own neighbours, and leaves the lists of as many others."""

    dependence = 2

    def hits(self, evidence: Evidence) -> Array | None:
        return None


_RECALL = _MeanOverNeighbours(
    MetricLabel(name="neighbour_recall", title="neighbour recall", unit="share", by_labels=False), "kept"
)
_SAME = _MeanOverNeighbours(
    MetricLabel(name="same_neighbours", title="strict neighbour recall", unit="share", by_labels=False), "same"
)
_TOP1 = _MeanOverNeighbours(MetricLabel(name="top1", title="nearest neighbour's top-1", unit="share"), "is_right")


def holds_token_vectors(output: Tensor) -> bool:
    return len(output.shape or ()) == 2


class Embedding(Task):
    name = "embedding"
    metrics: tuple[MetricDefinition, ...] = (_RECALL, _SAME, _TOP1)

    def __init__(self, setting: TaskSetting) -> None:
        outputs = setting.reference.description.tensors
        if not any(vector_length(tensor) > 1 for tensor in outputs) and any(map(holds_token_vectors, outputs)):
            raise MisfitError(
                "it needs one vector for each sample, but the model gives one for each token; "
                f"say how its callers pool them, as in {option('pooling', 'mean')}"
            )
        self.output = setting.find_output("one vector for each sample", lambda tensor: vector_length(tensor) > 1).name
        if setting.target is not None:
            setting.class_numbers("a class for each sample, or no labels")
        if setting.reference.total() <= _NEIGHBOURS + 1:
            raise TooLittleDataError(
                f"it needs more than {_NEIGHBOURS + 1} samples, or all are each other's neighbours"
            )
        self._labels, self._ids = setting.labels, setting.reference.ids()
        self.metrics = self.metrics[:2] if self._labels is None else self.metrics
        self._tells_samples_apart = True

    def evidence(self, outputs: Arrays, labels: Array | None, inputs: Arrays) -> Evidence:
        assert self.output
        vectors = outputs[self.output].reshape(len(outputs[self.output]), -1)
        return {
            "vector": np.nan_to_num(vectors.astype(np.promote_types(vectors.dtype, np.float32)), posinf=0, neginf=0)
        }

    def combine(self, reference: Evidence, candidate: Evidence, windows: Array | None) -> Paired:
        self._tells_samples_apart = len(np.unique(fingerprint(reference))) > _NEIGHBOURS
        before, after = (nearest_neighbours(side["vector"], _NEIGHBOURS) for side in (reference, candidate))
        sides = []
        for found in (before, after):
            same = (before[:, :, None] == found[:, None, :]).any(axis=2).mean(axis=1)
            kept = same if found is before else shares_kept(reference["vector"], before, found)
            sides.append({"kept": kept, "same": same, "nearest": found[:, 0]})
            if self._labels is not None:
                sides[-1]["is_right"] = self._labels[found[:, 0]] == self._labels
        return Paired(sides[0], sides[1])

    def chance(self, reference: Evidence) -> dict[str, float]:
        # A reference that gives nearly all samples one vector has its neighbours by row number, as any candidate would.
        chances = {_RECALL.label.name: _NEIGHBOURS / (len(self._ids) - 1) if self._tells_samples_apart else 1.0}
        if self._labels is not None:
            sizes = np.unique(self._labels, return_counts=True)[1]
            if 1 < len(sizes) < len(self._labels):
                chances[_TOP1.label.name] = sizes @ (sizes - 1) / (sizes.sum() * (sizes.sum() - 1))
        return chances

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        return np.asarray(1 - candidate["kept"])

    def describe_answer(self, evidence: Evidence) -> str:
        kept = round(_NEIGHBOURS * float(evidence["kept"]))
        return f"nearest {self._ids[evidence['nearest']]}" + (f", {kept} of 10 kept" if kept < _NEIGHBOURS else "")
