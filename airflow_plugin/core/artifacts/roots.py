"""Keeping paths from run parameters inside the configured roots."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from airflow_plugin.core.artifacts.listing import list_files
from airflow_plugin.core.artifacts.locations import is_url
from airflow_plugin.core.wording.errors import InputError


def confine(argument: str, text: str, roots: Iterable[str]) -> None:
    """Refuse `text` unless every file that it names lies under one of the roots."""
    roots = list(roots)
    refusal = InputError(
        f"{argument} comes from the run's parameters, so it must lie under one of the configured roots "
        f"({', '.join(roots)}), with no link that leads out; see `roots` in the [quantgate] settings"
    )
    if is_url(text):
        steps = text.replace("%2e", ".").replace("%2E", ".").replace("\\", "/").split("/")
        inside = any(f"{text}/".startswith(f"{root.rstrip('/')}/") for root in roots if is_url(root))
        if not inside or ".." in steps or "::" in text:
            raise refusal
        return
    folders = [Path(os.path.realpath(_local(root))) for root in roots if not is_url(root)]

    def check(path: Path) -> None:
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(folder) for folder in folders):
            raise refusal

    path = _local(text)
    check(next(part for part in (path, *path.parents) if not glob.has_magic(str(part))))
    check(path)
    base, names = list_files(path)
    for name in names:
        check(base / name)


def _local(text: str) -> Path:
    if "\0" in text:
        raise InputError("a path cannot contain a NUL character")
    return Path(os.path.abspath(os.path.expanduser(text.removeprefix("file://"))))
