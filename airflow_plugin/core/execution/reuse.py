"""Reusing results. All of it follows from a stage's identity, which is everything but the inputs that decides one.

- With the inputs' digests, the identity gives the result's key, under which its checkpoints lie too.
- With the inputs' URLs, it names a file under `seen/`. That spares a worker every download from object storage, for
  as long as the storage lists the very objects that were read then.
- Without the data, it names a file under `latest/`, which leads to an earlier result whose samples may be taken over.

Both files are only hints. One that is missing or stale costs time, and changes no result.
"""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from airflow_plugin.core.backends.format import ModelFormat
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.tools import tool_versions
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.manifest import INSTRUCTIONS, InputOrigin, Listing, SeenObjects
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.execution.launcher import Environment
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.store.artifact import ARTIFACT_PATH, Artifact
from airflow_plugin.core.store.inputs import InputFetcher, LocalInput, listing_of
from airflow_plugin.core.store.locations import Location, RemoteLocation
from airflow_plugin.core.store.store import Store

HINTS_FOLDER = "latest"


@dataclass(frozen=True)
class Identity:
    spec: Spec
    versions: dict[str, str]
    environment: Environment

    @classmethod
    def of(
        cls, spec: Spec, formats: Iterable[ModelFormat], invocation: Invocation, target: Mapping[str, str] | None = None
    ) -> "Identity":
        """A runtime that rounds by the machine counts only where its format is among those that the stage may meet."""
        particular = [library for model_format in formats for library in model_format.rounds_by_machine_with]
        environment = invocation.launcher.describe([*spec.LIBRARIES, *particular])
        versions = environment.libraries | tool_versions(invocation.store.settings.tools, spec.TOOLS)
        versions |= {f"the target's {name}": value for name, value in (target or {}).items()}
        return cls(spec, versions | ({INSTRUCTIONS: environment.instructions} if particular else {}), environment)

    def key(self, inputs: Mapping[str, object], without: Collection[str] = ()) -> str:
        settings = {name: value for name, value in self.spec.deciding_settings().items() if name not in without}
        deciding = [
            self.spec.COMMAND,
            self.spec.REVISION,
            settings,
            inputs,
            self.versions,
            self.environment.architecture,
        ]
        return digest_json(deciding)[:32]

    def key_of_one_sample(self, inputs: Mapping[str, InputOrigin]) -> str:
        """Libraries choose their kernels by the processor, and one result must not mix the rounding of two."""
        model = {
            name: inputs[name].digest for name in ("model", "weights") if name in inputs and self.spec.RUNS_THE_MODEL
        }
        return self.key(
            {**model, "processor": [self.environment.host.processor, self.environment.instructions]}, ["count"]
        )


class EarlierResults:
    def __init__(self, store: Store, family: str, data: LocalInput) -> None:
        self._store = store
        source = data.manifest.inputs.get("source", data.origin) if data.manifest else data.origin
        # Data from the same place is the best guess. Any other serves a dataset that gets a new folder each day.
        self._hints = [store.root / HINTS_FOLDER / digest_json([family, uri])[:32] for uri in (source.uri, None)]

    def fetch(self, fetcher: InputFetcher, needed_file: str) -> LocalInput | None:
        """Return an earlier result, if there is one that is whole and has the file that matches samples."""
        for hint in self._hints:
            with contextlib.suppress(InputError):
                path = _path_in(hint)
                if path and needed_file in self._store.open_path(path).manifest.files:
                    return fetcher.fetch("earlier_result", (self._store.root / path).uri)
        return None

    def follow_with(self, artifact: Artifact) -> None:
        for hint in self._hints:
            hint.write(str(artifact.path_in_store).encode())


def all_hints(store: Store) -> dict[Location, str]:
    """Return each hint with the path of the artifact that it names."""
    hints = [store.root / HINTS_FOLDER / name for name in (store.root / HINTS_FOLDER).children()]
    paths = {hint: _path_in(hint) for hint in hints if re.fullmatch("[0-9a-f]{32}", hint.name)}
    return {hint: path for hint, path in paths.items() if path}


def _path_in(hint: Location) -> str | None:
    text = (hint.read() or b"").decode(errors="replace")
    return text if ARTIFACT_PATH.fullmatch(text) else None


class LastListing:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._file = store, store.listings_folder / name

    def unchanged_result(self) -> tuple[Artifact, dict[str, InputOrigin]] | None:
        with contextlib.suppress(InputError):  # There is no such file, or its result was pruned.
            seen = SeenObjects.parse(self._file.read() or b"", self._file)
            paths = [seen.artifact, *(origin.artifact for origin in seen.inputs.values() if origin.artifact)]
            artifacts = [self._store.open_path(path) for path in paths if ARTIFACT_PATH.fullmatch(path)]
            for artifact in artifacts:  # The marks come before the check, so that pruning sees them or is seen.
                self._store.mark_used(artifact)
            # A store that was copied brings along listings of the original's objects.
            listed = {listing.uri for listing in seen.listings}
            is_of_this_store = len(artifacts) == len(paths) and artifacts[0].uri in listed
            if is_of_this_store and all(map(self._is_as_it_was, seen.listings)):
                return artifacts[0], seen.inputs
        return None

    def keep(self, result: Artifact, inputs: dict[str, InputOrigin], listings_of_inputs: list[Listing]) -> None:
        listings = [*listings_of_inputs, *(listing_of(part.location) for part in (result, *result.members()))]
        with contextlib.suppress(InputError):  # The store is read-only.
            self._file.write(
                SeenObjects(artifact=str(result.path_in_store), inputs=inputs, listings=listings).to_bytes()
            )

    def _is_as_it_was(self, listing: Listing) -> bool:
        location = self._store.locate(listing.uri)
        return isinstance(location, RemoteLocation) and listing_of(location, listing.beside) == listing
