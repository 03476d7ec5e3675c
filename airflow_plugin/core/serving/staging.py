"""Putting a version into a standing server's repository, and taking it out again."""

import tempfile
import time
from pathlib import Path

from airflow_plugin.core.artifacts.inputs import InputFetcher
from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.repository import publish, versions
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.execution.job import Credentials
from airflow_plugin.core.runtimes.model_files import find_model
from airflow_plugin.core.wording.errors import InputError


def model_folder(store: Store, credentials: Credentials, name: str) -> Location:
    if not credentials.repository:
        raise InputError("the connection has no repository: the folder that the standing server watches")
    return store.locate(credentials.repository) / name


def stage_version(store: Store, model: str, base: Location, trusted: bool) -> int:
    with InputFetcher(store) as fetcher, tempfile.TemporaryDirectory() as folder:
        item = fetcher.fetch("model", model)
        item.trusted = trusted or item.origin.artifact is not None
        find_model(item).copy_to(Path(folder, "version"))
        while True:
            # By the clock, since a server remembers the numbers of versions that were removed.
            version = max([time.time_ns() // 1_000_000, *(number + 1 for number in versions(base))])
            try:
                publish(Path(folder, "version"), base, version)
            except FileExistsError:
                continue
            return version
