"""A DAG's nights: their trend, and each one's report."""

from collections import Counter
from dataclasses import dataclass

from airflow_plugin.core.documents.history import UNFINISHED, Night, shared_metric
from airflow_plugin.core.documents.measurements import MetricLabel
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.history.states import NightState, describe_live
from airflow_plugin.core.report.rendering import render
from airflow_plugin.core.report.trend import polyline, trend_panels
from airflow_plugin.web.downloads import Downloads
from airflow_plugin.web.frame import NoSuchPageError, Page, framed, message_page
from airflow_plugin.web.reports import downloads_of, open_report, report_page
from airflow_plugin.web.runs import RunPages
from airflow_plugin.web.site import REPORTING_OPERATORS, DagSite, RunState

_NIGHTS_PER_PAGE = 30
_FAILED_RUNS_LOOKED_AT = 60


@dataclass(frozen=True)
class _PipelineTrend:
    name: str
    states: dict[str, NightState]
    """Of the last run of each date, back to this page at least."""
    is_whole: bool
    """Whether those are all the nights."""
    run_counts: Counter[str]
    """By date."""
    page: int
    live: str | None

    @property
    def nights(self) -> list[Night]:
        return [state.night for state in self.states.values()]

    @property
    def shown(self) -> list[Night]:
        end = max(1, len(self.states) - (self.page - 1) * _NIGHTS_PER_PAGE)
        return self.nights[max(0, end - _NIGHTS_PER_PAGE) : end]

    @property
    def metric(self) -> MetricLabel:
        return shared_metric([night.figures for night in self.nights])

    @property
    def withdrawn_dates(self) -> set[str]:
        return {date for date, state in self.states.items() if state.withdrawal}


def trend_page(site: DagSite, pipeline: str | None = None, page: int = 1) -> Page:
    """Show one pipeline's nights, with the latest on page 1 and all on page 0. Of several, show a row for each."""
    trends = list(filter(None, (_trend_of(site, name, page) for name in site.results.pipelines())))
    failed_runs = _runs_that_failed_outside_the_gate(site)
    if not (trends or failed_runs):
        text = "The trend appears once a quality gate has run in this DAG."
        return framed(message_page("No verdicts yet", text), site.links())
    html = render(
        "trend",
        site=site,
        pipelines=[trend for trend in trends if trend.name == pipeline] or trends,
        page=page,
        failed_runs=failed_runs,
        panels_of=trend_panels,
        polyline=polyline,
    )
    return framed(Page(html), site.links())


def _trend_of(site: DagSite, pipeline: str, page: int) -> _PipelineTrend | None:
    runs, is_whole = History(site.store, pipeline).latest_runs(page and page * _NIGHTS_PER_PAGE + 1, site.is_ours)
    if not runs:
        return None
    states = site.states_of(pipeline, list({night.date: night for night in runs}.values()))
    live = (ledger := Ledger(site.store, pipeline)).latest()
    by_date, counts = {state.night.date: state for state in states}, Counter(night.date for night in runs)
    return _PipelineTrend(pipeline, by_date, is_whole, counts, page, describe_live(ledger, live) if live else None)


def _runs_that_failed_outside_the_gate(site: DagSite) -> list[RunState]:
    """Leave out those that a rejected night explains, and those that another run of their date made good."""
    failed = site.airflow.failed_runs(_FAILED_RUNS_LOOKED_AT) if site.airflow else {}
    nights: list[Night] = []
    for pipeline in site.results.pipelines() if failed else []:
        runs = filter(site.is_ours, History(site.store, pipeline).runs_on_dates({run.date for run in failed}))
        nights += {night.date: night for night in runs}.values()
    rejected = {night.run_id for night in nights if not night.accepted and night.verdict != UNFINISHED}
    last_runs = {(night.date, night.run_id) for night in nights}
    return [
        run
        for run, operators in failed.items()
        if not (run.run_id in rejected and set(operators) <= set(REPORTING_OPERATORS))
        and ((run.date, run.run_id) in last_runs or run.date not in dict(last_runs))
    ]


def state_on(site: DagSite, pipeline: str, date: str) -> NightState:
    is_known = pipeline in site.results.pipelines()
    if not (runs := list(filter(site.is_ours, History(site.store, pipeline).runs_on(date))) if is_known else []):
        text = "This DAG has no verdict of that pipeline on that date. The trend lists those that it has."
        raise NoSuchPageError("No such night", text)
    return site.states_of(pipeline, runs[-1:])[0]


def downloads_of_the_night(site: DagSite, state: NightState) -> Downloads:
    return downloads_of(site, open_report(site, state.night.artifact), state)


def night_page(site: DagSite, pipeline: str, date: str) -> Page:
    state = state_on(site, pipeline, date)
    night, run = state.night, RunPages(site, state.night.run_id or "")

    def page() -> Page:
        if night.verdict == UNFINISHED:
            links = [("What became of that run", f"{site.run_link(night.run_id)}/report")] if night.run_id else []
            return message_page("No verdict", night.reason, links=links)
        publication = run.publication(state, night.accepted)
        return report_page(site, downloads_of_the_night(site, state), site.night_link(night), publication)

    return run.framed(page, date)
