"""Judging many slices at once. Each is a test of its own, so each gets its share of the allowed error."""

from typing import Literal

from airflow_plugin.core.documents.task_results import JudgedSlice, Slice
from airflow_plugin.core.tasks.intervals import drop_interval, has_interval


def judge_slices(slices: list[Slice], confidence: float, budget: float | None = None) -> list[JudgedSlice]:
    """Return the slices worst first, by the loss that each is shown to have, with intervals that hold all at once."""
    testable = sum(has_interval(part.drops) for part in slices)
    judged = []
    for part in slices:
        interval = None
        if part.drops and has_interval(part.drops):
            interval = drop_interval(part.drops, 1 - (1 - confidence) / testable)
        status: Literal["fail", "pass", "inconclusive"] = "inconclusive"
        if interval and budget is not None:
            status = "fail" if interval.lower > budget else "pass" if interval.upper <= budget else status
        judged.append(JudgedSlice(**dict(part), drop=interval, status=None if budget is None else status))

    def badness(part: JudgedSlice) -> tuple[float, float]:
        return max(0, part.drop.lower if part.drop else 0), part.drops.mean if part.drops else float("-inf")

    return sorted(judged, key=badness, reverse=True)
