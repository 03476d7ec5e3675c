"""The files that go with a verdict. A request names only their kind, and a manifest says which files those are."""

import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, get_args

from blake3 import blake3

from airflow_plugin.core.backends.format import WARMUP_FILE
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.model import RecipeFile
from airflow_plugin.core.documents.verdict import REPORT_FILE, file_to_send
from airflow_plugin.core.history.origins import Ancestry
from airflow_plugin.core.report.text import Row
from airflow_plugin.core.store.artifact import ARTIFACT_PATH, Artifact, DamagedArtifactError
from airflow_plugin.core.store.listing import EXTRA_ASSETS
from airflow_plugin.core.store.store import Store
from airflow_plugin.web.frame import NoSuchPageError

Kind = Literal["model", "folder", "recipe", "report"]
_VERSION_FOLDER = "1/"


def stored_artifact(store: Store, path: str | None) -> Artifact | None:
    """Return None for one that was pruned, and for any path that is not an artifact's."""
    try:
        return store.open_path(path) if path and ARTIFACT_PATH.fullmatch(path) else None
    except InputError:
        return None


class Download(NamedTuple):
    name: str
    size: int | None
    """Unknown for a zip file, which is made on the way."""
    pieces: Iterator[bytes]


@dataclass
class Downloads:
    store: Store
    report: Artifact
    """A verdict or a comparison."""
    version_name: str | None = None
    model_path: str | None = None
    """Where the ledger knows both."""
    is_withdrawn: bool = False

    @cached_property
    def _verdict(self) -> Artifact | None:
        """Of a comparison, that is its winner's."""
        if self.report.manifest.kind == "verdict":
            return self.report
        winner = next((model["uri"] for model in self.report.manifest.summary["models"] if model["accepted"]), "")
        return stored_artifact(self.store, path[0] if (path := ARTIFACT_PATH.search(winner)) else None)

    @cached_property
    def _model(self) -> Artifact | None:
        if self._verdict is None:
            return None
        model = stored_artifact(self.store, self.model_path) or Ancestry(self.store).model(self._verdict.uri)
        judged = self._verdict.manifest.summary["provenance"]
        return model if model and model.manifest.summary["digest"] == (judged["candidate"] or judged["model"]) else None

    def _files(self, kind: Kind) -> tuple[Artifact, list[str]]:
        if kind == "report":
            is_plain = self.report.manifest.kind != "verdict" or self.store.settings.show_samples == "everywhere"
            name = file_to_send(REPORT_FILE, with_samples=is_plain)
            return self.report, [name] * (name in self.report.manifest.files)
        if self._model is None:
            return self.report, []
        listed = self._model.manifest.files
        if kind == "recipe":
            return self._model, [RecipeFile.FILE_NAME] * (RecipeFile.FILE_NAME in listed)
        names = [name for name in listed if name.startswith(_VERSION_FOLDER)]
        own = [name for name in names if not name.startswith(_VERSION_FOLDER + EXTRA_ASSETS)]
        if kind == "model":
            return self._model, own if len(own) == 1 else names
        has_assets = any(PurePosixPath(name).name != WARMUP_FILE for name in set(names) - set(own))
        return self._model, names if has_assets and len(own) == 1 else []

    def links(self, address: str) -> list[Row]:
        whose = "Model" if self._verdict is self.report else "The winner"
        titles = {"model": whose, "folder": "With its assets", "recipe": "Recipe", "report": "Report"}
        links = []
        for kind in get_args(Kind):
            artifact, names = self._files(kind)
            size = show(sum(artifact.manifest.files[name].size for name in names), "bytes")
            if names:
                links.append((titles[kind] + f", {size}" * (kind == "model"), f"{address}/download/{kind}"))
        return links

    def open(self, kind: Kind) -> Download:
        artifact, names = self._files(kind)
        if not names:
            raise NoSuchPageError("No such file", "This result has no such file, or it was pruned.")
        stem = self._stem() + ("" if kind in ("model", "folder") else f"-{kind}")
        if len(names) == 1:
            name, size = stem + PurePosixPath(names[0]).suffix, artifact.manifest.files[names[0]].size
            pieces = _verified(artifact, names[0])
            return Download(
                name, size, itertools.chain([next(pieces)], pieces)
            )  # A first fault is still an error page.
        pieces = _zipped(artifact, names)
        return Download(f"{stem}.zip", None, itertools.chain([next(pieces)], pieces))

    def _stem(self) -> str:
        summary = self._verdict.manifest.summary if self._verdict else {"verdict": "pass"}
        words = [summary.get("pipeline") or "quantgate", self.version_name or summary.get("date")]
        if summary["verdict"] != "pass":
            words.append("DID-NOT-PASS")
        elif self.is_withdrawn:
            words.append("WITHDRAWN")
        return re.sub(r"[^A-Za-z0-9_.-]", "_", "-".join(filter(None, words)))


def _verified(artifact: Artifact, name: str) -> Iterator[bytes]:
    """Hold the last piece back until the digest is known, so that a damaged file never arrives whole."""
    location, hasher, held = artifact.location / name, blake3(), None
    if (path := location.local) and path.resolve() != path.parents[name.count("/")].resolve() / name:
        raise DamagedArtifactError(artifact.location, f"{name} is a link")
    try:
        for piece in location.stream():
            hasher.update(piece)
            if held is not None:
                yield held
            held = piece
    except FileNotFoundError:
        raise DamagedArtifactError(artifact.location, f"{name} is missing") from None
    if hasher.hexdigest() != artifact.manifest.files[name].digest:
        raise DamagedArtifactError(artifact.location, f"{name} has changed")
    yield held or b""


class _Written(io.RawIOBase):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, content: Any) -> int:
        self._pieces.append(bytes(content))
        return len(content)

    def take(self) -> bytes:
        content, self._pieces = b"".join(self._pieces), []
        return content


def _zipped(artifact: Artifact, names: list[str]) -> Iterator[bytes]:
    written = _Written()
    with zipfile.ZipFile(written, "w") as archive:
        for name in names:
            with archive.open(name.removeprefix(_VERSION_FOLDER), "w", force_zip64=True) as member:
                for piece in _verified(artifact, name):
                    member.write(piece)
                    yield written.take()
    yield written.take()
