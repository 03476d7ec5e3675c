"""Turning a measurement into a load test's figures, and saying whether they can be believed."""

import math
from collections.abc import Iterator

from airflow_plugin.core.documents.load_test import LoadFigures, Resources, SeriesPoint
from airflow_plugin.core.load_testing.measurement import IntervalCounts, Timings
from airflow_plugin.core.load_testing.traffic import Traffic

MIN_REQUESTS_FOR_P99 = 100
_MAX_MEDIAN_LAG_MS, _MAX_P99_LAG_MS = 5, 50
_MAX_SERIES_POINTS = 120


def load_figures(measured: Timings, traffic: Traffic, batch_size: int) -> LoadFigures:
    completed, reasons = measured.latency_ms.count, list(_reasons_to_doubt(measured))
    per_second = completed / measured.seconds if measured.seconds else 0.0
    return LoadFigures(
        concurrency=traffic.concurrency,
        rate=traffic.rate,
        valid=not reasons,
        invalid_reasons=reasons,
        sent=measured.sent,
        completed=completed,
        failed=sum(measured.errors.values()),
        errors=measured.errors,
        first_error=measured.first_error,
        answers_checked=measured.answers_checked,
        wrong_answers=measured.wrong_answers,
        duration_seconds=measured.seconds,
        requests_per_second=per_second,
        samples_per_second=per_second * batch_size,
        latency_ms=measured.latency_ms.distribution(),
        send_lag_ms=measured.lag_ms.distribution() if traffic.rate else None,
    )


def _reasons_to_doubt(measured: Timings) -> Iterator[str]:
    median_lag_ms, p99_lag_ms = measured.lag_ms.percentile(50) or 0, measured.lag_ms.percentile(99) or 0
    if measured.unsent or median_lag_ms > _MAX_MEDIAN_LAG_MS or p99_lag_ms > _MAX_P99_LAG_MS:
        gave_up = f", and {measured.unsent:,} were never sent" if measured.unsent else ""
        yield (
            f"the client could not keep the rate: 1% of the requests left over {p99_lag_ms:,.0f} ms late"
            f"{gave_up}; lower the rate or add processes"
        )
    if (completed := measured.latency_ms.count) < MIN_REQUESTS_FOR_P99:
        errors = f" (the first error was {measured.first_error})" if measured.first_error else ""
        yield f"only {completed} requests succeeded, and a 99th percentile needs {MIN_REQUESTS_FOR_P99}{errors}"
    if measured.wrong_answers:
        yield (
            f"{measured.wrong_answers:,} of {measured.answers_checked:,} answers are not the recorded ones "
            f"({measured.first_wrong_answer}), so the server runs another model or other kernels; "
            "for other kernels, set answer_tolerance"
        )


def time_series(measured: Timings, interval_seconds: float) -> list[SeriesPoint]:
    """Return the series with no gaps, since an interval with no answer is what a stall looks like."""
    intervals = max(measured.series, default=-1) + 1
    intervals_per_point = max(1, math.ceil(intervals / _MAX_SERIES_POINTS))
    points = []
    for first in range(0, intervals, intervals_per_point):
        counts = IntervalCounts()
        for interval in measured.series.keys() & range(first, first + intervals_per_point):
            counts.add(measured.series[interval])
        point = SeriesPoint(
            start_seconds=first * interval_seconds,
            completed=counts.completed,
            failed=counts.failed,
            mean_ms=counts.total_ms / counts.completed if counts.completed else None,
            max_ms=counts.highest_ms if counts.completed else None,
        )
        points.append(point)
    return points


def resources_used(measured: Timings) -> Resources:
    seconds = measured.seconds or math.inf
    return Resources(
        client_cpu_cores=measured.cpu_seconds / seconds,
        client_cpu_ms_per_request=1000 * measured.cpu_seconds / max(1, measured.sent),
        client_memory_mb=measured.memory_bytes / 1e6,
        server_cpu_cores=None if measured.server_cpu_seconds is None else measured.server_cpu_seconds / seconds,
        server_memory_mb=None if measured.server_memory_bytes is None else measured.server_memory_bytes / 1e6,
        other_cpu_share=measured.other_cpu_share,
    )
