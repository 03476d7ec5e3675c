"""What a stage is given, and how it talks back."""

import time
from collections.abc import Callable
from pathlib import Path

from pydantic import PrivateAttr

from airflow_plugin.core.base.values import Json, Value
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.documents.history import Night, OwnNight, Promotion
from airflow_plugin.core.documents.labels import LabelsFile
from airflow_plugin.core.documents.model import Recipe
from airflow_plugin.core.documents.repair import Repair
from airflow_plugin.core.documents.verdict import Origins
from airflow_plugin.core.store.inputs import LocalInput

_PROGRESS_INTERVAL_SECONDS = 0.2


class JobContext(Value):
    """What an action found out for its stage, which cannot reach the store itself."""

    last_good: Night | None = None
    promoted: Promotion | None = None
    """For the gate: the pipeline's last night that passed, and the model that it ships."""
    last_good_before: Night | None = None
    """For the gate: the last night that passed on an earlier date."""
    origins: Origins = Origins()
    libraries: dict[str, str] = {}
    """For the gate: what its report calls the model and the data, and the libraries that the earlier stages ran on."""
    own_night: OwnNight | None = None
    withdrawn: list[str] = []
    """For the gate: what that model scored on its own night, and the digests of the models that were rolled back."""
    measuring_from_the_run: list[str] = []
    limits_from_the_run: list[str] = []
    """For the gate: the run's parameters that chose what was measured, and the limits that they set."""
    authors_limits: Json | None = None
    """For the gate: its arguments as the author would have had them, if all of those are known."""
    keeps_samples: bool = True
    """For the gate and `evaluate`: whether a stored page may show samples."""
    is_in_python: bool = False
    """For the gate: whether its report should spell options as a DAG does."""
    repair: Repair | None = None
    """For the gate: the search that chose the candidate, if one did."""
    last_recipe: Recipe | None = None
    """For `repair`: the recipe of the pipeline's last good night."""
    labels: list[LabelsFile] = []
    """For `evaluate`: those that the store remembers, from the oldest on."""
    staged_version: int | None = None
    """For `serve`: the version that was put into a standing server's repository."""
    owner_pid: int | None = None
    """For `serve`: the process that the server must not outlive."""


class Event(Value):
    """One line from a stage's process to its parent. Exactly one of the first four fields is set."""

    note: str | None = None
    progress: tuple[float, float | None, str] | None = None
    """What is done, the total if it is known, and their unit."""
    answer: Json | None = None
    error: str | None = None
    is_bad_input: bool = False


def _ignore(event: Event) -> None:
    pass


class Job(Value):
    inputs: dict[str, LocalInput]
    output: Path
    """An empty folder. What the stage leaves here becomes the artifact."""
    scratch: Path
    checkpoints: Path
    """A folder that is kept for the next attempt with the same key. The stage creates it if it wants it."""
    earlier_result: LocalInput | None = None
    """An earlier result with the same settings, from which samples with the same content may be taken."""
    file_digests: dict[str, str] = {}
    """Those of the data's files by path, so that one which an earlier result holds need not be read."""
    tools: Path
    server_binary: str | None = None
    credentials: Credentials = Credentials()
    target_identity: dict[str, str] = {}
    """That of the spec's target, as it went into the key."""
    context: JobContext = JobContext()
    notes: list[str] = []

    _emit: Callable[[Event], None] = PrivateAttr(default_factory=lambda: _ignore)
    _last_progress: float = PrivateAttr(default=0.0)

    def send_events_to(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit

    def note(self, text: str) -> None:
        """Tell the user something, now and in the summary."""
        if text not in self.notes:
            self.notes.append(text)
            self.tell(text)

    def tell(self, text: str) -> None:
        """Tell the user something now, which the summary need not keep."""
        self._emit(Event(note=text))

    def without_notes(self, **folders: Path) -> "Job":
        """Return a job for one step of this one, with other folders, which reports only its progress."""
        step = self.model_copy(update={"notes": [], **folders})
        step.send_events_to(lambda event: self._emit(event) if event.progress else None)
        return step

    def progress(self, done: float, total: float | None, unit: str = "samples") -> None:
        """Report how far the stage is. It is cheap enough to call for every sample."""
        if time.monotonic() - self._last_progress > _PROGRESS_INTERVAL_SECONDS or done == total:
            self._last_progress = time.monotonic()
            self._emit(Event(progress=(done, total, unit)))


class Delivery(Value):
    """A result, and the path that it should be written to."""

    result: LocalInput
    kind: str
    """The kind of artifact that it is. A model may also be a plain file."""
    path: Path
    dequantize: bool = False
    only_facts: bool = False
    """Of a model, write only its model.json, into the folder `path`."""
    with_samples: bool = False
    """Whether a report may show samples."""


class StageRequest(Value):
    """One line from the parent to a stage's process: a job to run, a result to deliver, or a target to identify."""

    stage: str | None = None
    spec: Json = {}
    job: Job | None = None
    delivery: Delivery | None = None
    identify_with: Credentials | None = None
    """Asks for the identity of the target in `spec`."""
    import_path: list[str] = []
    """Where the parent would look for the user's modules, such as the DAG folder."""
