"""The budgets of the whole set's metrics, each of which must hold the whole interval of its drop."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.wording import Unit, option, show, show_range, switch
from airflow_plugin.core.documents.check import Check, Status
from airflow_plugin.core.documents.evaluation import CLASSIFICATION, Evaluation, Finding
from airflow_plugin.core.documents.language import KL_DIVERGENCE, PERPLEXITY
from airflow_plugin.core.documents.measurements import RIGHT_DECISIONS, Disagreements, Interval, Measurement
from airflow_plugin.core.documents.model import LANGUAGE_MODEL
from airflow_plugin.core.metrics.disagreements import LABELS_FOR_AN_ESTIMATE, labels_needed, leading_drops
from airflow_plugin.core.metrics.intervals import drop_interval, has_interval, samples_needed
from airflow_plugin.core.options.limits import amount_of, why_it_allows_everything
from airflow_plugin.core.stages.gate.rules.case import NO_EVALUATION, Case, Outcomes
from airflow_plugin.core.stages.gate.spec import DEFAULT_MAX_ACCURACY_DROP, GateSpec

MIN_SAMPLES_FOR_A_MEAN = 30
"""Fewer scores say too little of their own spread: two that happen to agree give an interval of no width."""
_LOOSE_SHARE = 0.2
_FIRST_LABELS = 100
_UNMEASURED = RIGHT_DECISIONS.measured(None, None)


class Budget(NamedTuple):
    argument: str
    metric: Measurement
    amount: float
    is_relative: bool
    """Whether the amount is a share of the reference's value, and not in the metric's own unit."""

    @property
    def allowed(self) -> float:
        """The largest drop, in the metric's own unit."""
        return self.amount * (
            abs(self.metric.reference) if self.is_relative and self.metric.reference is not None else 1
        )

    @property
    def share(self) -> float:
        """How much it allows, on a scale that does not depend on the metric's unit."""
        is_a_share = self.is_relative or self.metric.unit == "share" or self.metric.name == KL_DIVERGENCE.name
        return self.amount if is_a_share else self.amount / (abs(self.metric.reference or 0) or float("inf"))


def like_the_default(argument: str, metric: Measurement, amount: float, evaluation: Evaluation | None) -> Budget:
    """A classifier's budget is in points. One point would mean little for an mAP of 0.2, and nothing for an RMSE."""
    is_in_points = evaluation is None or evaluation.task == CLASSIFICATION or metric.name == RIGHT_DECISIONS.name
    is_in_points |= metric.unit == "share" and not metric.higher_is_better  # An error rate is an accuracy's other side.
    if evaluation and evaluation.task == LANGUAGE_MODEL:  # A divergence of 0.01 nats is about 1% of the perplexity.
        is_in_points = metric.name != PERPLEXITY.name
    return Budget(argument, metric, amount, is_relative=not is_in_points)


def as_written(argument: str, metric: Measurement, written: float | str, is_relative: bool = False) -> Budget:
    """Read a budget in the metric's own unit. An error has no percent of its own, so there that is a share."""
    if metric.unit == "share" and metric.reference is not None and amount_of(written) >= 1:
        raise InputError(f"{argument} is {written} for the {metric.title}, but {why_it_allows_everything(written)}")
    return Budget(
        argument, metric, amount_of(written), is_relative or (isinstance(written, str) and metric.unit != "share")
    )


def main_metric(evaluation: Evaluation | None) -> Measurement:
    """Return the main metric, with no values if it could not be measured."""
    return (evaluation and evaluation.main_metric) or _UNMEASURED


