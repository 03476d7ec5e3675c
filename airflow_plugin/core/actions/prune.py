"""Remove what is old and that nothing needs. The history's entries are small, and always stay."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from airflow_plugin.core.artifacts.artifact import ARTIFACT_PATH
from airflow_plugin.core.artifacts.forerunners import HINTS_FOLDER, dead_hints
from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.model_repository import version_folders
from airflow_plugin.core.artifacts.store import Store, attempt_time
from airflow_plugin.core.documents.base import NewerFormatError
from airflow_plugin.core.documents.manifest import Manifest
from airflow_plugin.core.documents.pruning import PruneSummary
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.specs.keeping import PruneSpec
from airflow_plugin.core.wording.errors import InputError


def perform(spec: PruneSpec, invocation: Invocation) -> Result:
    now = time.time()
    grace_start = now - spec.grace_hours * 3600
    keep_since = min(grace_start, now - spec.older_than_days * 86400)
    return Result(_Pruning(invocation.store, keep_since, grace_start, spec.dry_run).run().to_json())


@dataclass
class _Pruning:
    """One pass over the store. Artifacts are named by their paths within it."""

    store: Store
    keep_since: float
    """What was made or used after this time stays."""
    grace_start: float
    """Unfinished work that changed after this time may still be running, and stays."""
    dry_run: bool
    manifests: dict[str, Manifest] = field(default_factory=dict)
    removed_uris: list[str] = field(default_factory=list)
    abandoned: int = 0
    freed_bytes: int = 0

    def run(self) -> PruneSummary:
        unfinished = [path for path in self._attempts() if not self._load_manifest(path)]
        self._remove_old_artifacts()
        self._remove_unfinished_uploads(unfinished)
        self.abandoned += self.store.remove_abandoned_workspaces(self.grace_start, self.dry_run)
        self._remove_partial_files()
        self._remove_old_task_results()
        self._remove_old_files_in(self.store.sightings)
        for hint in dead_hints(self.store):
            self._delete(hint)
        return PruneSummary(
            dry_run=self.dry_run,
            removed=len(self.removed_uris),
            kept=len(self.manifests) - len(self.removed_uris),
            abandoned=self.abandoned,
            freed_bytes=self.freed_bytes,
            uris=self.removed_uris[:1000],
        )

    def _attempts(self) -> Iterator[str]:
        artifacts = self.store.root / "artifacts"
        for kind in artifacts.children():
            for key in (artifacts / kind).children():
                paths = (f"artifacts/{kind}/{key}/{attempt}" for attempt in (artifacts / kind / key).children())
                yield from filter(ARTIFACT_PATH.fullmatch, paths)

    def _load_manifest(self, path: str) -> bool:
        """Keep the attempt's manifest, and tell whether it has a readable one."""
        location = self.store.root / path / Manifest.FILE_NAME
        try:
            self.manifests[path] = Manifest.parse(location.read() or b"", location)
        except NewerFormatError:  # What it needs cannot be known, so nothing is safe to remove.
            raise
        except InputError:
            return False
        return True

    def _remove_old_artifacts(self) -> None:
        needed = self._with_their_inputs([*self._promoted(), *filter(self._is_recent, self.manifests)])
        # Results go before what they were made from, so that one which is used meanwhile keeps its inputs.
        newest_first = sorted(self.manifests, key=lambda path: path.rpartition("/")[2], reverse=True)
        for path in newest_first:
            if path not in needed and not self._remove_unless_used(path):
                needed |= self._with_their_inputs([path])

    def _promoted(self) -> Iterator[str]:
        """Yield the model and verdict of each pipeline's current version, and of those still in its repository."""
        for pipeline in (self.store.root / "promotions").children():
            ledger = Ledger(self.store, pipeline)
            entries, published = ledger.entries(), version_folders(ledger.repository)
            # Without even the current version, this is not the repository that the pipeline publishes to.
            is_published_elsewhere = bool(entries) and entries[-1].version not in published
            for entry in entries:
                may_be_served = entry.new_version and (is_published_elsewhere or entry.version in published)
                if may_be_served or entry is entries[-1]:
                    yield from (entry.model, entry.verdict)

    def _is_recent(self, path: str) -> bool:
        location = self.store.root / path
        last_used = self.store.usage_mark(location).modified() or 0
        return max(attempt_time(location.name), last_used) >= self.keep_since

    def _with_their_inputs(self, paths: list[str]) -> set[str]:
        reached: set[str] = set()
        while paths:
            path = paths.pop()
            if path in self.manifests and path not in reached:
                reached.add(path)
                paths += [origin.artifact for origin in self.manifests[path].inputs.values() if origin.artifact]
        return reached

    def _remove_unless_used(self, path: str) -> bool:
        """Remove the artifact, unless a run picks it up at this moment. Tell whether it was removed.

        A run marks an artifact as used and then reads its manifest. This removes the manifest and then reads the
        mark, so at least one of the two notices the other.
        """
        location = self.store.root / path
        if self._is_recent(path):
            return False
        if not self.dry_run:
            manifest_file = location / Manifest.FILE_NAME
            content = manifest_file.read()
            manifest_file.remove()
            if content and self._is_recent(path):
                manifest_file.write(content)
                return False
        self._delete(location)
        self._delete(self.store.usage_mark(location))
        self.removed_uris.append(location.uri)
        self.freed_bytes += sum(file.size for file in self.manifests[path].files.values())
        return True

    def _remove_unfinished_uploads(self, paths: list[str]) -> None:
        for path in paths:
            location = self.store.root / path
            if (location.modified() or 0) < self.grace_start and not self._load_manifest(path):
                self.abandoned += 1
                self._delete(location)

    def _remove_partial_files(self) -> None:
        """Remove what a killed process had begun to write under a hidden name. Object storage has no such files."""
        root = self.store.root
        repositories = [Ledger(self.store, pipeline).repository for pipeline in (root / "promotions").children()]
        for folder in [
            *(root / name for name in ("used", "history", "promotions", "dags", HINTS_FOLDER)),
            *repositories,
        ]:
            for path in list(folder.local.rglob(".*.partial")) if folder.local else []:
                if (Location(str(path)).modified() or 0) < self.grace_start:
                    self.abandoned += 1
                    self._delete(Location(str(path)))

    def _remove_old_task_results(self) -> None:
        for dag in (self.store.root / "dags").children():
            self._remove_old_files_in(self.store.root / "dags" / dag / "runs")

    def _remove_old_files_in(self, folder: Location) -> None:
        for name in folder.children():
            if ((folder / name).modified() or 0) < self.keep_since:
                self._delete(folder / name)

    def _delete(self, location: Location) -> None:
        if self.dry_run:
            return
        location.remove()
        key_folder = location.parent.local
        if key_folder and ARTIFACT_PATH.search(location.uri):
            with contextlib.suppress(OSError):  # Another attempt is still in it.
                key_folder.rmdir()
