"""Likely causes of damage, in plain words. Each rule reads an evaluation, and gives evidence and a next step."""

from collections.abc import Iterator

from airflow_plugin.core.base.errors import quoted
from airflow_plugin.core.base.wording import option, show
from airflow_plugin.core.data.saving import OUTLIER_FACTOR
from airflow_plugin.core.documents.check import MISFIT_LABELS
from airflow_plugin.core.documents.dataset import ValueRange
from airflow_plugin.core.documents.evaluation import Evaluation, Finding, OutputErrors
from airflow_plugin.core.metrics.intervals import describe_chance, is_near_chance
from airflow_plugin.core.stages.evaluate.layers import noisy_layer
from airflow_plugin.core.tasks.table import task_of

_RANGE_FACTOR = 4
"""How many times wider or narrower than the evaluation data a calibration range may be."""
_CLIPPED_SHARE = 0.01
_SATURATED_SHARE = 0.01
_COPIES_SHARE = 0.1
_TWICE_THE_ERROR_DB = 6


def diagnose(evaluation: Evaluation) -> list[Finding]:
    """Return the findings with causes before their symptoms, since the report leads with the first."""
    return [
        *_different_data(evaluation),
        *_identical_samples(evaluation),
        *(own := [*evaluation.findings, *task_of(evaluation).findings(evaluation)]),
        *(() if {finding.code for finding in own} & MISFIT_LABELS else _reference_near_chance(evaluation)),
        *_calibration_ranges(evaluation),
        *_synthetic_calibration(evaluation),
        *_clipped_inputs(evaluation),
        *_integer_overflow(evaluation),
        *noisy_layer(evaluation),
        *_damaged_outputs(evaluation),
        *_calibration_overlap(evaluation),
    ]


def add_target_kernels(evaluation: Evaluation) -> None:
    """That is known only after the other findings. It goes behind those about the data, and before the symptoms."""
    about_the_data = MISFIT_LABELS | {"different_data", "identical_samples", "reference_near_chance"}
    findings = [*_target_kernels(evaluation), *evaluation.findings]
    evaluation.findings = sorted(findings, key=lambda finding: finding.code not in about_the_data)


def _reference_near_chance(evaluation: Evaluation) -> Iterator[Finding]:
    if metric := next(filter(is_near_chance, evaluation.measurements), None):
        yield Finding(
            code="reference_near_chance",
            title="The float model is not shown to beat guessing on this data",
            evidence=describe_chance(metric),
            next_step="Check that the preprocessing, the labels' units and the numbers of the classes are those that "
            "the model was trained with, that task names its kind, and that the samples are not too few to tell.",
        )


def _target_kernels(evaluation: Evaluation) -> Iterator[Finding]:
    """Any two sets of kernels round otherwise. They are the cause only if they do more harm than quantisation did."""
    if (host := evaluation.on_host) is None:
        return
    by_kernels, by_quantization = (metric and metric.drop for metric in (host.by_kernels, host.by_quantization))
    loses_more = (
        by_kernels and by_quantization and by_kernels.lower > 0 and by_kernels.estimate > by_quantization.estimate
    )
    on_target = evaluation.lowest_sqnr_db
    is_noisier = host.sqnr_db is not None and on_target is not None and on_target < host.sqnr_db - _TWICE_THE_ERROR_DB
    if loses_more or is_noisier:
        yield Finding(
            code="target_kernels",
            title="The target's kernels lose more than quantisation does",
            evidence=f"On the target, {host}. "
            f"The SQNR is {show(on_target, 'dB')} there, and {show(host.sqnr_db, 'dB')} on the host.",
            next_step="Try the target without its delegate or provider, or with another release of its runtime.",
        )


def _different_data(evaluation: Evaluation) -> Iterator[Finding]:
    if evaluation.different_samples:
        yield Finding(
            code="different_data",
            title="The two models were recorded on different samples",
            evidence=f"The ids agree, but {evaluation.different_samples:,} of the samples hold other values.",
            next_step="Record both models on one dataset.",
        )
    elif not evaluation.same_dataset:
        yield Finding(
            code="different_data",
            title="The two recordings were made from different dataset files",
            evidence="Their samples' ids agree, but the datasets' bytes do not.",
            next_step="Unless they hold the same samples, each prepared for its model, record both on one dataset.",
        )


def _identical_samples(evaluation: Evaluation) -> Iterator[Finding]:
    if (evaluation.copies or 0) > _COPIES_SHARE * evaluation.total:
        yield Finding(
            code="identical_samples",
            title="Many samples are copies of others",
            evidence=f"Only {evaluation.total - (evaluation.copies or 0):,} of the {evaluation.total:,} are distinct, "
            "and each counts once.",
            next_step="Check how the dataset was put together. A copy adds no evidence.",
        )


def _calibrated_range(evaluation: Evaluation, input_name: str) -> ValueRange:
    """Return what calibration saw of an input, or failing that the range that the quantised input can hold."""
    ranges = evaluation.calibration.ranges if evaluation.calibration else {}
    if input_name in ranges:
        return ranges[input_name]
    if len(ranges) == len(evaluation.inputs) == 1:  # A set that was given to `evaluate` has its own array's name.
        return next(iter(ranges.values()))
    limits = evaluation.candidate.structure.input_limits if evaluation.candidate else {}
    low, high = limits.get(input_name, (None, None))
    return ValueRange(min=low, max=high)


