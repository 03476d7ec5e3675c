"""Doubts about outputs that no metric judges: damage that a pooled limit, or the lack of any limit, lets through."""

from collections.abc import Iterator

from airflow_plugin.core.documents.evaluation import Evaluation, Finding, OutputErrors
from airflow_plugin.core.gate.output_checks import is_judged_by_a_metric, limits_by_output
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.wording.numbers import show
from airflow_plugin.core.wording.options import option

_LOST_DIRECTION_BELOW_COSINE = 0.5
_NOISY_WITH_NO_LIMIT, _NOISY_WITH_A_POOLED_LIMIT, _LOST_SAMPLE = 0.1, 0.5, 0.7
"""Errors, as multiples of how much the reference varies."""


def output_warnings(evaluation: Evaluation, spec: GateSpec) -> Iterator[Finding]:
    def limited_by(*arguments: str) -> set[str]:
        return {output for argument in arguments for output in limits_by_output(spec, argument, evaluation)}

    pooled = limited_by("min_sqnr_db", "min_cosine")
    # With these, the user has said what error is acceptable in the output's own unit.
    absolute = limited_by("max_absolute_error", "max_mean_absolute_error")
    for name, errors in evaluation.outputs.items():
        warning = _turned_sample(name, evaluation, spec)
        has_agreement = spec.min_agreement is not None and name == evaluation.scores_output
        if not (errors.has_collapsed or has_agreement or is_judged_by_a_metric(name, spec, evaluation)):
            warning = warning or _vanished_class(name, errors)
            if name not in absolute:
                warning = warning or _noise(name, errors, name in pooled) or _lost_sample(name, errors)
        if warning:
            yield warning


def _turned_sample(name: str, evaluation: Evaluation, spec: GateSpec) -> Finding | None:
    limit, worst = limits_by_output(spec, "min_cosine", evaluation).get(name), evaluation.worst_cosines.get(name)
    if limit is None or worst is None or worst.cosine >= min(limit, _LOST_DIRECTION_BELOW_COSINE):
        return None
    return Finding(
        code="worst_sample",
        title=f'In one sample at least, the output "{name}" points another way',
        evidence=f"Sample {worst.id} has a cosine of {show(worst.cosine)}. min_cosine is pooled over all "
        f"samples, which gives {show(evaluation.outputs[name].cosine)}.",
        next_step="Look at that sample, and set max_absolute_error to hold every sample to a limit.",
    )


def _vanished_class(name: str, errors: OutputErrors) -> Finding | None:
    if not errors.vanished_channels:
        return None
    return Finding(
        code="class_drop",
        title=f'If "{name}" holds a score for each class and pixel, class {errors.vanished_channels[0]} has vanished',
        evidence="That channel is the highest in under a fifth as many pixels as in the reference.",
        next_step=f"Judge the masks themselves, with {option('metric', 'MODULE:FUNCTION')} in evaluate.",
    )


def _noise(name: str, errors: OutputErrors, has_pooled_limit: bool) -> Finding | None:
    error = errors.against_variation
    if error is None or error.overall <= (_NOISY_WITH_A_POOLED_LIMIT if has_pooled_limit else _NOISY_WITH_NO_LIMIT):
        return None
    why_it_passes = "Its limit counts its mean as signal too" if has_pooled_limit else "No limit applies to it"
    return Finding(
        code="noisy_output",
        title=f'The output "{name}" is far from the reference\'s',
        evidence=f"Its error is {error.overall:.0%} of how much it varies. {why_it_passes}.",
        next_step=f"Say what it may lose, with {option('max_mean_absolute_error', f'{name}=LIMIT')}.",
    )


def _lost_sample(name: str, errors: OutputErrors) -> Finding | None:
    error = errors.against_variation
    if error is None or error.worst_sample <= _LOST_SAMPLE:
        return None
    return Finding(
        code="worst_sample",
        title=f'In one sample at least, the output "{name}" is far from the reference\'s',
        evidence=f"The error in sample {error.worst_sample_id} is {error.worst_sample:.0%} of how much the output "
        "varies between samples.",
        next_step="Look at that sample, and set max_absolute_error to hold every sample to a limit.",
    )
