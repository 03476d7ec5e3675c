"""The pages in Airflow's UI and the listener to its tasks, registered through the plugin entry point."""

import contextlib
import importlib
import os
from typing import Any
from urllib.parse import quote

from airflow.plugins_manager import AirflowPlugin

from airflow_plugin import listener
from airflow_plugin.links import web_root


class _Routes:
    """An ASGI application that imports the real one only when it is needed, so tasks and DAG parsing never do."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_plugin.web.app import app

        await app(scope, receive, send)


def _icon(colour: str) -> str:
    """A curve in steps."""
    line = f'<path d="M2 20h5v-5h5v-6h5V4h5" fill="none" stroke="{colour}" stroke-width="2.2" stroke-linejoin="round"/>'
    return "data:image/svg+xml," + quote(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24">{line}</svg>')


def _tab(name: str, destination: str, path: str) -> dict[str, str]:
    route = name.lower().replace(" ", "-")
    return {
        "name": name,
        "destination": destination,
        "url_route": route,
        "href": f"{web_root()}/dags/{{DAG_ID}}/{path}",
    }


class QuantgatePlugin(AirflowPlugin):
    name = "quantgate"
    fastapi_apps = [{"name": "Quantgate", "app": _Routes(), "url_prefix": "/quantgate"}]  # noqa: RUF012
    listeners = [listener]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Quantgate",
            "destination": "nav",
            "nav_top_level": True,
            "url_route": "quantgate",
            "href": f"{web_root()}/pipelines",
            "icon": _icon("#161d2d"),
            "icon_dark_mode": _icon("#f8fafd"),
        },
        _tab("Quantgate trend", "dag", "trend"),
        _tab("Quantgate report", "dag_run", "runs/{RUN_ID}/report"),
    ]

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        """Let the API server import the pages as it starts, so that their first reader does not wait for that."""
        if "AIRFLOW_API_APPS" in os.environ:  # Only that server has it.
            with contextlib.suppress(ImportError):  # The first request tries again, and shows the error.
                importlib.import_module("airflow_plugin.web.app")
