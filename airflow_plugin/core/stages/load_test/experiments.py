"""Measurements that take several windows: two models in turn, a sweep, and the search for the highest rate."""

import contextlib
import math
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.base.processes import GuardedProcess, describe_exit, module_command
from airflow_plugin.core.documents.load_test import (
    BaselineLoad,
    LoadFigures,
    RateSearch,
    Resources,
    SearchStep,
    SeriesPoint,
)
from airflow_plugin.core.stages.load_test import client_process
from airflow_plugin.core.stages.load_test.timings import IntervalCounts, Timings
from airflow_plugin.core.stages.load_test.window import Traffic

MIN_REQUESTS_FOR_P99 = 100
_MAX_MEDIAN_LAG_MS, _MAX_P99_LAG_MS = 5, 50
_MAX_SERIES_POINTS = 120
_PAIRS_OF_WINDOWS = 6
_MAX_SEARCH_STEPS = 12
_SEARCH_PRECISION = 0.1
_MAX_RATE_REDUCTION = 4
_MAX_WINDOW_SECONDS = 60
_SPARE_REQUESTS = 0.3
"""Random arrivals can fall short of their mean number, so a window is planned this much longer."""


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


class _ServerUsage(NamedTuple):
    cpu_seconds: float
    memory_bytes: int


class LoadClients:
    def __init__(self, setup: client_process.ClientSetup, cleanup: contextlib.ExitStack) -> None:
        """Start the processes, which end when `cleanup` closes."""
        self._server_pid = setup.endpoint.pid
        self._processes: list[GuardedProcess] = []
        for index in range(setup.process_count):
            process = GuardedProcess(
                module_command(client_process.__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            self._processes.append(cleanup.enter_context(process))
            process.send_line(setup.model_copy(update={"process_index": index}).model_dump_json())

    def measure(self, traffic: Traffic) -> Timings:
        """Have all clients connect, and then start at one instant, each with its share of the traffic."""
        processes = self._processes[: traffic.concurrency]  # A sweep may have fewer clients than there are processes.
        _order(processes, traffic, start=None)
        before, machine_before = self._server_usage(), _machine_seconds()
        start = time.monotonic() + 0.02 + 0.002 * len(processes)  # By then the order has reached each of them.
        measured = Timings.of_processes(_order(processes, traffic, start))
        if after := self._server_usage():
            measured.server_cpu_seconds = after.cpu_seconds - before.cpu_seconds if before else None
            measured.server_memory_bytes = after.memory_bytes
        if measured.server_cpu_seconds is not None:
            busy, total = (now - then for now, then in zip(_machine_seconds(), machine_before, strict=True))
            others = busy - measured.cpu_seconds - measured.server_cpu_seconds
            measured.other_cpu_share = max(0, others / total) if total > 0 else None
        return measured

    def _server_usage(self) -> _ServerUsage | None:
        if self._server_pid:
            with contextlib.suppress(psutil.Error):
                server = psutil.Process(self._server_pid)
                family = [server, *server.children(recursive=True)]
                times = [process.cpu_times() for process in family]
                memory_bytes = sum(process.memory_info().rss for process in family)
                return _ServerUsage(sum(spent.user + spent.system for spent in times), memory_bytes)
        return None


def _machine_seconds() -> tuple[float, float]:
    """Return the time that all processors together have been busy, and their time in all."""
    times = psutil.cpu_times()
    busy = times.user + times.nice + times.system + times.steal  # Stolen time is other virtual machines' load.
    return busy, busy + times.idle + times.iowait + times.irq + times.softirq


def _order(processes: list[GuardedProcess], traffic: Traffic, start: float | None) -> list[Timings]:
    for index, process in enumerate(processes):
        order = client_process.ClientOrder(traffic=traffic.share(index, len(processes)), start=start)
        process.send_line(order.model_dump_json())
    return [_read_answer(guarded.process) for guarded in processes]


def _read_answer(process: subprocess.Popen[bytes]) -> Timings:
    assert process.stdout
    line = process.stdout.readline()
    if not line.endswith(b"\n"):
        raise QuantgateError(f"a load client {describe_exit(process.wait())}")
    return Timings.model_validate_json(line)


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
