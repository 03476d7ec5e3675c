"""Publishing a model as a numbered version in a repository that a server watches, never half written."""

import errno
import os
import shutil
import tempfile
import uuid
from pathlib import Path

from airflow_plugin.core.artifacts.locations import Location, make_folder
from airflow_plugin.core.formats.model_format import ModelFile
from airflow_plugin.core.formats.table import published_files


def is_published(version_folder: Location) -> bool:
    return any(name in published_files() for name in version_folder.children())


def publish(model: ModelFile, version_folder: Location, *, resume: bool = False) -> None:
    """Write the version, or raise FileExistsError if it is there.

    With `resume`, the caller owns this version number, and a half-written version in object storage is finished.
    """
    if target := version_folder.local:
        _copy_and_rename(model, target)
        return
    # Object storage has no rename. The file that makes a version loadable goes last; until then a
    # server fails to load it, keeps the version it has, and tries again.
    with tempfile.TemporaryDirectory() as copy:
        model.copy_to(Path(copy))
        if not resume and version_folder.children():
            raise _exists_already(version_folder)
        files = [path for path in Path(copy).rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name in published_files()):
            (version_folder / path.relative_to(copy).as_posix()).upload(path)


def _exists_already(version_folder: Location | Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "this version exists already", str(version_folder))


def _copy_and_rename(model: ModelFile, target: Path) -> None:
    make_folder(target.parent)
    unfinished = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        model.copy_to(unfinished)
        os.rename(unfinished, target)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            raise _exists_already(target) from None
        raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
