"""The routes. All but the overview lie under a DAG, and need permission to read it.

No request names a file: `:path` only lets a run's id hold slashes.
"""

import contextlib
from functools import partial
from typing import Annotated
from urllib.parse import urlencode, urlsplit

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from fastapi import APIRouter, Depends, FastAPI, Form, HTTPException, Path, Query, Request, Response
from fastapi.exception_handlers import http_exception_handler, request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse, StreamingResponse
from starlette.exceptions import HTTPException as RoutingError

from airflow_plugin.configuration import configured_store
from airflow_plugin.core.base.errors import InputError, QuantgateError, from_os_error
from airflow_plugin.core.documents.history import promoted_asset_name
from airflow_plugin.core.documents.labels import LIST_FILE
from airflow_plugin.links import airflow_root, full_address, web_root
from airflow_plugin.web.downloads import Download, Kind
from airflow_plugin.web.frame import NoSuchPageError, Page, PageLink, framed, message_page
from airflow_plugin.web.nights import downloads_of_the_night, night_page, state_on, trend_page
from airflow_plugin.web.overview import overview_page
from airflow_plugin.web.run_states import RunStates, announce
from airflow_plugin.web.runs import RunPages, state_of_the_run
from airflow_plugin.web.site import DagSite
from airflow_plugin.web.versions import VersionPages


def _site(dag_id: Annotated[str, Path(pattern=r"^[\w.-]+$")]) -> DagSite:
    return DagSite(configured_store(), dag_id, web_root(), RunStates(dag_id))


def _respond(page: Page) -> HTMLResponse:
    return HTMLResponse(page.html, page.status, page.headers)


def _message(title: str, text: str, status: int) -> HTMLResponse:
    return _respond(
        framed(message_page(title, text, status=status), [PageLink("All pipelines", f"{web_root()}/pipelines")])
    )


def _send(download: Download) -> Response:
    headers = Page("").headers | {"Content-Disposition": f'attachment; filename="{download.name}"'}
    length = {} if download.size is None else {"Content-Length": str(download.size)}
    media_type = "text/csv" if download.name == LIST_FILE else "application/octet-stream"
    return StreamingResponse(download.pieces, headers=headers | length, media_type=media_type)


def _refuse_another_site(request: Request) -> None:
    """A browser sends its cookie with any site's form, but says truly where that form was. A program has a token."""
    headers = request.headers
    if "sec-fetch-site" in headers:  # A browser sends that only over HTTPS, or to this machine.
        is_own = headers["sec-fetch-site"] == "same-origin"
    elif "origin" in headers:
        is_own = urlsplit(headers["origin"]).netloc in (headers.get("host"), urlsplit(full_address("/")).netloc)
    else:
        is_own = headers.get("authorization", "").lower().startswith("bearer ")
    if not is_own:
        raise HTTPException(400, "A rollback must come from Airflow's own page.")


Site = Annotated[DagSite, Depends(_site)]
_may_edit = requires_access_dag("PUT")
# Airflow checks the DAG only if the parameter is named dag_id.
router = APIRouter(prefix="/dags/{dag_id}", dependencies=[Depends(requires_access_dag("GET"))])
app = FastAPI(openapi_url=None)


@app.get("/pipelines")
def overview(user: GetUserDep) -> HTMLResponse:
    readable = get_auth_manager().get_authorized_dag_ids(user=user, method="GET")
    return _respond(overview_page(configured_store(), web_root(), readable))


@router.get("/trend")
def trend(site: Site, pipeline: str | None = None, page: Annotated[int, Query(ge=0)] = 1) -> HTMLResponse:
    return _respond(trend_page(site, pipeline, page))


@router.get("/nights/{pipeline}/{date}")
def night(site: Site, pipeline: str, date: str) -> HTMLResponse:
    return _respond(night_page(site, pipeline, date))


@router.get("/nights/{pipeline}/{date}/download/{kind}")
def download_of_a_night(site: Site, pipeline: str, date: str, kind: Kind) -> Response:
    return _send(downloads_of_the_night(site, state_on(site, pipeline, date)).open(kind))


@router.get("/pipelines/{pipeline}")
def versions(
    site: Site, pipeline: str, request: Request, user: GetUserDep, page: Annotated[int, Query(ge=1)] = 1
) -> HTMLResponse:
    may_roll_back = False
    with contextlib.suppress(HTTPException):
        _may_edit(request, user)
        may_roll_back = True
    return _respond(VersionPages(site, pipeline).listing(page, may_roll_back))


@router.get("/pipelines/{pipeline}/compare")
def compare(site: Site, pipeline: str, first: str, second: str) -> HTMLResponse:
    return _respond(VersionPages(site, pipeline).comparison(first, second))


@router.get("/pipelines/{pipeline}/versions/{version}")
def report_of_a_version(site: Site, pipeline: str, version: int) -> HTMLResponse:
    return _respond(VersionPages(site, pipeline).report(version))


