"""The class check's false alarms, in a seeded simulation. docs/methods.md states the rate."""

import numpy as np
import pytest

from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.measurements import TOP1
from airflow_plugin.core.stages.gate.rules import scopes
from airflow_plugin.core.stages.gate.rules.case import Case
from airflow_plugin.core.stages.gate.rules.table import judge
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.tasks.decisions import measure_classes, share_kept, with_the_rarest_together

STATED_RATE = 0.025
SPEC = GateSpec.build({"evaluation": "given"})


def alarms(random, classes, samples_per_class, loss_rates, gain_rates):
    """Return whether one simulated night fails the check, and whether it has the warning."""
    labels = np.repeat(np.arange(classes), samples_per_class)
    draw = random.random(len(labels))
    lost, gained = draw < loss_rates[labels], draw > 1 - gain_rates[labels]
    confused_with = (labels + 1) % classes  # All of a class's mistakes go to one other, which is the hardest case.
    reference, candidate = (np.where(is_wrong, confused_with, labels) for is_wrong in (gained, lost))
    by_class = with_the_rarest_together(list(measure_classes(labels, reference, candidate, str, None)))
    whole = TOP1.measured(1 - gained.mean(), 1 - lost.mean(), share_kept(TOP1, ~gained, ~lost, None, "").drops)
    evaluation = Evaluation.model_construct(measurements=[whole, *by_class], labelled=True, count=len(labels), copies=0)
    decision = judge(Case(SPEC, evaluation), [scopes.classes])
    return decision.status == "fail", bool(decision.warnings)


@pytest.mark.parametrize(
    ("classes", "samples_per_class", "nights"),
    [(2, 20, 1000), (2, 500, 300), (10, 20, 1000), (1000, 5, 40), (1000, 50, 40)],
)
def test_healthy_models_raise_alarms_at_no_more_than_the_stated_rate(classes, samples_per_class, nights):
    random = np.random.default_rng(classes + samples_per_class)

    def night():
        # Classes differ in how many of their samples are close calls: 2% on average, and up to 10%.
        flip_rates = np.minimum(random.exponential(0.02, classes), 0.1)
        return alarms(random, classes, samples_per_class, flip_rates, flip_rates * 0.8)

    failed, warned = np.array([night() for _ in range(nights)]).T
    assert np.mean(failed | warned) <= STATED_RATE


@pytest.mark.parametrize(("classes", "nights"), [(2, 2000), (10, 1000)])
def test_classes_that_all_lose_just_their_budget_fail_at_about_the_stated_rate(classes, nights):
    random = np.random.default_rng(classes)
    rates = np.full(classes, 0.25), np.full(classes, 0.05)
    failures = sum(alarms(random, classes, 100, *rates)[0] for _ in range(nights))
    three_standard_errors = 3 * (STATED_RATE / nights) ** 0.5
    assert 0 < failures / nights <= STATED_RATE + three_standard_errors
