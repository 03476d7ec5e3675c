"""The rules that need no labels: how far the candidate's outputs lie from the reference's."""

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.wording import Unit, option, show
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import CLASSIFICATION, Evaluation, Finding, OutputErrors
from airflow_plugin.core.metrics.intervals import share_interval
from airflow_plugin.core.options.limits import OTHER_OUTPUTS
from airflow_plugin.core.stages.gate.rules.case import NO_EVALUATION, Case, Figure, Outcomes, check_limits, if_meant
from airflow_plugin.core.stages.gate.spec import GateSpec

ERROR_LIMITS: list[tuple[str, str, str, Unit]] = [
    # The gate's argument, the figure's title, its name among the errors, and its unit.
    ("max_absolute_error", "The largest error", "max_absolute_error", "number"),
    ("max_mean_absolute_error", "The mean absolute error", "mean_absolute_error", "number"),
    ("min_sqnr_db", "The SQNR", "sqnr_db", "dB"),
    ("min_cosine", "The pooled cosine similarity", "cosine", "number"),
]
_MAX_CHANNELS_THAT_ALL_MATTER = 64
_MIN_COLLAPSED_SHARE_OF_A_WIDE_OUTPUT = 0.1
"""A wide output, such as an embedding, often has a few channels that are all but dead in the float model too."""
_LOST_DIRECTION_BELOW_COSINE = 0.5
_NOISY_WITH_NO_LIMIT, _NOISY_WITH_A_POOLED_LIMIT, _LOST_SAMPLE = 0.1, 0.5, 0.7
"""Errors, as multiples of how much the reference varies."""


def finite_outputs(case: Case) -> Outcomes:
    if case.evaluation:
        non_finite = sum(found.non_finite + found.non_finite_references for found in case.evaluation.outputs.values())
        non_finite += case.evaluation.unlabelled_data.non_finite if case.evaluation.unlabelled_data else 0
        non_finite += case.evaluation.language.non_finite if case.evaluation.language else 0
        yield Check.of_limit("finite_outputs", "The number of NaN and infinite outputs", non_finite, 0, "count")


def errors(case: Case) -> Outcomes:
    for argument, title, figure_name, unit in ERROR_LIMITS:
        if case.evaluation and case.evaluation.outputs:
            for output, limit in limits_by_output(case.limits, argument, case.evaluation).items():
                figure = getattr(case.evaluation.outputs[output], figure_name)
                yield Check.of_limit(argument, f'{title} of "{output}"', figure, limit, unit)
        elif (given := getattr(case.limits, argument)) is not None:
            any_limit = next(iter(given.values())) if isinstance(given, dict) else given
            why_missing = "a language model's outputs are not compared" if case.evaluation else NO_EVALUATION
            yield Check.of_limit(argument, title, None, any_limit, unit, why_missing)


def limits_by_output(limits: GateSpec, argument: str, evaluation: Evaluation) -> dict[str, float]:
    """Return the limit of each output that has one."""
    limit = getattr(limits, argument)
    given = limit if isinstance(limit, dict) else {OTHER_OUTPUTS: limit}
    if unknown := set(given) - {OTHER_OUTPUTS, *evaluation.outputs}:
        raise InputError(
            f"{argument} names {quoted(sorted(unknown))}, but the outputs are {quoted(evaluation.outputs)}"
        )
    by_output = {output: given.get(output, given.get(OTHER_OUTPUTS)) for output in evaluation.outputs}
    return {output: limit for output, limit in by_output.items() if limit is not None}


def agreement(case: Case) -> Outcomes:
    limits, evaluation = case.limits, case.evaluation
    if limits.min_agreement is not None and evaluation and evaluation.task != CLASSIFICATION:
        raise InputError(
            f"min_agreement cannot apply to the task {evaluation.task}, which has no top class; leave it out"
        )
    share = evaluation.agreement if evaluation else None
    figure = Figure("min_agreement", "Agreement on the top class", share, "share")
    for check in check_limits(limits, [figure], "no output holds class scores" if evaluation else NO_EVALUATION):
        if evaluation and share is not None:
            check.detail += f" {describe_agreement_interval(share, evaluation.independent_count, limits.confidence)}"
        yield check


def describe_agreement_interval(agreement: float, count: int, confidence: float) -> str:
    interval = share_interval(agreement, count, confidence)
    ends = f"{show(interval.lower, 'share')} to {show(interval.upper, 'share')}"
    return f"On {count:,} samples, the {100 * confidence:g}% interval of the agreement is {ends}."