@router.get("/pipelines/{pipeline}/versions/{version}/download/{kind}")
def download_of_a_version(site: Site, pipeline: str, version: int, kind: Kind) -> Response:
    return _send(VersionPages(site, pipeline).downloads(version).open(kind))


@router.get("/pipelines/{pipeline}/versions/{version}/rollback", dependencies=[Depends(_may_edit)])
def confirm_rollback(site: Site, pipeline: str, version: int) -> HTMLResponse:
    return _respond(VersionPages(site, pipeline).confirmation(version))


@router.post(
    "/pipelines/{pipeline}/versions/{version}/rollback",
    dependencies=[Depends(_may_edit), Depends(_refuse_another_site)],
)
def roll_back(
    site: Site,
    pipeline: str,
    version: int,
    user: GetUserDep,
    live: Annotated[int, Form()],
    reason: Annotated[str, Form(pattern=r"\S", max_length=1000)],
) -> Response:
    try:
        summary = VersionPages(site, pipeline).roll_back(version, live, reason, user.get_name())
    except InputError as error:
        return _message("Nothing was rolled back", f"{str(error)[0].upper()}{str(error)[1:]}.", 409)
    if summary:
        announce(promoted_asset_name(pipeline), summary.to_json())
    return RedirectResponse(site.versions_link(pipeline), 303)


@router.get("/runs/{run_id:path}/tasks/{task_id}/{map_index}/download/{kind}")
def download_of_a_task(site: Site, run_id: str, task_id: str, map_index: int, kind: Kind) -> Response:
    return _send(RunPages(site, run_id).downloads(task_id, map_index).open(kind))


@router.get("/runs/{run_id:path}/report")
def report(site: Site, run_id: str) -> HTMLResponse:
    run = RunPages(site, run_id)
    return _respond(run.framed(run.report))


@router.get("/runs/{run_id:path}/state")
def state(site: Site, run_id: str) -> Response:
    return PlainTextResponse(state_of_the_run(site, run_id), headers=Page("").headers)


@router.get("/runs/{run_id:path}/to-label")
def labelling_page(site: Site, run_id: str) -> HTMLResponse:
    run = RunPages(site, run_id)
    return _respond(run.framed(run.labelling_page, follows_the_run=False))  # Loading it again would lose the labels.


@router.get("/runs/{run_id:path}/to-label.csv")
def list_to_label(site: Site, run_id: str) -> Response:
    content = RunPages(site, run_id).file_to_label()
    return _send(Download(LIST_FILE, len(content), iter([content])))


@router.get("/runs/{run_id:path}/tasks/{task_id}/{map_index}")
def task(site: Site, run_id: str, task_id: str, map_index: int) -> HTMLResponse:
    run = RunPages(site, run_id)
    return _respond(run.framed(partial(run.task, task_id, map_index)))


app.include_router(router)


def _is_a_person(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


@app.exception_handler(RoutingError)
async def _refusal(request: Request, error: RoutingError) -> Response:
    """Lead a person to the login, or say what is missing. A program gets Airflow's own status and JSON."""
    if not _is_a_person(request):
        return await http_exception_handler(request, error)
    if error.status_code == 401 or "JWT" in str(error.detail):  # Airflow answers 403 to a token that it cannot read.
        here = request.scope["raw_path"].decode("ascii", "replace").partition("/quantgate/")[2]
        back = f"{web_root()}/{here}" + (f"?{request.url.query}" if request.url.query else "")
        return RedirectResponse(
            f"{airflow_root()}/api/v2/auth/login?{urlencode({'next': back})}", 303 if request.method == "POST" else 307
        )
    if error.status_code == 403:
        verb = "edit" if request.url.path.endswith("/rollback") else "read"
        return _message(
            "No access", f"Your Airflow account may not {verb} this DAG. Ask an administrator for that.", 403
        )
    if error.status_code == 404:
        return _message("No such page", "Check the address.", 404)
    return _message("That was refused", str(error.detail), error.status_code)


@app.exception_handler(RequestValidationError)
async def _bad_request(request: Request, error: RequestValidationError) -> Response:
    if not _is_a_person(request):
        return await request_validation_exception_handler(request, error)
    name = error.errors()[0]["loc"][-1]
    if name == "reason":
        return _message("Nothing was rolled back", "Go back, and say why in a few words.", 422)
    return _message("No such page", f"The address has no {name} that this page knows.", 422)


@app.exception_handler(NoSuchPageError)
def _missing(request: Request, error: NoSuchPageError) -> HTMLResponse:
    return _message(error.args[0], error.args[1], 404)


@app.exception_handler(OSError)
@app.exception_handler(QuantgateError)
def _store_failure(request: Request, error: QuantgateError | OSError) -> HTMLResponse:
    return _message("The store cannot be used", str(from_os_error(error) if isinstance(error, OSError) else error), 503)
