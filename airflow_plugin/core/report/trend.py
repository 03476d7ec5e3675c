"""A pipeline's nights as small charts, in which each point is a link.

They are laid out here, not by Matplotlib: the API server draws them on request, and its import alone would
take most of the second that the page may take. Positions are in the units of the template's SVG.
"""

import datetime
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_plugin.core.documents.night import KeyFigures, Night, shared_metric
from airflow_plugin.core.wording.numbers import Unit, show

_LEFT, _RIGHT, _TOP, _BOTTOM = 100, 848, 10, 140
_LONE_BUDGET_HALF_WIDTH = 30


class Point(NamedTuple):
    x: float
    y: float
    verdict: str
    label: str
    link: str


@dataclass(frozen=True)
class Panel:
    """One chart, ready for the template."""

    title: str
    caption: str
    points: list[Point]
    budget_line: list[tuple[float, float]]
    grid_lines: list[tuple[float, str]]
    date_marks: list[tuple[float, str]]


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


def trend_panels(nights: list[Night], link_to: Callable[[Night], str]) -> list[Panel]:
    """Return the panels for quality, size and latency, as far as the nights have them. Nights come oldest first."""
    figures = [night.figures for night in nights]
    all_series = [
        _quality_series(figures),
        _Series("Size", "kB", "bytes", [night.size_bytes for night in figures], scale=1e-3),
        _Series("p99 latency", "ms", "ms", [night.p99_ms for night in figures]),
    ]
    dates, links = _DateAxis(nights), [link_to(night) for night in nights]
    return [
        _lay_out(series, nights, dates, links)
        for series in all_series
        if any(value is not None for value in series.values)
    ]


def _quality_series(figures: list[KeyFigures]) -> _Series:
    metric = shared_metric(figures)
    drops = [night.drop_of(metric) for night in figures]
    if all(drop is None for drop in drops):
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


class _DateAxis:
    def __init__(self, nights: list[Night]) -> None:
        days = [datetime.date.fromisoformat(night.date).toordinal() for night in nights]
        self._first_day, self.span = days[0], days[-1] - days[0]
        self.positions = [self._position(day) for day in days]
        marked_days = range(days[0], days[-1] + 1, max(1, math.ceil(self.span / 6)))
        self.marks = [(self._position(day), str(datetime.date.fromordinal(day))) for day in marked_days]

    def _position(self, day: int) -> float:
        share = (day - self._first_day) / self.span if self.span else 0.5
        return round(_LEFT + (_RIGHT - _LEFT) * share, 1)


def _lay_out(series: _Series, nights: list[Night], dates: _DateAxis, links: list[str]) -> Panel:
    plotted = [series.scale * value for value in (0, *series.values, *series.budgets) if value is not None]
    levels = _round_levels(min(plotted), max(plotted))
    units_per_level = (_BOTTOM - _TOP) / (levels[-1] - levels[0])

    def height(level: float) -> float:
        return round(_BOTTOM - (level - levels[0]) * units_per_level, 1)

    points = []
    for night, value, x, link in zip(nights, series.values, dates.positions, links, strict=True):
        if value is not None:
            label = f"{night.date}: {show(value, series.unit)}, {night.verdict}"
            points.append(Point(x, height(series.scale * value), night.verdict, label, link))
    budget_line = []
    for x, budget in zip(dates.positions, series.budgets, strict=False):
        if budget is not None:
            budget_line.append((x, height(series.scale * budget)))
    if budget_line and not dates.span:  # A single night's budget is drawn as a short line.
        x, y = budget_line[0]
        budget_line = [(x - _LONE_BUDGET_HALF_WIDTH, y), (x + _LONE_BUDGET_HALF_WIDTH, y)]
    grid_lines = [(height(level), f"{level:,.6g}") for level in levels]
    return Panel(series.title, series.caption, points, budget_line, grid_lines, dates.marks)


def _round_levels(low: float, high: float) -> list[float]:
    """Return about five evenly spaced round numbers that enclose the range."""
    rough_step = (high - low or 1) / 4
    power = 10.0 ** math.floor(math.log10(rough_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_step)
    first = math.floor(low / step)
    last = max(first + 1, math.ceil(high / step))
    return [step * multiple for multiple in range(first, last + 1)]
