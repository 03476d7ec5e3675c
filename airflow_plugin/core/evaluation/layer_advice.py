"""What to do about a layer at which the noise jumps, and what each remedy would cost."""

from collections.abc import Iterator

from airflow_plugin.core.documents.evaluation import Evaluation, Finding, LayerError
from airflow_plugin.core.wording.options import option

_ONE_BIT_DB = 6
_MIN_CLIPPED_SHARE_TO_MENTION = 0.001
_BYTES_ADDED_TO_A_WEIGHT_IN_FLOAT = 3
_FLOAT16_SIZE_RATIO = 0.5
_OR_A_REPAIR = (
    " Or let a repair search for the cheapest remedy, by adding `--repair` to the check (in a DAG, `repair=True`)."
)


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
            if _few_channels_dominate(layer):
                evidence = (
                    f"The SQNR of its median channel falls {before}to {layer.quality_db:.0f} dB{clipped}, while the "
                    f"whole layer keeps {layer.sqnr_db:.0f} dB. So a few channels are far larger than the others, "
                    "and leave those too few steps."
                )
            yield Finding(
                code="layer",
                title=f'The noise jumps at the layer "{layer.name}"',
                evidence=evidence,
                next_step=_remedies(evaluation, names, [name for name in names if name not in (kept_already or ())]),
                keep_float=names,
            )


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
