"""How far quantising has moved a model's outputs, as one number that needs no labels and no task."""

from collections.abc import Mapping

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
