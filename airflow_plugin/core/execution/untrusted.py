"""The limits on arguments that came from a run's parameters, and so from anyone who may trigger the DAG."""

import glob
import os
from collections.abc import Collection
from pathlib import Path

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.options.spec import Spec, argument_of
from airflow_plugin.core.store.hub_models import is_hub_uri
from airflow_plugin.core.store.listing import list_files
from airflow_plugin.core.store.locations import is_url, locate
from airflow_plugin.core.store.mlflow_models import is_mlflow_uri
from airflow_plugin.core.store.store import Store


def refuse_untrusted(spec: Spec, untrusted: Collection[str], store: Store) -> None:
    """Refuse the spec if one of the `untrusted` arguments names code or a host, or a path outside the roots."""
    if names := sorted(spec.author_arguments() & set(untrusted)):
        raise InputError(f"{names[0]} is for the DAG's author to set; it cannot come from a run's parameters")
    roots = [*store.settings.roots, f"{store.root}/artifacts"]
    for name, text in spec.inputs().items():
        if argument_of(name) in untrusted and not _lies_under(text, roots):
            raise InputError(
                f"{name} comes from the run's parameters, so it must lie under one of the configured roots "
                f"({', '.join(roots)}), with no link that leads out; see `roots` in the [quantgate] settings"
            )


def _lies_under(text: str, roots: list[str]) -> bool:
    if is_mlflow_uri(text):  # The root models:/digits admits every version and alias of that model.
        return _url_lies_under(text.replace("@", "/"), list(filter(is_mlflow_uri, roots)))
    if is_hub_uri(text):  # Anyone can add a revision to a public repository, by a pull request.
        return _url_lies_under(text, [root for root in roots if ("@" in root) == ("@" in text) and is_hub_uri(root)])
    if is_url(text):
        return _url_lies_under(text, [root for root in roots if is_url(root)])
    folders = [os.path.realpath(locate(root).uri) for root in roots if not (is_url(root) or is_mlflow_uri(root))]
    return _path_lies_under(Path(locate(text).uri), folders)


def _url_lies_under(url: str, roots: list[str]) -> bool:
    steps = url.replace("%2e", ".").replace("%2E", ".").replace("\\", "/").split("/")
    if ".." in steps or "::" in url:  # With "::", fsspec chains one file system to another.
        return False
    return any(f"{url}/".startswith(f"{root.rstrip('/')}/") for root in roots)


def _path_lies_under(path: Path, folders: list[str]) -> bool:
    def is_inside(place: Path) -> bool:
        real = Path(os.path.realpath(place))
        return any(real.is_relative_to(folder) for folder in folders)

    before_any_glob = next(part for part in (path, *path.parents) if not glob.has_magic(str(part)))
    if not (is_inside(before_any_glob) and is_inside(path)):  # Nothing outside is even listed.
        return False
    base, names = list_files(path)
    return all(is_inside(base / name) for name in names)
