"""Figures as people read them."""

from typing import Literal

Unit = Literal["number", "count", "share", "points", "ratio", "bytes", "dB", "ms", "samples/s", "KiB"]


def show(value: float | None, unit: Unit = "number") -> str:
    if value is None:
        return "–"
    if unit == "share":
        return f"{value:.2%}" if value == 0 or abs(value) >= 1e-4 else f"{100 * value:.2g}%"
    if unit == "points":
        return f"{round(100 * value, 2) + 0:.2f} points".replace("-", "−")
    if unit == "bytes":
        scale, name = next((s, n) for s, n in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if value >= s or s == 1)
        return f"{value / scale:.4g} {name}"
    if unit == "count" or abs(value) >= 1000:
        text = f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.3g}"
    else:
        text = {"dB": f"{round(value, 1) + 0:.1f}", "number": f"{value:.5g}"}.get(unit, f"{value:.3g}")
    return text.replace("-", "−") + {"number": "", "count": "", "ratio": "×"}.get(unit, f" {unit}")
