"""The routes. Each lies under a DAG, and needs permission to read it.

No request names a file: `:path` only lets a run's id hold slashes.
"""

from typing import Annotated
from urllib.parse import urlencode

from airflow.api_fastapi.core_api.security import requires_access_dag
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Path, Query, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import HTMLResponse, RedirectResponse

from airflow_plugin.configuration import configured_store
from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.documents.labels import LIST_FILE
from airflow_plugin.core.report.labelling import LABELLING_POLICY
from airflow_plugin.links import airflow_root, web_root
from airflow_plugin.web.pages import NOTHING_TO_LABEL, DagPages, Page, message_page
from airflow_plugin.web.run_states import RunStates

_FRAMING = "frame-ancestors 'self'; form-action 'none'; base-uri 'none'"
# The pages share Airflow's origin, so nothing in them may run, even if a stored report was tampered with.
_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; {_FRAMING}",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-store",
}


def _pages(dag_id: Annotated[str, Path(pattern=r"^[\w.-]+$")]) -> DagPages:
    return DagPages(configured_store(), dag_id, web_root(), RunStates(dag_id))


def _respond(page: Page) -> HTMLResponse:
    return HTMLResponse(page.html, page.status, _HEADERS)


Pages = Annotated[DagPages, Depends(_pages)]
# Airflow checks the DAG only if the parameter is named dag_id.
router = APIRouter(prefix="/dags/{dag_id}", dependencies=[Depends(requires_access_dag("GET"))])


@router.get("/trend")
def trend(pages: Pages, pipeline: str | None = None, page: Annotated[int, Query(ge=0)] = 1) -> HTMLResponse:
    return _respond(pages.trend(pipeline, page))


@router.get("/nights/{pipeline}/{date}")
def night(pages: Pages, pipeline: str, date: str) -> HTMLResponse:
    return _respond(pages.night(pipeline, date))


@router.get("/runs/{run_id:path}/report")
def report(pages: Pages, run_id: str) -> HTMLResponse:
    return _respond(pages.report(run_id))


@router.get("/runs/{run_id:path}/to-label")
def labelling_page(pages: Pages, run_id: str) -> HTMLResponse:
    page = pages.labelling_page(run_id)
    return HTMLResponse(
        page.html, page.status, _HEADERS | {"Content-Security-Policy": f"{LABELLING_POLICY}; {_FRAMING}"}
    )


@router.get("/runs/{run_id:path}/to-label.csv")
def list_to_label(pages: Pages, run_id: str) -> Response:
    if (content := pages.list_to_label(run_id)) is None:
        return _respond(NOTHING_TO_LABEL)
    download = {"Content-Disposition": f'attachment; filename="{LIST_FILE}"'}
    return Response(content, headers=_HEADERS | download, media_type="text/csv")


@router.get("/runs/{run_id:path}/tasks/{task_id}/{map_index}")
def task(pages: Pages, run_id: str, task_id: str, map_index: int) -> HTMLResponse:
    return _respond(pages.task(run_id, task_id, map_index))


app = FastAPI(openapi_url=None)
app.include_router(router)


@app.exception_handler(HTTPException)
async def _refusal(request: Request, error: HTTPException) -> Response:
    """Lead a person to the login, or say what is missing. A program gets Airflow's own status and JSON."""
    if "text/html" not in request.headers.get("accept", "") or error.status_code not in (401, 403):
        return await http_exception_handler(request, error)
    if error.status_code == 401 or "JWT" in str(error.detail):  # Airflow answers 403 to a token that it cannot read.
        here = request.scope["raw_path"].decode("ascii", "replace").partition("/quantgate/")[2]
        back = f"{web_root()}/{here}" + (f"?{request.url.query}" if request.url.query else "")
        return RedirectResponse(f"{airflow_root()}/api/v2/auth/login?{urlencode({'next': back})}")
    text = "Your Airflow account may not read this DAG. Ask an administrator for access to it."
    return _respond(message_page("No access", text, status=403))


@app.exception_handler(QuantgateError)
def _store_failure(request: Request, error: QuantgateError) -> HTMLResponse:
    return _respond(message_page("The store cannot be read", str(error), status=503))
