"""Choosing how many workers record side by side, and how many threads each one's model may use."""

from typing import NamedTuple

from airflow_plugin.core.environment.host import usable_cores


class CorePlan(NamedTuple):
    workers: int
    threads: int
    reason: str
    """How the two were chosen, for the summary."""


def plan_cores(workers: int | None, threads: int | None, sample_count: int | None) -> CorePlan:
    """Choose whichever of the two the user did not set. More workers scale better than more threads."""
    if workers and threads:
        return CorePlan(workers, threads, "workers and threads as set")
    cores, limited_by = usable_cores()
    available = f"{cores} cores ({limited_by})"
    if workers:
        return CorePlan(workers, max(1, cores // workers), f"workers as set, on {available}")
    threads_per_worker = threads or 1
    workers = max(1, cores // threads_per_worker)
    if sample_count:
        workers = min(workers, sample_count)
    reason = (
        f"one worker for each {threads} of {available}"
        if threads_per_worker > 1
        else f"one worker for each of {available}"
    )
    return CorePlan(workers, threads_per_worker, reason)
