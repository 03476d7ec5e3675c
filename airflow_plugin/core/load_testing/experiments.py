"""Measurements of several windows: two models in turn, and the search for the highest rate."""

import statistics
from collections.abc import Callable

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.load_testing.fleet import Fleet
from airflow_plugin.core.load_testing.results import FEWEST_FOR_P99, Comparison, Figures, figures_of
from airflow_plugin.core.load_testing.window import Measurement, Traffic

_PAIRS = 6


def alternate(fleet: Fleet, baseline: Fleet, traffic: Traffic, batch_size: int) -> tuple[Measurement, Comparison]:
    """Short windows in the order AB BA AB, so that the machine's drift falls on both models alike."""
    windows: dict[Fleet, list[Measurement]] = {fleet: [], baseline: []}
    pairs = min(_PAIRS, traffic.requests or _PAIRS)
    server_seconds = []
    for number in range(pairs):
        part = {
            "requests": traffic.requests and (traffic.requests + number) // pairs,
            "duration_seconds": traffic.duration_seconds and traffic.duration_seconds / pairs,
            "seed": traffic.seed + number,
        }
        for side in (baseline, fleet) if number % 2 else (fleet, baseline):
            windows[side].append(side.measure(traffic.model_copy(update=part)))
        server_seconds.append(fleet.server_cpu_seconds)
    fleet.server_cpu_seconds = None if None in server_seconds else sum(filter(None, server_seconds))

    def ratio(figure: Callable[[Measurement], float | None]) -> float | None:
        values = [(figure(ours), figure(theirs)) for ours, theirs in zip(*windows.values(), strict=True)]
        ratios = [ours / theirs for ours, theirs in values if ours and theirs]
        return statistics.median(ratios) if len(ratios) == pairs else None

    closed = traffic.rate is None  # An open loop's throughput is only the rate that it offers.
    ours, theirs = (Measurement.combined(parts, at_once=False) for parts in windows.values())
    return ours, Comparison(
        figures=figures_of(theirs, traffic, batch_size),
        latency_ratio=ratio(lambda window: window.latency_ms.percentile(50)),
        throughput_ratio=ratio(
            lambda window: window.latency_ms.count / window.seconds if window.seconds and closed else None
        ),
        windows=pairs,
    )


def search(at_rate: Callable[[float], Figures], start_rate: float, p99_ms: float) -> Json:
    """Double the rate until the bound breaks, then halve the gap to within 10%."""
    good, bad, rate = 0.0, float("inf"), max(start_rate, 1.0)
    limited_by, steps = None, []
    for _ in range(12):
        found = at_rate(rate)
        p99 = found.latency_ms["p99"]
        within = found.valid and not found.failed and p99 is not None and p99 <= p99_ms
        steps.append({"rate": rate, "p99_ms": p99, "within": within})
        if within:
            good = rate
        else:
            bad = rate
            limited_by = "errors" if found.failed or found.wrong_answers else "latency" if found.valid else "client"
        # Below this rate, one window of enough requests would take minutes.
        if bad <= good * 1.1 or (not good and rate < max(start_rate / 4, FEWEST_FOR_P99 / 60)):
            break
        rate = rate * 2 if bad == float("inf") else (good + bad) / 2
    return {"p99_ms": p99_ms, "highest_rate": good or None, "limited_by": limited_by, "steps": steps}
