"""What both comparisons with the promoted model share: on the same samples, and by its own night's results."""

import math

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.gate.budgets import Budget, like_the_default, main_metric, strictest_budget
from airflow_plugin.core.gate.case import if_meant
from airflow_plugin.core.gate.scopes import Judged, check_worst
from airflow_plugin.core.specs.judging import GateSpec
from airflow_plugin.core.wording.numbers import show
from airflow_plugin.core.wording.options import option

NAME = "max_baseline_drop"
TURN_IT_OFF = f"To replace that model all the same, add {option('ignore', NAME)} for one night."


def kinds_held(limits: GateSpec, evaluation: Evaluation) -> list[str]:
    """Return the scopes that are held to the promoted model. One that is meant to be weaker is so in its parts too."""
    is_meant_to_be_weaker = (limits.max_baseline_drop or 0) > strictest_budget(limits, evaluation).share
    arguments = {"class": "max_class_drop", "channel": "max_class_drop", "slice": "max_slice_drop"}
    return [
        kind
        for kind, argument in arguments.items()
        if getattr(limits, argument) is not None or not (is_meant_to_be_weaker or limits.ignores(argument))
    ]


def check_parts(judged: list[Judged]) -> list[Check]:
    """Return a failed check for the worst of them, or none."""
    if not judged or judged[0].status != "fail":
        return []
    check = check_worst(NAME, "part of the promoted model", judged, TURN_IT_OFF)
    return [check.model_copy(update={"detail": f"Against the promoted model: {check.detail}"})]


def with_the_way_on(check: Check, budget: Budget, limits: GateSpec, evaluation: Evaluation) -> Check:
    if limits.max_baseline_drop is not None:
        return check
    metric = budget.metric
    if check.status == "inconclusive":  # A retrained model that is only a little different must still ship.
        before, after = (show(value, metric.unit) for value in (metric.reference, metric.candidate))
        detail = f"The samples are too few to tell its {metric.title} of {after} from the promoted model's {before}."
        return check.model_copy(
            update={"status": "unjudged", "detail": detail, "samples_needed": None, "interval": None}
        )
    if check.status == "fail":
        check.next_step = TURN_IT_OFF
        if check.interval and metric.name == main_metric(evaluation).name:
            whole = like_the_default(NAME, metric, 1, evaluation).allowed or 1e-9
            if (percent := math.ceil(100 * check.interval.upper / whole)) < 100:
                check.next_step = if_meant(NAME, f"{percent}%")
    return check
