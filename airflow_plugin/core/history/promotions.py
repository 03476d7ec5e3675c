"""Which model a pipeline ships: a ledger in the store, and numbered versions that a server can watch.

An entry is claimed by creating the next file exclusively, so racing runs take turns. The version's folder
follows, and whoever finds it missing finishes it.
"""

import bisect
import contextlib
import tempfile
from pathlib import Path

from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.artifacts.repository import MODEL_FILES, publish, versions
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.base import Document
from airflow_plugin.core.history.nights import pipeline_folder
from airflow_plugin.core.runtimes.model_files import identify
from airflow_plugin.core.wording.errors import InputError


class Promotion(Document):
    FORMAT = "quantgate.promotion"

    version: int
    date: str
    """Never earlier than that of the entry before."""
    model_digest: str
    model: str
    verdict: str
    """These two are paths within the store."""
    new_version: bool = True
    """False where a later night passed the same model, which a backfill must then not replace."""
    restores: int | None = None
    """After a rollback, the earlier version that this one repeats."""
    withdrawn: list[str] = []  # noqa: RUF012
    """Digests of the models that were rolled back, and that no run promotes again."""
    run_id: str | None = None


class Ledger:
    def __init__(self, store: Store, pipeline: str) -> None:
        self._store, self._pipeline = store, pipeline
        self._folder = pipeline_folder(store.root / "promotions", pipeline)
        promoted = store.locate(store.settings.promoted) if store.settings.promoted else store.root / "promoted"
        self.repository = promoted / pipeline

    def _read(self, name: str) -> Promotion:
        return Promotion.parse((self._folder / name).read() or b"", self._folder / name)

    def entries(self) -> list[Promotion]:
        return [self._read(name) for name in self._folder.children()]

    def latest(self, up_to: str) -> Promotion | None:
        """What was promoted as of that date, by bisection."""
        names = self._folder.children()
        place = bisect.bisect_right(names, up_to, key=lambda name: self._read(name).date)
        return self._read(names[place - 1]) if place else None

    def promote(self, wanted: Promotion) -> tuple[Promotion, str]:
        """The entry that now stands, and why it is not a new version of the wanted model, if it is not."""
        while True:
            count, last = self._settle()
            if last and last.date > wanted.date:
                return last, f"version {last.version} is from a later night, {last.date}, and stays"
            if last and wanted.model_digest in last.withdrawn:
                return last, "this model was rolled back; `quantgate rollback --to-version` brings it back"
            same = last is not None and last.model_digest == wanted.model_digest
            unchanged = f"version {last.version} is this very model" if last and same else ""
            if last and same and last.date == wanted.date:
                retried = last.new_version and last.verdict == wanted.verdict and wanted.run_id is not None
                return last, "" if retried else unchanged
            version = last.version if last and same else self._next_version(last)
            update = {"version": version, "new_version": not same, "withdrawn": last.withdrawn if last else []}
            if self._claim(count, entry := wanted.model_copy(update=update)):
                return entry, unchanged

    def roll_back(self, to_version: int | None) -> Promotion:
        """Publish an earlier model as a new version, since a server takes the highest number."""
        while True:
            count, last = self._settle()
            options = [entry for entry in self.entries() if entry.new_version]
            if last and to_version is None:
                options = [entry for entry in options if entry.model_digest not in (last.model_digest, *last.withdrawn)]
            else:
                options = [entry for entry in options if entry.version == to_version]
            if not (last and options):
                wanted = "no earlier model" if to_version is None else f"no version {to_version}"
                raise InputError(f'the pipeline "{self._pipeline}" has {wanted} to roll back to')
            target = options[-1]
            if target.model_digest == last.model_digest:
                return last
            with self._store.local_copy(self._model(target)):  # It must be whole before anything is claimed.
                withdrawn = sorted({*last.withdrawn, last.model_digest} - {target.model_digest})
                update = {"version": self._next_version(last), "date": last.date, "restores": target.version}
                if self._claim(
                    count, entry := target.model_copy(update=update | {"withdrawn": withdrawn, "run_id": None})
                ):
                    return entry

    def _next_version(self, last: Promotion | None) -> int:
        return max([last.version if last else 0, *versions(self.repository)]) + 1

    def _settle(self) -> tuple[int, Promotion | None]:
        names = self._folder.children()
        if not names:
            return 0, None
        self._publish(last := self._read(names[-1]))
        return int(names[-1].removesuffix(".json")), last

    def _claim(self, count: int, entry: Promotion) -> bool:
        try:
            (self._folder / f"{count + 1:08d}.json").write(entry.to_bytes(), exclusive=True)
        except FileExistsError:
            return False
        self._publish(entry)
        return True

    def _model(self, entry: Promotion) -> Artifact:
        return self._store.open((self._store.root / entry.model).uri)

    def _publish(self, entry: Promotion) -> None:
        if set(MODEL_FILES) & set((self.repository / str(entry.version)).children()):
            return
        with self._store.local_copy(self._model(entry)) as folder, tempfile.TemporaryDirectory() as copy:
            identify(folder, entry.model).copy_to(Path(copy, "version"))
            with contextlib.suppress(FileExistsError):  # Another run has just done the same.
                publish(Path(copy, "version"), self.repository, entry.version, resume=True)
