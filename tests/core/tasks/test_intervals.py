import numpy as np
import pytest
from scipy import stats

from airflow_plugin.core.documents.measurements import TOP1
from airflow_plugin.core.metrics.intervals import (
    describe_chance,
    student_interval,
    tango_interval,
    unpaired_drop_of_a_share,
)


def test_the_interval_matches_a_published_example():
    """Cavo et al.'s table (59, 6, 16, 80), as worked in Fagerland, Lydersen and Laake's contingencytables."""
    actual = tango_interval(6, 16, 161)
    assert [round(value, 4) for value in (actual.estimate, actual.lower, actual.upper)] == [-0.0621, -0.1240, -0.0054]


def test_the_interval_holds_at_the_edges():
    z2 = stats.norm.ppf(0.975) ** 2
    assert tango_interval(0, 0, 50).upper == pytest.approx(z2 / (50 + z2)) == -tango_interval(0, 0, 50).lower
    assert tango_interval(5, 0, 5).upper == 1
    assert tango_interval(0, 5, 5).lower == -1
    drops = np.random.default_rng(0).normal(size=20)
    actual = student_interval(drops.mean(), drops.std(ddof=1), 20)
    assert (actual.lower, actual.upper) == pytest.approx(stats.ttest_1samp(drops, 0).confidence_interval())


@pytest.mark.parametrize("count", [100, 300, 1000, 5000, 50_000])
@pytest.mark.parametrize("gain", [0, 0.005, 0.03])
def test_false_passes_stay_at_the_stated_level(count, gain):
    """The true drop equals the budget, so at most 2.5% may pass, give or take the counts' discreteness."""
    draws = np.random.default_rng(count).multinomial(count, [gain + 0.01, gain, 0.99 - 2 * gain], 10_000)[:, :2]
    outcomes, times = np.unique(draws, axis=0, return_counts=True)
    passes = np.array([tango_interval(*outcome, count).upper <= 0.01 for outcome in outcomes.tolist()])
    assert times[passes].sum() / 10_000 <= 0.03
    assert count < 5000 or times[passes].sum() / 10_000 >= 0.015


def test_the_drop_between_two_independent_shares_has_newcombes_published_interval():
    """Example (a) of Statistics in Medicine 17 (1998), 873, by method 10."""
    interval = unpaired_drop_of_a_share((56 / 70, 70), (48 / 80, 80), 0.95)
    assert (interval.lower, interval.upper) == pytest.approx((0.0524, 0.3339), abs=1e-4)


@pytest.mark.parametrize(("value", "is_due_to_few_samples"), [(0.52, True), (0.01, False)])
def test_a_good_score_that_is_only_too_uncertain_to_beat_chance_is_said_to_be(value, is_due_to_few_samples):
    metric = TOP1.measured(value, value, chance=0, reference_error=0.2)
    assert ("standard error is 20 points" in describe_chance(metric)) == is_due_to_few_samples
