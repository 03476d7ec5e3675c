"""The checks that need no labels: how far the candidate's outputs lie from the reference's."""

from collections.abc import Iterator

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation, OutputErrors
from airflow_plugin.core.gate.limits import NO_EVALUATION, Figure, check_limits
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.specs.limit_types import OTHER_OUTPUTS
from airflow_plugin.core.tasks.intervals import share_interval
from airflow_plugin.core.wording.errors import InputError, quoted
from airflow_plugin.core.wording.numbers import Unit, show

_ERROR_LIMITS: list[tuple[str, str, str, Unit]] = [
    # The gate's argument, the figure's title, its name among the errors, and its unit.
    ("max_absolute_error", "The largest error", "max_absolute_error", "number"),
    ("max_mean_absolute_error", "The mean absolute error", "mean_absolute_error", "number"),
    ("min_sqnr_db", "The SQNR", "sqnr_db", "dB"),
    ("min_cosine", "The pooled cosine similarity", "cosine", "number"),
]
_MAX_CHANNELS_THAT_ALL_MATTER = 64
_MIN_COLLAPSED_SHARE_OF_A_WIDE_OUTPUT = 0.1
"""A wide output, such as an embedding, often has a few channels that are all but dead in the float model too."""


def output_limit_checks(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[Check]:
    yield from _agreement_checks(spec, evaluation)
    for argument, title, figure_name, unit in _ERROR_LIMITS:
        if evaluation is None:
            if (limit := getattr(spec, argument)) is not None:
                any_limit = next(iter(limit.values())) if isinstance(limit, dict) else limit
                yield Check.of_limit(argument, title, None, any_limit, unit, NO_EVALUATION)
            continue
        for output, limit in limits_by_output(spec, argument, evaluation).items():
            figure = getattr(evaluation.outputs[output], figure_name)
            yield Check.of_limit(argument, f'{title} of "{output}"', figure, limit, unit)


def limits_by_output(spec: GateSpec, argument: str, evaluation: Evaluation) -> dict[str, float]:
    """Return the limit of each output that has one."""
    limit = getattr(spec, argument)
    given = limit if isinstance(limit, dict) else {OTHER_OUTPUTS: limit}
    if unknown := set(given) - {OTHER_OUTPUTS, *evaluation.outputs}:
        raise InputError(
            f"{argument} names {quoted(sorted(unknown))}, but the outputs are {quoted(evaluation.outputs)}"
        )
    limits = {output: given.get(output, given.get(OTHER_OUTPUTS)) for output in evaluation.outputs}
    return {output: limit for output, limit in limits.items() if limit is not None}


def _agreement_checks(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[Check]:
    agreement = evaluation.agreement if evaluation else None
    figure = Figure("min_agreement", "Agreement on the top class", agreement, "share")
    for check in check_limits(spec, [figure], "no output holds class scores" if evaluation else NO_EVALUATION):
        if evaluation and agreement is not None:
            check.detail += f" {describe_agreement_interval(agreement, evaluation.independent_count, spec.confidence)}"
        yield check


def describe_agreement_interval(agreement: float, count: int, confidence: float) -> str:
    interval = share_interval(agreement, count, confidence)
    ends = f"{show(interval.lower, 'share')} to {show(interval.upper, 'share')}"
    return f"On {count:,} samples, the {100 * confidence:g}% interval of the agreement is {ends}."


def collapse_checks(spec: GateSpec, evaluation: Evaluation) -> Iterator[Check]:
    """Fail each output that has clearly collapsed, unless a metric judges it. Pooled errors can hide a collapse."""
    if spec.ignores("collapsed_output"):
        return
    for name, errors in evaluation.outputs.items():
        if _has_clearly_collapsed(errors) and not is_judged_by_a_metric(name, spec, evaluation):
            where = "" if errors.constant or errors.channels == 1 else f" in {_channels_of(errors)}"
            sign = "it is the same for every sample" if errors.constant else "its error is as large as what varies"
            problem = f'The output "{name}" has collapsed{where}: {sign}.'
            yield Check.of_condition("collapsed_output", f'The output "{name}" has not collapsed', problem)


def _has_clearly_collapsed(errors: OutputErrors) -> bool:
    if not errors.has_collapsed or errors.collapse_is_faint:
        return False
    if errors.constant or errors.channels <= _MAX_CHANNELS_THAT_ALL_MATTER:
        return True
    return len(errors.collapsed_channels) >= _MIN_COLLAPSED_SHARE_OF_A_WIDE_OUTPUT * errors.channels


def is_judged_by_a_metric(output: str, spec: GateSpec, evaluation: Evaluation) -> bool:
    if evaluation.metric and spec.max_metric_drop is not None:  # The user's function sees every output.
        return True
    return evaluation.main_metric is not None and evaluation.scores_output in (None, output)


def _channels_of(errors: OutputErrors) -> str:
    return f"{len(errors.collapsed_channels):,} of its {errors.channels:,} channels"