def collapse(case: Case) -> Outcomes:
    """Fail each output that has clearly collapsed, unless a metric judges it. Pooled errors can hide a collapse."""
    if (evaluation := case.evaluation) is None:
        return
    for name, found in _not_judged_by_a_metric(evaluation).items():
        if _has_clearly_collapsed(found):
            channels = f" in {len(found.collapsed_channels):,} of its {found.channels:,} channels"
            where = "" if found.constant or found.channels == 1 else channels
            sign = "it is the same for every sample" if found.constant else "its error is as large as what varies"
            title, problem = (
                f'The output "{name}" has not collapsed',
                f'The output "{name}" has collapsed{where}: {sign}.',
            )
            yield Check.of_condition("collapsed_output", title, problem, if_meant("ignore", "collapsed_output"))
    yield from (finding for finding in evaluation.findings if finding.code == "collapsed_output")


def _has_clearly_collapsed(found: OutputErrors) -> bool:
    if not found.has_collapsed or found.collapse_is_faint:
        return False
    if found.constant or found.channels <= _MAX_CHANNELS_THAT_ALL_MATTER:
        return True
    return len(found.collapsed_channels) >= _MIN_COLLAPSED_SHARE_OF_A_WIDE_OUTPUT * found.channels


def _not_judged_by_a_metric(evaluation: Evaluation) -> dict[str, OutputErrors]:
    judged = evaluation.scores_output if evaluation.main_metric else None
    return {name: found for name, found in evaluation.outputs.items() if name != judged}


def noise(case: Case) -> Outcomes:
    """Warn of damage that a pooled limit, or the lack of any limit, lets through."""
    if (evaluation := case.evaluation) is None:
        return
    limits = case.limits

    def limited_by(*arguments: str) -> set[str]:
        return {output for argument in arguments for output in limits_by_output(limits, argument, evaluation)}

    pooled = limited_by("min_sqnr_db", "min_cosine")
    # With these, the user has said what error is acceptable in the output's own unit.
    absolute = limited_by("max_absolute_error", "max_mean_absolute_error")
    unjudged = {} if evaluation.metric and limits.max_metric_drop is not None else _not_judged_by_a_metric(evaluation)
    for name, found in evaluation.outputs.items():
        warning = _turned_sample(name, evaluation, limits)
        has_agreement = limits.min_agreement is not None and name == evaluation.scores_output
        if name in unjudged and not (found.has_collapsed or has_agreement):
            warning = warning or _vanished_class(name, found)
            if name not in absolute:
                warning = warning or _noisy_output(name, found, name in pooled) or _lost_sample(name, found)
        if warning:
            yield warning


def _turned_sample(name: str, evaluation: Evaluation, limits: GateSpec) -> Finding | None:
    limit, worst = limits_by_output(limits, "min_cosine", evaluation).get(name), evaluation.worst_cosines.get(name)
    if limit is None or worst is None or worst.cosine >= min(limit, _LOST_DIRECTION_BELOW_COSINE):
        return None
    return Finding(
        code="worst_sample",
        title=f'In one sample at least, the output "{name}" points another way',
        evidence=f"That sample has a cosine of {show(worst.cosine)}, while min_cosine is pooled over all "
        f"samples, which gives {show(evaluation.outputs[name].cosine)}.",
        samples=[worst.id],
        next_step="Look at that sample, and set max_absolute_error to hold every sample to a limit.",
    )


def _vanished_class(name: str, found: OutputErrors) -> Finding | None:
    if not found.vanished_channels:
        return None
    return Finding(
        code="class_drop",
        title=f'If "{name}" holds a score for each class and pixel, class {found.vanished_channels[0]} has vanished',
        evidence="That channel is the highest in under a fifth as many pixels as in the reference.",
        next_step=f"Judge the masks themselves, with {option('task', 'segmentation')} and their labels.",
    )


def _noisy_output(name: str, found: OutputErrors, has_pooled_limit: bool) -> Finding | None:
    error = found.against_variation
    if error is None or error.overall <= (_NOISY_WITH_A_POOLED_LIMIT if has_pooled_limit else _NOISY_WITH_NO_LIMIT):
        return None
    why_it_passes = "its limit counts its mean as signal too" if has_pooled_limit else "no limit applies to it"
    return Finding(
        code="noisy_output",
        title=f'The output "{name}" is far from the reference\'s',
        evidence=f"Its error is {error.overall:.0%} of how much it varies, and {why_it_passes}.",
        next_step=f"Say what it may lose, with {option('max_mean_absolute_error', f'{name}=LIMIT')}.",
    )


def _lost_sample(name: str, found: OutputErrors) -> Finding | None:
    error = found.against_variation
    if error is None or error.worst_sample <= _LOST_SAMPLE:
        return None
    return Finding(
        code="worst_sample",
        title=f'In one sample at least, the output "{name}" is far from the reference\'s',
        evidence=f"The error in that sample is {error.worst_sample:.0%} of how much the output varies between samples.",
        samples=[error.worst_sample_id],
        next_step="Look at that sample, and set max_absolute_error to hold every sample to a limit.",
    )
