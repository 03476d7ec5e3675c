"""One DAG's pages, from what its own tasks recorded in the store, and from the states that Airflow gives them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from airflow_plugin.core.documents.history import UNFINISHED, AirflowTaskResult, Night, Promotion, shared_metric
from airflow_plugin.core.documents.labels import LIST_FILE, PAGE_FILE
from airflow_plugin.core.documents.measurements import MetricLabel
from airflow_plugin.core.documents.verdict import REPORT_FILE, file_to_send
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.nights import History, is_in_the_future
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.report.labelling import with_todays_script
from airflow_plugin.core.report.rendering import render
from airflow_plugin.core.report.text import Row, summary_rows
from airflow_plugin.core.report.trend import polyline, trend_panels
from airflow_plugin.core.store.artifact import ARTIFACT_PATH
from airflow_plugin.core.store.store import Store

if TYPE_CHECKING:
    from airflow_plugin.web.run_states import FailedRun, RunStates, TaskState

_NIGHTS_PER_PAGE = 30
_FAILED_RUNS_LOOKED_AT = 60
_REPORTING_COMMANDS = ("gate", "compare")
_REPORTING_OPERATORS = ("QualityGateOperator", "CompareVerdictsOperator")
_FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
_STATES_WITH_A_RESULT = ("success", "failed", "running", "up_for_retry")


@dataclass(frozen=True)
class Page:
    html: str
    status: int = 200


def message_page(
    title: str, text: str, rows: Sequence[Row] = (), links: Sequence[Row] = (), status: int = 200, tone: str = ""
) -> Page:
    return Page(render("message", title=title, text=text, rows=rows, links=links, tone=tone), status)


NOTHING_TO_LABEL = message_page("Nothing to label", "This run has no such list or page, or it was pruned.", status=404)


def _is_current(result: AirflowTaskResult, tasks: "list[TaskState]") -> bool:
    """Tell whether the result is of the task's latest try. Of a run that Airflow has forgotten, every result is."""
    return not tasks or any(
        (task.task_id, task.map_index) == (result.task_id, result.map_index)
        and task.state in _STATES_WITH_A_RESULT
        and result.try_number in (None, task.try_number)
        for task in tasks
    )


def _task_name(task: "AirflowTaskResult | TaskState") -> str:
    return task.task_id + (f" [{task.map_index}]" if task.map_index >= 0 else "")


def _failures(tasks: "list[TaskState]", results: list[AirflowTaskResult]) -> list[Row]:
    """Return each failed task with its message. A gate that failed its model has a report instead."""
    by_name = {_task_name(result): result for result in results}
    rows = []
    for name in (_task_name(task) for task in tasks if task.state == "failed"):
        result = by_name.get(name)
        if result is None or result.error or result.command not in _REPORTING_COMMANDS:
            rows.append((name, (result and (result.error or _why_rejected(result))) or "See its log."))
    return rows


def _why_rejected(result: AirflowTaskResult) -> str | None:
    """Return the reason of a repair that found nothing."""
    return result.summary["reason"] if result.summary.get("within_budget") is False else None


@dataclass(frozen=True)
class _PipelineTrend:
    """One pipeline's part of the trend page."""

    nights: list[Night]
    """The last run of each date, back to this page at least."""
    is_whole: bool
    """Whether those are all the nights."""
    run_counts: Counter[str]
    """By date."""
    shown: list[Night]
    """Those on this page."""
    metric: MetricLabel
    promoted: Promotion | None


