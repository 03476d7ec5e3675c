"""Remove what is old and that nothing needs. The history's entries are small, and always stay.

A store can be any folder, so nothing is removed unless its name or its content shows that Quantgate wrote it.
"""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.temporary import abandoned_temporary_folders
from airflow_plugin.core.documents.base import NewerFormatError, Summary
from airflow_plugin.core.documents.manifest import Manifest
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.reuse import HINTS_FOLDER, all_hints
from airflow_plugin.core.history.dag_results import results_by_run
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.options.spec import NAME_PATTERN
from airflow_plugin.core.stages.prune.spec import PruneSpec
from airflow_plugin.core.store.artifact import ARTIFACT_PATH, ATTEMPT_NAME, attempt_time
from airflow_plugin.core.store.listing import version_folders
from airflow_plugin.core.store.locations import Location
from airflow_plugin.core.store.onnx_files import stays_inside
from airflow_plugin.core.store.store import Store

_REMOVAL_FILE = "being-removed.json"
"""A manifest's name while its artifact is removed, from which the next pass finishes the work of a killed one."""
_PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
_URIS_LISTED = 1000


class PruneSummary(Summary):
    dry_run: bool
    removed: int
    kept: int
    abandoned: int
    """Folders of work that was never finished."""
    freed_bytes: int
    uris: list[str]
    """All that a dry run would remove, or the first 1,000 of what was removed. The artifacts come first."""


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
    removed_artifacts: set[str] = field(default_factory=set)
    abandoned: int = 0
    freed_bytes: int = 0

    def run(self) -> PruneSummary:
        unfinished = [path for path in self._attempts() if not self._load_manifest(path)]
        self._remove_old_artifacts()
        self._remove_unfinished_attempts(unfinished)
        self._remove_abandoned(self.store.workspaces.abandoned(self.grace_start))
        self._remove_abandoned(Location(str(folder)) for folder in abandoned_temporary_folders())
        self._remove_abandoned(self._partial_files())
        self._remove_what_tells_of_removed_artifacts()
        for files in [*results_by_run(self.store), *([file] for file in self.store.own_listings())]:
            self._remove_if_all_are_old(files)
        return PruneSummary(
            dry_run=self.dry_run,
            removed=len(self.removed_artifacts),
            kept=len(self.manifests) - len(self.removed_artifacts),
            abandoned=self.abandoned,
            freed_bytes=self.freed_bytes,
            uris=self.removed_uris if self.dry_run else self.removed_uris[:_URIS_LISTED],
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

    def _ledgers(self) -> list[Ledger]:
        names = (self.store.root / "promotions").children()
        return [Ledger(self.store, name) for name in names if re.fullmatch(NAME_PATTERN, name)]

    def _promoted(self) -> Iterator[str]:
        """Yield the model and verdict of each pipeline's current version, and of those still in its repository."""
        for ledger in self._ledgers():
            entries, published = ledger.entries(), version_folders(ledger.repository)
            # Without even the current version, this is not the repository that the pipeline publishes to.
            is_published_elsewhere = bool(entries) and entries[-1].version not in published
            for entry in entries:
                may_be_served = entry.new_version and (is_published_elsewhere or entry.version in published)
                if may_be_served or entry is entries[-1]:
                    yield from (entry.model, entry.verdict, entry.first_verdict or entry.verdict)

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
            (location / _REMOVAL_FILE).write(self.manifests[path].to_bytes())
            original = (location / Manifest.FILE_NAME).read()
            (location / Manifest.FILE_NAME).remove()
            if original and self._is_recent(path):
                (location / Manifest.FILE_NAME).write(original)
                (location / _REMOVAL_FILE).remove()
                return False
        self._remove_listed_files(location, self.manifests[path])
        self.removed_artifacts.add(path)
        return True

    def _remove_listed_files(self, attempt: Location, manifest: Manifest) -> None:
        """Leave whatever a user has put beside them, such as a converted copy of a model."""
        self.removed_uris.append(attempt.uri)
        self.freed_bytes += sum(file.size for file in manifest.files.values())
        if self.dry_run:
            return
        for name in filter(stays_inside, manifest.files):
            (attempt / name).remove()
        attempt.remove_empty_folders()
        if attempt.children() == [_REMOVAL_FILE]:  # Otherwise it stays, so that no later pass takes all for its own.
            (attempt / _REMOVAL_FILE).remove()
            attempt.remove_empty_folders()

    def _remove_unfinished_attempts(self, paths: list[str]) -> None:
        for path in paths:
            attempt = self.store.root / path
            if (attempt.modified() or 0) >= self.grace_start or self._load_manifest(path):
                continue
            if content := (attempt / _REMOVAL_FILE).read():
                manifest = Manifest.parse(content, attempt / _REMOVAL_FILE)
                manifest.files = {name: file for name, file in manifest.files.items() if (attempt / name).modified()}
                if manifest.files or attempt.children() == [_REMOVAL_FILE]:
                    self.abandoned += 1
                    self._remove_listed_files(attempt, manifest)
            else:
                self._remove_abandoned([attempt])
                if not self.dry_run:
                    attempt.remove_empty_folders()

    def _partial_files(self) -> Iterator[Location]:
        """Yield what a killed process had begun to write under a hidden name. Object storage has no such files."""
        folders = [self.store.root / name for name in ("used", "history", "promotions", "dags", HINTS_FOLDER)]
        folders += [ledger.repository for ledger in self._ledgers()]
        paths = [path for folder in folders if folder.local for path in folder.local.rglob(".*.partial")]
        if root := self.store.root.local:
            paths += root.glob("artifacts/*/*/*/.*.partial")
        for location in (Location(str(path)) for path in paths if _PARTIAL_NAME.fullmatch(path.name)):
            if (location.modified() or 0) < self.grace_start:
                yield location

    def _remove_abandoned(self, locations: Iterable[Location]) -> None:
        for location in locations:
            self.abandoned += 1
            self._remove(location)

    def _remove_what_tells_of_removed_artifacts(self) -> None:
        kept = self.manifests.keys() - self.removed_artifacts
        for hint, path in all_hints(self.store).items():
            if path not in kept and (path in self.removed_artifacts or not self._load_manifest(path)):
                self._remove(hint)
        paths_by_name = {path.rpartition("/")[2]: path for path in self.manifests}
        for name in filter(ATTEMPT_NAME.fullmatch, (self.store.root / "used").children()):
            mark, owner = self.store.root / "used" / name, paths_by_name.get(name)
            if owner in self.removed_artifacts or (owner is None and (mark.modified() or 0) < self.grace_start):
                self._remove(mark)

    def _remove_if_all_are_old(self, files: list[Location]) -> None:
        if files and all((file.modified() or 0) < self.keep_since for file in files):
            for file in files:
                self._remove(file)
            if not self.dry_run:
                files[0].parent.remove_empty_folders()

    def _remove(self, location: Location) -> None:
        self.removed_uris.append(location.uri)
        self.freed_bytes += location.size()
        if not self.dry_run:
            location.remove()
