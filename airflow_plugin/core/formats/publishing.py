"""Publishing a model as a numbered version in a repository that a server watches, never half written."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from airflow_plugin.core.artifacts.locations import Location, RemoteLocation, make_folder
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.environment.temporary import removed_if_killed, temporary_folder
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.execution.runner import write_out
from airflow_plugin.core.formats.finding import identify_model
from airflow_plugin.core.formats.model_format import ModelFile
from airflow_plugin.core.formats.table import published_files


def is_published(version_folder: Location) -> bool:
    return any(name in published_files() for name in version_folder.children())


@contextlib.contextmanager
def ready_to_publish(location: str, invocation: Invocation) -> Iterator[ModelFile]:
    """Yield a copy of the model with all that a server needs. Making it can take the model's own runtime."""
    with temporary_folder() as folder:
        write_out("model", location, folder / "1", invocation)
        yield identify_model(folder / "1", location)


def publish(model: ModelFile, version_folder: Location, *, resume: bool = False) -> None:
    """Write a model from `ready_to_publish` as this version, or raise FileExistsError if it is there.

    With `resume`, the caller owns this version number, and a half-written version in object storage is finished.
    """
    if isinstance(version_folder, RemoteLocation):
        _upload(model, version_folder, resume)
    else:
        _copy_and_rename(model, Path(version_folder.uri))


def facts_of(location: str, invocation: Invocation) -> ModelFacts:
    """Describe a stored model or a model's file. That can take the model's own runtime."""
    with temporary_folder() as folder:
        write_out("model", location, folder, invocation, only_facts=True)
        return ModelFacts.read_from(folder)


def _upload(model: ModelFile, version_folder: RemoteLocation, resume: bool) -> None:
    """Object storage has no rename, and a server gives up on a version that fails to load a few times.

    So a model that is one file goes first, and its version is loadable from the moment that it can be seen. Of a model
    in several files, the one that makes it loadable goes last, so that no server loads a part of it.
    """
    with temporary_folder() as copy:
        model.copy_to(copy)
        present = version_folder.files()
        if present and not resume:
            raise _exists_already(version_folder)
        names = [path.relative_to(copy).as_posix() for path in copy.rglob("*") if path.is_file()]
        for name in sorted(names, key=lambda name: name in published_files(), reverse=len(model.files()) == 1):
            if name not in present:
                (version_folder / name).upload(copy / name)


def _exists_already(version_folder: Location | Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "this version exists already", str(version_folder))


def _copy_and_rename(model: ModelFile, target: Path) -> None:
    make_folder(target.parent)
    unfinished = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with removed_if_killed(unfinished):
            model.copy_to(unfinished)
            os.rename(unfinished, target)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            raise _exists_already(target) from None
        raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
