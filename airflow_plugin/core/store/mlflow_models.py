"""Models that MLflow keeps, named as `models:/NAME/VERSION`, `models:/NAME@ALIAS` or `runs:/RUN/PATH`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_plugin.core.base.errors import InputError, QuantgateError, first_line
from airflow_plugin.core.base.tools import require_modules

_MISTAKES = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "PERMISSION_DENIED", "UNAUTHENTICATED")
"""The codes of MLflow's errors that another try would meet again."""


def is_mlflow_uri(text: str) -> bool:
    return text.startswith(("models:/", "runs:/"))


@contextlib.contextmanager
def mlflow_client(purpose: str) -> Iterator[Any]:
    """Yield a client, and word its failures. `purpose` completes "could not …"."""
    require_modules("mlflow")
    import mlflow

    if not (os.environ.get("MLFLOW_TRACKING_URI") or mlflow.is_tracking_uri_set()):  # It would make a new, empty store.
        raise InputError(f"could not {purpose}: set MLFLOW_TRACKING_URI to the address of your MLflow server")
    try:
        yield mlflow.MlflowClient()
    except mlflow.MlflowException as error:
        failure = InputError if error.error_code in _MISTAKES else QuantgateError
        raise failure(f"could not {purpose}: {first_line(error)}") from None
    except OSError as error:  # It passes on the errors of the connection to its artifact store.
        raise QuantgateError(f"could not {purpose}: {first_line(error)}") from None


def download_model(uri: str, folder: Path) -> tuple[str, Path]:
    """Download the model into the folder. Return a URI that names this very version, and the model's path."""
    with mlflow_client(f"get {uri} from MLflow") as client:
        import mlflow.artifacts

        pinned = _pinned(uri, client)
        try:
            return pinned, Path(mlflow.artifacts.download_artifacts(pinned, dst_path=str(folder)))
        except mlflow.MlflowException:
            # For a run's files, MLflow words every failure as a wrong path. Only a listing tells an outage from that.
            if uri.startswith("runs:/") and _is_listed(uri, client):
                raise QuantgateError(f"could not get {uri} from MLflow: it is there, but its download failed") from None
            raise


def _is_listed(uri: str, client: Any) -> bool:
    run, _, path = uri.removeprefix("runs:/").strip("/").partition("/")
    beside = client.list_artifacts(run, path.rpartition("/")[0] or None)
    return any(entry.path == path for entry in beside) or bool(client.list_artifacts(run, path))


def _pinned(uri: str, client: Any) -> str:
    """Put the version's number in place of an alias, a stage or "latest", which can move at any time."""
    if not uri.startswith("models:/"):
        return uri
    name, _, version = uri.removeprefix("models:/").rstrip("/").partition("/")
    if "@" in name:
        name, _, alias = name.rpartition("@")
        return f"models:/{name}/{client.get_model_version_by_alias(name, alias).version}"
    if not version or version.isdecimal():  # With no version, the name is a logged model's id.
        return uri
    newest = client.get_latest_versions(name, None if version.lower() == "latest" else [version])
    if not newest:
        raise InputError(f"could not get {uri} from MLflow: the model has no such version")
    return f"models:/{name}/{max(int(found.version) for found in newest)}"
