"""Which files make up an ordinary input: a file, a folder, a prefix or a glob."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from airflow_plugin.core.wording.errors import InputError

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{3,})-of-(?P<total>\d{3,})(?P<suffix>\..*)?")


def is_clutter(name: str) -> bool:
    """Files that operating systems and editors leave among the data."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def companions(name: str) -> list[str]:
    """Names of the files beside `name` that are read with it, if they exist."""
    found = [f"{name}.meta"]
    if match := re.fullmatch(r"(.*)images([-.])idx3(.*?)(\.gz)?", name):
        found += [f"{match[1]}labels{match[2]}idx1{match[3]}{suffix}" for suffix in ("", ".gz")]
    return found


def is_shard_of(prefix: str, name: str) -> bool:
    """Whether `name` is a numbered shard, and `prefix` its stem. A mistyped file name matches nothing."""
    match = SHARD_NAME.fullmatch(name) or re.fullmatch(r"(?P<stem>.*)[-_.]\d+(\.tfrec\w*(\.gz)?)?", name)
    return match is not None and match["stem"] == prefix.rstrip("-_.")


def list_files(path: Path) -> tuple[Path, list[str]]:
    """A base folder, and the input's files relative to it, in a fixed order. Empty if nothing matches."""
    if path.is_dir():
        return path, sorted(_walk(str(path), "", frozenset()))
    if path.is_file():
        return path.parent, [path.name, *(n for n in companions(path.name) if (path.parent / n).is_file())]
    if path.exists():
        raise InputError(f"{path} is a pipe or a device; give a regular file or a folder")
    if glob.has_magic(path.name) and path.parent.is_dir():
        base, pattern = path.parent, path.name
    elif glob.has_magic(str(path)):
        base = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        pattern = str(path.relative_to(base))
    else:
        names = os.listdir(path.parent) if path.parent.is_dir() else []
        return path.parent, sorted(name for name in names if is_shard_of(path.name, name))
    matches = (name for name in glob.glob(pattern, root_dir=base, recursive=True) if (base / name).is_file())
    return base, sorted(name for name in matches if not any(map(is_clutter, name.split("/"))))


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link back up would list the same files for ever.
        return
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_clutter(entry.name)]
    for entry in visible:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name
        elif entry.is_symlink() and not os.path.exists(entry.path):
            raise InputError(f"{entry.path} is a link to a file that does not exist; mend or remove it")
