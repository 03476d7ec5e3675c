"""The settings and the store, as Airflow's configuration and connections give them."""

from dataclasses import replace
from functools import cache
from typing import Any

from airflow_plugin.airflow_names import conf
from airflow_plugin.core.base.errors import InputError, QuantgateError, first_line
from airflow_plugin.core.base.settings import Settings
from airflow_plugin.core.store.locations import connect_by_environment
from airflow_plugin.core.store.store import Store


def configured_store(python: str | None = None) -> Store:
    """`python` overrides the setting of that name."""
    settings = Settings.load(lambda name: conf.get("quantgate", name, fallback=None))
    settings = replace(settings, python=python or settings.python)

    @cache
    def connect(scheme: str, named: str | None) -> Any:
        if not (conn_id := named or settings.storage_conn_id):
            return connect_by_environment(scheme, None)
        from airflow_plugin.hooks import find_connection

        connection = find_connection(conn_id)  # Some providers fall back to other credentials if it is missing.
        fields = (connection.host, connection.port, connection.login, connection.password, connection.extra)
        return _file_system(scheme, conn_id, fields)

    def hub_token() -> str | None:
        from airflow_plugin.hooks import find_connection

        return (find_connection(settings.hub_conn_id).password or "").strip() or None if settings.hub_conn_id else None

    return Store(settings, connect, hub_token)


@cache
def _file_system(scheme: str, conn_id: str, connection_fields: tuple[object, ...]) -> Any:
    """Open it once for as long as the connection stays the same. fsspec keeps every one, with its client, for good."""
    from airflow.sdk.io import get_fs

    try:
        return get_fs(scheme, conn_id)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {scheme}:// URLs: {first_line(error)}; install its Airflow provider") from None
    except Exception as error:
        raise QuantgateError(f'cannot use the connection "{conn_id}": {first_line(error)}') from None
