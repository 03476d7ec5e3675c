"""One use of a command or an operator: all that goes in beside its spec, and the result that comes back."""

import datetime
import getpass
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.documents.history import StageUse
from airflow_plugin.core.documents.manifest import InputOrigin
from airflow_plugin.core.execution.launcher import Launcher
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.store.artifact import Artifact
from airflow_plugin.core.store.store import Store

_BY_THE_SETTINGS = Launcher()
"""Stands for a launcher with the interpreter that the store's settings name."""


def today_in_utc() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


@dataclass(frozen=True)
class AirflowRun:
    """The DAG run that a task belongs to. For a command, every field is empty."""

    dag_id: str | None = None
    run_id: str | None = None
    date: datetime.date | None = None
    backfill: bool = False
    task_id: str | None = None
    map_index: int = -1
    triggered_by: str | None = None

    def night(self, given: datetime.date | None) -> datetime.date:
        """Return the date that a verdict is filed under."""
        return given or self.date or today_in_utc()

    def last_visible_date(self, night: datetime.date) -> str:
        """Return the latest date in the history, as YYYY-MM-DD, that this night may be compared with.

        A backfill redoes its night, so it sees only earlier dates. Any other run also sees earlier runs of its date.
        """
        return str(night - datetime.timedelta(days=1) if self.backfill else night)


@dataclass(frozen=True)
class Invocation:
    store: Store
    reporter: Reporter = field(default_factory=Reporter)
    launcher: Launcher = _BY_THE_SETTINGS
    reuse: bool | None = None
    """True reuses any stored result, and False none. None reuses one unless the user's code made it."""
    untrusted: Collection[str] = ()
    """The names of the arguments whose values came from a run's parameters. `untrusted.py` limits them."""
    authors_values: Mapping[str, object] = field(default_factory=dict)
    """What those arguments would have been without the run's parameters, where that is known."""
    credentials: Credentials = field(default_factory=Credentials)
    airflow_run: AirflowRun = field(default_factory=AirflowRun)
    earlier_stages: Sequence[StageUse] = ()
    """Those of the same check. A task finds those of its run in the store."""
    output: Path | None = None
    """Where a command's `--output` wants a copy of the result."""
    is_in_python: bool = False
    """Whether the user writes options as in a DAG, and not as in a shell."""
    user: str | None = None
    """Who is logged in, where a page makes the call."""

    @property
    def actor(self) -> str:
        """Who acts, as the ledger names them."""
        run = self.airflow_run
        if self.user:
            return f"{self.user}, in Airflow"
        if run.dag_id:
            return f"the DAG {run.dag_id}" + (f", triggered by {run.triggered_by}" if run.triggered_by else "")
        try:
            return f"{getpass.getuser()}, by a command"
        except (KeyError, OSError):  # A container's user may have no name.
            return "a command"

    def __post_init__(self) -> None:
        if self.launcher is _BY_THE_SETTINGS:
            object.__setattr__(self, "launcher", Launcher(self.store.settings.python))


@dataclass(frozen=True)
class Result:
    """What an invocation gives back."""

    summary: Json
    """The JSON of one of the `Summary` classes, with a stage's `notes`."""
    artifact: Artifact | None = None
    reused: bool = False
    inputs: Mapping[str, InputOrigin] = field(default_factory=dict)
    """What a stage was given this time. A reused artifact's manifest tells where the same bytes lay before."""

    @property
    def uri(self) -> str | None:
        return self.artifact.uri if self.artifact else None

    def as_use(self, command: str) -> StageUse:
        path = self.artifact.path_in_store if self.artifact else None
        return StageUse(command=command, artifact=path, inputs=dict(self.inputs))

    def to_json(self) -> Json:
        return {"uri": self.uri, "reused": self.reused, "summary": self.summary}
