"""A short run of the simulation in benchmarks/intervals.py, whose full figures are in docs/methods.md."""

import numpy as np
import pytest
from scipy.stats import binom

from airflow_plugin.core.metrics.intervals import drop_interval
from airflow_plugin.core.metrics.resampling import compare_metric
from airflow_plugin.core.tasks.table import TASKS
from tests.support import simulation
from tests.support.simulation import SCENARIOS, STATED_RATE, Scenario

NIGHTS = 60


def test_a_drop_that_equals_its_budget_passes_no_more_often_than_stated(monkeypatch):
    """One scenario's nights are too few to tell 2.5% from 8%, so they are added up, by task and over all tasks."""
    monkeypatch.setattr(simulation, "POPULATION", 20_000)
    names = ["100 samples", "rare positives", "mostly no disagreement", "20 groups"]
    passes = {
        name: sum(
            simulation.false_passes(name, task.metrics[0], SCENARIOS[each], NIGHTS, (0.95, 0.7)) for each in names
        )
        for name, task in TASKS.items()
    }
    nights = NIGHTS * len(names)
    assert [task for task, (stated, _) in passes.items() if stated > binom.ppf(0.99, nights, STATED_RATE)] == []
    stated, too_narrow = sum(passes.values())
    assert stated <= STATED_RATE * nights * len(TASKS) < too_narrow


def test_fifty_slices_that_all_lose_just_their_budget_rarely_raise_an_alarm():
    assert simulation.false_alarm_rate("classification", 200) * 200 <= binom.ppf(0.99, 200, STATED_RATE)
    assert simulation.false_alarm_rate("regression", 20) * 20 <= binom.ppf(0.99, 20, STATED_RATE)


@pytest.mark.parametrize("task", TASKS)
def test_the_interval_is_narrow_enough_to_pass_a_healthy_model_and_to_fail_a_damaged_one(task):
    random, definition = np.random.default_rng(0), TASKS[task].metrics[0]
    healthy, damaged = (
        compare_metric(definition, *simulation.draw(task, Scenario(0, struck, noise=0.001), random, 4000)).overall
        for struck in (0, 0.1)
    )
    budget = 0.01 * (1 if task == "speech" else healthy.reference)
    assert drop_interval(healthy.drops).upper < budget < drop_interval(damaged.drops).lower
