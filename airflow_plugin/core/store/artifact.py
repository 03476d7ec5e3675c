"""An artifact: the folder of one stage's finished result, with the manifest that lists its files."""

import os
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.documents.base import DocumentType
from airflow_plugin.core.documents.manifest import Manifest
from airflow_plugin.core.store.digests import KnownDigests
from airflow_plugin.core.store.locations import Location

ATTEMPT_NAME = re.compile(r"[0-9]{8}T[0-9]{12}-[0-9a-f]{8}")
ARTIFACT_PATH = re.compile(rf"artifacts/[a-z_]+/[0-9a-f]{{32}}/{ATTEMPT_NAME.pattern}$")
"""An artifact's place within a store: artifacts/KIND/KEY/ATTEMPT."""


def new_attempt_name() -> str:
    """Return a name that is unique, and sorts by time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}"


def attempt_time(name: str) -> float:
    """Return the timestamp in a name that `new_attempt_name` made."""
    return datetime.strptime(name.partition("-")[0], "%Y%m%dT%H%M%S%f").replace(tzinfo=UTC).timestamp()


class DamagedArtifactError(InputError):
    def __init__(self, location: Location, fault: str) -> None:
        super().__init__(f"the artifact {location} is damaged: {fault}; run the stage that made it again")


@dataclass(frozen=True)
class Artifact:
    location: Location
    manifest: Manifest

    @classmethod
    def at(cls, location: Location) -> "Artifact | None":
        """Return the artifact at `location`, or None if an ordinary file or folder is there."""
        content = (location / Manifest.FILE_NAME).read()
        in_store = ARTIFACT_PATH.search(location.uri)
        if content is None and in_store:
            raise InputError(f"{location} has no manifest: the artifact was pruned, or never finished")
        if content is None or not (in_store or Manifest.FORMAT.encode() in content):
            return None
        manifest = Manifest.parse(content, location / Manifest.FILE_NAME)
        if any(name.startswith("/") or ".." in name.split("/") for name in manifest.files):
            raise DamagedArtifactError(location, "its manifest names a file outside it")
        return cls(location, manifest)

    @property
    def uri(self) -> str:
        return self.location.uri

    @property
    def path_in_store(self) -> str | None:
        match = ARTIFACT_PATH.search(self.uri)
        return match[0] if match else None

    def input_artifact(self, name: str) -> "Artifact | None":
        """Return the named input from this artifact's own store, or None if it was an ordinary file."""
        path = self.manifest.inputs[name].artifact
        if path is None or self.path_in_store is None or not ARTIFACT_PATH.match(path):
            return None
        store_root = self.location.parent.parent.parent.parent
        return Artifact.at(store_root / path)

    def follow_inputs(self, name: str, *further_names: str) -> "Artifact | None":
        """Return the named input's own named input, and so on, or None where there is no such artifact."""
        source = self.input_artifact(name) if name in self.manifest.inputs else None
        return source.follow_inputs(*further_names) if source and further_names else source

    def members(self) -> list["Artifact"]:
        """Return the other artifacts that are part of this one, as shards are of a joined recording."""
        members = []
        for name in self.manifest.members:
            member = self.input_artifact(name)
            if member is None or member.manifest.digest != self.manifest.inputs[name].digest:
                raise DamagedArtifactError(self.location, f"its part {name} is not in the same store")
            members.append(member)
        return members

    def read_document(self, kind: type[DocumentType]) -> DocumentType:
        """Read the artifact's JSON file without fetching the rest."""
        location = self.location / kind.FILE_NAME
        if (content := location.read()) is None:
            raise DamagedArtifactError(self.location, f"{kind.FILE_NAME} is missing")
        return kind.parse(content, location)

    def verify(self, folder: Path, names: Iterable[str], known_digests: KnownDigests) -> None:
        """Check a local copy of the named files against the manifest."""
        names = list(names)
        for name in names:
            if not os.path.isfile(f"{folder}/{name}"):
                raise DamagedArtifactError(self.location, f"{name} is missing")
        for name, digest in zip(names, known_digests.digest(folder, names, in_artifact=True), strict=True):
            if digest != self.manifest.files[name].digest:
                raise DamagedArtifactError(self.location, f"{name} has changed")
