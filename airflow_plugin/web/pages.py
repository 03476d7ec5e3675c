"""One DAG's pages, from what its own tasks recorded in the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from airflow_plugin.core.artifacts.artifact import ARTIFACT_PATH
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.nights import History, Night
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.report.rendering import render
from airflow_plugin.core.report.text import Row, summary_rows
from airflow_plugin.core.report.trend import panels

_NIGHTS_IN_TABLE = 60


@dataclass(frozen=True)
class Page:
    html: str
    status: int = 200


def message(title: str, text: str, rows: Sequence[Row] = (), links: Sequence[Row] = (), status: int = 200) -> Page:
    return Page(render("message", title=title, text=text, rows=rows, links=links), status)


class DagPages:
    def __init__(self, store: Store, dag_id: str, web_root: str) -> None:
        self._store, self._dag_id = store, dag_id
        self._records = DagResults(store, dag_id)
        self._root = f"{web_root}/dags/{quote(dag_id, safe='')}"

    def trend(self) -> Page:
        def link(night: Night) -> str:
            return f"{self._root}/nights/{night.pipeline}/{night.date}"

        sections = []
        for pipeline in self._records.pipelines():
            runs = History(self._store, pipeline).nights(every_run=True)
            if nights := list({night.date: night for night in runs if night.dag_id == self._dag_id}.values()):
                recent = [(night, link(night)) for night in reversed(nights[-_NIGHTS_IN_TABLE:])]
                promoted = Ledger(self._store, pipeline).latest("9999")
                sections.append((pipeline, len(nights), recent, panels(nights, link), promoted))
        if not sections:
            return message("No verdicts yet", "The trend appears once a quality gate has run in this DAG.")
        return Page(render("trend", dag_id=self._dag_id, pipelines=sections))

    def night(self, pipeline: str, date: str) -> Page:
        runs = History(self._store, pipeline).on(date) if pipeline in self._records.pipelines() else []
        ours = [night for night in runs if night.dag_id == self._dag_id]
        return self._stored_report(ours[-1].artifact) if ours else message("No such night", "", status=404)

    def report(self, run_id: str) -> Page:
        records = self._records.run(run_id)
        reports = [r for r in records if r.command == "compare"] or [r for r in records if r.command == "gate"]
        if len(reports) == 1:
            return self._stored_report(reports[0].artifact)
        links = [
            (
                record.task_id + (f" [{record.map_index}]" if record.map_index >= 0 else ""),
                f"{self._root}/runs/{quote(run_id, safe='')}/tasks/{quote(record.task_id, safe='')}/{record.map_index}",
            )
            for record in reports or records
        ]
        if reports:
            return message("Reports", "This run has several.", links=links)
        return message("No report", "No quality gate has finished in this run.", links=links, status=404)

    def task(self, run_id: str, task_id: str, map_index: int) -> Page:
        if (record := self._records.task(run_id, task_id, map_index)) is None:
            return message("No result", "This task has stored none, or it was pruned. See its log.", status=404)
        if record.command in ("gate", "compare"):
            return self._stored_report(record.artifact)
        rows = summary_rows(record.command, record.summary) + [
            ("note", note) for note in record.summary.get("notes", [])
        ]
        rows += [("artifact", (self._store.root / record.artifact).uri)] if record.artifact else []
        text = f"The result of {record.command}" + (", reused from an earlier run." if record.reused else ".")
        return message(task_id, text, rows)

    def _stored_report(self, artifact: str | None) -> Page:
        content = (
            artifact and ARTIFACT_PATH.fullmatch(artifact) and (self._store.root / artifact / "report.html").read()
        )
        if not content:
            return message("This report was pruned", "Its verdict and figures remain in the trend.", status=404)
        return Page(content.decode(errors="replace"))
