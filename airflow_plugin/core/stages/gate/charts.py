"""The charts of a verdict's page."""

import math
from collections import defaultdict
from functools import partial

from markupsafe import Markup

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.comparison import Comparison
from airflow_plugin.core.documents.evaluation import Chart, LayerError
from airflow_plugin.core.documents.history import shared_metric
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.documents.repair import Repair
from airflow_plugin.core.report.drawing import COLOURS, Axes, add_legend, shortened, svg_chart

_FLOOR_DB, _CEILING_DB = -20, 60
_MAX_LAYER_NAMES = 40
_LINEAR_UP_TO_PERCENT = 200
_MAX_NUMBERED_TRIALS = 15


def interval_chart(check: Check) -> Markup:
    """Draw a drop's confidence interval, with the range that the budget allows shaded."""
    assert check.interval and check.limit is not None
    scale = 100 if check.unit == "points" else 1
    lower, estimate, upper = scale * check.interval.lower, scale * check.interval.estimate, scale * check.interval.upper
    budget = scale * check.limit
    left, right = min(lower, 0), max(upper, budget)
    margin = 0.12 * (right - left) or 1

    def draw(axes: Axes) -> None:
        axes.axvspan(left - margin, budget, color=COLOURS["pass"], alpha=0.1, linewidth=0)
        axes.axvline(budget, color=COLOURS["ink"], linestyle="--", linewidth=1)
        axes.annotate(f"budget {budget:.3g}", (budget, 1), xytext=(0, 2), textcoords="offset points", ha="center")
        colour = COLOURS[check.status]
        axes.plot([lower, upper], [0, 0], color=colour, linewidth=3, marker="|", markersize=12, markeredgewidth=2)
        axes.plot([estimate], [0], "o", color=colour, markersize=8)
        axes.set(xlim=(left - margin, right + margin), ylim=(-1, 1), yticks=[])
        axes.set_xlabel("drop, in points" if check.unit == "points" else "drop")
        axes.spines["left"].set_visible(False)

    return svg_chart(check.detail, draw, height=1.25)


def task_chart(chart: Chart) -> Markup:
    """Draw what a task shows of both models, such as their ROC curves."""

    def draw(axes: Axes) -> None:
        for series, colour, marker in zip(chart.series, ("accent", "second"), "ox", strict=False):
            style = (
                {"linewidth": 1.6}
                if chart.joined
                else {"linestyle": "", "marker": marker, "markersize": 3.5, "alpha": 0.7}
            )
            axes.plot(series.x, series.y, color=COLOURS[colour], label=series.name, **style)
        axes.set(xlabel=chart.x_title, ylabel=chart.y_title)
        add_legend(axes)

    return svg_chart(chart.title, draw, height=3.2)


def layer_chart(layers: list[LayerError]) -> Markup:
    places = range(len(layers))
    lines = [
        ("whole layer", "accent", [layer.sqnr_db for layer in layers]),
        ("median channel", "second", [layer.channel_sqnr_db for layer in layers]),
    ]

    named = places[:: math.ceil(len(layers) / _MAX_LAYER_NAMES)]

    def draw(axes: Axes) -> None:
        for label, colour, values in lines:
            clamped = [max(_FLOOR_DB, min(_CEILING_DB, value)) for value in values]
            axes.plot(clamped, places, marker="o", markersize=3, color=COLOURS[colour], label=label)
        for place, layer in enumerate(layers):
            if layer.sudden_drop:
                label = f"sudden drop: {shortened(layer.name)}"
                axes.axhline(place, color=COLOURS["fail"], linestyle="--", label=label)
        axes.set_yticks(named, [shortened(layers[place].name, 22) for place in named])
        left, right = axes.get_xlim()
        axes.set(xlabel=f"SQNR, dB (up to {_CEILING_DB})", xlim=(min(0, left), max(40, right)))
        axes.set_ylim(len(layers) - 0.5, -0.5)
        add_legend(axes, columns=1 if any(layer.sudden_drop for layer in layers) else 2)

    return svg_chart("Signal to quantisation noise ratio of each layer", draw, height=1.4 + 0.18 * len(named))


def comparison_chart(comparison: Comparison) -> Markup:
    """Draw each model's quality against its size, under its row's number. Unless all have a drop, that is the SQNR."""
    models = comparison.models
    metric = shared_metric([model.figures for model in models])
    has_drops = all(model.figures.drop_of(metric) is not None for model in models)
    scale = 100 if metric.drop_unit == "points" else 1
    unit, bytes_in_it = ("MB", 1e6) if max(model.figures.size_bytes or 0 for model in models) > 2e6 else ("kB", 1e3)

    def draw(axes: Axes) -> None:
        numbers_by_place, labels = defaultdict(list), set()
        for number, model in enumerate(models, 1):
            figures, is_the_winner = model.figures, model is comparison.winner
            size = (figures.size_bytes or 0) / bytes_in_it
            quality = scale * (figures.drop or 0) if has_drops else figures.sqnr_db or 0
            colour = COLOURS[model.verdict]
            if has_drops and figures.drop_lower is not None and figures.drop_upper is not None:
                axes.plot(
                    [size] * 2, [scale * figures.drop_lower, scale * figures.drop_upper], color=colour, linewidth=1
                )
            label, marker = ("winner", "*") if is_the_winner else (model.verdict, "o" if model.accepted else "X")
            shown = None if label in labels else label
            axes.plot(size, quality, marker, color=colour, markersize=14 if is_the_winner else 7, label=shown)
            labels.add(label)
            numbers_by_place[size, quality].append(str(number))
        for place, numbers in numbers_by_place.items():
            axes.annotate(", ".join(numbers), place, xytext=(7, 4), textcoords="offset points")
        for budget in {model.figures.budget for model in models if has_drops} - {None}:
            axes.axhline(scale * (budget or 0), color=COLOURS["ink"], linestyle="--", linewidth=1)
        axes.margins(x=0.12)
        axes.set_xlabel(f"size, {unit}")
        axes.set_ylabel(f"{metric.title} drop" + ", points" * (scale == 100) if has_drops else "SQNR, dB")
        add_legend(axes, 4)

    return svg_chart("The quality of each model against its size", draw, height=3)


