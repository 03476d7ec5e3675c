"""A stored report, with what has become of it and its downloads."""

from airflow_plugin.core.documents.history import Night
from airflow_plugin.core.documents.verdict import REPORT_FILE, file_to_send
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.history.states import NightState
from airflow_plugin.core.report.rendering import render_part
from airflow_plugin.core.store.artifact import Artifact
from airflow_plugin.web.downloads import Downloads, stored_artifact
from airflow_plugin.web.frame import NoSuchPageError, Page
from airflow_plugin.web.site import DagSite

PRUNED = ("This report was pruned", "Its verdict and figures remain in the trend.")


def open_report(site: DagSite, path: str | None) -> Artifact:
    if (artifact := stored_artifact(site.store, path)) is None:
        raise NoSuchPageError(*PRUNED)
    return artifact


def night_of(site: DagSite, verdict: Artifact) -> Night | None:
    summary = verdict.manifest.summary
    runs = History(site.store, summary["pipeline"]).runs_on(summary["date"]) if summary.get("pipeline") else []
    return next((night for night in runs if night.artifact == verdict.path_in_store), None)


def state_of(site: DagSite, report: Artifact) -> NightState | None:
    night = night_of(site, report)
    return site.states_of(night.pipeline, [night])[0] if night else None


def downloads_of(site: DagSite, report: Artifact, state: NightState | None) -> Downloads:
    if state is None or state.version is None:
        return Downloads(site.store, report)
    return Downloads(site.store, report, f"version-{state.version}", is_withdrawn=state.withdrawal is not None)


def report_page(site: DagSite, downloads: Downloads, address: str, publication: str | None) -> Page:
    """`address` is the one below which the downloads lie."""
    report, shows_samples = downloads.report, site.store.settings.show_samples != "nowhere"
    # A comparison shows no sample, and has only the one page.
    name = file_to_send(REPORT_FILE, shows_samples) if report.manifest.kind == "verdict" else REPORT_FILE
    if not (content := (report.location / name).read()):
        raise NoSuchPageError(PRUNED[0] + ", or shows samples" * (not shows_samples), PRUNED[1])
    html = content.decode(errors="replace")
    if downloads.is_withdrawn:
        html = html.replace('<header class="pass">', '<header class="withdrawn">', 1)
    page = Page(html).with_text_after("</header>", render_part("additions", "download_list", downloads.links(address)))
    return page.with_text_after("</h1>", render_part("additions", "publication", publication)) if publication else page
