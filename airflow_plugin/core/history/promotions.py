"""Which model a pipeline ships: a ledger in the store, and numbered versions that a server can watch.

An entry is claimed by creating the ledger's next file exclusively, so racing runs take turns, and the loser decides
again. The version's folder follows, and whoever finds it missing finishes it.
"""

import bisect
import contextlib
import datetime
import re
from collections.abc import Callable, Iterator

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.table import identify_model
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import switch
from airflow_plugin.core.documents.check import HOLDS
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.history import Night, OwnNight, Promotion
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.verdict import Verdict
from airflow_plugin.core.execution.invocation import Invocation, today_in_utc
from airflow_plugin.core.history.nights import History, is_in_the_future, pipeline_folder
from airflow_plugin.core.serving.repository import configure_triton, is_published, publish, ready_to_publish
from airflow_plugin.core.store.inputs import InputFetcher
from airflow_plugin.core.store.listing import EXTRA_ASSETS, version_folders
from airflow_plugin.core.store.locations import Location, RemoteLocation, read_each
from airflow_plugin.core.store.store import Store

_AFTER_EVERY_DATE = "9999"
WITHDRAWN = f"a version made from this float model was rolled back; to ship it, promote with {switch('reinstate')}"


class Ledger:
    def __init__(self, store: Store, pipeline: str, invocation: Invocation | None = None) -> None:
        """Only a ledger that promotes or rolls back needs the invocation."""
        self._store, self._pipeline, self._invocation = store, pipeline, invocation
        self._folder = pipeline_folder(store.root / "promotions", pipeline)
        promoted = store.locate(store.settings.promoted) if store.settings.promoted else store.root / "promoted"
        self.repository = promoted / pipeline

    def version_folder(self, entry: Promotion) -> Location:
        return self.repository / str(entry.version)

    def entries(self, first_date: str = "") -> list[Promotion]:
        """Return those of that date and later ones."""
        names = self._names()
        start = first_date and bisect.bisect_left(
            range(len(names)), first_date, key=lambda place: self._date_in_order(names[place:])
        )
        return read_each(self._read, names[start or 0 :], self._folder)

    def publication_of(self, entry: Promotion) -> Promotion:
        """Return the entry with which its version was published, or one that says as much."""
        if entry.new_version or entry.published_at:
            return entry
        names = self._names()
        return self._read(names[bisect.bisect_left(names, entry.version, key=lambda name: self._read(name).version)])

    def latest(self, last_date: str = _AFTER_EVERY_DATE) -> Promotion | None:
        """Return what was promoted as of that date. The entries are in order of date, so few need reading."""
        names = self._names()
        place = bisect.bisect_right(range(len(names)), last_date, key=lambda place: self._date_in_order(names[place:]))
        return self._read(names[place - 1]) if place else None

    def _date_in_order(self, names: list[str]) -> str:
        """Return the first entry's date. An earlier release let one lie in the future: it then takes the next one's."""
        dates = (self._read(name).date for name in names)
        return next((date for date in dates if not is_in_the_future(date)), str(today_in_utc()))

    def promote(
        self, requested: Promotion, check_baseline: Callable[[Promotion | None], None], reinstate: bool = False
    ) -> tuple[Promotion, str | None]:
        """Return the entry that now stands, and the reason if that is not a new version of the requested model.

        `check_baseline` can refuse a new version after the given one. It is asked again if another run gets in first.
        """
        while True:
            next_number, last = self._finish_last_entry()
            withdrawn = self.withdrawn(last) - (self._digests(requested) if reinstate else set())
            if last and last.date > requested.date and not is_in_the_future(last.date):
                return last, f"version {last.version} is from a later night, {last.date}, and stays"
            if last and last.model_digest != requested.model_digest and withdrawn & self._digests(requested):
                return last, WITHDRAWN
            entry = requested.model_copy(update={"withdrawn": sorted(withdrawn)})
            entry.first_verdict = self._first_verdict(requested, last)
            why_no_new_version = None
            if last and last.model_digest == requested.model_digest:
                why_no_new_version = f"version {last.version} is this very model"
                is_as_judged = (last.target and last.target.identity) == (
                    requested.target and requested.target.identity
                )
                if last.date == requested.date and is_as_judged and withdrawn == self.withdrawn(last):
                    # A task that is tried again must report its earlier try's promotion as its own.
                    is_retry = last.new_version and last.verdict == requested.verdict and requested.run_id is not None
                    return last, None if is_retry else why_no_new_version
                entry.version, entry.new_version = last.version, False
                entry.published_at, entry.by = last.published_at, last.by
            else:
                check_baseline(last)
                self._sign(entry, last)
            if self._claim(next_number, entry):
                return entry, why_no_new_version

    def _sign(self, entry: Promotion, last: Promotion | None) -> None:
        entry.version, entry.published_at = self._next_version(last), datetime.datetime.now(datetime.UTC)
        entry.by = self._invocation.actor if self._invocation else None

    def roll_back(
        self, to_version: int | None, reason: str | None = None, from_version: int | None = None
    ) -> Promotion:
        """Publish an earlier model as a new version, since a server takes the highest number.

        `from_version` is the one that whoever asks has seen live. Nothing is withdrawn that they have not seen.
        """
        while True:
            next_number, last = self._finish_last_entry()
            target = self._rollback_target(last, to_version) if last else None
            if last is None or target is None:
                what_is_missing = "no earlier model" if to_version is None else f"no version {to_version}"
                raise InputError(f'the pipeline "{self._pipeline}" has {what_is_missing} to roll back to')
            if target.model_digest == last.model_digest:
                return last
            if from_version not in (None, last.version):
                raise InputError(f"version {last.version} has been published meanwhile; look at it, and decide again")
            with (  # It must be whole and ready before it is claimed.
                self._store.local_copy(self._store.open_path(target.model)),
                self._ready_again(target) as model,
            ):
                # It takes the last entry's date, so that the ledger stays in order of date.
                date = str(today_in_utc()) if is_in_the_future(last.date) else last.date
                entry = target.model_copy(update={"date": date, "restores": target.version, "run_id": None})
                self._sign(entry, last)
                entry.reason = reason
                entry.float_digests = sorted(self._digests(target) - {target.model_digest})
                entry.withdrawn = sorted(self._withdrawn_by_going_back(last, target))
                if self._claim(next_number, entry, model):
                    return entry

    @contextlib.contextmanager
    def _ready_again(self, entry: Promotion) -> Iterator[ModelFile]:
        """Take the version's own folder if it is unchanged. That needs no runtime, which an API server may lack."""
        assert self._invocation
        with InputFetcher(self._store) as fetcher:
            try:
                folder = fetcher.fetch("model", self.version_folder(entry).uri)
                model: ModelFile | None = identify_model(folder.path, folder.origin.uri)
            except InputError:
                model = None
            if model and model.digest() == entry.model_digest:
                yield model
                return
        with ready_to_publish(self._store.open_path(entry.model).uri, self._invocation) as model:
            yield model

    def withdrawn(self, entry: Promotion | None) -> set[str]:
        """Return the digests of the quantised and the float models that stand withdrawn as of this entry."""
        withdrawn = set(entry.withdrawn if entry else ())
        if entry and withdrawn and entry.float_digests is None:
            withdrawn.update(*(self._digests(old) for old in self.entries() if old.model_digest in entry.withdrawn))
        return withdrawn

    def last_good(self, last_date: str) -> Night | None:
        """Return the latest night as of that date that was promoted or could have been, and was not rolled back."""
        standing = self.latest(last_date)

        def could_ship(night: Night) -> bool:
            if standing and night.artifact == standing.verdict:
                return True
            return HOLDS.isdisjoint(night.warnings) and night.provenance.candidate not in (
                standing.withdrawn if standing else ()
            )

        return History(self._store, self._pipeline).last_good(last_date, could_ship)

    def own_verdict(self, entry: Promotion) -> str:
        """Return the path of the verdict that sets the bar for the entry's successor."""
        return (
            entry.first_verdict if entry.first_verdict and self._evaluation_in(entry.first_verdict) else entry.verdict
        )

    def own_night(self, entry: Promotion | None) -> OwnNight | None:
        evaluation = self._evaluation_in(self.own_verdict(entry)) if entry else None
        return OwnNight.of(evaluation) if evaluation else None

    def _evaluation_in(self, verdict: str) -> Evaluation | None:
        """There is none if its version's folder was deleted, and the verdict was then pruned."""
        with contextlib.suppress(InputError):
            return self._store.open_path(verdict).read_document(Verdict).evaluation
        return None

    def _first_verdict(self, requested: Promotion, last: Promotion | None) -> str | None:
        """Keep the bar where it is, unless the float model is new, or is now judged by another metric."""
        if last is None or self._digests(last).isdisjoint(self._digests(requested)):
            return None
        before, now = (night and night.metric for night in map(self.own_night, (last, requested)))
        return self.own_verdict(last) if before and (not now or now.title == before.title) else None

    def _withdrawn_by_going_back(self, last: Promotion, target: Promotion) -> set[str]:
        """Withdraw every version after the target. Going back to a withdrawn one reinstates its float model too."""
        withdrawn = self.withdrawn(last)
        reinstated = self._digests(target) if target.model_digest in withdrawn else {target.model_digest}
        later = (entry for entry in self.entries() if entry.new_version and entry.version > target.version)
        later = (entry for entry in later if entry.model_digest != target.model_digest)  # An earlier rollback to it.
        return withdrawn.union(*map(self._digests, later)) - reinstated

    def _digests(self, entry: Promotion) -> set[str]:
        evaluation = self._evaluation_in(entry.verdict) if entry.float_digests is None else None
        return {entry.model_digest, *(evaluation.float_digests if evaluation else entry.float_digests or ())}

    def _rollback_target(self, last: Promotion, to_version: int | None) -> Promotion | None:
        newest_first = [entry for entry in reversed(self.entries()) if entry.new_version]
        if to_version is not None:
            return next((entry for entry in newest_first if entry.version == to_version), None)
        unwanted = {last.model_digest, *last.withdrawn}
        return next((entry for entry in newest_first if entry.model_digest not in unwanted), None)

    def _names(self) -> list[str]:
        return [name for name in self._folder.children() if re.fullmatch(r"\d{8}\.json", name)]

    def _read(self, name: str) -> Promotion:
        return Promotion.parse((self._folder / name).read() or b"", self._folder / name)

    def _next_version(self, last: Promotion | None) -> int:
        return max([last.version if last else 0, *version_folders(self.repository)]) + 1

    def _finish_last_entry(self) -> tuple[int, Promotion | None]:
        """Publish the last entry if its run died before doing so. Return the next file's number, and that entry."""
        names = self._names()
        if not names:
            return 1, None
        last = self._read(names[-1])
        self._publish(last)
        return int(names[-1].removesuffix(".json")) + 1, last

    def _claim(self, number: int, entry: Promotion, model: ModelFile | None = None) -> bool:
        """Add the entry and publish its version, unless another run has just taken that place."""
        try:
            (self._folder / f"{number:08d}.json").write(entry.to_bytes(), exclusive=True)
        except FileExistsError:
            return False
        self._publish(entry, model)
        return True

    def _lacks_extra_assets(self, entry: Promotion) -> bool:
        """In object storage they follow the model, so a run can die between the two."""
        folder = self.version_folder(entry)
        if not isinstance(folder, RemoteLocation):
            return False
        stored = {name.partition("/")[2] for name in self._store.open_path(entry.model).manifest.files}
        return any(name.startswith(EXTRA_ASSETS) for name in stored - set(folder.files()))

    def _publish(self, entry: Promotion, ready: ModelFile | None = None) -> None:
        with contextlib.suppress(InputError):  # A model that is damaged or gone matters only if it must be published.
            configure_triton(self._store.open_path(entry.model).read_document(ModelFacts), self.repository)
        if is_published(self.version_folder(entry)) and not self._lacks_extra_assets(entry):
            return
        assert self._invocation
        with (
            contextlib.nullcontext(ready)
            if ready
            else ready_to_publish(self._store.open_path(entry.model).uri, self._invocation) as model,
            contextlib.suppress(FileExistsError),  # Another run has just done the same.
        ):
            publish(model, self.version_folder(entry), resume=True)
