"""The folders in which stages work until their results are committed."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from airflow_plugin.core.artifacts.artifact import ATTEMPT_NAME, new_attempt_name
from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.environment.locks import locked
from airflow_plugin.core.environment.temporary import removed_if_killed
from airflow_plugin.core.wording.errors import InputError

_SUFFIX = ".quantgate"
"""People have folders named `work` too, with subfolders that are named by a hash."""
_KEY = re.compile(r"[0-9a-f]{32}")


class Workspaces:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextlib.contextmanager
    def new_attempt(self, key: str) -> Iterator[Path]:
        """Yield an empty folder for one attempt at a stage. Only one process at a time works under a key.

        What the attempt puts beside that folder, such as checkpoints, outlives a failure that is worth a retry.
        """
        folder = self.folder / f"{key}{_SUFFIX}"
        with locked(_lock_of(folder)):
            attempt = folder / new_attempt_name()
            try:
                with removed_if_killed(attempt):
                    attempt.mkdir(parents=True)
                    yield attempt
            except BaseException as error:
                shutil.rmtree(folder if isinstance(error, InputError) else attempt, ignore_errors=True)
                with contextlib.suppress(OSError):
                    folder.rmdir()
                raise
            else:
                shutil.rmtree(folder, ignore_errors=True)
            finally:
                _lock_of(folder).unlink(missing_ok=True)

    def abandoned(self, unchanged_since: float) -> Iterator[Location]:
        """Yield each that no process holds, and that is empty or old. It stays locked until the next is asked for."""
        names = {name.removesuffix(".lock") for name in Location(str(self.folder)).children()}
        for folder in filter(_is_a_workspace, (self.folder / name for name in sorted(names))):
            with locked(_lock_of(folder), wait=False) as is_idle:
                if is_idle:
                    location = Location(str(folder))
                    if folder.is_dir() and not (location.children() and (location.modified() or 0) >= unchanged_since):
                        yield location
                    _lock_of(folder).unlink(missing_ok=True)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _is_a_workspace(folder: Path) -> bool:
    """Releases before 0.4 left the suffix out, so theirs are told by the attempt inside."""
    if folder.is_symlink() or not _KEY.fullmatch(folder.name.removesuffix(_SUFFIX)):
        return False
    return folder.suffix == _SUFFIX or any(map(ATTEMPT_NAME.fullmatch, Location(str(folder)).children()))
