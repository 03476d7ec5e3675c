"""The deployment's settings, from `QUANTGATE_*` variables or Airflow's `[quantgate]` section."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from airflow_plugin.core.base.errors import InputError

SETTING_DESCRIPTIONS = {
    "home": "Folder for the default store, the default root and the cache. Default: ~/.quantgate.",
    "store": "Where results are kept: a folder or an fsspec URL. Default: HOME/store.",
    "storage_conn_id": "Airflow connection for object storage URLs that do not name one.",
    "roots": "Comma-separated folders or URLs under which paths from run parameters must lie. "
    "In a task, a relative path starts at the first. Default: HOME/data.",
    "cache_gb": "Size above which local copies of remote files are evicted. Default: 20.",
    "server_binary": "Path of tensorflow_model_server, or of a folder that holds it.",
    "serving_conn_id": "Connection of a standing server on which StartServerOperator stages models by default.",
    "hub_conn_id": "Airflow connection whose password is a token for the Hugging Face Hub. Default: HF_TOKEN.",
    "promoted": "Folder or URL under which promoted versions are published. Default: STORE/promoted.",
    "python": "The interpreter that runs the stages, where it is not that of Airflow or of the command.",
    "show_samples": "Which reports hold samples' pictures and ids: store, for only those in the store and in Airflow's "
    "pages; everywhere, for those that are written out or sent to MLflow too; or nowhere. Default: store.",
    "tools": "Folder of the tools that have environments of their own. Default: quantgate-tools in the venv.",
}


@dataclass(frozen=True)
class Settings:
    home: Path
    store: str
    storage_conn_id: str | None
    roots: tuple[str, ...]
    cache_bytes: int
    server_binary: str | None
    serving_conn_id: str | None
    hub_conn_id: str | None
    promoted: str | None
    python: str | None
    tools: Path
    show_samples: str

    @classmethod
    def load(cls, configured: Callable[[str], str | None] = lambda _: None) -> "Settings":
        """Read each setting from the environment, then from `configured`, then take its default."""

        def get(name: str) -> str | None:
            return os.environ.get(f"QUANTGATE_{name.upper()}") or configured(name) or None

        home = Path(get("home") or "~/.quantgate").expanduser().absolute()
        roots = [root.strip() for root in (get("roots") or str(home / "data")).split(",")]
        try:
            cache_bytes = int(float(get("cache_gb") or 20) * 1e9)
        except (ValueError, OverflowError):
            raise InputError(f'the setting cache_gb is "{get("cache_gb")}"; give a number') from None
        if (show_samples := get("show_samples") or "store") not in ("store", "everywhere", "nowhere"):
            raise InputError(f'the setting show_samples is "{show_samples}"; give store, everywhere or nowhere')
        return cls(
            home=home,
            store=get("store") or str(home / "store"),
            storage_conn_id=get("storage_conn_id"),
            roots=tuple(root for root in roots if root),
            cache_bytes=cache_bytes,
            server_binary=get("server_binary"),
            serving_conn_id=get("serving_conn_id"),
            hub_conn_id=get("hub_conn_id"),
            promoted=get("promoted"),
            python=get("python"),
            tools=Path(get("tools") or Path(sys.prefix, "quantgate-tools")).expanduser().absolute(),
            show_samples=show_samples,
        )
