"""One DAG's pages, from what its own tasks recorded in the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from airflow_plugin.core.artifacts.artifact import ARTIFACT_PATH
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.airflow_task import AirflowTaskResult
from airflow_plugin.core.documents.metric import MetricLabel
from airflow_plugin.core.documents.night import Night, shared_metric
from airflow_plugin.core.documents.promotion import Promotion
from airflow_plugin.core.documents.verdict import REPORT_FILE
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.dates import is_in_the_future
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.report.rendering import render
from airflow_plugin.core.report.text import Row, summary_rows
from airflow_plugin.core.report.trend import Panel, trend_panels

_NIGHTS_IN_TABLE = 60


@dataclass(frozen=True)
class Page:
    html: str
    status: int = 200


def message_page(title: str, text: str, rows: Sequence[Row] = (), links: Sequence[Row] = (), status: int = 200) -> Page:
    return Page(render("message", title=title, text=text, rows=rows, links=links), status)


@dataclass(frozen=True)
class _PipelineTrend:
    """One pipeline's part of the trend page."""

    nights: list[Night]
    metric: MetricLabel
    panels: list[Panel]
    promoted: Promotion | None


class DagPages:
    def __init__(self, store: Store, dag_id: str, web_root: str) -> None:
        self._store, self._dag_id = store, dag_id
        self._results = DagResults(store, dag_id)
        self._root = f"{web_root}/dags/{quote(dag_id, safe='')}"

    def trend(self) -> Page:
        trends = list(filter(None, map(self._pipeline_trend, self._results.pipelines())))
        if not trends:
            return message_page("No verdicts yet", "The trend appears once a quality gate has run in this DAG.")
        return Page(
            render(
                "trend",
                dag_id=self._dag_id,
                pipelines=trends,
                link_to=self._night_link,
                nights_in_table=_NIGHTS_IN_TABLE,
            )
        )

    def night(self, pipeline: str, date: str) -> Page:
        is_known = pipeline in self._results.pipelines()
        runs = self._of_this_dag(History(self._store, pipeline).runs_on(date)) if is_known else []
        return self._stored_report(runs[-1].artifact) if runs else message_page("No such night", "", status=404)

    def report(self, run_id: str) -> Page:
        """Show the run's comparison or verdict. If it has several, or none, list links to choose from."""
        results = self._results.run(run_id)
        comparisons = [result for result in results if result.command == "compare"]
        reports = comparisons or [result for result in results if result.command == "gate"]
        if len(reports) == 1:
            return self._stored_report(reports[0].artifact)
        links = [self._task_link(run_id, result) for result in reports or results]
        if reports:
            return message_page("Reports", "This run has several.", links=links)
        return message_page("No report", "No quality gate has finished in this run.", links=links, status=404)

    def task(self, run_id: str, task_id: str, map_index: int) -> Page:
        result = self._results.task(run_id, task_id, map_index)
        if result is None:
            return message_page("No result", "This task has stored none, or it was pruned. See its log.", status=404)
        if result.command in ("gate", "compare"):
            return self._stored_report(result.artifact)
        rows = summary_rows(result.command, result.summary)
        rows += [("note", note) for note in result.summary.get("notes", [])]
        if result.artifact:
            rows.append(("artifact", (self._store.root / result.artifact).uri))
        text = f"The result of {result.command}" + (", reused from an earlier run." if result.reused else ".")
        return message_page(task_id, text, rows)

    def _of_this_dag(self, nights: list[Night]) -> list[Night]:
        """Two DAGs can share a pipeline, and the reader may be allowed to see only this one."""
        return [night for night in nights if night.dag_id == self._dag_id]

    def _pipeline_trend(self, pipeline: str) -> _PipelineTrend | None:
        runs = self._of_this_dag(History(self._store, pipeline).nights(every_run=True))
        last_run_by_date = {night.date: night for night in runs if not is_in_the_future(night.date)}
        nights = list(last_run_by_date.values())
        if not nights:
            return None
        return _PipelineTrend(
            nights=nights,
            metric=shared_metric([night.figures for night in nights]),
            panels=trend_panels(nights, self._night_link),
            promoted=Ledger(self._store, pipeline).latest(),
        )

    def _night_link(self, night: Night) -> str:
        return f"{self._root}/nights/{night.pipeline}/{night.date}"

    def _task_link(self, run_id: str, result: AirflowTaskResult) -> Row:
        name = result.task_id + (f" [{result.map_index}]" if result.map_index >= 0 else "")
        run, task = quote(run_id, safe=""), quote(result.task_id, safe="")
        return name, f"{self._root}/runs/{run}/tasks/{task}/{result.map_index}"

    def _stored_report(self, artifact: str | None) -> Page:
        content = None
        if artifact and ARTIFACT_PATH.fullmatch(artifact):
            content = (self._store.root / artifact / REPORT_FILE).read()
        if not content:
            return message_page("This report was pruned", "Its verdict and figures remain in the trend.", status=404)
        return Page(content.decode(errors="replace"))