def all_budgets(limits: GateSpec, evaluation: Evaluation | None) -> list[Budget]:
    """Return those that were given, and the main metric's default unless one of them is about that metric."""
    others = [metric for metric in evaluation.metrics if metric.name in evaluation.also_gated] if evaluation else []
    mains, budgets = [main_metric(evaluation), *others], []
    for main in mains:
        if limits.max_accuracy_drop is not None:
            budgets.append(like_the_default("max_accuracy_drop", main, limits.max_accuracy_drop, evaluation))
        if limits.min_relative_accuracy is not None:
            budgets.append(Budget("min_relative_accuracy", main, 1 - limits.min_relative_accuracy, is_relative=True))
    for argument, is_relative in (("max_drop", False), ("max_relative_drop", True)):
        for name, written in (getattr(limits, argument) or {}).items():
            budgets.append(as_written(argument, _named_metric(argument, name, evaluation), written, is_relative))
    gated = {budget.metric.name for budget in budgets}
    ungated = [
        main
        for main in mains
        if main is not _UNMEASURED and main.name not in gated and not limits.ignores("max_accuracy_drop")
    ]
    return [
        like_the_default("max_accuracy_drop", main, DEFAULT_MAX_ACCURACY_DROP, evaluation) for main in ungated
    ] + budgets


def strictest_budget(limits: GateSpec, evaluation: Evaluation, metric: Measurement | None = None) -> Budget:
    """Return the budget of a metric, or of the main one."""
    metric = metric or main_metric(evaluation)
    own = (budget for budget in all_budgets(limits, evaluation) if budget.metric.name == metric.name)
    default = like_the_default("max_accuracy_drop", metric, DEFAULT_MAX_ACCURACY_DROP, evaluation)
    return min(own, key=lambda budget: budget.allowed, default=default)


def overall_share(limits: GateSpec) -> float:
    """Return what the model may lose as a whole. A budget that names one metric says nothing of other figures."""
    kept = limits.min_relative_accuracy
    given = [share for share in (limits.max_accuracy_drop, None if kept is None else 1 - kept) if share is not None]
    return min(given, default=DEFAULT_MAX_ACCURACY_DROP)


def _named_metric(argument: str, name: str, evaluation: Evaluation | None) -> Measurement:
    named = {metric.name: metric for metric in evaluation.metrics} if evaluation else {}
    if named and name not in named:
        raise InputError(f'{argument} names "{name}", but the evaluation has the metrics {quoted(named)}')
    return named.get(name) or _UNMEASURED.model_copy(update={"name": name, "title": name})


def metrics(case: Case) -> Outcomes:
    for budget in all_budgets(case.limits, case.evaluation):
        metric = budget.metric
        title = title_of_a_loss(metric)
        check = check_budget(budget, title, case.limits, why_no_metric(case.evaluation, NO_EVALUATION))
        if check.status == "inconclusive" and case.evaluation:
            ways = _with_unlabelled_samples(metric, case.evaluation), check.next_step
            check.next_step = " ".join(filter(None, ways)) or None
        yield check.model_copy(update={"metric": metric.name})


def _with_unlabelled_samples(metric: Measurement, evaluation: Evaluation) -> str | None:
    """Labels are dear, so wherever samples without them can decide, that is the cheapest way."""
    from airflow_plugin.core.tasks.table import task_of  # Airflow's own process reads this file, maybe with no NumPy.

    decided, unlabelled = task_of(evaluation).decided, evaluation.unlabelled_data
    if decided and decided.name == metric.name and unlabelled is None and evaluation.agreement is not None:
        return (
            f"To settle it with the fewest labels, add samples that have none, with {option('unlabelled', 'DATA')}: "
            f"only the {show(1 - evaluation.agreement, 'share')} on which the models disagree can need one."
        )
    if decided and decided.name == RIGHT_DECISIONS.name != metric.name and unlabelled and not unlabelled.why_unused:
        return (
            f"Unlabelled samples cannot settle the {metric.title}. To judge the decisions in its place, add "
            f"{option('max_drop', f'{decided.name}=1%')} and {option('ignore', 'max_accuracy_drop')}."
        )
    return None


