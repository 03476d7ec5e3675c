"""Bringing a stage's inputs onto this machine, and naming them by their bytes."""

import contextlib
import fnmatch
import glob
import os
from pathlib import Path

from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.artifacts.digests import digest_files, digest_json
from airflow_plugin.core.artifacts.listing import companions, is_clutter, is_shard_of, list_files
from airflow_plugin.core.artifacts.locations import RemoteLocation
from airflow_plugin.core.artifacts.shards import PART_NAME, parts_of_shard
from airflow_plugin.core.artifacts.store import Store, object_tags
from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.documents.manifest import InputOrigin, Manifest
from airflow_plugin.core.wording.errors import InputError, QuantgateError


class LocalInput(Value):
    """An input as a stage sees it."""

    argument: str
    path: Path
    origin: InputOrigin
    manifest: Manifest | None = None
    members: list[Path] = []  # noqa: RUF012
    trusted: bool = True
    """False for what a run's parameters named, which must not be loaded as code."""

    def expect(self, *kinds: str) -> None:
        """Refuse an artifact of another kind. Ordinary files pass, to be judged by their content."""
        if self.manifest and self.manifest.kind not in kinds:
            raise InputError(
                f"{self.argument}: {self.origin.uri} is the result of `{self.manifest.command}`, "
                f"but a {kinds[0].replace('_', ' ')} is needed"
            )


class InputFetcher(contextlib.ExitStack):
    """Holds the local copies until it is closed, and notices an input that changes meanwhile."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._states: dict[Path, str] = {}

    def fetch(self, argument: str, text: str, shard: tuple[int, int] | None = None) -> LocalInput:
        location = self._store.locate(text)
        if artifact := Artifact.at(location):
            return self._fetch_artifact(argument, artifact, shard)
        path = self._download(location) if isinstance(location, RemoteLocation) else Path(location.uri)
        base, names = list_files(path)
        if not names:
            raise InputError(f"{argument}: {location} {'is empty' if path.is_dir() else 'does not exist'}")
        if location.local:
            self._states[path] = _state(base, names)
        try:
            digests = digest_files([base / name for name in names])
        except FileNotFoundError:
            raise _changed(path) from None
        if path.is_file():
            digest = digests[0] if len(digests) == 1 else digest_json(digests)
        else:
            digest = digest_json(dict(zip(names, digests, strict=True)))
        return LocalInput(argument=argument, path=path, origin=InputOrigin(uri=location.uri, digest=digest))

    def check_unchanged(self) -> None:
        for path, state in self._states.items():
            if _state(*list_files(path)) != state:
                raise _changed(path)

    def _fetch_artifact(self, argument: str, artifact: Artifact, shard: tuple[int, int] | None) -> LocalInput:
        names = list(artifact.manifest.files)
        if shard:
            parts = sorted(filter(PART_NAME.fullmatch, names))
            others = set(parts) - {parts[number] for number in parts_of_shard(len(parts), *shard)}
            names = [name for name in names if name not in others]
        self._store.mark_used(artifact)
        Artifact.at(artifact.location)  # Raises if pruning took it before it saw the mark.
        folders = [self.enter_context(self._store.local_copy(artifact, names))]
        folders += [self.enter_context(self._store.local_copy(member)) for member in artifact.members()]
        if artifact.location.local:
            self._states.update({folder: _state(*list_files(folder)) for folder in folders})
        path = artifact.path_in_store if self._store.holds(artifact) else None
        origin = InputOrigin(uri=artifact.uri, digest=artifact.manifest.digest, artifact=path)
        return LocalInput(
            argument=argument, path=folders[0], origin=origin, manifest=artifact.manifest, members=folders[1:]
        )

    def _download(self, location: RemoteLocation) -> Path:
        base, objects = _list_remote(location)
        tags = object_tags(objects)
        folder = self.enter_context(self._store.cache.folder(digest_json([location.uri, tags])[:32]))
        self._store.cache.fetch(base, objects, folder)
        if object_tags(_list_remote(location)[1]) != tags:
            for name in objects:
                (folder / name).unlink(missing_ok=True)
            raise _changed(location)
        return folder / location.uri[len(base.uri) + 1 :]


def _list_remote(location: RemoteLocation) -> tuple[RemoteLocation, dict[str, dict[str, object]]]:
    base = location
    while glob.has_magic(base.uri):
        base = base._at(base.parent.uri)
    objects = base.files()
    if base != location:
        pattern = location.uri[len(base.uri) + 1 :].replace("**/", "*")
        objects = {name: info for name, info in objects.items() if fnmatch.fnmatchcase(name, pattern)}
    elif not objects or "" in objects:
        base = location._at(location.parent.uri)
        if objects:
            names = [location.name, *companions(location.name)]
        else:
            names = [name for name in base.children() if is_shard_of(location.name, name)]
        objects = {name: info for name in names if (info := base._at(f"{base}/{name}").files().get(""))}
    return base, {name: info for name, info in objects.items() if not any(map(is_clutter, name.split("/")))}


def _state(base: Path, names: list[str]) -> str:
    states = []
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            stat = os.stat(os.path.join(base, name))
            states.append(f"{name} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
    return digest_json(states)


def _changed(where: object) -> QuantgateError:
    return QuantgateError(f"{where} changed while it was being read; try again once it is fully written")
