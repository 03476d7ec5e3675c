"""Measurements that take several windows: two models in turn, a sweep, and the search for the highest rate."""

import math
import statistics
from collections.abc import Callable

from airflow_plugin.core.documents.load_test import BaselineLoad, LoadFigures, RateSearch, SearchStep
from airflow_plugin.core.load_testing.clients import LoadClients
from airflow_plugin.core.load_testing.figures import MIN_REQUESTS_FOR_P99, load_figures
from airflow_plugin.core.load_testing.measurement import Timings
from airflow_plugin.core.load_testing.traffic import Traffic

_PAIRS_OF_WINDOWS = 6
_MAX_SEARCH_STEPS = 12
_SEARCH_PRECISION = 0.1
_MAX_RATE_REDUCTION = 4
_MAX_WINDOW_SECONDS = 60
_SPARE_REQUESTS = 0.3
"""Random arrivals can fall short of their mean number, so a window is planned this much longer."""


def alternate(
    model: LoadClients, baseline: LoadClients, traffic: Traffic, batch_size: int
) -> tuple[Timings, BaselineLoad]:
    """Measure both in short windows in the order AB BA AB, so that the machine's drift falls on both alike."""
    pairs = min(_PAIRS_OF_WINDOWS, traffic.requests or _PAIRS_OF_WINDOWS)
    windows: dict[LoadClients, list[Timings]] = {model: [], baseline: []}
    for number in range(pairs):
        for clients in (baseline, model) if number % 2 else (model, baseline):
            windows[clients].append(clients.measure(_one_window(traffic, number, pairs)))

    def median_ratio(figure: Callable[[Timings], float | None]) -> float | None:
        values = zip(map(figure, windows[model]), map(figure, windows[baseline]), strict=True)
        ratios = [of_model / of_baseline for of_model, of_baseline in values if of_model and of_baseline]
        return statistics.median(ratios) if len(ratios) == pairs else None

    comparison = BaselineLoad(
        figures=load_figures(Timings.of_windows(windows[baseline]), traffic, batch_size),
        latency_ratio=median_ratio(lambda window: window.latency_ms.percentile(50)),
        throughput_ratio=None if traffic.rate else median_ratio(_throughput),  # An open loop's is only its rate.
        windows=pairs,
    )
    return Timings.of_windows(windows[model]), comparison


def _one_window(traffic: Traffic, number: int, count: int) -> Traffic:
    window = traffic.model_copy(update={"seed": traffic.seed + number})
    if traffic.requests:
        window.requests = (traffic.requests + number) // count  # These add up to exactly the whole.
    if traffic.duration_seconds:
        window.duration_seconds = traffic.duration_seconds / count
    return window


def _throughput(window: Timings) -> float | None:
    return window.latency_ms.count / window.seconds if window.seconds else None


def measure_at(
    clients: LoadClients,
    traffic: Traffic,
    batch_size: int,
    *,
    concurrency: int | None = None,
    rate: float | None = None,
) -> LoadFigures:
    """Measure once more at another load. A slow rate gets long enough for its 99th percentile."""
    point = traffic.model_copy(update={"concurrency": concurrency, "rate": rate})
    if rate and point.duration_seconds:
        point.duration_seconds = max(point.duration_seconds, (1 + _SPARE_REQUESTS) * MIN_REQUESTS_FOR_P99 / rate)
    return load_figures(clients.measure(point), point, batch_size)


def search_highest_rate(at_rate: Callable[[float], LoadFigures], start_rate: float, p99_ms: float) -> RateSearch:
    """Double the rate until the p99 is beyond its bound, and then halve the gap to within 10%."""
    highest_good, lowest_bad, rate = 0.0, math.inf, max(start_rate, 1.0)
    too_slow_to_try = max(start_rate / _MAX_RATE_REDUCTION, MIN_REQUESTS_FOR_P99 / _MAX_WINDOW_SECONDS)
    limited_by, steps = None, []
    for _ in range(_MAX_SEARCH_STEPS):
        figures = at_rate(rate)
        measured_ms = figures.latency_ms.p99
        within = figures.valid and not figures.failed and measured_ms is not None and measured_ms <= p99_ms
        steps.append(SearchStep(rate=rate, p99_ms=measured_ms, within=within))
        if within:
            highest_good = rate
        else:
            lowest_bad, limited_by = rate, _what_limits(figures)
        is_precise_enough = lowest_bad <= highest_good * (1 + _SEARCH_PRECISION)
        if is_precise_enough or (not highest_good and rate < too_slow_to_try):
            break
        rate = rate * 2 if lowest_bad == math.inf else (highest_good + lowest_bad) / 2
    return RateSearch(p99_ms=p99_ms, highest_rate=highest_good or None, limited_by=limited_by, steps=steps)


def _what_limits(figures: LoadFigures) -> str:
    if figures.failed or figures.wrong_answers:
        return "errors"
    return "latency" if figures.valid else "client"
