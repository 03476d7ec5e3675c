"""Putting a version into the repository of a standing server, which is one that Quantgate did not start."""

import contextlib
import time

from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.model_repository import version_folders
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.formats.model_format import ModelFile
from airflow_plugin.core.formats.publishing import configure_triton, publish
from airflow_plugin.core.wording.errors import InputError
from airflow_plugin.core.wording.options import option

_EXPIRY_PREFIX = "quantgate-expiry-of-"
"""Of a file beside each staged version, which a server passes over. Only a version with a time in it is removed."""
_MIN_STAGED_SECONDS = 86400
"""Nothing renews a staged version's time, as a load test does a lease, so it is long enough for any run."""


def standing_model_folder(store: Store, credentials: Credentials, name: str) -> Location:
    if not credentials.repository:
        raise InputError("the connection has no repository: the folder that the standing server watches")
    return store.locate(credentials.repository) / name


def refuse_a_folder_in_use(model_folder: Location) -> None:
    """A server answers with its highest version, so a staged one would take the place of a model in production."""
    names = set(model_folder.children())
    if others := sorted(name for name in names if name.isdigit() and _EXPIRY_PREFIX + name not in names):
        raise InputError(
            f"{model_folder.uri} holds version {others[-1]}, which Quantgate did not stage, so production may read it; "
            f"stage under another name with {option('name', 'NAME')}, or if that version is only a placeholder, "
            f"put an empty file {_EXPIRY_PREFIX}{others[-1]} beside it"
        )


def stage_version(model: ModelFile, model_folder: Location, lease_seconds: float) -> int:
    """Publish the model under a new number, and return that number. Versions that nobody took off go first."""
    _remove_expired(model_folder)
    configure_triton(model, model_folder, every_version=True)  # Several runs may each be testing their own.
    while True:
        # It comes from the clock, since a server remembers the numbers of versions that were removed.
        highest = max(version_folders(model_folder), default=0)
        version = max(time.time_ns() // 1_000_000, highest + 1)
        with contextlib.suppress(FileExistsError):  # Another run took that number.
            expiry = time.time() + max(lease_seconds, _MIN_STAGED_SECONDS)
            (model_folder / f"{_EXPIRY_PREFIX}{version}").write(f"{expiry:.0f}".encode(), exclusive=True)
            publish(model, model_folder / str(version))
            return version


def unstage_version(model_folder: Location, version: int | str | None) -> None:
    (model_folder / str(version)).remove()
    (model_folder / f"{_EXPIRY_PREFIX}{version}").remove()


def _remove_expired(model_folder: Location) -> None:
    for name in model_folder.children():
        version = name.removeprefix(_EXPIRY_PREFIX)
        expiry = (model_folder / name).read() if version != name and version.isdigit() else None
        if expiry and expiry.isdigit() and int(expiry) < time.time():
            unstage_version(model_folder, version)
