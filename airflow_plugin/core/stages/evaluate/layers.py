"""Finding where in the network the noise comes from, by comparing the layers that both recordings traced."""

import difflib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from airflow_plugin.core.backends.passes.graph import over_the_median
from airflow_plugin.core.base.errors import quoted
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.evaluation import Evaluation, Finding, LayerError
from airflow_plugin.core.documents.recording import Layer
from airflow_plugin.core.stages.evaluate.output_errors import sqnr_db
from airflow_plugin.core.stages.record.reading import Recording, read_layer_values

_SUDDEN_DROP_DB = 15
"""Noise drifts up with depth in a healthy network. A broken scale shows as a step this large."""
_MIN_SIGNAL_OF_A_LIVE_CHANNEL = 1e-14
"""As a share of the strongest channel's."""
_MIN_NONZERO_SHARE_OF_A_LIVE_CHANNEL = 0.05
_SLACKS_IN_A_RANGE = 250
"""A value counts as clipped once it is one slack beyond the range. That is just over one of INT8's 255 steps."""
_SIGNAL_OVER_NOISE_OF_A_CLEAR_FACTOR, _POSITIONS_THAT_SHOW_A_FACTOR = 300, 100
_POOR_DB = 12
_INPUT_DB = 40
"""About what 8 bits leave of the model's input, and so the level that the first layer is compared with."""
_ONE_BIT_DB = 6
_UNEQUAL_FROM_SPREAD = 8
"""The median channel is then left with 5 of the 8 bits."""
_LAYERS_NAMED = 3
_MIN_CLIPPED_SHARE_TO_MENTION = 0.001
_BYTES_ADDED_TO_A_WEIGHT_IN_FLOAT = 3
_FLOAT16_SIZE_RATIO = 0.5
_OR_A_REPAIR = " Or let a repair search for the cheapest remedy, by adding `--repair` to the check."
_FIRST_A_REPAIR = (
    "Add `--repair` to the check, which first tries to give the channels equal ranges, at next to no cost in size."
)


def compare_layers(reference: Recording, candidate: Recording) -> list[LayerError]:
    """Return each layer's error in the candidate's order. There are none unless both recordings were traced."""
    reference_layers, reference_values = _traces(reference)
    candidate_layers, candidate_values = _traces(candidate)
    pairs = []
    for reference_place, candidate_place in _align(reference_layers, candidate_layers):
        expected, actual = reference_values[reference_place], candidate_values[candidate_place]
        rows = min(len(expected), len(actual))  # The traces start at the same sample, but may differ in length.
        if expected.shape[1] == actual.shape[1] and rows and np.isfinite(expected[:rows]).all():
            pairs.append((candidate_layers[candidate_place], expected[:rows], actual[:rows]))
    if any(_was_equalized(expected, actual) for _, expected, actual in pairs):
        pairs = [(layer, expected * _gains(expected, actual), actual) for layer, expected, actual in pairs]
    errors = [_layer_error(*pair) for pair in pairs]
    _mark_first_sudden_drop(errors)
    return errors


def _gains(expected: Array, actual: Array) -> Array:
    """Return the factor on each of the reference's channels that fits the candidate's best."""
    with np.errstate(all="ignore"):
        gains = np.sum(expected * actual, axis=0, dtype=np.float64) / np.square(expected, dtype=np.float64).sum(axis=0)
    return np.where(np.isfinite(gains) & (gains > 0), gains, 1)


def _was_equalized(expected: Array, actual: Array) -> bool:
    """Tell whether some channels are right but for factors of their own. That is no noise: later weights undo it."""
    gains = _gains(expected, actual)
    noise = np.square(np.nan_to_num(expected * gains - actual)).sum(axis=0)
    is_clear = np.var(actual, axis=0, dtype=np.float64) * len(actual) > _SIGNAL_OVER_NOISE_OF_A_CLEAR_FACTOR * noise
    return bool(
        len(actual) >= _POSITIONS_THAT_SHOW_A_FACTOR and is_clear.any() and np.ptp(np.log2(gains[is_clear])) > 0.5
    )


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
        channel_spread=float(over_the_median(np.abs(expected).max(axis=0)).max()) if has_telling_channels else None,
        clipped=clipped,
    )


def _mark_first_sudden_drop(errors: list[LayerError]) -> None:
    """Mark the first layer that is poor, and far worse than the three before it. Later ones only inherit its noise."""
    levels = [error.quality_db for error in errors]
    for place, error in enumerate(errors):
        level_before = min([_INPUT_DB, *levels[max(0, place - 3) : place]])
        # The harm of unequal channels may show in full only in the layers that read the small ones.
        level_after = min(levels[place : place + 3]) if _few_channels_dominate(error) else error.quality_db
        if level_after < _POOR_DB and error.quality_db < level_before - _SUDDEN_DROP_DB:
            error.sudden_drop = True
            return


