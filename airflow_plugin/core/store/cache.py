"""Local copies of remote files, in a cache of bounded size."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from airflow_plugin.core.base.temporary import locked
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.store.locations import Location, RemoteLocation

_TAGS_FILE = ".tags.json"


class Cache:
    """Folders under a key. The least recently used go first, and never one that a process is using."""

    def __init__(self, root: Path, limit_bytes: int) -> None:
        self._root = root
        self._limit_bytes = limit_bytes

    @contextlib.contextmanager
    def folder(self, key: str) -> Iterator[Path]:
        """Yield the key's folder, which no process evicts until the block ends."""
        folder = self._root / key
        try:
            with locked(self._root / f"{key}.lock", shared=True):
                folder.mkdir(exist_ok=True)
                os.utime(folder)
                yield folder
        finally:
            self._evict()

    def fetch(self, source: RemoteLocation, names: Iterable[str], folder: Path) -> None:
        """Download those of the named files that `folder` lacks."""

        def download(name: str) -> None:
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{uuid.uuid4().hex}.partial")
            try:
                (source / name).download(partial)
                if not target.exists():  # Another task may be reading its own download already.
                    partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(download, [name for name in names if not (folder / name).exists()]))

    def adopt(self, source: Path, names: Iterable[str], folder: Path) -> None:
        """Take the named files of a local folder into `folder`. One that cannot be linked is left to `fetch`."""
        for name in names:
            with contextlib.suppress(OSError):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(source / name, folder / name)

    @contextlib.contextmanager
    def folder_of_objects(self, uri: str, tags: dict[str, list[str]]) -> Iterator[Path]:
        """Yield the folder for these versions of a URL's objects, with those that an earlier copy holds too."""
        prefix = digest_json(uri)[:16]
        with self.folder(f"{prefix}-{digest_json(tags)[:16]}") as folder:
            if not (folder / _TAGS_FILE).exists():
                for tags_file in self._root.glob(f"{prefix}-*/{_TAGS_FILE}"):
                    earlier = json.loads(Location(str(tags_file)).read() or "{}")
                    self.adopt(tags_file.parent, [name for name in tags if earlier.get(name) == tags[name]], folder)
            yield folder

    def mark_whole(self, folder: Path, tags: dict[str, list[str]]) -> None:
        """Note that the folder holds just these versions of the objects, so that a later copy may share them."""
        if not (folder / _TAGS_FILE).exists():
            Location(str(folder / _TAGS_FILE)).write(json.dumps(tags).encode())

    def _evict(self) -> None:
        entries = []
        for folder in filter(_is_an_entry, self._root.glob("*/")):
            with contextlib.suppress(FileNotFoundError):
                size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
                entries.append((folder.stat().st_mtime, size, folder))
        total = sum(size for _, size, _ in entries)
        for _, size, folder in sorted(entries):
            if total <= self._limit_bytes:
                return
            lock = self._root / f"{folder.name}.lock"
            with locked(lock, wait=False) as unused:
                if unused:
                    shutil.rmtree(folder, ignore_errors=True)
                    lock.unlink(missing_ok=True)
                    total -= size


def _is_an_entry(folder: Path) -> bool:
    """Tell the cache's own folders from any that the user keeps in a folder of the same name."""
    has_a_key = re.fullmatch("[0-9a-f]{16}-?[0-9a-f]{16}", folder.name) is not None
    return has_a_key and folder.with_name(f"{folder.name}.lock").exists()
