"""Telling people of a verdict, through any of Airflow's notifiers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from airflow_plugin.links import full_address, result_path

__all__ = ["notify_verdict"]


@dataclass(frozen=True)
class _Notice:
    """What a notifier's templates know as `quantgate`."""

    verdict: str
    """pass, fail or inconclusive, or error if the task ended with no verdict."""
    headline: str
    reason: str
    link: str
    markdown: str


def notify_verdict(notifier: Callable[[Any], None]) -> Callable[[Any], None]:
    """Return a callback that calls the notifier, whose templates can then use `{{ quantgate.reason }}` and the like.

    Give it to a gate as `on_success_callback` and `on_failure_callback`, and to any other task as the latter.
    """

    def tell_of_the_verdict(context: Any) -> None:
        # A notifier renders its templates in place, and may serve several tasks in one process.
        copy.copy(notifier)({**context, "quantgate": _notice_of(context)})

    return tell_of_the_verdict


def _notice_of(context: Any) -> _Notice:
    from airflow_plugin.core.documents.verdict import VerdictSummary
    from airflow_plugin.core.report.text import headline_markdown, verdict_markdown
    from airflow_plugin.core.stages.gate.spec import GateSpec

    # The task's own memory serves, since the store or the database may be what failed.
    if "reason" in context and context.get("exception") is None:  # Only a DAG's callback is given a reason.
        raise ValueError("notify_verdict has no verdict to tell of; give it to the gate's task, and not to the DAG")
    task, link = context["task"], full_address(result_path(context["ti"]))
    result = getattr(task, "_result", None)
    if result and task.SPEC is GateSpec:
        summary = VerdictSummary.model_validate(result.summary)
        return _Notice(summary.verdict, summary.headline, summary.reason, link, verdict_markdown(summary))
    # If a worker dies, the DAG processor calls back in its place, and knows of no exception.
    reason = str(context.get("exception") or "Its worker was lost or killed, or someone ended the task.")
    headline = f"No verdict: the task {task.task_id} failed"
    return _Notice("error", headline, reason, link, headline_markdown(headline, reason))
