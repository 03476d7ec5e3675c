"""One use of a command or an operator: all that goes in beside its spec, and the result that comes back."""

import datetime
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.execution.launcher import Launcher, LocalLauncher
from airflow_plugin.core.execution.reporter import Reporter


def today_in_utc() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


@dataclass(frozen=True)
class AirflowRun:
    """The DAG run that a task belongs to. For a command, every field is empty."""

    dag_id: str | None = None
    run_id: str | None = None
    date: datetime.date | None = None
    backfill: bool = False

    def last_visible_date(self, night: datetime.date) -> str:
        """Return the latest date in the history, as YYYY-MM-DD, that this night may be compared with.

        A backfill redoes its night, so it sees only earlier dates. Any other run also sees earlier runs of its date.
        """
        return str(night - datetime.timedelta(days=1) if self.backfill else night)


@dataclass(frozen=True)
class Invocation:
    store: Store
    reporter: Reporter = field(default_factory=Reporter)
    launcher: Launcher = field(default_factory=LocalLauncher)
    reuse: bool | None = None
    """True reuses any stored result, and False none. None reuses one unless the user's code made it."""
    untrusted: Collection[str] = ()
    """The names of the arguments whose values came from a run's parameters. `untrusted.py` limits them."""
    authors_values: Mapping[str, object] = field(default_factory=dict)
    """What those arguments would have been without the run's parameters, where that is known."""
    credentials: Credentials = field(default_factory=Credentials)
    airflow_run: AirflowRun = field(default_factory=AirflowRun)
    output: Path | None = None
    """Where a command's `--output` wants a copy of the result."""


@dataclass(frozen=True)
class Result:
    """What an invocation gives back."""

    summary: Json
    """The JSON of one of the `Summary` classes, with a stage's `notes`."""
    artifact: Artifact | None = None
    reused: bool = False

    @property
    def uri(self) -> str | None:
        return self.artifact.uri if self.artifact else None

    def to_json(self) -> Json:
        return {"uri": self.uri, "reused": self.reused, "summary": self.summary}
