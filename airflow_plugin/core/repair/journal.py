"""What a search has measured so far, kept so that the next attempt after a kill measures none of it again."""

import time
from pathlib import Path

from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.documents.repair import Trial

_FILE_NAME = "journal.json"


class Entries(Value):
    """The search follows from these alone, so starting it again with them leads to where it was."""

    trials: list[Trial] = []
    effects: dict[str, float] = {}
    """Each probe's result, by its recipe as JSON."""
    unusable: list[str] = []
    """The recipes that could not be built or run."""
    collapsed_channels: dict[str, list[int]] = {}
    """Those of the plain model's outputs."""
    seconds: float = 0


class Journal:
    def __init__(self, folder: Path) -> None:
        self._file = Location(str(folder / _FILE_NAME))
        content = self._file.read()
        self.entries = Entries.model_validate_json(content) if content else Entries()
        self._started = time.monotonic() - self.entries.seconds

    @property
    def seconds(self) -> float:
        """The time that the search has taken, over all of its attempts."""
        return time.monotonic() - self._started

    def save(self) -> None:
        self.entries.seconds = self.seconds
        self._file.write(self.entries.model_dump_json().encode())
