"""Putting a version into the repository of a standing server, which is one that Quantgate did not start."""

import contextlib
import time

from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.model_repository import version_folders
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.formats.model_format import ModelFile
from airflow_plugin.core.formats.publishing import publish
from airflow_plugin.core.wording.errors import InputError


def standing_model_folder(store: Store, credentials: Credentials, name: str) -> Location:
    if not credentials.repository:
        raise InputError("the connection has no repository: the folder that the standing server watches")
    return store.locate(credentials.repository) / name


def stage_version(model: ModelFile, model_folder: Location) -> int:
    """Publish the model under a new number, and return that number."""
    while True:
        # It comes from the clock, since a server remembers the numbers of versions that were removed.
        highest = max(version_folders(model_folder), default=0)
        version = max(time.time_ns() // 1_000_000, highest + 1)
        with contextlib.suppress(FileExistsError):  # Another run took that number.
            publish(model, model_folder / str(version))
            return version
