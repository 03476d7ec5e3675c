"""Likely causes of damage, in plain words. Each has its evidence and a next step."""

from collections.abc import Iterator

from airflow_plugin.core.data.survey import OUTLIER_FACTOR
from airflow_plugin.core.evaluation.evaluation import Evaluation, Finding
from airflow_plugin.core.wording.errors import quoted

_RANGE_FACTOR = 4
_CLIPPED_SHARE = 0.01
_SATURATED_SHARE = 0.01


def diagnose(evaluation: Evaluation) -> list[Finding]:
    """Causes come before their symptoms."""
    rules = (_provenance, _labels, _scaling, _calibration, _clipped_inputs, _layers, _outputs, _overlap)
    return [finding for rule in rules for finding in rule(evaluation)]


def _provenance(found: Evaluation) -> Iterator[Finding]:
    if not found.same_dataset:
        yield Finding(
            code="different_data",
            title="The two recordings were made from different dataset files",
            evidence="Their samples' ids agree, but the datasets' bytes do not.",
            next_step="Unless they hold the same samples in two forms, record both models on one dataset.",
        )


def _labels(found: Evaluation) -> Iterator[Finding]:
    if not (accuracy := found.accuracy):
        return
    offset, top1 = max(accuracy.top1_by_offset.items(), key=lambda item: item[1])
    if top1 > max(2 * accuracy.reference.top1, 2 * accuracy.chance, accuracy.reference.top1 + 0.2):
        yield Finding(
            code="label_offset",
            title="The labels are off by one",
            evidence=f"The reference scores {accuracy.reference.top1:.1%}, "
            f"but {top1:.1%} with {offset:+d} added to each label.",
            next_step=f"Prepare the dataset with label_offset changed by {offset:+d}.",
        )
    elif accuracy.labels_out_of_range:
        yield Finding(
            code="labels_out_of_range",
            title="Some labels are not among the model's classes",
            evidence=f"{accuracy.labels_out_of_range:,} labels lie outside 0 to {accuracy.classes - 1}.",
            next_step="Check the class list and label_offset.",
        )
    elif accuracy.reference.top1 < accuracy.above_chance:
        yield Finding(
            code="reference_near_chance",
            title="The float model is no better than guessing on this data",
            evidence=f"It scores {accuracy.reference.top1:.1%}, and guessing scores {accuracy.chance:.1%}.",
            next_step="Check that the preprocessing and the class list are those that the model was trained with.",
        )


def _scaling(found: Evaluation) -> Iterator[Finding]:
    sure = found.confidence and found.confidence["reference"]
    if found.accuracy and sure and sure > 0.995 and found.accuracy.reference.top1 < 0.95:
        yield Finding(
            code="overconfident_reference",
            title="The float model is sure even of its mistakes, as if its inputs were too large",
            evidence=f"Its mean confidence is {sure:.2%}, while its top-1 is {found.accuracy.reference.top1:.1%}.",
            next_step="Check that the data is scaled as in training, for example with divide_by 255.",
        )


def _calibration(found: Evaluation) -> Iterator[Finding]:
    ranges = found.calibration.ranges if found.calibration else {}
    for name, use in found.inputs.items():
        seen = ranges.get(name) or (next(iter(ranges.values())) if len(ranges) == len(found.inputs) == 1 else None)
        limits = found.candidate.structure.input_limits.get(name) if found.candidate else None
        low, high = (seen.min, seen.max) if seen else limits or (None, None)
        if low is None or high is None or use.range.min is None or use.range.max is None:
            continue
        span, used = high - low, use.range.max - use.range.min
        evidence = (
            f'"{name}" was calibrated on {low:.4g} to {high:.4g}, '
            f"and is evaluated on {use.range.min:.4g} to {use.range.max:.4g}."
        )
        if seen and seen.outliers and span > _RANGE_FACTOR * used:
            worst = seen.outliers[0]
            yield Finding(
                code="calibration_outlier",
                title="An outlier in the calibration set stretched the range",
                evidence=f"Sample {worst.id} reaches {worst.peak:.4g}, over {OUTLIER_FACTOR} times the "
                f"{seen.typical_peak:.4g} within which nine in ten stay. {evidence}",
                next_step=f"Remove or mend the samples {quoted(item.id for item in seen.outliers)} in the pool.",
            )
        elif used and (span > _RANGE_FACTOR * used or used > _RANGE_FACTOR * span):
            yield Finding(
                code="calibration_range",
                title="The calibration range is unlike the evaluation data",
                evidence=evidence,
                next_step="Preprocess both alike: sample the calibration set with like set to the evaluation dataset, "
                "and with no scaling of its own.",
            )
    if found.calibration and found.calibration.synthetic:
        yield Finding(
            code="synthetic_calibration",
            title="The model was calibrated on synthetic data",
            evidence=f"Its ranges come from {found.calibration.count:,} random samples.",
            next_step="Calibrate on real samples before you ship it.",
        )


