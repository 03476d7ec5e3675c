import numpy as np
import pytest

from airflow_plugin.core.stages.load_test.experiments import load_figures, search_highest_rate
from airflow_plugin.core.stages.load_test.timings import Histogram, Timings
from airflow_plugin.core.stages.load_test.window import Traffic

pytestmark = pytest.mark.slow


def test_each_process_gets_requests_in_proportion_to_its_clients():
    shares = [Traffic(concurrency=3, requests=240, timeout_seconds=1).share(index, 2) for index in (0, 1)]
    assert [(share.concurrency, share.requests) for share in shares] == [(1, 80), (2, 160)]


def test_percentiles_over_several_clients_match_numpy():
    values, merged = np.random.default_rng(0).lognormal(size=30_001), Histogram()
    for share in np.array_split(np.sort(values), 3):
        part = Histogram()
        part.extend(share.tolist())
        merged.merge(part)
    for percent in (50, 90, 95, 99):
        exact = np.percentile(values, percent, method="inverted_cdf")
        assert getattr(merged.distribution(), f"p{percent}") == pytest.approx(exact, rel=0.001)
    distribution = merged.distribution()
    assert (distribution.min, distribution.max) == (values.min(), values.max())
    assert distribution.mean == pytest.approx(values.mean())


@pytest.mark.parametrize("start", [50, 1500])
def test_the_search_finds_the_rate_of_a_known_queue(start):
    """A queue that serves 1,000 a second has a p99 of ln(100) / (1000 − rate), which is 20 ms at 770."""

    def at_rate(rate):
        actual = Timings(seconds=1)
        actual.latency_ms.extend([1000 * np.log(100) / max(1, 1000 - rate)] * 100)
        return load_figures(actual, Traffic(rate=rate, timeout_seconds=1), 1)

    actual = search_highest_rate(at_rate, start, 20)
    assert 770 / 1.1 <= actual.highest_rate <= 770
    assert actual.limited_by == "latency"