def _calibration_ranges(evaluation: Evaluation) -> Iterator[Finding]:
    for name, use in evaluation.inputs.items():
        calibrated, used = _calibrated_range(evaluation, name), use.range
        if calibrated.min is None or calibrated.max is None or used.min is None or used.max is None:
            continue
        calibrated_span, used_span = calibrated.max - calibrated.min, used.max - used.min
        is_too_wide = calibrated_span > _RANGE_FACTOR * used_span
        is_too_narrow = used_span > _RANGE_FACTOR * calibrated_span
        evidence = (
            f'"{name}" was calibrated on {calibrated.min:.4g} to {calibrated.max:.4g}, '
            f"and is evaluated on {used.min:.4g} to {used.max:.4g}."
        )
        if is_too_wide and calibrated.outliers:
            worst = calibrated.outliers[0]
            yield Finding(
                code="calibration_outlier",
                title="An outlier in the calibration set stretched the range",
                evidence=f"One sample reaches {worst.peak:.4g}, over {OUTLIER_FACTOR} times the "
                f"{calibrated.typical_peak:.4g} within which nine in ten stay. {evidence}",
                next_step="Remove or mend the outliers in the pool.",
                samples=[item.id for item in calibrated.outliers],
            )
        elif used_span and (is_too_wide or is_too_narrow):
            yield Finding(
                code="calibration_range",
                title="The calibration range is unlike the evaluation data",
                evidence=evidence,
                next_step="Preprocess both alike: sample the calibration set with no scaling of its own, "
                f"and with {_the_evaluation_dataset_as('like')}.",
            )


def _the_evaluation_dataset_as(argument: str) -> str:
    return f"{option(argument, 'DATASET')}, where DATASET is the evaluation dataset"


def _synthetic_calibration(evaluation: Evaluation) -> Iterator[Finding]:
    if evaluation.calibration and evaluation.calibration.synthetic:
        yield Finding(
            code="synthetic_calibration",
            title="The model was calibrated on synthetic data",
            evidence=f"Its ranges come from {evaluation.calibration.count:,} random samples.",
            next_step="Calibrate on real samples before you ship it.",
        )


def _clipped_inputs(evaluation: Evaluation) -> Iterator[Finding]:
    for name, use in evaluation.inputs.items():
        if use.clipped > _CLIPPED_SHARE * use.values:
            yield Finding(
                code="clipped_inputs",
                title="Inputs are clipped",
                evidence=f'{use.clipped / use.values:.1%} of the values of "{name}" '
                "lie beyond the range that the model can hold.",
                next_step="Calibrate on samples that cover the range of the real data.",
            )


def _integer_overflow(evaluation: Evaluation) -> Iterator[Finding]:
    if evaluation.can_overflow or (evaluation.candidate and evaluation.candidate.structure.needs_vnni):
        where = "the processor that ran it" if evaluation.can_overflow else "other processors than the one that ran it"
        yield Finding(
            code="integer_overflow",
            title=f"The model's integer sums can overflow on {where}",
            evidence="Its weights are signed and use all 8 bits, and on an x86 processor without VNNI, ONNX Runtime "
            "adds their products in 16 bits, which are too few.",
            next_step="Check and serve it only on processors with VNNI, or let Quantgate quantise the float model, "
            "which gives a file that is right on all.",
        )


def _damaged_outputs(evaluation: Evaluation) -> Iterator[Finding]:
    for name, errors in evaluation.outputs.items():
        if errors.non_finite or errors.non_finite_references:
            yield Finding(
                code="non_finite",
                title=f'The output "{name}" holds NaN or infinity',
                evidence=f"{errors.non_finite:,} values of the candidate "
                f"and {errors.non_finite_references:,} of the reference are not finite.",
                next_step="Look for such values in the data, and for values beyond 65,504 in a float16 model.",
            )
        if errors.has_collapsed:
            yield _collapse(name, errors)
        elif (errors.saturated or 0) > _SATURATED_SHARE:
            yield Finding(
                code="saturated_output",
                title=f'The output "{name}" saturates',
                evidence=f"{errors.saturated:.1%} of the reference's values lie beyond what the candidate can give.",
                next_step="Calibrate on more samples, and on some that the model is very sure of.",
            )


def _collapse(name: str, errors: OutputErrors) -> Finding:
    title, evidence = f'The output "{name}" has collapsed', "The candidate gives every sample the same answer."
    if not errors.constant and errors.channels == 1:
        evidence = "Its error is about as large as the differences between the samples."
    elif not errors.constant:
        listed = quoted(errors.collapsed_channels).replace('"', "")
        title += " in some channels"
        evidence = (
            f"In {len(errors.collapsed_channels):,} of its {errors.channels:,} channels ({listed}), "
            f"the error is about as large as what varies, while the whole tensor has {errors.sqnr_db:.0f} dB."
        )
    next_step = (
        "If a finding names a layer, mend that first; otherwise check the calibration range, "
        "and if the output joins values of different sizes, split it in two."
    )
    return Finding(code="collapsed_output", title=title, evidence=evidence, next_step=next_step)


def _calibration_overlap(evaluation: Evaluation) -> Iterator[Finding]:
    if evaluation.calibration_overlap and not (evaluation.calibration and evaluation.calibration.set_aside):
        yield Finding(
            code="calibration_overlap",
            title="Calibration samples are also in the evaluation set",
            evidence=f"{evaluation.calibration_overlap:,} of the {evaluation.total:,} samples "
            f"were also calibrated on{', and are left out of every figure' * bool(evaluation.calibration_left_out)}.",
            next_step=f"Sample the calibration set with {_the_evaluation_dataset_as('exclude')}.",
        )
