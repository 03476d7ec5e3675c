"""The store: artifacts by kind and key, each attempt in a folder of its own."""

import contextlib
import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.settings import Settings
from airflow_plugin.core.base.temporary import locked, removed_if_killed
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.base import NewerFormatError
from airflow_plugin.core.documents.manifest import Manifest, SeenObjects, StoredFile
from airflow_plugin.core.store.artifact import ATTEMPT_NAME, Artifact, DamagedArtifactError, new_attempt_name
from airflow_plugin.core.store.cache import Cache
from airflow_plugin.core.store.digests import KnownDigests
from airflow_plugin.core.store.locations import (
    Connect,
    Location,
    ObjectInfo,
    RemoteLocation,
    connect_by_environment,
    locate,
)

_SUFFIX = ".quantgate"
"""People have folders named `work` too, with subfolders that are named by a hash."""
_KEY = re.compile(r"[0-9a-f]{32}")
_WORKER_KEEPS_CHECKPOINTS_SECONDS = 3 * 86400
_VERSION_TAGS = ("ETag", "etag", "md5Hash", "generation", "created")
"""What the common stores call a value that each write changes. The last is that of fsspec's own file systems."""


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


class Store:
    def __init__(
        self,
        settings: Settings,
        connect: Connect = connect_by_environment,
        hub_token: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.settings, self.hub_token = settings, hub_token
        self._connect = connect
        self.root = self.locate(settings.store)
        self.cache = Cache(settings.home / "cache", settings.cache_bytes)
        self.known_digests = KnownDigests(settings.home / "digests.sqlite")
        # A local store keeps unfinished work on its own file system, so that a commit is one rename.
        self.workspaces = Workspaces((self.root.local or settings.home) / "work")
        self.listings_folder = self.root / "seen"

    def locate(self, text: str) -> Location:
        return locate(text, self._connect)

    def elsewhere(self, settings: Settings) -> "Store":
        """Return another store that reaches object storage in the same way."""
        return Store(settings, self._connect, self.hub_token)

    def open(self, uri: str) -> Artifact:
        artifact = Artifact.at(self.locate(uri))
        if artifact is None:
            raise InputError(f"{uri} is not an artifact: it has no {Manifest.FILE_NAME}")
        return artifact

    def open_path(self, path_in_store: str) -> Artifact:
        return self.open((self.root / path_in_store).uri)

    def open_in_this_store(self, uri: str, *, argument: str, kind: str) -> Artifact:
        """Open an argument that must be an artifact of this kind in this store, and mark it as used."""
        artifact = Artifact.at(self.locate(uri))
        if artifact is None or artifact.manifest.kind != kind or not self.holds(artifact):
            hint = "; `quantize` takes a file in as it is" if kind == "model" else ""
            raise InputError(f"{argument} is {uri}, but it must be the URI of a {kind} in the store {self.root}{hint}")
        self.mark_used(artifact)
        return artifact

    def find(self, kind: str, key: str) -> Artifact | None:
        """Return the earliest whole attempt under the key. Damaged ones are passed over, and so get rebuilt."""
        folder = self.root / "artifacts" / kind / key
        for attempt in folder.children():
            try:
                artifact = self.open((folder / attempt).uri)
                # The mark comes before the check, so that pruning either sees it or is seen by it.
                self.mark_used(artifact)
                for part in (artifact, *artifact.members()):
                    with self.local_copy(part):  # It verifies every file.
                        pass
                return self.open(artifact.uri)
            except NewerFormatError:
                raise
            except InputError:
                continue
        return None

    def holds(self, artifact: Artifact) -> bool:
        """Tell whether the artifact is in this store."""
        expected = self.root / str(artifact.path_in_store)
        if artifact.uri == expected.uri:
            return True
        return expected.local is not None and expected.local.resolve() == Path(artifact.uri).resolve()

    def mark_used(self, artifact: Artifact) -> None:
        """Restart the artifact's age, which pruning counts from its last use."""
        if self.holds(artifact):
            # A store that can be read but not written is still good to read from.
            try:
                self.usage_mark(artifact.location).write(b"")
            except (PermissionError, InputError):  # The second is how object storage denies it.
                pass
            except OSError as error:
                if error.errno != errno.EROFS:
                    raise

    def usage_mark(self, attempt: Location) -> Location:
        return self.root / "used" / attempt.name

    @contextlib.contextmanager
    def local_copy(self, artifact: Artifact, names: list[str] | None = None) -> Iterator[Path]:
        """Yield a folder on this machine in which the named files, or all, are present and verified."""
        names = list(artifact.manifest.files) if names is None else names
        location = artifact.location
        if not isinstance(location, RemoteLocation):
            artifact.verify(Path(location.uri), names, self.known_digests)
            yield Path(location.uri)
            return
        stored = location.files()
        for name in names:
            if name not in stored:
                raise DamagedArtifactError(location, f"{name} is missing")
        with self.cache.folder(_cache_key(location, stored)) as folder:
            self.cache.fetch(location, names, folder)
            try:
                artifact.verify(folder, names, self.known_digests)
            except DamagedArtifactError:  # The fault may be in the copy alone.
                for name in names:
                    (folder / name).unlink(missing_ok=True)
                self.cache.fetch(location, names, folder)
                self._verify_fresh_copy(artifact, folder, names)
            yield folder

    def _verify_fresh_copy(self, artifact: Artifact, folder: Path, names: list[str]) -> None:
        try:
            artifact.verify(folder, names, self.known_digests)
        except DamagedArtifactError:
            # The storage's listing does not show this damage, so the one that was kept would lead back to the artifact.
            with contextlib.suppress(InputError):  # The store is read-only.
                for seen in self.own_listings():
                    seen.remove()
            raise

    def own_listings(self) -> list[Location]:
        files = [
            self.listings_folder / name
            for name in self.listings_folder.children()
            if re.fullmatch("[0-9a-f]{32}", name)
        ]
        return [file for file in files if SeenObjects.FORMAT.encode() in (file.read() or b"")]

    def workspace(self, key: str) -> contextlib.AbstractContextManager[Path]:
        """Return the context of a new attempt, after removing what killed ones left and nothing could resume."""
        # With a remote store, the checkpoints lie on this worker's own disk, which a pruning task may never see.
        keep_since = 0 if self.root.local else time.time() - _WORKER_KEEPS_CHECKPOINTS_SECONDS
        with contextlib.suppress(OSError):  # Another user's work is not this one's to remove.
            for abandoned in self.workspaces.abandoned(keep_since):
                abandoned.remove()
        return self.workspaces.new_attempt(key)

    def describe_files(self, folder: Path) -> dict[str, StoredFile]:
        """Return the size and digest of every file in the folder, for a manifest."""
        paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
        names = sorted(path.removeprefix(f"{folder}/") for path in paths)
        digests = self.known_digests.digest(folder, names, in_artifact=True)
        return {
            name: StoredFile(size=os.path.getsize(f"{folder}/{name}"), digest=digest)
            for name, digest in zip(names, digests, strict=True)
        }

    def commit(self, folder: Path, manifest: Manifest) -> Artifact:
        """Make the folder an artifact. It appears whole or not at all."""
        location = self.root / "artifacts" / manifest.kind / manifest.key / new_attempt_name()
        if target := location.local:
            Location(str(folder / Manifest.FILE_NAME)).write(manifest.to_bytes())
            while True:  # Pruning removes a key's folder when it is empty.
                target.parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.rename(folder, target)
                    break
                except FileNotFoundError:
                    if not folder.exists():
                        raise
        else:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda name: (location / name).upload(folder / name), manifest.files))
            (location / Manifest.FILE_NAME).write(manifest.to_bytes())
            assert isinstance(location, RemoteLocation)
            with self.cache.folder(_cache_key(location, location.files())) as cached:  # The next stage will want it.
                self.cache.adopt(folder, manifest.files, cached)
        return Artifact(location, manifest)


def _cache_key(location: Location, objects: dict[str, ObjectInfo]) -> str:
    """The objects' tags are in the key, so that a good copy here cannot hide a changed object there."""
    return digest_json([location.uri, object_tags(objects)])[:32]


def object_tags(files: dict[str, ObjectInfo]) -> dict[str, list[str]]:
    """Return each remote object's markers of change, such as its size and ETag, as the common stores name them."""
    markers = ("size", *_VERSION_TAGS, "LastModified", "last_modified", "mtime")
    tags = {}
    for name, info in files.items():
        tags[name] = [str(info[marker]) for marker in markers if marker in info]
    return tags


def object_versions(files: dict[str, ObjectInfo]) -> dict[str, list[str]]:
    """Return tags that are equal only for the same content. A size and a time are not: copies keep both."""
    return {
        name: tags if any(map(files[name].get, _VERSION_TAGS)) else [uuid.uuid4().hex]
        for name, tags in object_tags(files).items()
    }
