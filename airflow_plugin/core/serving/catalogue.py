"""The models and versions of a repository folder, loaded as they appear."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.data.protobuf.builder import message
from airflow_plugin.core.data.record_framing import read_runs
from airflow_plugin.core.runtimes.model_files import identify
from airflow_plugin.core.runtimes.opening import open_runtime
from airflow_plugin.core.runtimes.runtime import Options
from airflow_plugin.core.serving.protocol import AVAILABLE, END, LOADING, StatusError, invalid
from airflow_plugin.core.serving.servable import Capacity, Servable
from airflow_plugin.core.wording.errors import first_line


@dataclass(frozen=True)
class Version:
    state: int
    servable: Servable | None = None
    error: str = ""
    failed_files: frozenset[object] = frozenset()


def _files(folder: Path) -> frozenset[object]:
    """Differs once a file in the folder does."""
    with contextlib.suppress(OSError):
        return frozenset((path, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*"))
    return frozenset()


class Catalogue:
    def __init__(self, root: Path, options: Options, capacity: Capacity, loaded_versions: int) -> None:
        self._root, self._options, self._capacity, self._loaded_versions = (root, options, capacity, loaded_versions)
        self.models: dict[str, dict[int, Version]] = {}
        """Each model's dict is replaced whole, so request threads read it without a lock."""

    def refresh(self) -> None:
        """Load new versions, and only then retire old ones. One that failed is tried again when it changes."""
        for name in {*Location(str(self._root)).children(), *self.models}:
            children = Location(str(self._root / name)).children()
            folders = {
                int(child): self._root / name / child for child in children if child.isascii() and child.isdigit()
            }
            kept: list[int] = []
            for number in sorted(folders, reverse=True):
                if len(kept) == self._loaded_versions:
                    break
                known = self.models.get(name, {}).get(number)
                if not (known and (known.servable or (known.error and known.failed_files == _files(folders[number])))):
                    self._set(name, number, Version(LOADING))
                    self._set(name, number, self._load(folders[number]))
                if self.models[name][number].servable:
                    kept.append(number)
            for number, version in self.models.get(name, {}).items():
                if (version.servable and number not in kept) or (version.error and number not in folders):
                    self._set(name, number, Version(END))
                    if version.servable:
                        version.servable.close()

    def _set(self, name: str, number: int, version: Version) -> None:
        self.models[name] = {**self.models.get(name, {}), number: version}

    def _load(self, folder: Path) -> Version:
        servable, files = None, _files(folder)
        try:
            model = identify(folder, folder)
            servable = Servable(model, open_runtime(model, self._options), self._capacity)
            if (warmup := folder / "assets.extra" / "tf_serving_warmup_requests").is_file():
                for record in (payload for run in read_runs(warmup) for payload in run.payloads):
                    if (log := message("PredictionLog").FromString(record.data)).HasField("predict_log"):
                        servable.predict(log.predict_log.request).response()
        except Exception as error:  # One broken model must not take the others down.
            if servable:
                servable.close()
            print(f"cannot load {folder}: {error}", file=sys.stderr)
            return Version(END, error=first_line(error), failed_files=files)
        print(f"loaded {folder}", file=sys.stderr)
        return Version(AVAILABLE, servable)

    def find(self, request: Any) -> tuple[int, Servable]:
        spec = model_spec(request)
        if spec.version_label:
            raise invalid(f"Unrecognized servable version label: {spec.version_label}")
        ready = {number: v.servable for number, v in self.models.get(spec.name, {}).items() if v.servable}
        number = spec.version.value if spec.HasField("version") else max(ready, default=-1)
        if number not in ready:
            asked = f"Specific({spec.name}, {number})" if spec.HasField("version") else f"Latest({spec.name})"
            raise StatusError(grpc.StatusCode.NOT_FOUND, f"Servable not found for request: {asked}")
        return number, ready[number]


def model_spec(request: Any) -> Any:
    if not request.HasField("model_spec"):
        raise invalid("Missing ModelSpec")
    if not request.model_spec.name:
        raise invalid("ModelSpec has no name specified.")
    return request.model_spec
