"""A stage's forerunner: its latest result with the same settings on other data, whose samples it may take over.

A small file under `latest/` names each. It is only a hint: the stage matches samples by their content, so a
forerunner that is missing, pruned or of an unrelated dataset costs time and changes no result.
"""

import contextlib
import re

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.store.artifact import ARTIFACT_PATH, Artifact
from airflow_plugin.core.store.inputs import InputFetcher, LocalInput
from airflow_plugin.core.store.locations import Location
from airflow_plugin.core.store.store import Store

HINTS_FOLDER = "latest"


class Forerunners:
    def __init__(self, store: Store, family: str, data: LocalInput) -> None:
        """`family` is a digest of all that decides the result of one sample."""
        self._store = store
        source = data.manifest.inputs.get("source", data.origin) if data.manifest else data.origin
        # Data from the same place is the best guess. Any other serves a dataset that gets a new folder each day.
        self._hints = [store.root / HINTS_FOLDER / digest_json([family, uri])[:32] for uri in (source.uri, None)]

    def fetch(self, fetcher: InputFetcher, needed_file: str) -> LocalInput | None:
        """Return the forerunner, if there is one that is whole and has the file that matches samples."""
        for hint in self._hints:
            with contextlib.suppress(InputError):
                path = _path_in(hint)
                if path and needed_file in self._store.open_path(path).manifest.files:
                    return fetcher.fetch("forerunner", (self._store.root / path).uri)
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