def answers_to_questions(limits: GateSpec, evaluation: Evaluation) -> Iterator[str]:
    for metric in (metric for metric in evaluation.metrics if metric.question and metric.drops):
        own = [budget for budget in all_budgets(limits, evaluation) if budget.metric.name == metric.name]
        budget = strictest_budget(limits, evaluation, metric if own else None)._replace(metric=metric)
        check = check_budget(budget, "", limits, "")
        answer = {"pass": "Yes", "fail": "No"}.get(check.status, "The samples are too few to tell")
        ends = f" ({show_range(check.interval.lower, check.interval.upper, check.unit)})" if check.interval else ""
        yield f"{metric.question} {answer}: that loses {show(check.value, check.unit)}{ends}."


def title_of_a_loss(metric: Measurement) -> str:
    if metric.name == KL_DIVERGENCE.name:
        return f"The {metric.title}, in nats a token,"
    return f"The {metric.title} {'drop' if metric.higher_is_better else 'increase'}"


def own_metric(case: Case) -> Outcomes:
    if case.limits.max_metric_drop is not None:
        own = case.evaluation.metric if case.evaluation else None
        metric = own.measurement(case.evaluation.count) if own and case.evaluation else _UNMEASURED
        budget = Budget("max_metric_drop", metric, case.limits.max_metric_drop, is_relative=False)
        yield check_budget(
            budget, "The drop in your metric", case.limits, metric.why_undefined or "evaluate had no metric"
        )


def why_no_metric(evaluation: Evaluation | None, why_no_evaluation: str) -> str:
    if evaluation is None:
        return why_no_evaluation
    if evaluation.main_metric:
        return "some samples gave NaN"
    return "set task or scores_output in evaluate" if evaluation.labelled else "the data has no labels"


def check_budget(budget: Budget, title: str, limits: GateSpec, why_missing: str) -> Check:
    drops, allowed, unit = budget.metric.drops, budget.allowed, budget.metric.drop_unit
    if budget.is_relative:
        title += f", whose budget is {round(100 * budget.amount, 9):g}% of the reference's score,"
    check = Check.of_limit("max_drop", title, drops.mean if drops else None, allowed, unit, why_missing)
    check.name = budget.argument
    if drops is None:
        return check
    is_a_mean = drops.lost_and_gained is None and drops.stake is None and drops.disagreements is None
    why_no_interval = None
    if not has_interval(drops):
        why_no_interval = f"of the {drops.count:,} {drops.counted}, fewer than five decide it"
    elif is_a_mean and drops.count < (2 if limits.ignores("few_samples") else MIN_SAMPLES_FOR_A_MEAN):
        why_no_interval = f"at least {MIN_SAMPLES_FOR_A_MEAN} samples are needed, where there are {drops.count:,}"
        check.samples_needed = MIN_SAMPLES_FOR_A_MEAN
    if why_no_interval:
        check.status = "inconclusive"
        check.detail = f"{title} is {show(drops.mean, unit)}, but has no interval: {why_no_interval}."
        return check
    interval = drop_interval(drops, limits.confidence)
    check = check_interval(budget.argument, title, interval, allowed, unit, limits.confidence)
    if found := drops.disagreements:
        _describe_disagreements(check, found, limits.confidence)
    if check.status != "inconclusive":
        return check
    if found:
        check.next_step = _how_to_label(check, found, limits.confidence)
    elif needed := samples_needed(drops, allowed, limits.confidence):
        check.samples_needed = needed
        check.next_step = f"About {needed:,} {drops.counted} are needed, where there are {drops.count:,}."
        if abs(interval.estimate - allowed) < allowed / 2:
            check.detail += " The drop is so near the budget that even more may not decide it."
        elif interval.estimate > allowed:
            check.detail += " If the drop stays as it is, more will show that the model fails."
            check.next_step += f" The model is likely beyond its budget, so try {switch('repair')} or a milder mode."
            return check  # A budget that such a model passes is no advice.
    if (supported := _supported_budget(budget, interval.upper)) is not None:
        check.detail += f" Today's data supports a budget of {supported}."
    return check


