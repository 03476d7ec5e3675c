"""The routes. Each lies under a DAG, and needs permission to read it.

No request names a file: `:path` only lets a run's id hold slashes.
"""

from typing import Annotated

from airflow.api_fastapi.core_api.security import requires_access_dag
from fastapi import APIRouter, Depends, FastAPI, Path, Request
from fastapi.responses import HTMLResponse

from airflow_plugin.configuration import configured_store
from airflow_plugin.core.wording.errors import QuantgateError
from airflow_plugin.links import web_root
from airflow_plugin.web.pages import DagPages, Page, message_page
from airflow_plugin.web.run_states import RunStates

# The pages share Airflow's origin, so nothing in them may run, even if a stored report was tampered with.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "frame-ancestors 'self'; form-action 'none'; base-uri 'none'",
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
def trend(pages: Pages) -> HTMLResponse:
    return _respond(pages.trend())


@router.get("/nights/{pipeline}/{date}")
def night(pages: Pages, pipeline: str, date: str) -> HTMLResponse:
    return _respond(pages.night(pipeline, date))


@router.get("/runs/{run_id:path}/report")
def report(pages: Pages, run_id: str) -> HTMLResponse:
    return _respond(pages.report(run_id))


@router.get("/runs/{run_id:path}/tasks/{task_id}/{map_index}")
def task(pages: Pages, run_id: str, task_id: str, map_index: int) -> HTMLResponse:
    return _respond(pages.task(run_id, task_id, map_index))


app = FastAPI(openapi_url=None)
app.include_router(router)


@app.exception_handler(QuantgateError)
def _store_failure(request: Request, error: QuantgateError) -> HTMLResponse:
    return _respond(message_page("The store cannot be read", str(error), status=503))
