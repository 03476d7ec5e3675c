"""Telling an ONNX file and its data files without the onnx library, which a scheduler need not have."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

_START = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")
"""The format has no magic number. A file begins with its small IR version, and the tag of one of the next fields."""
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")
"""How protobuf writes the entry by which a tensor names its data file, up to the length of that name."""
_CHUNK_BYTES, _LONGEST_ENTRY = 16 << 20, 256


def starts_as_onnx(head: bytes) -> bool:
    return bool(_START.match(head))


def is_onnx_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return starts_as_onnx(file.read(3))


def named_data_files(model: Path) -> list[str]:
    """Return the data files that the model names within its own folder, whether or not they exist.

    Whoever opens the model parses it in full, and refuses one with any data file that is not in this list.
    """
    names, tail = set(), b""
    with model.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            content = tail + chunk
            for entry in _LOCATION.finditer(content):
                name = content[entry.end() : entry.end() + entry[1][0]]
                if len(name) == entry[1][0]:
                    names.add(name.decode(errors="replace"))
            tail = content[-_LONGEST_ENTRY:]
    return sorted({os.path.normpath(name) for name in names if stays_inside(name)})


def stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)


def data_files_beside(model: Path, named_by: Callable[[Path], list[str]] = named_data_files) -> list[str]:
    """Return those that exist. A link may lead only to where the model itself really is, as in a download cache."""
    folders = {model.parent.resolve(), model.resolve().parent}
    paths = {name: (model.parent / name).resolve() for name in named_by(model)}
    return [name for name, path in paths.items() if path.is_file() and any(map(path.is_relative_to, folders))]
