"""Every pipeline that the reader may see, with those that need attention first."""

import datetime
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.documents.check import HOLDS
from airflow_plugin.core.documents.history import UNFINISHED, Night, Promotion
from airflow_plugin.core.history.dag_results import dags_with_results
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.history.states import NightState, moment_of, states_of
from airflow_plugin.core.report.rendering import render
from airflow_plugin.core.report.trend import Panel, polyline, sparkline
from airflow_plugin.core.store.locations import read_each
from airflow_plugin.core.store.store import Store
from airflow_plugin.web.frame import Page, framed
from airflow_plugin.web.run_states import DagState, dag_states, gates_that_have_not_passed
from airflow_plugin.web.site import DagSite, among_the_cleared

_NIGHTS_DRAWN = 10
_LATE_AFTER, _STUCK_AFTER = datetime.timedelta(hours=1), datetime.timedelta(days=1)
_Trouble = tuple[str, str | None]
"""A sentence, and the address of the page that says more."""


@dataclass
class _Pipeline:
    site: DagSite
    name: str
    nights: list[Night] = field(default_factory=list)
    state: NightState | None = None
    live: Promotion | None = None
    trend: Panel | None = None
    troubles: list[_Trouble] = field(default_factory=list)


def overview_page(store: Store, web_root: str, readable_dag_ids: Collection[str]) -> Page:
    sites = [DagSite(store, dag_id, web_root) for dag_id in dags_with_results(store, readable_dag_ids)]
    dag_ids = [site.dag_id for site in sites]
    dags, rows = dag_states(dag_ids), [row for own in read_each(_pipelines_of, sites, store.root) for row in own]
    last_nights = [row.nights[-1] for row in rows if row.nights]
    run_ids = {night.run_id or "" for night in last_nights} | {
        dag.latest_run.run_id for dag in dags.values() if dag.latest_run
    }
    open_gates = gates_that_have_not_passed(dag_ids, {night.task[0] for night in last_nights if night.task}, run_ids)
    # A DAG with no verdict is listed only if it has a gate, since it may just prepare data or prune.
    rows = [row for row in rows if row.nights or row.live or row.troubles or open_gates[row.site.dag_id]]

    def finish(row: _Pipeline) -> None:
        if row.nights:
            was_cleared = among_the_cleared(open_gates[row.site.dag_id])
            (row.state,) = states_of(row.nights[-1:], Ledger(store, row.name), was_cleared)
            row.trend = sparkline(row.nights[-_NIGHTS_DRAWN:])
        row.troubles += troubles_of(row.site, row.state, row.live, dags.get(row.site.dag_id))

    read_each(finish, rows, store.root)
    rows.sort(key=lambda row: (not row.live, row.name))
    return framed(Page(render("overview", rows=rows, moment_of=moment_of, polyline=polyline)), [])


def _pipelines_of(site: DagSite) -> list[_Pipeline]:
    rows = [_Pipeline(site, name) for name in site.results.pipelines() or [site.dag_id]]
    for row in rows:
        try:
            runs, _ = History(site.store, row.name).latest_runs(_NIGHTS_DRAWN, site.is_ours)
            live = (ledger := Ledger(site.store, row.name)).latest()
            row.nights, row.live = (
                list({night.date: night for night in runs}.values()),
                live and ledger.publication_of(live),
            )
        except InputError as error:  # One damaged file must not hide all other pipelines.
            row.troubles.append((f"Its history cannot be read: {error}", None))
    return rows


def troubles_of(
    site: DagSite, state: NightState | None, live: Promotion | None, dag: DagState | None
) -> Iterator[_Trouble]:
    night, run, now = state and state.night, dag and dag.latest_run, datetime.datetime.now(datetime.UTC)
    is_a_trial = bool(night and night.task and night.task[1] >= 0 and not live)  # In a sweep, some are meant to fail.
    is_rejected = bool(night and not night.accepted and night.verdict != UNFINISHED)
    if night and state and not is_a_trial:
        if is_rejected:
            yield "Its latest model did not pass.", site.night_link(night)
        elif state.withdrawal:
            yield "Its latest model was withdrawn.", site.versions_link(night.pipeline)
        elif not HOLDS.isdisjoint(night.warnings):
            yield "Its latest model passed, but is held back.", site.night_link(night)
        elif night.verdict == UNFINISHED and not (run and run.run_id == night.run_id and run.state != "success"):
            yield "Its latest night has no verdict.", site.night_link(night)
    if run:
        report, is_explained = (
            f"{site.run_link(run.run_id)}/report",
            night and is_rejected and night.run_id == run.run_id,
        )
        if run.state == "failed" and (is_a_trial or not is_explained):
            yield f"Its run of {run.date} failed.", report
        elif run.state == "queued" and now - run.run_after > _LATE_AFTER:
            yield f"Its run of {run.date} is still waiting to start.", report
        elif run.state == "running" and now - run.run_after > _STUCK_AFTER:
            yield f"Its run of {run.date} has not ended.", report
    if dag and dag.is_gone:
        yield "Its DAG's file is gone or has an error, so it cannot run.", None
    elif dag and dag.due_at and dag.due_at + (datetime.timedelta() if dag.is_paused else _LATE_AFTER) < now:
        cause = ", since its DAG is paused" * dag.is_paused
        yield f"It was due at {dag.due_at.astimezone(datetime.UTC):%Y-%m-%d %H:%M} UTC, and has not run{cause}.", None
