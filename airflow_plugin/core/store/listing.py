"""Which files make up an ordinary input: a file, a folder, a prefix or a glob."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.store.digests import KnownDigests
from airflow_plugin.core.store.locations import Location, ObjectInfo, RemoteLocation
from airflow_plugin.core.store.onnx_files import data_files_beside, is_onnx_file

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
EXTRA_ASSETS = "assets.extra"
"""The folder beside a model in which TensorFlow Serving looks for warm-up requests. Teams keep label files there."""
_MODEL_FILE = re.compile(r".*\.(tflite|pt2|onnx|gguf)", re.IGNORECASE)
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{3,})-of-(?P<total>\d{3,})(?P<suffix>\..*)?")


def is_clutter(name: str) -> bool:
    """Tell whether this is a file that operating systems and editors leave among the data."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def _is_within_clutter(relative_path: str) -> bool:
    return any(map(is_clutter, relative_path.split("/")))


def companions(name: str) -> list[str]:
    """Return the names of files that are read along with this one: a .tfrec's .meta, and an IDX file's labels."""
    names = [f"{name}.meta"]
    if match := re.fullmatch(r"(.*)images([-.])idx3(.*?)(\.gz)?", name):
        names += [f"{match[1]}labels{match[2]}idx1{match[3]}{suffix}" for suffix in ("", ".gz")]
    return names


def is_shard_of(prefix: str, name: str) -> bool:
    """Tell whether `name` is a numbered shard whose stem is `prefix`, as "train-00001-of-00008" is of "train"."""
    match = SHARD_NAME.fullmatch(name) or re.fullmatch(r"(?P<stem>.*)[-_.]\d+(\.tfrec\w*(\.gz)?)?", name)
    return match is not None and match["stem"] == prefix.rstrip("-_.")


def list_files(path: Path, known: KnownDigests | None = None) -> tuple[Path, list[str]]:
    """Return a base folder, and the input's files relative to it in a fixed order. There may be none."""
    if path.is_dir():
        return path, sorted(_walk(str(path), "", frozenset()))
    if path.is_file():
        beside = [name for name in companions(path.name) if (path.parent / name).is_file()]
        if _MODEL_FILE.fullmatch(path.name):
            beside += extra_assets_in(path.parent)
        if is_onnx_file(path):
            beside += data_files_beside(path, known.named_data_files) if known else data_files_beside(path)
        return path.parent, [path.name, *beside]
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
    return base, sorted(name for name in matches if not _is_within_clutter(name))


def extra_assets_in(folder: Path) -> list[str]:
    """Return the files that are published along with the model in this folder, by their paths within it."""
    extras = folder / EXTRA_ASSETS
    return sorted(_walk(str(extras), f"{EXTRA_ASSETS}/", frozenset())) if extras.is_dir() else []


def list_objects(location: RemoteLocation, beside: Sequence[str] = ()) -> tuple[RemoteLocation, dict[str, ObjectInfo]]:
    """Do in object storage what `list_files` does on disk. Each name comes with what the storage says of it.

    `beside` names further companions of a single file, which only its content tells.
    """
    base = location
    while glob.has_magic(base.uri):
        base = base.parent
    objects = base.files()
    is_one_file = "" in objects
    if base != location:
        pattern = location.uri[len(base.uri) + 1 :].replace("**/", "*")
        objects = {name: info for name, info in objects.items() if fnmatch.fnmatchcase(name, pattern)}
    elif is_one_file or not objects:
        base = location.parent
        if is_one_file:
            names = [location.name, *companions(location.name), *beside]
        else:
            names = [name for name in base.children() if is_shard_of(location.name, name)]
        objects = {name: info for name in names if (info := (base / name).files().get(""))}
        if is_one_file and _MODEL_FILE.fullmatch(location.name):
            objects |= {f"{EXTRA_ASSETS}/{name}": info for name, info in (base / EXTRA_ASSETS).files().items()}
    return base, {name: info for name, info in objects.items() if not _is_within_clutter(name)}


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    """Yield the files below a folder, following links. `above` holds the real paths of the folders that led here."""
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


def version_folders(model_folder: Location) -> dict[int, Location]:
    """Return a model's versions from the lowest up. As for TensorFlow Serving, "00123" is version 123."""
    names = [name for name in model_folder.children() if name.isascii() and name.isdigit()]
    return {int(name): model_folder / name for name in sorted(names, key=int)}
