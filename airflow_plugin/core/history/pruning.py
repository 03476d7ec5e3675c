"""Removing what is old and that nothing needs. Verdicts' entries in the history are small, and stay."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from airflow_plugin.core.artifacts.artifact import ARTIFACT_PATH
from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.repository import versions
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.base import Json, NewerFormatError
from airflow_plugin.core.documents.manifest import MANIFEST, Manifest
from airflow_plugin.core.environment.locks import locked
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.specs.judging import PruneSpec
from airflow_plugin.core.wording.errors import InputError


@dataclass
class _Pruning:
    store: Store
    cutoff: float
    grace: float
    dry_run: bool
    manifests: dict[str, Manifest] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    abandoned: int = 0
    freed_bytes: int = 0

    def run(self) -> None:
        unfinished = [path for path in self._attempts() if not self._load(path)]
        needed = self._with_inputs([*self._promoted(), *filter(self._is_recent, self.manifests)])
        # Results go before what they were made from, so that one which is used meanwhile keeps its inputs.
        for path in sorted(self.manifests, key=lambda path: path.rpartition("/")[2], reverse=True):
            if path not in needed and not self._remove(path):
                needed |= self._with_inputs([path])
        for path in unfinished:
            location = self.store.root / path
            if (location.modified() or 0) < self.grace and not self._load(path):
                self.abandoned += 1
                self._delete(location)
        self._clear_work()
        for dag in (dags := self.store.root / "dags").children():
            for run in (runs := dags / dag / "runs").children():
                if ((runs / run).modified() or 0) < self.cutoff:
                    self._delete(runs / run)

    def _attempts(self) -> Iterator[str]:
        artifacts = self.store.root / "artifacts"
        for kind in artifacts.children():
            for key in (artifacts / kind).children():
                paths = (f"artifacts/{kind}/{key}/{attempt}" for attempt in (artifacts / kind / key).children())
                yield from filter(ARTIFACT_PATH.fullmatch, paths)

    def _load(self, path: str) -> bool:
        location = self.store.root / path / MANIFEST
        try:
            self.manifests[path] = Manifest.parse(location.read() or b"", location)
        except NewerFormatError:  # What it needs cannot be known, so nothing is safe to remove.
            raise
        except InputError:
            return False
        return True

    def _promoted(self) -> Iterator[str]:
        """The current model, and each one whose version is still in the repository."""
        for pipeline in (self.store.root / "promotions").children():
            ledger = Ledger(self.store, pipeline)
            entries, published = ledger.entries(), set(versions(ledger.repository))
            # Without even the current version, this is not the repository that the pipeline publishes to.
            elsewhere = bool(entries) and entries[-1].version not in published
            for entry in entries:
                if entry is entries[-1] or (entry.new_version and (elsewhere or entry.version in published)):
                    yield from (entry.model, entry.verdict)

    def _is_recent(self, path: str) -> bool:
        location = self.store.root / path
        made = datetime.strptime(location.name.partition("-")[0], "%Y%m%dT%H%M%S%f").replace(tzinfo=UTC)
        return made.timestamp() >= self.cutoff or (self.store.usage_mark(location).modified() or 0) >= self.cutoff

    def _with_inputs(self, paths: list[str]) -> set[str]:
        found: set[str] = set()
        while paths:
            if (path := paths.pop()) not in found and path in self.manifests:
                found.add(path)
                paths += filter(None, (item.artifact for item in self.manifests[path].inputs.values()))
        return found

    def _remove(self, path: str) -> bool:
        """A run marks an artifact and then reads its manifest; this removes the manifest and then reads the mark."""
        location = self.store.root / path
        if self._is_recent(path):
            return False
        if not self.dry_run:
            content = (location / MANIFEST).read()
            (location / MANIFEST).remove()
            if content and self._is_recent(path):
                (location / MANIFEST).write(content)
                return False
        self._delete(location)
        self._delete(self.store.usage_mark(location))
        self.removed.append(location.uri)
        self.freed_bytes += sum(file.size for file in self.manifests[path].files.values())
        return True

    def _delete(self, location: Location) -> None:
        if not self.dry_run:
            location.remove()
            if ARTIFACT_PATH.search(location.uri) and (folder := location.parent.local):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def _clear_work(self) -> None:
        for folder in self.store.work.glob("*/"):
            lock = folder.with_name(f"{folder.name}.lock")
            with locked(lock, wait=False) as idle:
                if idle and (Location(str(folder)).modified() or 0) < self.grace:
                    self.abandoned += 1
                    if not self.dry_run:
                        shutil.rmtree(folder, ignore_errors=True)
                if idle:
                    lock.unlink(missing_ok=True)


def prune(store: Store, spec: PruneSpec) -> Json:
    grace = time.time() - spec.grace_hours * 3600
    pruning = _Pruning(store, min(grace, time.time() - spec.older_than_days * 86400), grace, spec.dry_run)
    pruning.run()
    return {
        "dry_run": spec.dry_run,
        "removed": len(pruning.removed),
        "kept": len(pruning.manifests) - len(pruning.removed),
        "abandoned": pruning.abandoned,
        "freed_bytes": pruning.freed_bytes,
        "uris": pruning.removed[:1000],
    }
