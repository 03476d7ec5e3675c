"""What a stage is given, and how it talks back."""

import time
from collections.abc import Callable
from pathlib import Path

from pydantic import Field, PrivateAttr

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.documents.base import Json, Value


class Credentials(Value):
    """How to reach a server. It travels over a pipe, and is never stored."""

    target: str | None = None
    tls: bool = False
    ca_certificate: str | None = None
    token: str | None = Field(default=None, repr=False)
    repository: str | None = None


class Job(Value):
    inputs: dict[str, LocalInput]
    output: Path
    """Empty at the start. What the stage leaves here becomes the artifact."""
    scratch: Path
    checkpoints: Path
    """Kept for the next attempt with the same key. The stage creates it if it wants it."""
    tools: Path
    server_binary: str | None = None
    credentials: Credentials = Field(default_factory=Credentials)
    context: Json = Field(default_factory=dict)
    """What the parent looked up for this stage in the store."""
    notes: list[str] = Field(default_factory=list)

    _listeners: list[Callable[[Json], None]] = PrivateAttr(default_factory=list)
    _last_progress: float = PrivateAttr(default=0.0)

    def listen(self, emit: Callable[[Json], None]) -> None:
        self._listeners.append(emit)

    def _emit(self, event: Json) -> None:
        for listener in self._listeners:
            listener(event)

    def note(self, text: str) -> None:
        """Tell the user something, now and in the summary."""
        if text not in self.notes:
            self.notes.append(text)
            self._emit({"note": text})

    def progress(self, done: float, total: float | None, unit: str = "samples") -> None:
        if time.monotonic() - self._last_progress > 0.2 or done == total:
            self._last_progress = time.monotonic()
            self._emit({"done": done, "total": total, "unit": unit})
