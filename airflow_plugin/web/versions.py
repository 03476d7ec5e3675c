"""A pipeline's versions: their list, any two versions or nights side by side, and going back to one."""

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.history import UNFINISHED, KeyFigures, Night, Promotion, Provenance
from airflow_plugin.core.documents.verdict import Verdict
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.history.changes import what_changed
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.history.states import describe_live, describe_rollback, moment_of, withdrawal_of
from airflow_plugin.core.report.rendering import render
from airflow_plugin.core.report.text import Row
from airflow_plugin.core.serving.repository import is_published
from airflow_plugin.core.stages.rollback.action import RollbackSummary, summarise_rollback
from airflow_plugin.core.store.locations import Location, read_each
from airflow_plugin.web.downloads import Downloads, stored_artifact
from airflow_plugin.web.frame import NoSuchPageError, Page, framed
from airflow_plugin.web.nights import state_on
from airflow_plugin.web.reports import night_of, report_page
from airflow_plugin.web.site import DagSite

_VERSIONS_PER_PAGE = 10
_NO_SUCH_VERSION = "No such version", "This DAG has published no such version, or its verdict is gone."


@dataclass(frozen=True)
class _Judged:
    """What a verdict says of its model."""

    date: str
    outcome: str
    figures: KeyFigures
    provenance: Provenance
    source: str | None = None

    def rows(self) -> list[Row]:
        figures, made, metric = self.figures, self.provenance, self.figures.quality
        before, after = (show(value, metric.unit) for value in (metric.reference, metric.candidate))
        quality = f"{metric.title} {after}" + f", against {before} in float" * (metric.reference is not None)
        drop = f"{show(figures.drop, metric.drop_unit)}, with a budget of {show(figures.budget, metric.drop_unit)}"
        speeds = [f"{show(figures.latency_ratio, 'ratio')} the float model's time"] * bool(figures.latency_ratio)
        speeds += [f"p99 {show(figures.p99_ms, 'ms')}"] * bool(figures.p99_ms)
        rows = {
            "Verdict": self.outcome,
            "Source model": f"{made.source or self.source or ''} ({made.model[:12]})".strip() if made.model else None,
            "Format": ", ".join(filter(None, [made.model_format, str(made.recipe or made.settings.get("mode") or "")])),
            "Size": figures.size_bytes and show(figures.size_bytes, "bytes"),
            "Quality": quality
            if metric.candidate is not None
            else figures.sqnr_db and f"SQNR {show(figures.sqnr_db, 'dB')}",
            "Drop": figures.drop is not None and drop,
            "Speed": ", ".join(speeds),
            "Target": made.target.name if made.target else "the worker",
        }
        return [(title, str(words or "")) for title, words in rows.items()]


@functools.lru_cache(maxsize=1000)
def _read_verdict(file: Location) -> _Judged:
    """A verdict never changes, and can take a megabyte."""
    verdict = Verdict.parse(file.read() or b"", file)
    candidate = verdict.evaluation.candidate if verdict.evaluation else None
    provenance = verdict.provenance.model_copy(update={"model_format": candidate and candidate.model_format})
    source = verdict.origins.weights or verdict.origins.reference or verdict.origins.model
    return _Judged(verdict.date, verdict.headline, verdict.figures, provenance, source)


def _judged_on(site: DagSite, night: Night) -> _Judged:
    """The history outlives a verdict that is pruned."""
    if verdict := stored_artifact(site.store, night.artifact):
        return _read_verdict(verdict.location / Verdict.FILE_NAME)
    return _Judged(night.date, night.outcome, night.figures, night.provenance)


class _Version(NamedTuple):
    entry: Promotion
    is_live: bool
    can_be_restored: bool
    withdrawal: Promotion | None
    confirmed: str | None
    """The last later night on which the same model passed."""
    facts: _Judged | None = None
    downloads: list[Row] | None = None


