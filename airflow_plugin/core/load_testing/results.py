"""A load test's figures, and whether they can be believed."""

import math

from airflow_plugin.core.documents.base import Document, Json, Value
from airflow_plugin.core.load_testing.window import Measurement, Traffic

LOAD_TEST = "load_test.json"
FEWEST_FOR_P99 = 100
_MEDIAN_LAG_MS, _P99_LAG_MS = 5, 50


class Figures(Value):
    concurrency: int | None
    rate: float | None
    valid: bool
    invalid_reasons: list[str]
    sent: int
    completed: int
    failed: int
    errors: dict[str, int]
    first_error: str | None
    answers_checked: int
    wrong_answers: int
    duration_seconds: float
    requests_per_second: float
    samples_per_second: float
    latency_ms: dict[str, float | None]
    send_lag_ms: dict[str, float | None] | None


class Comparison(Value):
    """The model over its baseline. Each ratio is the median over pairs of neighbouring windows."""

    figures: Figures
    latency_ratio: float | None
    throughput_ratio: float | None
    windows: int


class LoadTest(Document):
    FORMAT = "quantgate.load_test"

    server: str
    name: str
    version: int
    model_digest: str | None
    """Known if we started or staged the model, or if its answers match a recording's."""
    simulated_int8: bool
    synthetic: bool
    batch_size: int
    processes: int
    request_bytes: int
    figures: Figures
    resources: dict[str, float | None]
    percentiles: list[tuple[float, float | None]]
    series: list[Json]
    sweep: list[Figures] = []  # noqa: RUF012
    search: Json | None = None
    baseline: Comparison | None = None

    def summary(self) -> Json:
        content = self.model_dump(mode="json", exclude={"figures", "percentiles", "series"})
        brief = {"concurrency", "rate", "valid", "failed", "samples_per_second", "latency_ms"}
        content["sweep"] = [point.model_dump(include=brief) for point in self.sweep]
        if self.baseline:
            content["baseline"] = self.baseline.model_dump(exclude={"figures"}) | self.baseline.figures.model_dump(
                include=brief
            )
        return self.figures.model_dump() | content


def figures_of(found: Measurement, traffic: Traffic, batch_size: int) -> Figures:
    completed, lag = found.latency_ms.count, found.lag_ms
    reasons = []
    if found.unsent or (lag.percentile(50) or 0) > _MEDIAN_LAG_MS or (lag.percentile(99) or 0) > _P99_LAG_MS:
        gave_up = f", and {found.unsent:,} were never sent" if found.unsent else ""
        reasons.append(
            f"the client could not keep the rate: 1% of the requests left over {lag.percentile(99):,.0f} ms late"
            f"{gave_up}; lower the rate or add processes"
        )
    if completed < FEWEST_FOR_P99:
        errors = f" (the first error was {found.first_error})" if found.first_error else ""
        reasons.append(f"only {completed} requests succeeded, and a 99th percentile needs {FEWEST_FOR_P99}{errors}")
    if found.wrong:
        reasons.append(
            f"{found.wrong:,} of {found.checked:,} answers are not the recorded ones ({found.first_wrong}), so the "
            "server runs another model or other kernels; for other kernels, set answer_tolerance"
        )
    per_second = completed / found.seconds if found.seconds else 0.0
    return Figures(
        concurrency=traffic.concurrency,
        rate=traffic.rate,
        valid=not reasons,
        invalid_reasons=reasons,
        sent=found.sent,
        completed=completed,
        failed=sum(found.errors.values()),
        errors=found.errors,
        first_error=found.first_error,
        answers_checked=found.checked,
        wrong_answers=found.wrong,
        duration_seconds=found.seconds,
        requests_per_second=per_second,
        samples_per_second=per_second * batch_size,
        latency_ms=found.latency_ms.summary(),
        send_lag_ms=lag.summary() if traffic.rate else None,
    )


def series_of(found: Measurement, interval_seconds: float) -> list[Json]:
    """At most 120 points, with no gaps: an interval with no answer is what a stall looks like."""
    step = math.ceil((max(found.series, default=0) + 1) / 120)
    coarse = Measurement()
    for slot, entry in found.series.items():
        coarse.add_to_series(slot // step, entry)
    points = []
    for slot in range(max(coarse.series, default=-1) + 1):
        completed, failed, total, highest = coarse.series.get(slot, (0, 0, 0.0, 0.0))
        latency = {"mean_ms": total / completed, "max_ms": highest} if completed else {"mean_ms": None, "max_ms": None}
        points.append(
            {"start_seconds": slot * step * interval_seconds, "completed": completed, "failed": failed, **latency}
        )
    return points
