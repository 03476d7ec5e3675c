"""Judging a trial by the gate's own checks, with a margin so that it also holds on data that the search never saw."""

import math
from typing import NamedTuple

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.recipe import Recipe
from airflow_plugin.core.documents.repair import Trial
from airflow_plugin.core.gate.case import Case
from airflow_plugin.core.gate.rules import OF_QUALITY, OF_SIZE, judge
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.tasks.intervals import share_interval
from airflow_plugin.core.wording.numbers import show

_MAX_MARGIN = 2 / 3
"""As a share of the budget. With few samples even a flawless model has a wide interval, which no recipe can narrow."""
_MARGIN_OF_AN_ERROR = 0.1
_MAX_BUDGET_USED = 1000.0


class _Loss(NamedTuple):
    """A check's figure as a loss, which is 0 for the float model."""

    value: float
    budget: float
    margin: float

    @property
    def budget_used(self) -> float:
        needed = max(0, self.value + self.margin)
        return min(_MAX_BUDGET_USED, needed / self.budget) if self.budget else _MAX_BUDGET_USED * (needed > 0)


def checks_of_quality(gate: GateSpec, evaluation: Evaluation) -> list[Check]:
    return judge(Case(gate, evaluation), OF_QUALITY).checks


def judge_trial(recipe: Recipe, gate: GateSpec, evaluation: Evaluation) -> Trial:
    assert evaluation.candidate
    checks = checks_of_quality(gate, evaluation)
    used = [(loss.budget_used, check) for check in checks if (loss := _loss_of(check, evaluation, gate.confidence))]
    most_used, tightest = max(used, key=lambda pair: pair[0], default=(None, None))
    failed = [check for check in checks if check.status == "fail"]
    is_over_budget = most_used is not None and most_used > 1
    structure = evaluation.candidate.structure
    of_size = judge(Case(gate.model_copy(update={"fail_on": None}), evaluation), OF_SIZE).checks
    return Trial(
        recipe=recipe,
        size_bytes=evaluation.candidate.size_bytes,
        float_operators=len(structure.float_operators or ()),
        operators=structure.operators or 0,
        passes_gate=not any(check.holds_back for check in checks),
        is_good_enough=not (failed or is_over_budget),
        budget_used=most_used,
        outcome=_in_brief(tightest) if tightest and (is_over_budget or not failed) else (failed or checks)[0].detail,
        broken_limit=next((check.detail for check in of_size if check.holds_back), None),
    )


def _loss_of(check: Check, evaluation: Evaluation, confidence: float) -> _Loss | None:
    """Return None for a check that only passes or fails."""
    value, limit = check.value, check.limit
    if value is None or limit is None:
        return None
    if check.interval or check.status == "inconclusive":
        return _sampled_loss(value, limit, check.interval.upper - value if check.interval else math.inf)
    if check.name == "min_agreement":
        lowest = share_interval(value, evaluation.independent_count, confidence).lower
        return _sampled_loss(1 - value, 1 - limit, value - lowest)
    if check.name == "min_sqnr_db":
        value, limit = 10 ** (-value / 20), 10 ** (-limit / 20)
    elif check.name == "min_cosine":
        value, limit = 1 - value, 1 - limit
    elif check.name not in ("max_absolute_error", "max_mean_absolute_error"):
        return None
    return _Loss(value, limit, _MARGIN_OF_AN_ERROR * limit)


def _sampled_loss(value: float, budget: float, reach_of_interval: float) -> _Loss:
    """As many new samples vary as much again, so the two figures differ by √2 times the error of either."""
    return _Loss(value, budget, min(math.sqrt(2) * reach_of_interval, _MAX_MARGIN * budget))


def _in_brief(check: Check) -> str:
    subject = check.title.partition(", which")[0]
    return f"{subject} is {show(check.value, check.unit)}, and the limit is {show(check.limit, check.unit)}."