def latency_charts(test: LoadTest) -> list[Markup]:
    if not test.figures.completed:
        return []
    drawings = {"Latency by percentile": _draw_percentiles, "Latency during the test": _draw_series}
    if any(point.valid for point in test.sweep):
        drawings["Latency against throughput"] = _draw_sweep
    return [svg_chart(description, partial(draw, test)) for description, draw in drawings.items()]


def _draw_percentiles(test: LoadTest, axes: Axes) -> None:
    # A percentile is shown only if at least one request lies beyond it. 99.999 stands for 100, despite rounding.
    shown = {
        f"{percentile:g}": latency
        for percentile, latency in test.percentiles
        if (100 - percentile) * test.figures.completed >= 99.999
    }
    label = "latency by percentile"
    axes.plot(list(shown), list(shown.values()), marker="o", markersize=3, color=COLOURS["accent"], label=label)
    axes.set(xlabel="percentile", ylabel="ms", ylim=(0, None))
    add_legend(axes)


def _draw_series(test: LoadTest, axes: Axes) -> None:
    seconds = [point.start_seconds for point in test.series]
    lines = [
        ("mean", "accent", [point.mean_ms for point in test.series]),
        ("slowest", "second", [point.max_ms for point in test.series]),
    ]
    for label, colour, latencies in lines:
        axes.plot(seconds, latencies, marker=".", markersize=3, color=COLOURS[colour], label=label)
    if failures := [point.start_seconds for point in test.series if point.failed]:
        axes.plot(failures, [0] * len(failures), "x", color=COLOURS["fail"], label="errors", clip_on=False)
    axes.set(xlabel="seconds into the test", ylabel="ms", ylim=(0, None))
    add_legend(axes)


def _draw_sweep(test: LoadTest, axes: Axes) -> None:
    valid = [point for point in test.sweep if point.valid]
    lines = [
        ("p99 by concurrency", "accent", [point for point in valid if point.rate is None]),
        ("p99 by rate", "second", [point for point in valid if point.rate is not None]),
    ]
    for label, colour, points in lines:
        if not points:
            continue
        throughputs = [point.samples_per_second for point in points]
        axes.plot(
            throughputs, [point.latency_ms.p99 for point in points], marker="o", color=COLOURS[colour], label=label
        )
        for point in points:
            load, place = point.concurrency or point.rate, (point.samples_per_second, point.latency_ms.p99)
            axes.annotate(f"{load:g}", place, xytext=(-4, 5), textcoords="offset points", ha="right")
    axes.margins(y=0.2)
    axes.set(xlabel="samples a second", ylabel="ms", xlim=(0, None), ylim=(0, None))
    add_legend(axes)


def trials_chart(repair: Repair) -> Markup:
    """Draw two panels with a bar for each trial: how much of the budget it takes, and its size."""
    numbers = range(1, len(repair.tried) + 1)
    colours = [COLOURS["pass" if trial.fits else "fail"] for trial in repair.tried]
    percents = [100 * (trial.budget_used or 0) for trial in repair.tried]

    step = math.ceil(len(numbers) / _MAX_NUMBERED_TRIALS)

    def draw(whole: Axes) -> None:
        figure = whole.figure
        whole.remove()
        budget, size = figure.subplots(2, 1, sharex=True, height_ratios=(3, 2))
        budget.bar(numbers, percents, 0.6, color=colours)
        budget.axhline(100, color=COLOURS["ink"], linestyle="--", linewidth=1)
        budget.set_yscale("symlog", linthresh=_LINEAR_UP_TO_PERCENT)
        top = 1.2 * max(100, *percents)
        ticks = [tick for tick in (0, 100, 200, 1_000, 10_000, 100_000) if tick <= top]
        budget.set_yticks(ticks, [f"{tick:,}%" for tick in ticks])
        budget.set(ylim=(0, top), ylabel="budget used")
        size.bar(numbers, [trial.size_bytes / 1e3 for trial in repair.tried], 0.6, color=COLOURS["accent"])
        labels = [
            f"{number}\nkept" if trial is repair.chosen else "" if (number - 1) % step else str(number)
            for number, trial in zip(numbers, repair.tried, strict=True)
        ]
        size.set_xticks(numbers, labels)
        size.set(xlabel="trial", ylabel="size, kB")

    return svg_chart("The share of the budget that each trial used, and its size", draw, height=3.6)
