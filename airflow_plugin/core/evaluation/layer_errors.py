"""Where in the network the noise comes from."""

import difflib
from collections import Counter

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.evaluation.differences import sqnr_db
from airflow_plugin.core.runtimes.runtime import Layer

SUDDEN_DROP_DB = 15
"""Noise drifts up with depth in a healthy network. A broken scale shows as a step this large."""
_POOR_DB = 12
_INPUT_DB = 40


class LayerError(Value):
    name: str
    operator: str
    has_weights: bool
    sqnr_db: float
    channel_sqnr_db: float
    """The median over channels. One huge channel can keep `sqnr_db` high while it wipes out the others."""
    clipped: float | None
    sudden_drop: bool = False

    @property
    def quality_db(self) -> float:
        return min(self.sqnr_db, self.channel_sqnr_db)


def compare_layers(
    reference: list[Layer], reference_values: list[Array], candidate: list[Layer], candidate_values: list[Array]
) -> list[LayerError]:
    errors = []
    for ours, theirs in _align(reference, candidate):
        wanted, found = reference_values[ours], candidate_values[theirs]
        rows = min(len(wanted), len(found))  # The traces start at the same sample, but may differ in length.
        if wanted.shape[1] == found.shape[1] and rows and np.isfinite(wanted[:rows]).all():
            errors.append(_compare(reference[ours], candidate[theirs], wanted[:rows], found[:rows]))
    levels: list[float] = [_INPUT_DB]
    for error in errors:
        if error.quality_db < min(_POOR_DB, min(_INPUT_DB, *levels[-3:]) - SUDDEN_DROP_DB):
            error.sudden_drop = True
            break
        levels.append(error.quality_db)
    return errors


def _align(reference: list[Layer], candidate: list[Layer]) -> list[tuple[int, int]]:
    """By name where the converters kept the names, and otherwise by the sequence of operators and shapes."""

    def keys(layers: list[Layer]) -> dict[object, int]:
        seen: Counter[object] = Counter()
        found: dict[object, int] = {}
        for place, layer in enumerate(layers):
            seen[key := (layer.name, layer.operator, layer.shape)] += 1
            found[key, seen[key]] = place
        return found

    ours = keys(reference)
    pairs = [(ours[key], place) for key, place in keys(candidate).items() if key in ours]
    if 2 * len(pairs) > len(candidate):
        return pairs
    kinds = ([(layer.operator, layer.shape) for layer in layers] for layers in (reference, candidate))
    matches = difflib.SequenceMatcher(None, next(kinds), next(kinds), autojunk=False).get_matching_blocks()
    return [(match.a + step, match.b + step) for match in matches for step in range(match.size)]


def _compare(reference: Layer, candidate: Layer, wanted: Array, found: Array) -> LayerError:
    signal = np.square(wanted, dtype=np.float64).sum(axis=0)
    noise = np.square(np.nan_to_num(wanted - found), dtype=np.float64).sum(axis=0)
    whole = sqnr_db(signal.sum(), noise.sum())
    # Pruned and dead channels hold next to nothing by design, as do most classes after a softmax.
    alive = (np.ptp(wanted, axis=0) > 0) & (signal > 1e-14 * signal.max()) & (np.mean(wanted != 0, axis=0) > 0.05)
    ratios = [sqnr_db(*pair) for pair in zip(signal[alive], noise[alive], strict=True)]
    by_channel = len(ratios) > 2 and reference.operator.lower() not in ("softmax", "logistic", "sigmoid")
    clipped = None
    if candidate.limits:
        low, high = candidate.limits
        clipped = float(np.mean((wanted < low - (high - low) / 250) | (wanted > high + (high - low) / 250)))
    return LayerError(
        name=candidate.name,
        operator=candidate.operator,
        has_weights=candidate.has_weights,
        sqnr_db=whole,
        channel_sqnr_db=float(np.median(ratios)) if by_channel else whole,
        clipped=clipped,
    )