def _clipped_inputs(found: Evaluation) -> Iterator[Finding]:
    for name, use in found.inputs.items():
        if use.clipped > _CLIPPED_SHARE * use.values:
            yield Finding(
                code="clipped_inputs",
                title="Inputs are clipped",
                evidence=f'{use.clipped / use.values:.1%} of the values of "{name}" '
                "lie beyond the range that the model can hold.",
                next_step="Calibrate on samples that cover the range of the real data.",
            )


def _layers(found: Evaluation) -> Iterator[Finding]:
    for place, layer in enumerate(found.layers):
        if not layer.sudden_drop:
            continue
        names = [layer.name]
        if layer.sqnr_db > layer.channel_sqnr_db + 6 or not layer.has_weights:
            # The fault is in the range of the output, which stays float only if its reader does too.
            for later in found.layers[place + 1 :]:
                names.append(later.name)
                if later.has_weights:
                    break
        names = list(dict.fromkeys(names))
        before = f"from {found.layers[place - 1].quality_db:.0f} dB " if place else ""
        clipped = f", and {layer.clipped:.1%} of its values are clipped" if (layer.clipped or 0) > 0.001 else ""
        yield Finding(
            code="layer",
            title=f'The noise jumps at the layer "{layer.name}"',
            evidence=f"Its SQNR falls {before}to {layer.quality_db:.0f} dB{clipped}.",
            next_step=f"If the calibration set is sound, quantise with keep_float set to {quoted(names, 20)}, "
            "or try mode int16.",
            keep_float=names,
        )


def _outputs(found: Evaluation) -> Iterator[Finding]:
    for name, errors in found.outputs.items():
        if errors.non_finite or errors.non_finite_references:
            yield Finding(
                code="non_finite",
                title=f'The output "{name}" holds NaN or infinity',
                evidence=f"{errors.non_finite:,} values of the candidate "
                f"and {errors.non_finite_references:,} of the reference are not finite.",
                next_step="Look for such values in the data, and for values beyond 65,504 in a float16 model.",
            )
        if errors.constant or errors.collapsed_channels:
            listed = quoted(errors.collapsed_channels).replace('"', "")
            channels = f"{len(errors.collapsed_channels):,} of its {errors.channels:,} channels ({listed})"
            yield Finding(
                code="collapsed_output",
                title=f'The output "{name}" has collapsed' + ("" if errors.constant else " in some channels"),
                evidence="The candidate gives every sample the same answer."
                if errors.constant
                else f"In {channels}, the error is about as large as the signal, "
                f"while the whole tensor has {errors.sqnr_db:.0f} dB.",
                next_step="Check the calibration range. "
                "If the output joins values of different sizes, split it in two.",
            )
        elif (errors.saturated or 0) > _SATURATED_SHARE:
            yield Finding(
                code="saturated_output",
                title=f'The output "{name}" saturates',
                evidence=f"{errors.saturated:.1%} of the reference's values lie beyond what the candidate can give.",
                next_step="Calibrate on more samples, and on some that the model is very sure of.",
            )


def _overlap(found: Evaluation) -> Iterator[Finding]:
    if found.calibration_overlap:
        yield Finding(
            code="calibration_overlap",
            title="Calibration samples are also in the evaluation set",
            evidence=f"{found.calibration_overlap:,} of the {found.count:,} samples were also calibrated on.",
            next_step="Sample the calibration set with exclude set to the evaluation dataset.",
        )
