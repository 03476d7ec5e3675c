"""Ranking layers by their effect: how far the model's own outputs move when only those layers are quantised."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays

WORST_EFFECT = 1e12


def effect_on_outputs(expected: list[Arrays], actual: list[Arrays], collapsed: Mapping[str, list[int]]) -> float:
    """Return the outputs' squared error over their variance between samples. At 1, little of the answer is left.

    A pooled error hides the loss of small channels, so those that collapsed in the plain model count once more.
    """
    effect = 0.0
    for name in expected[0]:
        pairs = [(one[name], other[name]) for one, other in zip(expected, actual, strict=True)]
        if len({values.shape for pair in pairs for values in pair}) > 1:
            effect += float(np.mean([_effect_on_one_sample(*pair) for pair in pairs]))
            continue
        reference, candidate = (np.stack(side).astype(np.float64) for side in zip(*pairs, strict=True))
        effect += _error_over_variance(reference, candidate, axis=0)
        if reference.ndim > 1 and (channels := collapsed.get(name)):
            axis = -1 if max(channels) < reference.shape[-1] else 1
            effect += _error_over_variance(reference.take(channels, axis), candidate.take(channels, axis), axis=0)
    return min(effect, WORST_EFFECT) if np.isfinite(effect) else WORST_EFFECT


def _effect_on_one_sample(reference: Array, candidate: Array) -> float:
    if reference.shape != candidate.shape:  # As when a detector finds another number of boxes.
        return 1.0
    return min(1.0, _error_over_variance(reference, candidate, axis=None)) if reference.size else 0.0


def _error_over_variance(reference: Array, candidate: Array, axis: int | None) -> float:
    return float(np.mean(np.square(reference - candidate)) / (np.mean(reference.var(axis=axis)) or 1))


def by_falling_effect(weights: Mapping[str, int], effect_of: Callable[[Sequence[str]], float]) -> Iterator[str]:
    """Yield the layers, the most harmful for its cost first, and measure only as much as those taken so far need.

    A layer's cost in float is its share of the layers plus its share of the weights.
    A stretch of layers does at least the harm of its worst one. So halving the worst stretch until it is one layer
    finds that layer in few steps, and the other stretches keep their places for any fault that lies elsewhere.
    """
    layers, all_weights = list(weights), sum(weights.values()) or 1
    costs = [1 / len(layers) + weights[layer] / all_weights for layer in layers]
    stretches = [(0.0, 0, len(layers))] if layers else []
    while stretches:
        _, start, end = heapq.heappop(stretches)
        if end - start == 1:
            yield layers[start]
            continue
        middle = (start + end) // 2
        for first, last in ((start, middle), (middle, end)):
            heapq.heappush(stretches, (-effect_of(layers[first:last]) / min(costs[first:last]), first, last))
