"""Bringing a stage's inputs onto this machine, and naming each by the digest of its bytes."""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.temporary import temporary_folder
from airflow_plugin.core.base.user_code import names_function
from airflow_plugin.core.base.values import Value, digest_json
from airflow_plugin.core.documents.base import DocumentType
from airflow_plugin.core.documents.manifest import InputOrigin, Listing, Manifest
from airflow_plugin.core.options.spec import argument_of
from airflow_plugin.core.store.artifact import Artifact
from airflow_plugin.core.store.digests import file_state
from airflow_plugin.core.store.hub_models import download_from_hub, is_hub_uri
from airflow_plugin.core.store.listing import EXTRA_ASSETS, list_files, list_objects
from airflow_plugin.core.store.locations import Location, RemoteLocation
from airflow_plugin.core.store.mlflow_models import download_model, is_mlflow_uri
from airflow_plugin.core.store.onnx_files import is_onnx_file
from airflow_plugin.core.store.shards import PART_FILE_PATTERN, parts_of_shard
from airflow_plugin.core.store.store import Store, object_tags, object_versions


def is_registry_uri(text: str) -> bool:
    """Tell a model whose name may lead to another version tomorrow. Its origin names the version that was used."""
    return is_mlflow_uri(text) or is_hub_uri(text)


def stored_model(text: str, store: Store) -> Artifact | None:
    """Return the model that a stage made, if that is what the argument names."""
    artifact = None if is_registry_uri(text) or names_function(text) else Artifact.at(store.locate(text))
    return artifact if artifact and artifact.manifest.kind == "model" else None


class LocalInput(Value):
    """An input as a stage sees it."""

    argument: str
    path: Path
    origin: InputOrigin
    manifest: Manifest | None = None
    """None for an ordinary file or folder."""
    members: list[Path] = []
    trusted: bool = True
    """False for what a run's parameters named or the Hub gave, which must not be loaded as code."""

    def expect(self, kind: str) -> None:
        """Refuse an artifact of another kind. Ordinary files pass, to be judged by their content."""
        if self.manifest and self.manifest.kind != kind:
            raise InputError(
                f"{self.argument}: {self.origin.uri} is the result of `{self.manifest.command}`, "
                f"but a {kind.replace('_', ' ')} is needed"
            )

    def read_document(self, kind: type[DocumentType], within: str | None = None) -> DocumentType:
        """Read the document from a file, or from an artifact: of the document's own kind, or of the kind `within`."""
        self.expect(within or kind.FILE_NAME.removesuffix(".json"))
        path = self.path / kind.FILE_NAME if self.path.is_dir() else self.path
        if not path.is_file():
            raise InputError(f"{self.argument}: {self.origin.uri} holds no {kind.FILE_NAME}")
        return kind.parse(path.read_bytes(), self.origin.uri)


