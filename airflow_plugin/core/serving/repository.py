"""A repository that a server watches: publishing a version whole, and Triton's configuration."""

import contextlib
import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.table import identify_model, published_files
from airflow_plugin.core.base.temporary import removed_if_killed, temporary_folder
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.execution.runner import write_out
from airflow_plugin.core.store.locations import Location, RemoteLocation, make_folder

_FILE_NAME = "config.pbtxt"
_ONLY_A_BACKEND = re.compile(r'backend: "\w+"\n(version_policy \{ all \{\} \}\n)?')
"""Triton would complete such a file, and batch requests: it then cuts lists of boxes, and mixes dynamic ranges."""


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


def configure_triton(facts: ModelFacts, model_folder: Location, every_version: bool = False) -> None:
    """Name the tensors in their whole shapes, which turns Triton's batching off. A file that someone edited stays."""
    if facts.model_format != ONNX.name:  # One that was written for an earlier .onnx does not describe this version.
        if _is_replaceable((model_folder / _FILE_NAME).read() or b""):
            (model_folder / _FILE_NAME).remove()
        return
    lines = ['backend: "onnxruntime"', "max_batch_size: 0", *["version_policy { all {} }"] * every_version]
    lines += _entries(facts)
    file, content = model_folder / _FILE_NAME, _signed("".join(f"{line}\n" for line in lines)).encode()
    present = file.read()
    if present != content and (present is None or _is_replaceable(present)):  # Any write makes Triton load it again.
        file.write(content)


def is_configured(model_folder: Location) -> bool:
    return _FILE_NAME in model_folder.children()


def is_configured_for_other_tensors(facts: ModelFacts, model_folder: Location) -> bool:
    """Only a file that Quantgate wrote is compared."""
    present = (model_folder / _FILE_NAME).read() or b""
    entries = re.findall(r"(?m)^(?:input|output) .*", present.decode(errors="replace"))
    return _is_replaceable(present) and entries not in ([], _entries(facts))


def remove_triton_configuration(model_folder: Location) -> None:
    """Triton keeps the last version of a model loaded until the model's whole folder is gone."""
    file = model_folder / _FILE_NAME
    if model_folder.children() == [_FILE_NAME] and _is_replaceable(file.read() or b""):
        file.remove()
        model_folder.remove_if_empty()


def _entries(facts: ModelFacts) -> list[str]:
    sides = {"input": facts.inputs, "output": facts.outputs}
    return [_entry(side, tensor) for side, tensors in sides.items() for tensor in tensors]


def _entry(side: str, tensor: Tensor) -> str:
    kind = "STRING" if tensor.dtype == "object" else tensor.dtype.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")
    sizes = [-1] if tensor.shape is None else list(tensor.shape) or [1]  # A scalar is declared as [1].
    return f"{side} {{ name: {json.dumps(tensor.name, ensure_ascii=False)} data_type: TYPE_{kind} dims: {sizes} }}"


def _signed(settings: str) -> str:
    return (
        f"# Quantgate rewrites this file for each version, until it is edited. {digest_json(settings)[:16]}\n{settings}"
    )


def _is_replaceable(content: bytes) -> bool:
    text = content.decode(errors="replace")
    return text == _signed(text.partition("\n")[2]) or _ONLY_A_BACKEND.fullmatch(text) is not None