class DagPages:
    def __init__(self, store: Store, dag_id: str, web_root: str, states: "RunStates | None" = None) -> None:
        self._store, self._dag_id, self._states = store, dag_id, states
        self._results = DagResults(store, dag_id)
        self._root = f"{web_root}/dags/{quote(dag_id, safe='')}"
        self._dag_link = f"{web_root.removesuffix('/quantgate')}/dags/{quote(dag_id, safe='')}"

    def trend(self, pipeline: str | None = None, page: int = 1) -> Page:
        """Show one pipeline's nights, with the latest on page 1 and all on page 0. Of several, show a row for each."""
        trends = list(filter(None, (self._pipeline_trend(name, page) for name in self._results.pipelines())))
        failed_runs = self._runs_that_failed_with_no_verdict(trends)
        if not (trends or failed_runs):
            text = "The trend appears once a quality gate has run in this DAG."
            return self._with_navigation(message_page("No verdicts yet", text))
        html = render(
            "trend",
            dag_id=self._dag_id,
            pipelines=[trend for trend in trends if trend.nights[0].pipeline == pipeline] or trends,
            page=page,
            failed_runs=[(run.date, f"{self._run_link(run.run_id)}/report") for run in failed_runs],
            link_to=self._night_link,
            trend_link=self._trend_link,
            panels_of=trend_panels,
            polyline=polyline,
        )
        return self._with_navigation(Page(html))

    def night(self, pipeline: str, date: str) -> Page:
        is_known = pipeline in self._results.pipelines()
        runs = self._of_this_dag(History(self._store, pipeline).runs_on(date)) if is_known else []
        if not runs:
            text = "This DAG has no verdict of that pipeline on that date. The trend lists those that it has."
            return self._with_navigation(message_page("No such night", text, status=404))
        last = runs[-1]
        if last.verdict != UNFINISHED:
            return self._with_navigation(self._stored_report(last.artifact), last.run_id, date)
        links = [("What became of that run", f"{self._run_link(last.run_id)}/report")] if last.run_id else []
        return self._with_navigation(message_page("No verdict", last.reason, links=links), last.run_id, date)

    def report(self, run_id: str) -> Page:
        return self._with_navigation(self._report(run_id), run_id)

    def labelling_page(self, run_id: str) -> Page:
        content = self._to_label(run_id, PAGE_FILE) if self._store.settings.show_samples != "nowhere" else None
        return self._with_navigation(Page(with_todays_script(content)) if content else NOTHING_TO_LABEL, run_id)

    def list_to_label(self, run_id: str) -> bytes | None:
        return self._to_label(run_id, LIST_FILE)

    def _to_label(self, run_id: str, name: str) -> bytes | None:
        evaluation = self._evaluation_with_labels_to_give(run_id)
        return (self._store.root / evaluation / name).read() if evaluation else None

    def _evaluation_with_labels_to_give(self, run_id: str) -> str | None:
        results = (result for result in self._results.run(run_id) if result.command == "evaluate")
        paths = (result.artifact or "" for result in results if result.summary.get("to_label"))
        return next(filter(ARTIFACT_PATH.fullmatch, paths), None)

    def task(self, run_id: str, task_id: str, map_index: int) -> Page:
        return self._with_navigation(self._task(run_id, task_id, map_index), run_id)

    def _with_navigation(self, page: Page, run_id: str | None = None, date: str | None = None) -> Page:
        """Name the DAG, the run and the date above the page, and link back to them."""
        navigation = render(
            "navigation",
            dag_id=self._dag_id,
            dag_link=self._dag_link,
            pages_link=self._root,
            run_id=run_id,
            has_labels_to_give=bool(run_id and self._evaluation_with_labels_to_give(run_id)),
            quoted_run_id=quote(run_id or "", safe=""),
            date=date or (self._states.date(run_id) if self._states and run_id else None),
        )
        return Page(page.html.replace("<body><main>", f"<body><main>{navigation}", 1), page.status)

    def _report(self, run_id: str) -> Page:
        """Show the run's comparison or verdict, unless a task has failed or one of them is still to come."""
        tasks = self._tasks(run_id)
        current = [result for result in self._results.run(run_id) if _is_current(result, tasks)]
        results = [result for result in current if not result.error]
        comparisons = [result for result in results if result.command == "compare"]
        reports = comparisons or [result for result in results if result.command == "gate"]
        links = [self._task_link(run_id, result) for result in reports or results]
        if failures := _failures(tasks, current):
            text = "The reports below cover only a part of this run." if reports else "It gave no verdict."
            return message_page(f"The run failed in {failures[0][0]}", text, failures, links, tone="fail")
        unfinished = [task for task in tasks if task.state not in _FINISHED]
        if any(task.operator in _REPORTING_OPERATORS or not reports for task in unfinished):
            running = ", ".join(_task_name(task) for task in unfinished if task.state == "running")
            text = f"It is at {running}." if running else "Its next task is waiting to start."
            return message_page("The run is in progress", text, links=links)
        if len(reports) == 1:
            return self._stored_report(reports[0].artifact)
        if reports:
            return message_page("Reports", "This run has several.", links=links)
        return message_page("No report", "No quality gate has finished in this run.", links=links, status=404)

    def _task(self, run_id: str, task_id: str, map_index: int) -> Page:
        result = self._results.task(run_id, task_id, map_index)
        if result is None or not _is_current(result, self._tasks(run_id)):
            text = "This try of the task has stored none, or it was pruned. See its log."
            return message_page("No result", text, status=404)
        if result.error:
            return message_page(f"{task_id} failed", result.error, tone="fail")
        if result.command in _REPORTING_COMMANDS:
            return self._stored_report(result.artifact)
        rows = summary_rows(result.command, result.summary)
        rows += [("note", note) for note in result.summary.get("notes", [])]
        if result.artifact:
            rows.append(("artifact", (self._store.root / result.artifact).uri))
        text = f"This task ran the stage “{result.command}”" + (
            ", and reused an earlier result." if result.reused else "."
        )
        return message_page(task_id, text, rows)

    def _tasks(self, run_id: str) -> "list[TaskState]":
        return self._states.tasks(run_id) if self._states else []

    def _runs_that_failed_with_no_verdict(self, trends: list[_PipelineTrend]) -> "list[FailedRun]":
        """Return the failed runs that no rejected night explains, and that no other run of their date made good."""
        failed = self._states.failed_runs(_FAILED_RUNS_LOOKED_AT) if self._states else []
        dates, nights = {run.date for run in failed}, [night for trend in trends for night in trend.nights]
        for pipeline in self._results.pipelines() if failed else []:  # A failure may lie before the page's nights.
            runs = self._of_this_dag(History(self._store, pipeline).runs_on_dates(dates))
            nights += {night.date: night for night in runs}.values()
        explained = {night.run_id for night in nights if not night.accepted and night.verdict != UNFINISHED}
        run_by_date = {night.date: night.run_id for night in nights}
        return [
            run for run in failed if run.run_id not in explained and run_by_date.get(run.date, run.run_id) == run.run_id
        ]

    def _of_this_dag(self, nights: list[Night]) -> list[Night]:
        """Two DAGs can share a pipeline, and the reader may be allowed to see only this one."""
        return self._as_they_stand([night for night in nights if night.dag_id == self._dag_id])

    def _as_they_stand(self, nights: list[Night]) -> list[Night]:
        """Take back each pass whose gate was cleared. The store learns of that only when a task starts."""
        if self._states is None or not any(night.accepted for night in nights):
            return nights
        undone = self._states.gates_that_have_not_passed({night.task[0] for night in nights if night.task})
        runs = {run_id for run_id, *_ in undone}

        def is_undone(night: Night) -> bool:
            return (night.run_id, *night.task) in undone if night.task else night.run_id in runs

        return [night.begun_again(night.run_id) if night.accepted and is_undone(night) else night for night in nights]

    def _pipeline_trend(self, pipeline: str, page: int) -> _PipelineTrend | None:
        history = History(self._store, pipeline)
        dates = history.dates()
        while dates and is_in_the_future(dates[-1]):
            dates.pop()
        wanted = dates_read = page * _NIGHTS_PER_PAGE + 1 if page else len(dates)
        while True:  # Only as many are read as the page needs, but some may be another DAG's.
            runs = self._of_this_dag(history.runs_on_dates(set(dates[-dates_read:])))
            nights = list({night.date: night for night in runs}.values())
            if len(nights) >= wanted or dates_read >= len(dates):
                break
            dates_read *= 4
        if not nights:
            return None
        end = max(1, len(nights) - (page - 1) * _NIGHTS_PER_PAGE)
        return _PipelineTrend(
            nights=nights,
            is_whole=dates_read >= len(dates),
            run_counts=Counter(night.date for night in runs),
            shown=nights[max(0, end - _NIGHTS_PER_PAGE) : end],
            metric=shared_metric([night.figures for night in nights]),
            promoted=Ledger(self._store, pipeline).latest(),
        )

    def _trend_link(self, pipeline: str, page: int = 1) -> str:
        return f"{self._root}/trend?{urlencode({'pipeline': pipeline, 'page': page})}"

    def _night_link(self, night: Night) -> str:
        return f"{self._root}/nights/{night.pipeline}/{night.date}"

    def _task_link(self, run_id: str, result: AirflowTaskResult) -> Row:
        task = quote(result.task_id, safe="")
        return _task_name(result), f"{self._run_link(run_id)}/tasks/{task}/{result.map_index}"

    def _run_link(self, run_id: str) -> str:
        return f"{self._root}/runs/{quote(run_id, safe='')}"

    def _stored_report(self, artifact: str | None) -> Page:
        content = None
        if artifact and ARTIFACT_PATH.fullmatch(artifact):
            name = file_to_send(REPORT_FILE, with_samples=self._store.settings.show_samples != "nowhere")
            # A comparison shows no sample, and has only the one page.
            content = (self._store.root / artifact / (name if "/verdict/" in artifact else REPORT_FILE)).read()
        if not content:
            text = "Its verdict and figures remain in the trend."
            if self._store.settings.show_samples == "nowhere":
                return message_page("This report was pruned, or shows samples", text, status=404)
            return message_page("This report was pruned", text, status=404)
        return Page(content.decode(errors="replace"))
