"""A pipeline's history: every verdict that it has had, as one small file each, which never changes."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.artifacts.store import Store, new_attempt_name
from airflow_plugin.core.documents.night import Night
from airflow_plugin.core.specs.base import NAME_PATTERN
from airflow_plugin.core.wording.errors import InputError

_FILE_NAME = re.compile(r"(?P<date>\d{4}-\d\d-\d\d)_[0-9T]+-[0-9a-f]+_(?P<outcome>accepted|rejected)\.json")


def pipeline_folder(base: Location, pipeline: str) -> Location:
    if not re.fullmatch(NAME_PATTERN, pipeline):
        raise InputError(f'pipeline is "{pipeline}", but it may hold only letters, digits, "_", "." and "-"')
    return base / pipeline


def list_pipelines(store: Store) -> list[str]:
    return (store.root / "history").children()


@functools.lru_cache(maxsize=20_000)
def _read_night(location: Location) -> Night | None:
    content = location.read()
    return None if content is None else Night.parse(content, location)


class _NightFile(NamedTuple):
    name: str
    date: str
    accepted: bool


class History:
    """A file's name holds its date and outcome, so one listing answers most questions."""

    def __init__(self, store: Store, pipeline: str) -> None:
        self._folder = pipeline_folder(store.root / "history", pipeline)

    def add(self, night: Night) -> None:
        outcome = "accepted" if night.accepted else "rejected"
        (self._folder / f"{night.date}_{new_attempt_name()}_{outcome}.json").write(night.to_bytes())

    def last_good(self, up_to: str) -> Night | None:
        """Return the latest accepted verdict of that date or an earlier one."""
        good = [file for file in self._files() if file.accepted and file.date <= up_to]
        return _read_night(self._folder / good[-1].name) if good else None

    def on(self, date: str) -> list[Night]:
        """Return every run of that date, oldest first."""
        return self._read([file for file in self._files() if file.date == date])

    def nights(self, *, every_run: bool = False) -> list[Night]:
        """Return the nights, oldest first. Without `every_run`, only the last run of each date counts."""
        files = self._files()
        return self._read(files if every_run else list({file.date: file for file in files}.values()))

    def _files(self) -> list[_NightFile]:
        matches = filter(None, map(_FILE_NAME.fullmatch, self._folder.children()))
        return [_NightFile(match[0], match["date"], match["outcome"] == "accepted") for match in matches]

    def _read(self, files: list[_NightFile]) -> list[Night]:
        locations = [self._folder / file.name for file in files]
        if self._folder.local:
            return list(filter(None, map(_read_night, locations)))
        with ThreadPoolExecutor(16) as pool:  # Each read waits for the network.
            return list(filter(None, pool.map(_read_night, locations)))
