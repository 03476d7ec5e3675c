"""The models and versions in the embedded server's repository folder, loaded as they appear."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path

from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.backends.table import identify_model
from airflow_plugin.core.base.errors import first_line
from airflow_plugin.core.serving.embedded.servable import Servable, read_warmup_requests
from airflow_plugin.core.serving.embedded.workers import Capacity
from airflow_plugin.core.serving.protocols.tensorflow_serving import VersionState
from airflow_plugin.core.store.listing import EXTRA_ASSETS, version_folders
from airflow_plugin.core.store.locations import Location


@dataclass(frozen=True)
class Version:
    state: VersionState
    servable: Servable | None = None
    error: str = ""
    files_at_failure: frozenset[object] = frozenset()


class LoadedVersions:
    def __init__(self, repository: Path, options: RuntimeOptions, capacity: Capacity, max_per_model: int) -> None:
        self._repository, self._options, self._capacity = Location(str(repository)), options, capacity
        self._max_per_model = max_per_model
        self.models: dict[str, dict[int, Version]] = {}
        """Each model's dict is replaced whole, so requests read it without a lock."""

    def servables(self, name: str) -> dict[int, Servable]:
        return {number: version.servable for number, version in self.models.get(name, {}).items() if version.servable}

    def has_failures(self) -> bool:
        return any(version.error for versions in self.models.values() for version in versions.values())

    def refresh(self) -> None:
        """Load each model's highest versions, and only then retire the others, so that one is always in service."""
        for name in {*self._repository.children(), *self.models}:
            folders = {number: Path(folder.uri) for number, folder in version_folders(self._repository / name).items()}
            in_service = self._load_highest(name, folders)
            for number, version in self.models.get(name, {}).items():
                if version.servable and number not in in_service:
                    self._set(name, number, Version(VersionState.END))
                    version.servable.close()
                elif version.error and number not in folders:
                    self._set(name, number, Version(VersionState.END))

    def _load_highest(self, name: str, folders: dict[int, Path]) -> list[int]:
        in_service: list[int] = []
        for number in sorted(folders, reverse=True):
            if len(in_service) == self._max_per_model:
                break
            if _needs_loading(self.models.get(name, {}).get(number), folders[number]):
                self._set(name, number, Version(VersionState.LOADING))
                self._set(name, number, self._load(folders[number]))
            if self.models[name][number].servable:
                in_service.append(number)
        return in_service

    def _set(self, name: str, number: int, version: Version) -> None:
        self.models[name] = {**self.models.get(name, {}), number: version}

    def _load(self, folder: Path) -> Version:
        servable, files = None, _file_states(folder)
        try:
            model = identify_model(folder, folder)
            signature = self._options.signature
            servable = Servable(model.format, model.open(self._options), self._capacity, signature)
            # The warm-up requests were written for the signature that the model was exported with.
            for request in [] if signature else read_warmup_requests(folder / EXTRA_ASSETS):
                servable.predict(request).response()
        except Exception as error:  # One broken model must not take the others down.
            if servable:
                servable.close()
            print(f"cannot load {folder}: {error}", file=sys.stderr)
            return Version(VersionState.END, error=first_line(error), files_at_failure=files)
        print(f"loaded {folder}", file=sys.stderr)
        return Version(VersionState.AVAILABLE, servable)


def _needs_loading(version: Version | None, folder: Path) -> bool:
    """A version that failed is tried again once its files change, since it may have been half copied."""
    if version is None:
        return True
    if version.error:
        return version.files_at_failure != _file_states(folder)
    return version.servable is None


def _file_states(folder: Path) -> frozenset[object]:
    with contextlib.suppress(OSError):
        return frozenset((path, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*"))
    return frozenset()
