"""The history as a list of nights, each with the version that it shipped, for `quantgate history`."""

import datetime
from dataclasses import dataclass

from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.documents.night import Night
from airflow_plugin.core.history.nights import History, list_pipelines
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.wording.errors import InputError, quoted


@dataclass(frozen=True)
class ListedNight:
    night: Night
    uri: str | None
    """The verdict's artifact."""
    version: int | None
    rolled_back: bool

    def to_json(self) -> Json:
        return {
            **self.night.model_dump(include={"pipeline", "date", "verdict", "accepted", "reason", "run_id"}),
            **self.night.figures.to_json(),
            **self.night.figures.any_tasks_metric(),
            "changed": [change.what for change in self.night.changes],
            "warnings": self.night.warnings,
            "version": self.version,
            "rolled_back": self.rolled_back,
            "uri": self.uri,
        }


def known_history(store: Store, pipeline: str) -> History:
    pipelines = list_pipelines(store)
    if pipeline not in pipelines:
        raise InputError(f'the store {store.root} has no pipeline "{pipeline}"; it has {quoted(pipelines)}')
    return History(store, pipeline)


def list_nights(store: Store, pipeline: str, since: datetime.date | None, every_run: bool) -> list[ListedNight]:
    nights = known_history(store, pipeline).nights(every_run=every_run)
    entries = Ledger(store, pipeline).entries()
    promotions = [entry for entry in entries if entry.restores is None]
    version_by_verdict = {entry.verdict: entry.version for entry in promotions}
    # A second run that passes the same model on the same date adds no entry of its own.
    version_by_date_and_model: dict[tuple[str, str | None], int] = {
        (entry.date, entry.model_digest): entry.version for entry in promotions
    }
    listed = []
    for night in nights:
        if since and night.date < str(since):
            continue
        version = version_by_verdict.get(night.artifact)
        if version is None and night.accepted:
            version = version_by_date_and_model.get((night.date, night.provenance.candidate))
        rolled_back = version is not None and night.provenance.candidate in entries[-1].withdrawn
        listed.append(
            ListedNight(night, (store.root / night.artifact).uri if night.artifact else None, version, rolled_back)
        )
    return listed
