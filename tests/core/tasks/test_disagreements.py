"""The interval of a drop on samples of which only some disagreements have a label."""

import itertools

import numpy as np
import pytest
from scipy.stats import binom

from airflow_plugin.core.documents.measurements import Disagreements
from airflow_plugin.core.metrics.betting import highest_total
from airflow_plugin.core.metrics.disagreements import as_drops, labels_needed
from airflow_plugin.core.metrics.intervals import drop_interval, tango_interval
from tests.support.simulation import POOLS_AT_THE_BUDGET, STATED_RATE, Pool, passes_with_labels

NIGHTS = 150


def found(drops, count, samples=50_000):
    labelled = [(place, 1, drop) for place, drop in enumerate(drops) if drop is not None]
    return Disagreements(samples=samples, count=count, weight=count, labelled=labelled)


def test_over_every_order_of_a_list_the_bound_is_ever_too_low_no_more_often_than_its_risk():
    """Someone looks after each value, and stops as soon as the bound is below the true sum."""
    count, gains, too_low = 12, 3, []
    for places in itertools.combinations(range(count), gains):
        known = [(place, 1, -1 if place in places else 1) for place in range(count)]
        too_low.append(
            any(highest_total(count, count, known[:seen], 0.1).total < count - 2 * gains for seen in range(count))
        )
    assert 0 < np.mean(too_low) <= 0.1


def test_with_no_labels_or_with_all_it_is_tangos_interval_at_half_the_risk():
    blind, whole = drop_interval(as_drops(found([], 200))), drop_interval(as_drops(found([1, -1, 1, 0] * 50, 200)))
    assert (blind.estimate, blind.upper) == pytest.approx((200 / 50_000, tango_interval(200, 0, 50_000, 0.975).upper))
    assert blind.lower == pytest.approx(-blind.upper)
    assert dict(whole) == pytest.approx(dict(tango_interval(100, 50, 50_000, 0.975)))


def test_a_hundred_labels_pass_a_harmless_model_on_nine_nights_in_ten():
    assert passes_with_labels(Pool(50_000, 0.02, 0.002), NIGHTS, rounds=[100]) >= 0.9


@pytest.mark.parametrize("name", ["2% differ", "Beside 872 labels"])
def test_labelling_in_rounds_until_it_passes_keeps_the_promise(name):
    assert NIGHTS * passes_with_labels(POOLS_AT_THE_BUDGET[name], NIGHTS) <= binom.ppf(0.99, NIGHTS, STATED_RATE)


def test_passing_over_the_rows_that_the_candidate_lost_gains_nothing():
    harmful = Pool(50_000, 0.03, 0.015)
    assert passes_with_labels(harmful, 20, rounds=[100, 400, 10**6], skips=lambda drops: drops > 0) == 0
    only_gains = drop_interval(as_drops(found([None, None, None, -1] * 100, 1500)))
    assert only_gains.lower <= 0.015 <= only_gains.upper
    assert only_gains.estimate >= 0.015


def test_the_labels_that_are_asked_for_settle_most_nights_and_none_are_where_all_would_not():
    needed = labels_needed(found([], 1000), 0.01, 0.95)
    assert needed <= 100
    assert passes_with_labels(Pool(50_000, 0.02, 0), NIGHTS, rounds=[needed]) >= 0.8
    assert labels_needed(found([], 20, samples=300), 0.01, 0.95) is None
