"""What became of each night and of each version. The pages and the commands all take that from here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.history import Night, Promotion
from airflow_plugin.core.history.promotions import Ledger


def moment_of(entry: Promotion) -> str:
    """Older entries know only the night that they belong to, and a rollback not even that."""
    if entry.published_at:
        return f"{entry.published_at:%Y-%m-%d %H:%M} UTC"
    return f"{entry.date} or later" if entry.restores else entry.date


def describe_rollback(entry: Promotion) -> str:
    """Complete "It was withdrawn"."""
    by, why = (f"{word}{text}" if text else "" for word, text in ((" by ", entry.by), (": ", entry.reason)))
    return f"on {moment_of(entry)}{by}{why}"


def describe_live(ledger: Ledger, live: Promotion) -> str:
    first = ledger.publication_of(live)
    return f"Version {live.version} is live since {moment_of(first)}" + (
        f", and restores version {live.restores}." if live.restores else "."
    )


def withdrawal_of(digest: str | None, entries: Sequence[Promotion]) -> Promotion | None:
    """Return the rollback since which the model stands withdrawn. The entries must reach to the ledger's end."""
    since = None
    for entry in reversed(entries):
        if digest not in entry.withdrawn:
            break
        since = entry
    return since


@dataclass(frozen=True)
class NightState:
    night: Night
    version: int | None
    """That of its model, if the night published or confirmed one."""
    is_new_version: bool
    withdrawal: Promotion | None

    @property
    def label(self) -> str:
        return f"{self.version or ''}{', rolled back' if self.withdrawal else ''}"

    @property
    def publication(self) -> str | None:
        """None for a night that is not in the ledger."""
        if self.version is None:
            return None
        if self.is_new_version:
            sentence = f"Published as version {self.version}"
        else:
            sentence = f"Nothing new was published, since this model was version {self.version} already"
        return (
            sentence
            + (f". It was withdrawn {describe_rollback(self.withdrawal)}" if self.withdrawal else "").rstrip(".")
            + "."
        )

    def to_json(self) -> Json:
        night = self.night
        return {
            **night.model_dump(include={"pipeline", "date", "verdict", "accepted", "reason", "run_id"}),
            **night.figures.to_json(),
            **night.figures.any_tasks_metric(),
            "changed": [change.what for change in night.changes],
            "warnings": night.warnings,
            "target": night.provenance.target and night.provenance.target.name,
            "version": self.version,
            "rolled_back": self.withdrawal is not None,
        }


def states_of(
    nights: Sequence[Night], ledger: Ledger, was_cleared: Callable[[Night], bool] = lambda night: False
) -> list[NightState]:
    """`was_cleared` tells of a gate that Airflow has cleared. The store learns of that only when a task starts."""
    entries = ledger.entries(min(night.date for night in nights)) if nights else []
    promotions = [entry for entry in entries if entry.restores is None or not entry.new_version]
    by_verdict = {entry.verdict: entry for entry in promotions}
    # A second run that passes the same model on the same date adds no entry of its own.
    by_date_and_model: dict[tuple[str, str | None], Promotion] = {
        (entry.date, entry.model_digest): entry for entry in promotions
    }
    states = []
    for night in nights:
        night = night.begun_again(night.run_id) if night.accepted and was_cleared(night) else night
        entry = by_verdict.get(night.artifact) or by_date_and_model.get((night.date, night.provenance.candidate))
        if entry is None or not night.accepted:
            states.append(NightState(night, None, False, None))
        else:
            is_new = entry.new_version and entry.verdict == night.artifact
            states.append(NightState(night, entry.version, is_new, withdrawal_of(entry.model_digest, entries)))
    return states