class VersionPages:
    def __init__(self, site: DagSite, pipeline: str) -> None:
        self._site, self._pipeline, self._link = site, pipeline, site.versions_link(pipeline)
        self._ledger = site.ledger(pipeline)
        self._entries = self._ledger.entries()
        self._versions = {entry.version: entry for entry in self._entries if entry.new_version}

    def _framed(self, template: str, **values: object) -> Page:
        html = render(template, pipeline=self._pipeline, link=self._link, **values)
        return framed(Page(html, has_form=True), self._site.links())

    def downloads(self, version: int) -> Downloads:
        """A version that another DAG judged belongs to that DAG's readers."""
        entry = self._versions.get(version)
        verdict = stored_artifact(self._site.store, entry.verdict) if entry else None
        night = night_of(self._site, verdict) if verdict else None
        if not (entry and verdict) or (night and night.dag_id not in (None, self._site.dag_id)):
            raise NoSuchPageError(*_NO_SUCH_VERSION)
        is_withdrawn = withdrawal_of(entry.model_digest, self._entries) is not None
        return Downloads(self._site.store, verdict, f"version-{version}", entry.model, is_withdrawn)

    def _described(self, entry: Promotion) -> _Version:
        live, last = self._entries[-1], next(each for each in reversed(self._entries) if each.version == entry.version)
        withdrawal = withdrawal_of(entry.model_digest, self._entries)
        confirmed = last.date if last.date != entry.date else None
        version = _Version(
            entry, entry.version == live.version, entry.model_digest != live.model_digest, withdrawal, confirmed
        )
        try:
            downloads = self.downloads(entry.version)
        except NoSuchPageError:
            return version
        facts = _read_verdict(downloads.report.location / Verdict.FILE_NAME)
        return version._replace(facts=facts, downloads=downloads.links(f"{self._link}/versions/{entry.version}"))

    def listing(self, page: int, may_roll_back: bool) -> Page:
        newest_first = list(self._versions.values())[::-1]
        shown = newest_first[(page - 1) * _VERSIONS_PER_PAGE : page * _VERSIONS_PER_PAGE]
        runs, _ = History(self._site.store, self._pipeline).latest_runs(0, self._site.is_ours)
        last_runs = {night.date: night for night in runs}.values()
        nights = [(night.date, f"Night of {night.date}") for night in last_runs if night.verdict != UNFINISHED]
        return self._framed(
            "versions",
            live=describe_live(self._ledger, self._entries[-1]) if self._entries else None,
            versions=read_each(self._described, shown, self._site.store.root),
            choices=[(str(entry.version), f"Version {entry.version}") for entry in newest_first] + nights[::-1],
            page=page,
            has_more=page * _VERSIONS_PER_PAGE < len(newest_first),
            may_roll_back=may_roll_back,
            moment_of=moment_of,
            describe_rollback=describe_rollback,
        )

    def report(self, version: int) -> Page:
        downloads, entry = self.downloads(version), self._versions[version]
        withdrawal = withdrawal_of(entry.model_digest, self._entries)
        text = f"Published as version {version}." + (
            f" It was withdrawn {describe_rollback(withdrawal)}" if withdrawal else ""
        )
        return framed(report_page(self._site, downloads, f"{self._link}/versions/{version}", text), self._site.links())

    def comparison(self, first: str, second: str) -> Page:
        """Each is a version's number, or a night's date."""
        titles, links, sides = zip(*map(self._side, (first, second)), strict=True)
        rows = [(title, one, other) for (title, one), (_, other) in zip(*(side.rows() for side in sides), strict=True)]
        changes = what_changed(sides[0].provenance, sides[1].provenance)
        return self._framed("side_by_side", titles=titles, links=links, rows=rows, changes=changes)

    def _side(self, name: str) -> tuple[str, str, _Judged]:
        if re.fullmatch("[0-9]{1,9}", name):
            facts = _read_verdict(self.downloads(int(name)).report.location / Verdict.FILE_NAME)
            return f"Version {name}", f"{self._link}/versions/{name}", facts
        state = state_on(self._site, self._pipeline, name)
        facts = _judged_on(self._site, state.night)
        facts = replace(facts, outcome=f"{facts.outcome}, since withdrawn") if state.withdrawal else facts
        return f"The night of {name}", self._site.night_link(state.night), facts

    def confirmation(self, version: int) -> Page:
        self.downloads(version)
        return self._framed("rollback", version=version, live=self._entries[-1].version)

    def roll_back(self, version: int, live: int, reason: str, user: str) -> RollbackSummary | None:
        """Return None if that model is live already, as after a second click."""
        self.downloads(version)
        ledger = Ledger(self._site.store, self._pipeline, Invocation(self._site.store, user=user))
        if not is_published(ledger.version_folder(self._entries[-1])):  # It would publish where no server looks.
            raise InputError(
                f"the API server does not see the live version in {ledger.repository}; give it the workers' "
                "setting promoted and that folder, or roll back with `quantgate rollback`"
            )
        entry = ledger.roll_back(version, " ".join(reason.split()), from_version=live)
        return summarise_rollback(ledger, self._pipeline, entry) if entry.version > self._entries[-1].version else None
