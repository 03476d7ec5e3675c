"""A pipeline's nights as small charts.

They are laid out here, not by Matplotlib: the API server draws them on request, and its import alone would take longer
than the whole page. Positions are percentages across and pixels down, so that labels keep their size on any screen.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_plugin.core.base.wording import Unit
from airflow_plugin.core.documents.history import KeyFigures, Night, shared_metric

_TOP, _BOTTOM = 10, 120


class Point(NamedTuple):
    x: float
    y: float
    value: float
    night: Night


@dataclass(frozen=True)
class Panel:
    """One chart, ready for the template. Each night has a column of the same width."""

    title: str
    caption: str
    unit: Unit
    points: list[Point]
    budget_line: list[tuple[float, float]]
    grid_lines: list[tuple[float, str]]


@dataclass(frozen=True)
class _Series:
    """One figure over the nights. A night that lacks it has None."""

    title: str
    caption: str
    unit: Unit
    values: list[float | None]
    scale: float = 1
    """What a value is multiplied by to give the caption's unit."""
    budgets: list[float | None] = field(default_factory=list)


def trend_panels(nights: list[Night]) -> list[Panel]:
    """Return the panels for quality, size and latency, as far as the nights have them. Nights come oldest first."""
    figures = [night.figures for night in nights]
    all_series = [
        _quality_series(figures),
        _Series("Size", "kB", "bytes", [night.size_bytes for night in figures], scale=1e-3),
        _Series("p99 latency", "ms", "ms", [night.p99_ms for night in figures]),
        _Series("Time", "multiples of the float model's", "ratio", [night.latency_ratio for night in figures]),
    ]
    return [_lay_out(series, nights) for series in all_series if any(value is not None for value in series.values)]


def sparkline(nights: list[Night]) -> Panel | None:
    """Return the first of the panels, without laying out the others."""
    figures = [night.figures for night in nights]
    all_series = _quality_series(figures), _Series("Time", "", "ratio", [night.latency_ratio for night in figures])
    return next((_lay_out(series, nights) for series in all_series if set(series.values) != {None}), None)


def _quality_series(figures: list[KeyFigures]) -> _Series:
    metric = shared_metric(figures)
    drops = [night.drop_of(metric) for night in figures]
    if all(drop is None for drop in drops):
        if metric.candidate is not None:
            shares = [night.candidate_value_of(metric) for night in figures]
            return _Series(metric.heading, "percent of the samples", metric.unit, shares, scale=100)
        return _Series("SQNR", "dB", "dB", [night.sqnr_db for night in figures])
    in_points = metric.drop_unit == "points"
    return _Series(
        title=f"{metric.heading} drop",
        caption=("points" if in_points else "its own unit") + ", with the budget dashed",
        unit=metric.drop_unit,
        values=drops,
        scale=100 if in_points else 1,
        budgets=[None if drop is None else night.budget for night, drop in zip(figures, drops, strict=True)],
    )


def _lay_out(series: _Series, nights: list[Night]) -> Panel:
    plotted = [series.scale * value for value in (0, *series.values, *series.budgets) if value is not None]
    levels = _round_levels(min(plotted), max(plotted))
    pixels_per_unit, column_width = (_BOTTOM - _TOP) / (levels[-1] - levels[0]), 100 / len(nights)

    def height(level: float) -> float:
        return _BOTTOM - (level - levels[0]) * pixels_per_unit

    points = [
        Point((column + 0.5) * column_width, height(series.scale * value), value, night)
        for column, (night, value) in enumerate(zip(nights, series.values, strict=True))
        if value is not None
    ]
    budget_line = [
        (edge * column_width, height(series.scale * budget))
        for column, budget in enumerate(series.budgets)
        if budget is not None
        for edge in (column, column + 1)
    ]
    grid_lines = [(height(level), f"{level:,.6g}") for level in levels]
    return Panel(series.title, series.caption, series.unit, points, budget_line, grid_lines)


def _round_levels(low: float, high: float) -> list[float]:
    """Return about five evenly spaced round numbers that enclose the range."""
    rough_step = (high - low or 1) / 4
    power = 10.0 ** math.floor(math.log10(rough_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_step)
    first = math.floor(low / step)
    last = max(first + 1, math.ceil(high / step))
    return [step * multiple for multiple in range(first, last + 1)]


def polyline(points: list[Point] | list[tuple[float, float]]) -> str:
    return " ".join(f"{point[0]:.2f},{point[1]:.1f}" for point in points)