class InputFetcher(contextlib.ExitStack):
    """Makes local copies of a stage's inputs, keeps them until it is closed, and notices if one changes meanwhile.

    `untrusted` names the arguments whose values came from a run's parameters.
    """

    def __init__(
        self, store: Store, untrusted: Collection[str] = (), note: Callable[[str], None] = lambda _: None
    ) -> None:
        super().__init__()
        self._store, self._note = store, note
        self._untrusted = untrusted
        self._digested: dict[str, tuple[Path, list[str], list[str]]] = {}
        """For each argument that is no artifact: its folder, the names of its files, and their digests."""
        self._states: dict[tuple[Path, bool], str] = {}
        """By a local input's path, and whether it is an artifact."""
        self.listings: list[Listing] = []
        """Of the inputs in object storage, from before they were read."""

    def fetch(self, argument: str, text: str, shard: tuple[int, int] | None = None) -> LocalInput:
        """Fetch the path or URL in `text`. With a shard's index and count, leave out the other shards' parts."""
        item = self._fetch(argument, text, shard)
        made_by_a_stage = item.origin.artifact is not None
        item.trusted = made_by_a_stage or not (argument_of(argument) in self._untrusted or is_hub_uri(text))
        return item

    def _fetch(self, argument: str, text: str, shard: tuple[int, int] | None) -> LocalInput:
        if is_mlflow_uri(text):
            pinned, path = download_model(text, self.enter_context(temporary_folder()))
            return self._describe_files(argument, path, pinned)
        if is_hub_uri(text):
            folder, with_weights = self.enter_context(temporary_folder()), argument != "tokenizer"
            pinned, path = download_from_hub(text, folder, with_weights, self._store.hub_token(), self._note)
            return self._describe_files(argument, path, pinned)
        location = self._store.locate(text)
        if artifact := Artifact.at(location):
            return self._fetch_artifact(argument, artifact, shard)
        path = self._download(location) if isinstance(location, RemoteLocation) else Path(location.uri)
        return self._describe_files(argument, path, location.uri)

    def _describe_files(self, argument: str, path: Path, uri: str) -> LocalInput:
        base, names = list_files(path, self._store.known_digests)
        if not names:
            raise InputError(f"{argument}: {uri} {'is empty' if path.is_dir() else 'does not exist'}")
        if path == Path(uri):  # It is the user's own file, and no copy.
            self._states[path, False] = _state_of_files(base, names, in_artifact=False)
        try:
            digests = self._store.known_digests.digest(base, names)
        except FileNotFoundError:
            raise _changed_error(path) from None
        self._digested[argument] = base, names, digests
        if path.is_file():  # Its name does not count. Further digests are those of its companions.
            extra_assets = [name for name in names if name.startswith(f"{EXTRA_ASSETS}/")]  # Their names do count.
            digest = digests[0] if len(digests) == 1 else digest_json(digests + extra_assets)
        else:
            digest = digest_json(dict(zip(names, digests, strict=True)))
        return LocalInput(argument=argument, path=path, origin=InputOrigin(uri=uri, digest=digest))

    def file_digests(self, argument: str) -> dict[str, str]:
        """Return the digest of each of the argument's files by its path. An artifact has none."""
        base, names, digests = self._digested.get(argument, (Path(), [], []))
        return {f"{base}/{name}": digest for name, digest in zip(names, digests, strict=True)}

    def check_unchanged(self) -> None:
        """Raise if a local input was written to since it was fetched."""
        for (path, is_artifact), state in self._states.items():
            if _state_of_files(*list_files(path, self._store.known_digests), is_artifact) != state:
                raise _changed_error(path)

    def _fetch_artifact(self, argument: str, artifact: Artifact, shard: tuple[int, int] | None) -> LocalInput:
        names = list(artifact.manifest.files)
        if shard:
            parts = sorted(filter(PART_FILE_PATTERN.fullmatch, names))
            parts_of_other_shards = set(parts) - {parts[number] for number in parts_of_shard(len(parts), *shard)}
            names = [name for name in names if name not in parts_of_other_shards]
        self._store.mark_used(artifact)
        Artifact.at(artifact.location)  # Raises if pruning took it before it saw the mark.
        members = artifact.members()
        if not artifact.location.local:
            self.listings += [listing_of(part.location) for part in (artifact, *members)]
        folders = [self.enter_context(self._store.local_copy(artifact, names))]
        folders += [self.enter_context(self._store.local_copy(member)) for member in members]
        if artifact.location.local:
            self._states.update({(folder, True): _state_of_files(*list_files(folder), True) for folder in folders})
        path = artifact.path_in_store if self._store.holds(artifact) else None
        origin = InputOrigin(uri=artifact.uri, digest=artifact.manifest.digest, artifact=path)
        return LocalInput(
            argument=argument, path=folders[0], origin=origin, manifest=artifact.manifest, members=folders[1:]
        )

    def _download(self, location: RemoteLocation, beside: Sequence[str] = ()) -> Path:
        """Copy an ordinary remote input into the cache, and return its path there."""
        base, objects = list_objects(location, beside)
        versions = object_versions(objects)
        folder = self.enter_context(self._store.cache.folder_of_objects(location.uri, versions))
        self._store.cache.fetch(base, objects, folder)
        if object_tags(list_objects(location, beside)[1]) != object_tags(objects):
            for name in objects:
                (folder / name).unlink(missing_ok=True)
            raise _changed_error(location)
        self._store.cache.mark_whole(folder, versions)
        self.listings.append(Listing(uri=location.uri, beside=list(beside), digest=digest_json(versions)))
        path = folder / location.uri[len(base.uri) + 1 :]
        if not beside and is_onnx_file(path) and (data_files := self._store.known_digests.named_data_files(path)):
            return self._download(location, data_files)
        return path


def _state_of_files(base: Path, names: list[str], in_artifact: bool) -> str:
    """Return a digest of the files' metadata, which changes when any of them is written to or replaced."""
    states = []
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            states.append([name, file_state(name, os.stat(f"{base}/{name}"), in_artifact)])
    return digest_json(states)


def _changed_error(where: object) -> QuantgateError:
    return QuantgateError(f"{where} changed while it was being read; try again once it is fully written")


def listing_of(location: Location, beside: Sequence[str] = ()) -> Listing:
    assert isinstance(location, RemoteLocation)
    digest = digest_json(object_versions(list_objects(location, beside)[1]))
    return Listing(uri=location.uri, beside=list(beside), digest=digest)


def refuse_if_absent(argument: str, text: str, store: Store) -> None:
    """Look for a local input ahead of the stage that needs it, without reading it."""
    if not is_registry_uri(text) and (path := store.locate(text).local) and not (path.exists() or list_files(path)[1]):
        raise InputError(f"{argument}: {path} does not exist")
