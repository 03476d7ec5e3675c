"""The charts of a verdict and of a comparison."""

import math
from typing import Any

from markupsafe import Markup

from airflow_plugin.core.evaluation.layer_errors import LayerError
from airflow_plugin.core.gate.checks import Check
from airflow_plugin.core.gate.comparison import Comparison
from airflow_plugin.core.load_testing.results import LoadTest
from airflow_plugin.core.report.drawing import COLOURS, chart, legend, shortened

_HALF = 4.5
_CEILING_DB = 60


def interval_chart(check: Check) -> Markup:
    assert check.interval and check.limit is not None
    scale = 100 if check.unit == "points" else 1
    lower, estimate, upper, budget = (
        scale * v for v in (check.interval.lower, check.interval.estimate, check.interval.upper, check.limit)
    )
    low, high = min(lower, 0), max(upper, budget)
    margin = 0.12 * (high - low) or 1

    def draw(axes: Any) -> None:
        axes.axvspan(low - margin, budget, color=COLOURS["pass"], alpha=0.1, linewidth=0)
        axes.axvline(budget, color=COLOURS["ink"], linestyle="--", linewidth=1)
        axes.annotate(f"budget {budget:.3g}", (budget, 1), xytext=(4, -2), textcoords="offset points", va="top")
        colour = COLOURS[check.status]
        axes.plot([lower, upper], [0, 0], color=colour, linewidth=3, marker="|", markersize=12, markeredgewidth=2)
        axes.plot([estimate], [0], "o", color=colour, markersize=8)
        axes.set(xlim=(low - margin, high + margin), ylim=(-1, 1), yticks=[])
        axes.set_xlabel("drop, in points" if scale == 100 else "drop")
        axes.spines["left"].set_visible(False)

    return chart(check.detail, draw, height=1.25)


def layer_chart(layers: list[LayerError]) -> Markup:
    def draw(axes: Any) -> None:
        places = range(len(layers))
        for figure, name, colour in (
            ("sqnr_db", "whole layer", "accent"),
            ("channel_sqnr_db", "median channel", "second"),
        ):
            values = [max(-20, min(_CEILING_DB, getattr(layer, figure))) for layer in layers]
            axes.plot(places, values, marker="o", markersize=3, color=COLOURS[colour], label=name)
        for place, layer in enumerate(layers):
            if layer.sudden_drop:
                axes.axvline(
                    place, color=COLOURS["fail"], linestyle="--", label=f"sudden drop: {shortened(layer.name)}"
                )
        named = places[:: math.ceil(len(layers) / 40)]
        axes.set_xticks(named, [shortened(layers[place].name, 22) for place in named], rotation=40, ha="right")
        axes.set_ylabel(f"SQNR, dB (up to {_CEILING_DB})")
        axes.set_ylim(min(0, axes.get_ylim()[0]), max(40, axes.get_ylim()[1]))
        legend(axes)

    return chart("Signal to quantisation noise ratio of each layer", draw, height=3.3)


def latency_charts(test: LoadTest) -> list[Markup]:
    def percentiles(axes: Any) -> None:
        known = [(p, ms) for p, ms in test.percentiles if (100 - p) * test.figures.completed >= 99.999]
        axes.plot(
            [f"{p:g}" for p, _ in known],
            [ms for _, ms in known],
            marker="o",
            markersize=3,
            color=COLOURS["accent"],
            label="latency by percentile",
        )
        axes.set(xlabel="percentile", ylabel="ms", ylim=(0, None))
        legend(axes)

    def series(axes: Any) -> None:
        seconds = [point["start_seconds"] for point in test.series]
        for figure, name, colour in (("mean_ms", "mean", "accent"), ("max_ms", "slowest", "second")):
            axes.plot(
                seconds,
                [point[figure] for point in test.series],
                marker=".",
                markersize=3,
                color=COLOURS[colour],
                label=name,
            )
        if failures := [point["start_seconds"] for point in test.series if point["failed"]]:
            axes.plot(failures, [0] * len(failures), "x", color=COLOURS["fail"], label="errors", clip_on=False)
        axes.set(xlabel="seconds into the test", ylabel="ms", ylim=(0, None))
        legend(axes)

    def sweep(axes: Any) -> None:
        for closed, name, colour in ((True, "p99 by concurrency", "accent"), (False, "p99 by rate", "second")):
            if points := [point for point in test.sweep if point.valid and (point.rate is None) == closed]:
                pairs = [(point.samples_per_second, point.latency_ms["p99"]) for point in points]
                axes.plot(*zip(*pairs, strict=True), marker="o", color=COLOURS[colour], label=name)
                for point, pair in zip(points, pairs, strict=True):
                    axes.annotate(
                        f"{point.concurrency or point.rate:g}",
                        pair,
                        xytext=(-4, 5),
                        textcoords="offset points",
                        ha="right",
                    )
        axes.margins(y=0.2)
        axes.set(xlabel="samples a second", ylabel="ms", xlim=(0, None), ylim=(0, None))
        legend(axes)

    drawings = {"Latency by percentile": percentiles, "Latency during the test": series}
    drawings |= {"Latency against throughput": sweep} if any(point.valid for point in test.sweep) else {}
    return [chart(name, draw, _HALF) for name, draw in drawings.items()] if test.figures.completed else []


def comparison_chart(comparison: Comparison) -> Markup:
    models = comparison.models
    labelled = all(model.figures.drop is not None for model in models)

    def draw(first: Any) -> None:
        figure = first.figure
        first.remove()
        quality, size, latency = figure.subplots(1, 3, sharey=True)
        for row, model in enumerate(models):
            found, colour = model.figures, COLOURS[model.verdict]
            if found.drop is not None and found.drop_lower is not None and found.drop_upper is not None:
                quality.plot([100 * found.drop_lower, 100 * found.drop_upper], [row, row], color=colour, linewidth=2)
            quality.plot([100 * (found.drop or 0) if labelled else found.sqnr_db], [row], "o", color=colour)
            size.barh(row, (found.size_bytes or 0) / 1e3, 0.55, color=COLOURS["accent"])
            latency.barh(row, found.p50_ms or 0, 0.55, color=COLOURS["second"])
        for budget in {model.figures.budget for model in models}:
            if budget is not None:
                quality.axvline(100 * budget, color=COLOURS["ink"], linestyle="--", linewidth=1)
        quality.set_yticks(range(len(models)), [shortened(model.name) for model in models])
        quality.invert_yaxis()
        quality.set_xlabel("top-1 drop and budget, points" if labelled else "SQNR, dB")
        size.set_xlabel("size, kB")
        latency.set_xlabel("median latency, ms")

    return chart("Accuracy, size and latency of each model", draw, height=1 + 0.36 * len(models))
