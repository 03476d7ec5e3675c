"""End each tensor's range where clipping its few largest values costs as much as the finer steps gain."""

from collections import Counter

import numpy as np

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.passes.graph import EditableGraph
from airflow_plugin.core.data.blocks import Array

_SAMPLES = 128
_TAIL = 4096
"""How many of a tensor's lowest and highest values are kept. Far fewer are ever worth clipping."""
_STEPS = 255


def clip_ranges(graph: EditableGraph, samples: CalibrationSet) -> bool:
    """Return whether any range is narrowed."""
    limits = graph.hints.range_limits
    names = {step.outputs[0] for step in graph.steps if step.kind != "other"} - graph.interface
    tails: dict[str, Array] = {}
    counts: Counter[str] = Counter()
    for tensors in graph.values(names, samples.some(_SAMPLES)) if names else ():
        for name, values in tensors.items():
            if values.dtype.kind == "f" and values.size:
                counts[name] += int(np.count_nonzero(values != 0))  # A 0 is held exactly.
                tails[name] = _with_the_tails_of(values.clip(*limits.get(name, (-np.inf, np.inf))), tails.get(name))
    has_narrowed = False
    for name, rising in tails.items():
        if counts[name] and np.isfinite(rising).all():
            high = _best_end(rising[::-1], min(0, rising[0]), counts[name])
            limits[name] = low, _ = -_best_end(-rising, -high, counts[name]), high
            has_narrowed |= bool(high - low < np.ptp(rising))
    return has_narrowed


def _with_the_tails_of(values: Array, known: Array | None) -> Array:
    if known is not None and len(known) == 2 * _TAIL:
        values = values[~((known[_TAIL - 1] <= values) & (values <= known[_TAIL]))]
    rising = np.sort(np.append(values, () if known is None else known))
    return np.concatenate([rising[:_TAIL], rising[_TAIL:][-_TAIL:]])


def _best_end(falling: Array, other_end: float, count: int) -> float:
    """Return the end with the least squared error, in which each value's rounding has a twelfth of a step's square."""
    rounding = count / (12 * _STEPS**2)
    ends = (np.cumsum(falling, dtype=float) + rounding * other_end) / (np.arange(1, len(falling) + 1) + rounding)
    return max(0, float(ends.max()))