def _supported_budget(budget: Budget, upper: float) -> str | None:
    """Return the lowest that would pass, rounded up to two digits, as it would be written."""
    amount = upper / budget._replace(amount=1).allowed if budget.allowed or not budget.is_relative else math.inf
    is_a_share = budget.is_relative or budget.metric.unit == "share"
    if not 0 < amount < (1 if is_a_share else math.inf):
        return None
    step = 10 ** (math.floor(math.log10(amount)) - 1)
    amount = math.ceil(amount / step) * step
    return f"{100 * amount:.3g}%" if is_a_share else f"{amount:.3g}"


def _describe_disagreements(check: Check, found: Disagreements, confidence: float) -> None:
    assert check.interval
    if found.open_count and len(leading_drops(found)) < LABELS_FOR_AN_ESTIMATE:
        estimate = f"{check.title} is {show(check.value, check.unit)}."
        check.detail = check.detail.replace(
            estimate, f"{check.title} is at most {show(check.interval.upper, check.unit)}."
        )
    with_a_label = f", and {len(found.labelled):,} of those have a label" if found.labelled else ""
    check.detail += f" The models disagree on {found.count:,} of {found.samples:,} samples{with_a_label}."


def _how_to_label(check: Check, found: Disagreements, confidence: float) -> str:
    assert check.limit is not None
    check.labels_needed = needed = labels_needed(found, check.limit, confidence)
    first = needed
    if (
        len(leading_drops(found)) < LABELS_FOR_AN_ESTIMATE
        and min(needed or math.inf, found.open_count) > 2 * _FIRST_LABELS
    ):
        harmless = f"about {needed:,}" if needed else "more samples too"
        first, how_many = _FIRST_LABELS, f"A few labels can fail a harmful model, and a harmless one needs {harmless}."
    elif needed:
        how_many = f"About {needed:,} {'more ' * bool(found.labelled)}labels should settle it."
    else:
        return "Add more unlabelled samples, since labels for these may not be enough to settle it."
    listing = option("to_label", "FILE.csv")
    return f"{how_many} Label the first {first:,} samples that {listing} lists, and give them back as labelled."


def position_of(interval: Interval | None, allowed: float) -> Status:
    """A drop passes if its whole interval is within the budget, and fails if all of it is beyond."""
    if interval is None or interval.lower <= allowed < interval.upper:
        return "inconclusive"
    return "pass" if interval.upper <= allowed else "fail"


def check_interval(name: str, title: str, interval: Interval, allowed: float, unit: Unit, confidence: float) -> Check:
    status = position_of(interval, allowed)
    position = {"pass": "within", "fail": "beyond", "inconclusive": "on both sides of"}[status]
    detail = (
        f"{title} is {show(interval.estimate, unit)}. Its {100 * confidence:g}% interval, "
        f"{show_range(interval.lower, interval.upper, unit)}, lies {position} the budget of {show(allowed, unit)}."
    )
    return Check(
        name=name,
        title=title,
        status=status,
        value=interval.estimate,
        limit=allowed,
        unit=unit,
        interval=interval,
        detail=detail,
    )


def loose_budgets(case: Case) -> Outcomes:
    for argument, subject, share in _shares_allowed(case):
        if share >= _LOOSE_SHARE - 1e-12:
            usual = "99%" if argument.startswith("min_") else f"{subject}=1%" if subject else "1%"
            yield Finding(
                code="loose_budget",
                title=f"A loss of {100 * share:.4g}% is allowed" + (f" in {subject}" if subject else ""),
                evidence=f"With so loose a {argument}, a badly damaged model would pass too.",
                next_step=f"A usual limit is {option(argument, usual)}.",
            )


def _shares_allowed(case: Case) -> Iterator[tuple[str, str, float]]:
    for budget in all_budgets(case.limits, case.evaluation):
        is_named = budget.argument in ("max_drop", "max_relative_drop")
        yield budget.argument, budget.metric.name if is_named else "", budget.share
    yield "max_baseline_drop", "", case.limits.max_baseline_drop or 0
    yield "min_agreement", "", 1 - (case.limits.min_agreement or 1)
