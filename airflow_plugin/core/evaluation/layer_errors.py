"""Finding where in the network the noise comes from, by comparing the layers that both recordings traced."""

import difflib
from collections import Counter

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.evaluation import LayerError
from airflow_plugin.core.documents.recording import Layer
from airflow_plugin.core.evaluation.channel_errors import sqnr_db
from airflow_plugin.core.recording.reading import Recording
from airflow_plugin.core.recording.tracing import read_layer_values

_SUDDEN_DROP_DB = 15
"""Noise drifts up with depth in a healthy network. A broken scale shows as a step this large."""
_MIN_SIGNAL_OF_A_LIVE_CHANNEL = 1e-14
"""As a share of the strongest channel's."""
_MIN_NONZERO_SHARE_OF_A_LIVE_CHANNEL = 0.05
_SLACKS_IN_A_RANGE = 250
"""A value counts as clipped once it is one slack beyond the range. That is just over one of INT8's 255 steps."""
_POOR_DB = 12
_INPUT_DB = 40
"""About what 8 bits leave of the model's input, and so the level that the first layer is compared with."""


def compare_layers(reference: Recording, candidate: Recording) -> list[LayerError]:
    """Return each layer's error in the candidate's order. There are none unless both recordings were traced."""
    reference_layers, reference_values = _traces(reference)
    candidate_layers, candidate_values = _traces(candidate)
    errors = []
    for reference_place, candidate_place in _align(reference_layers, candidate_layers):
        expected, actual = reference_values[reference_place], candidate_values[candidate_place]
        rows = min(len(expected), len(actual))  # The traces start at the same sample, but may differ in length.
        if expected.shape[1] == actual.shape[1] and rows and np.isfinite(expected[:rows]).all():
            errors.append(_layer_error(candidate_layers[candidate_place], expected[:rows], actual[:rows]))
    _mark_first_sudden_drop(errors)
    return errors


def _traces(recording: Recording) -> tuple[list[Layer], list[Array]]:
    if recording.index and recording.index.layers and recording.folder:
        return recording.index.layers, read_layer_values(recording.folder)
    return [], []


def _align(reference: list[Layer], candidate: list[Layer]) -> list[tuple[int, int]]:
    """Pair the layers' places by names where the converters kept most of them, or else by operators and shapes."""
    reference_places = _places_by_identity(reference)
    by_name = [
        (reference_places[identity], place)
        for identity, place in _places_by_identity(candidate).items()
        if identity in reference_places
    ]
    if 2 * len(by_name) > len(candidate):
        return by_name
    reference_steps = [(layer.operator, layer.shape) for layer in reference]
    candidate_steps = [(layer.operator, layer.shape) for layer in candidate]
    pairs = []
    for match in difflib.SequenceMatcher(None, reference_steps, candidate_steps, autojunk=False).get_matching_blocks():
        pairs += [(match.a + step, match.b + step) for step in range(match.size)]
    # A tool that fuses operators keeps some layers' names, but may move their biases into the next layer.
    names, named_pairs = {layer.name for layer in reference if layer.tensor}, set(by_name)
    return [pair for pair in pairs if pair in named_pairs or candidate[pair[1]].name not in names]


def _places_by_identity(layers: list[Layer]) -> dict[object, int]:
    """Key each layer by its output's name or else its own, and by how many such layers came before it."""
    times_seen: Counter[object] = Counter()
    places: dict[object, int] = {}
    for place, layer in enumerate(layers):
        kind = layer.tensor or (layer.name, layer.operator), layer.shape
        places[kind, times_seen[kind]] = place
        times_seen[kind] += 1
    return places


def _layer_error(layer: Layer, expected: Array, actual: Array) -> LayerError:
    """Compare one layer's values, which are [positions, channels]."""
    signal = np.square(expected, dtype=np.float64).sum(axis=0)
    noise = np.square(np.nan_to_num(expected - actual), dtype=np.float64).sum(axis=0)
    whole_db = sqnr_db(signal.sum(), noise.sum())
    # Pruned and dead channels hold next to nothing by design, as do most classes after a softmax.
    varies = np.ptp(expected, axis=0) > 0
    has_signal = signal > _MIN_SIGNAL_OF_A_LIVE_CHANNEL * signal.max()
    is_often_nonzero = np.mean(expected != 0, axis=0) > _MIN_NONZERO_SHARE_OF_A_LIVE_CHANNEL
    is_alive = varies & has_signal & is_often_nonzero
    channels_db = list(map(sqnr_db, signal[is_alive], noise[is_alive]))
    has_telling_channels = len(channels_db) > 2 and layer.operator.lower() not in ("softmax", "logistic", "sigmoid")
    clipped = None
    if layer.limits:
        low, high = layer.limits
        slack = (high - low) / _SLACKS_IN_A_RANGE
        clipped = float(np.mean((expected < low - slack) | (expected > high + slack)))
    return LayerError(
        name=layer.name,
        operator=layer.operator,
        has_weights=layer.has_weights,
        weights=layer.weights,
        sqnr_db=whole_db,
        channel_sqnr_db=float(np.median(channels_db)) if has_telling_channels else whole_db,
        clipped=clipped,
    )


def _mark_first_sudden_drop(errors: list[LayerError]) -> None:
    """Mark the first layer that is poor, and far worse than the three before it. Later ones only inherit its noise."""
    earlier_db: list[float] = []
    for error in errors:
        level_before = min([_INPUT_DB, *earlier_db[-3:]])
        if error.quality_db < min(_POOR_DB, level_before - _SUDDEN_DROP_DB):
            error.sudden_drop = True
            return
        earlier_db.append(error.quality_db)
