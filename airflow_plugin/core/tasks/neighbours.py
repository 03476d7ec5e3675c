"""Each embedding's nearest others by cosine, found exactly, in memory that does not grow with the square."""

import numpy as np

from airflow_plugin.core.data.blocks import Array

_SIMILARITIES_AT_ONCE = 1 << 25
_SPARE = 6
"""Further candidates that are kept from the search in float32, whose rounding could misorder close ones."""
_BUNDLE = 32


def nearest_neighbours(vectors: Array, count: int) -> Array:
    """Return the rows of each vector's `count` nearest others, nearest first. Among equals the earlier row wins."""
    total, wanted = len(vectors), min(count + _SPARE, len(vectors) - 1)
    norms = np.sqrt(np.einsum("nd,nd->n", vectors, vectors, dtype=np.float64)).clip(min=1e-30)
    bundles = -(-total // _BUNDLE)
    directions = np.zeros((bundles * _BUNDLE, vectors.shape[1]), np.float32)
    np.divide(vectors, norms[:, None], out=directions[:total], casting="same_kind")
    neighbours = np.empty((total, count), np.int32)
    step = max(1, _SIMILARITIES_AT_ONCE // max(total, wanted * vectors.shape[1]))
    for start in range(0, total, step):
        rows = np.arange(start, min(total, start + step))
        similarities = directions[rows] @ directions.T
        similarities[:, total:] = similarities[rows - start, rows] = -np.inf
        shortlist = np.sort(_highest(similarities, wanted), axis=1)
        exact = np.einsum("nkd,nd->nk", vectors[shortlist], vectors[rows], dtype=np.float64) / norms[shortlist]
        neighbours[rows] = np.take_along_axis(shortlist, np.argsort(-exact, axis=1, kind="stable")[:, :count], axis=1)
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
