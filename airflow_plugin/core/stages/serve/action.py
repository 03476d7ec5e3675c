"""Start a server. For a standing one, put the model into its repository first, and have the stage wait for it."""

import contextlib
import time

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.job import JobContext
from airflow_plugin.core.serving.repository import (
    configure_triton,
    facts_of,
    is_configured,
    is_configured_for_other_tensors,
    publish,
    ready_to_publish,
    remove_triton_configuration,
)
from airflow_plugin.core.stages.serve.spec import ServeSpec
from airflow_plugin.core.store.listing import version_folders
from airflow_plugin.core.store.locations import Location
from airflow_plugin.core.store.store import Store

_MIN_STAGED_SECONDS = 86400
"""Nothing renews a staged version's time, as a load test does a lease, so it is long enough for any run."""


def standing_model_folder(store: Store, credentials: Credentials, name: str) -> Location:
    if not credentials.repository:
        raise InputError("the connection has no repository: the folder that the standing server watches")
    return store.locate(credentials.repository) / name


def _expiry_file(model_folder: Location, version: object) -> Location:
    """It marks a staged version. In the model's own folder, it would make Triton load all versions again."""
    return model_folder.parent / f"quantgate-expiry-of-{model_folder.name}-{version}"


def refuse_a_folder_in_use(model_folder: Location) -> None:
    """A server answers with its highest version, so a staged one would take the place of a model in production."""
    names = set(model_folder.parent.children())
    if others := [each for each in version_folders(model_folder) if _expiry_file(model_folder, each).name not in names]:
        raise InputError(
            f"{model_folder.uri} holds version {others[-1]}, which Quantgate did not stage, so production may read it; "
            f"stage under another name with {option('name', 'NAME')}, or if that version is only a placeholder, "
            f"make the empty file {_expiry_file(model_folder, others[-1])}"
        )


def stage_version(
    model: ModelFile, model_folder: Location, lease_seconds: float, facts: ModelFacts | None = None
) -> int:
    """Publish the model under a new number, and return that number. Versions that nobody took off go first.

    `facts` are needed for a model that Triton can run.
    """
    _remove_expired(model_folder)
    is_in_use = bool(version_folders(model_folder)) and is_configured(model_folder)
    if facts and is_in_use and is_configured_for_other_tensors(facts, model_folder):
        raise InputError(
            f"{model_folder.uri} holds a model with other inputs or outputs, and Triton has one configuration "
            f"for all versions; stage under another name with {option('name', 'NAME')}"
        )
    while True:
        # It comes from the clock, since a server remembers the numbers of versions that were removed.
        highest = max(version_folders(model_folder), default=0)
        version = max(time.time_ns() // 1000, highest + 1)
        with contextlib.suppress(FileExistsError):  # Another run took that number.
            expiry = time.time() + max(lease_seconds, _MIN_STAGED_SECONDS)
            _expiry_file(model_folder, version).write(f"{expiry:.0f}".encode())
            if facts and not is_in_use:
                configure_triton(facts, model_folder, every_version=True)  # Several runs may each be testing their own.
            publish(model, model_folder / str(version))
            return version


def unstage_version(model_folder: Location, version: int | str | None) -> None:
    (model_folder / str(version)).remove()
    _expiry_file(model_folder, version).remove()
    if not _staged_versions(model_folder):  # Another run may have marked its version, and be about to publish it.
        remove_triton_configuration(model_folder)


def _staged_versions(model_folder: Location) -> list[str]:
    prefix = _expiry_file(model_folder, "").name
    versions = (name.removeprefix(prefix) for name in model_folder.parent.children() if name.startswith(prefix))
    return list(filter(str.isdigit, versions))


def _remove_expired(model_folder: Location) -> None:
    """A placeholder's file has no time in it."""
    for version in _staged_versions(model_folder):
        expiry = _expiry_file(model_folder, version).read()
        if expiry and expiry.isdigit() and int(expiry) < time.time():
            unstage_version(model_folder, version)


def perform(spec: ServeSpec, invocation: Invocation) -> Result:
    if not (spec.conn_id and spec.model):
        return run_stage(spec, invocation)
    model_folder = standing_model_folder(invocation.store, invocation.credentials, spec.name)
    if "name" not in spec.model_fields_set:
        refuse_a_folder_in_use(model_folder)
    with ready_to_publish(spec.model, invocation) as model:
        facts = facts_of(spec.model, invocation) if model.format is ONNX else None
        version = stage_version(model, model_folder, spec.lease_seconds, facts)
    try:
        return run_stage(spec, invocation, JobContext(staged_version=version))
    except BaseException:
        unstage_version(model_folder, version)
        raise
