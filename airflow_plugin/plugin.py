"""The pages in Airflow's UI, registered through the plugin entry point."""

from typing import Any

from airflow.plugins_manager import AirflowPlugin

from airflow_plugin.links import web_root


class _Routes:
    """An ASGI application that imports the real one on its first request, so tasks and DAG parsing never do."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_plugin.web.app import app

        await app(scope, receive, send)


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
    external_views = [  # noqa: RUF012
        _tab("Quantgate trend", "dag", "trend"),
        _tab("Quantgate report", "dag_run", "runs/{RUN_ID}/report"),
    ]