def noisy_layer(evaluation: Evaluation) -> Iterator[Finding]:
    layers = evaluation.layers
    for place, layer in enumerate(layers):
        if layer.sudden_drop:
            kept_already = evaluation.candidate.settings.get("keep_float") if evaluation.candidate else None
            names = list(dict.fromkeys([*(kept_already or ()), *_layers_to_keep_in_float(layer, layers[place + 1 :])]))
            before = f"from {layers[place - 1].quality_db:.0f} dB " if place else ""
            is_clipped = (layer.clipped or 0) > _MIN_CLIPPED_SHARE_TO_MENTION
            clipped = f", and {layer.clipped:.1%} of its values are clipped" if is_clipped else ""
            evidence = f"Its SQNR falls {before}to {layer.quality_db:.0f} dB{clipped}."
            next_step = _remedies(evaluation, names, [name for name in names if name not in (kept_already or ())])
            title = f'The noise jumps at the layer "{layer.name}"'
            if _few_channels_dominate(layer):
                title = f'The layer "{layer.name}" has unequal channels'
                others = _with_unequal_channels([other for other in layers if other.name not in names])
                if next_step.endswith(_OR_A_REPAIR):  # One layer in float would leave the others as they are.
                    dearer = f" The other remedies are dearer. {next_step.removesuffix(_OR_A_REPAIR)}"
                    next_step = _FIRST_A_REPAIR + ("" if others else dearer)
                reader = next((later.name for later in layers[place + 1 :] if later.has_weights), None)
                evidence = (
                    f"The SQNR of its median channel falls {before}to {layer.quality_db:.0f} dB{clipped}, while the "
                    f"whole layer keeps {layer.sqnr_db:.0f} dB. So a few channels are far larger than the others, "
                    f"and leave those too few steps{f' on their way to {quoted([reader])}' if reader else ''}."
                ) + (f" The same goes for {quoted(others, _LAYERS_NAMED)}." if others else "")
            yield Finding(
                code="layer",
                title=title,
                evidence=evidence,
                next_step=next_step,
                keep_float=names,
            )


def _with_unequal_channels(layers: list[LayerError]) -> list[str]:
    """Noise from earlier layers hides their own, so these are known by the reference's ranges. The worst is first."""
    unequal = [layer for layer in layers if layer.has_weights and (layer.channel_spread or 0) > _UNEQUAL_FROM_SPREAD]
    return [layer.name for layer in sorted(unequal, key=lambda layer: -(layer.channel_spread or 0))]


def _few_channels_dominate(layer: LayerError) -> bool:
    return layer.sqnr_db > layer.channel_sqnr_db + _ONE_BIT_DB


def _layers_to_keep_in_float(layer: LayerError, later_layers: list[LayerError]) -> list[str]:
    names = [layer.name]
    is_fault_in_output_range = _few_channels_dominate(layer) or not layer.has_weights
    if is_fault_in_output_range:  # A tensor stays in float only if the layer that reads it does too.
        for later in later_layers:
            names.append(later.name)
            if later.has_weights:
                break
    return names


def _remedies(evaluation: Evaluation, names: list[str], new_names: list[str]) -> str:
    """List the remedies that the candidate's mode and format allow, each with the size that it would give."""
    candidate = evaluation.candidate
    mode = candidate.settings.get("mode") if candidate else None
    if candidate is None or mode is None:
        return f"It was quantised elsewhere. Leave {', '.join(names)} in float there, or give it 16-bit activations."
    if mode == "float16":
        return "Its values do not fit float16. Rescale the layer in the source model, or ship the float model."
    remedies = []
    if mode == "int8":
        remedies.append((_size_ratio_with(evaluation, new_names), option("keep_float", ",".join(names))))
    if mode == "int8" and "int16" in candidate.possible_modes:  # Its weights are as small as INT8's.
        remedies.append((evaluation.size_ratio, option("mode", "int16")))
    if not remedies and "int8" in candidate.possible_modes and "float16" not in candidate.possible_modes:
        how = f"{option('mode', 'int8')} and {option('keep_float', ','.join(names))}"
        remedies.append((_size_ratio_with(evaluation, new_names), how))
    if "float16" in candidate.possible_modes or not remedies:
        remedies.append((_FLOAT16_SIZE_RATIO, option("mode", "float16")))
    remedies.sort(key=lambda remedy: remedy[0] or 0)
    listed = "; or with ".join(
        f"{how}, for about {ratio:.0%} of the float size" if ratio else how for ratio, how in remedies
    )
    condition = "If the calibration set is sound, quantise" if evaluation.calibration else "Quantise"
    settings = candidate.settings
    is_tied_to_mode = settings.get("keep_float") or settings.get("interface", "float32") != "float32"
    caveat = " With another mode, leave out keep_float and interface." if is_tied_to_mode and "--mode" in listed else ""
    return f"{condition} with {listed}.{caveat}{'' if candidate.recipe else _OR_A_REPAIR}"


def _size_ratio_with(evaluation: Evaluation, names_in_float: list[str]) -> float | None:
    if not (evaluation.candidate and evaluation.reference):
        return None
    layers = [layer for layer in evaluation.layers if layer.name in names_in_float]
    if any(layer.has_weights and not layer.weights for layer in layers):  # An older recording did not count them.
        return None
    added_bytes = _BYTES_ADDED_TO_A_WEIGHT_IN_FLOAT * sum(layer.weights for layer in layers)
    return (evaluation.candidate.size_bytes + added_bytes) / evaluation.reference.size_bytes
