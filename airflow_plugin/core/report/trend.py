"""A pipeline's nights as small charts, in which each point is a link.

They are laid out here, not by Matplotlib: the API server draws them on request, and its import alone would
take most of the second that the page may take.
"""

import datetime
import math
from collections.abc import Callable
from dataclasses import dataclass

from airflow_plugin.core.history.nights import Night
from airflow_plugin.core.wording.numbers import Unit, show

LEFT, RIGHT, TOP, BOTTOM = 64, 884, 10, 140
_PANELS: list[tuple[str, str, Unit, float, str]] = [
    ("drop", "Top-1 drop", "points", 100, "points, with the budget dashed"),
    ("size_bytes", "Size", "bytes", 1e-3, "kB"),
    ("p99_ms", "p99 latency", "ms", 1, "ms"),
]


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    points: list[tuple[float, float, str, str, str]]
    """Each night's position, verdict, label and link."""
    budget: list[tuple[float, float]]
    levels: list[tuple[float, str]]
    dates: list[tuple[float, str]]


def _levels(low: float, high: float) -> list[float]:
    rough = (high - low or 1) / 4
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def panels(nights: list[Night], link: Callable[[Night], str]) -> list[Panel]:
    days = [datetime.date.fromisoformat(night.date).toordinal() for night in nights]
    span = days[-1] - days[0]

    def across(day: int) -> float:
        return round(LEFT + 36 + (RIGHT - LEFT - 72) * ((day - days[0]) / span if span else 0.5), 1)

    marks = range(days[0], days[-1] + 1, max(1, math.ceil(span / 6)))
    dates = [(across(day), str(datetime.date.fromordinal(day))) for day in marks]
    links, found = [link(night) for night in nights], []
    for figure, title, unit, scale, caption in _PANELS:
        if figure == "drop" and all(night.figures.drop is None for night in nights):
            figure, title, unit, scale, caption = "sqnr_db", "SQNR", "dB", 1, "dB"
        values = {n: value for n, night in enumerate(nights) if (value := getattr(night.figures, figure)) is not None}
        budgets = {
            n: b for n, night in enumerate(nights) if figure == "drop" and (b := night.figures.budget) is not None
        }
        if not values:
            continue
        everything = [0, *values.values(), *budgets.values()]
        levels = _levels(scale * min(everything), scale * max(everything))
        factor = (BOTTOM - TOP) / (levels[-1] - levels[0])
        heights = {v: round(BOTTOM - (scale * v - levels[0]) * factor, 1) for v in everything}
        points = [
            (
                across(days[n]),
                heights[value],
                nights[n].verdict,
                f"{nights[n].date}: {show(value, unit)}, {nights[n].verdict}",
                links[n],
            )
            for n, value in values.items()
        ]
        budget = [
            (across(days[n]) + side, heights[b])
            for n, b in budgets.items()
            for side in ((-30, 30) if not span else (0,))
        ]
        lines = [(round(BOTTOM - (level - levels[0]) * factor, 1), f"{level:,.6g}") for level in levels]
        found.append(Panel(title, caption, points, budget, lines, dates))
    return found
