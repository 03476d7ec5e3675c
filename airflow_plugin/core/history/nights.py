"""Every verdict of a pipeline, as one small immutable file each."""

import datetime
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.store import Store, new_attempt_name
from airflow_plugin.core.documents.base import Document, Value
from airflow_plugin.core.history.changes import Change, Provenance
from airflow_plugin.core.specs.base import NAME_PATTERN
from airflow_plugin.core.wording.errors import InputError

_FILE = re.compile(r"(?P<date>\d{4}-\d\d-\d\d)_[0-9T]+-[0-9a-f]+_(?P<outcome>accepted|rejected)\.json")


def today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


def pipeline_folder(base: Location, pipeline: str) -> Location:
    if not re.fullmatch(NAME_PATTERN, pipeline):
        raise InputError(f'pipeline is "{pipeline}", but it may hold only letters, digits, "_", "." and "-"')
    return base / pipeline


@dataclass(frozen=True)
class AirflowRun:
    """The Airflow run that a stage belongs to, if any."""

    dag_id: str | None = None
    run_id: str | None = None
    date: datetime.date | None = None
    backfill: bool = False

    def last_visible(self, date: datetime.date) -> str:
        """A backfill looks only at earlier dates. Any other run also sees the earlier runs of its own."""
        return str(date - datetime.timedelta(days=self.backfill))


class Figures(Value):
    samples: int | None = None
    reference_top1: float | None = None
    candidate_top1: float | None = None
    drop: float | None = None
    drop_lower: float | None = None
    drop_upper: float | None = None
    budget: float | None = None
    baseline_drop: float | None = None
    agreement: float | None = None
    sqnr_db: float | None = None
    size_bytes: int | None = None
    p50_ms: float | None = None
    p99_ms: float | None = None
    samples_per_second: float | None = None


class Night(Document):
    FORMAT = "quantgate.night"

    pipeline: str
    date: str
    verdict: str
    accepted: bool
    reason: str
    figures: Figures
    provenance: Provenance
    changes: list[Change]
    artifact: str
    """The verdict's path within the store."""
    dag_id: str | None = None
    run_id: str | None = None


def pipelines(store: Store) -> list[str]:
    return (store.root / "history").children()


@lru_cache(maxsize=20_000)
def _read(location: Location) -> Night | None:
    content = location.read()
    return None if content is None else Night.parse(content, location)


class History:
    """A file's name holds its date and outcome, so one listing answers most questions."""

    def __init__(self, store: Store, pipeline: str) -> None:
        self._folder = pipeline_folder(store.root / "history", pipeline)

    def add(self, night: Night) -> None:
        outcome = "accepted" if night.accepted else "rejected"
        (self._folder / f"{night.date}_{new_attempt_name()}_{outcome}.json").write(night.to_bytes())

    def _files(self) -> list[re.Match[str]]:
        return [match for name in self._folder.children() if (match := _FILE.fullmatch(name))]

    def last_good(self, up_to: str) -> Night | None:
        good = [file[0] for file in self._files() if file["date"] <= up_to and file["outcome"] == "accepted"]
        return _read(self._folder / good[-1]) if good else None

    def on(self, date: str) -> list[Night]:
        """Every run of that date, oldest first."""
        return list(filter(None, (_read(self._folder / file[0]) for file in self._files() if file["date"] == date)))

    def nights(self, *, every_run: bool = False) -> list[Night]:
        """Oldest first. Without `every_run`, only the last run of each date."""
        names = {file[0] if every_run else file["date"]: file[0] for file in self._files()}
        locations = [self._folder / name for name in names.values()]
        if self._folder.local:
            return list(filter(None, map(_read, locations)))
        with ThreadPoolExecutor(16) as pool:
            return list(filter(None, pool.map(_read, locations)))
