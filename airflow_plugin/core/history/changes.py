"""What a verdict rested on, and how that differs from another night."""

from typing import Literal

from airflow_plugin.core.documents.base import Json, Value
from airflow_plugin.core.environment.host import Host

Kind = Literal["model", "data", "calibration", "settings", "libraries", "host"]


class Provenance(Value):
    """Digests of content, so a file that was moved or touched is no change."""

    model: str | None = None
    """What the candidate was made from."""
    reference: str | None = None
    candidate: str | None = None
    data: str | None = None
    data_note: str | None = None
    calibration: str | None = None
    calibration_note: str | None = None
    settings: Json
    libraries: dict[str, str]
    host: Host


class Change(Value):
    what: Kind
    detail: str


def _short(digest: str | None, note: str | None = None) -> str:
    return "none" if digest is None else digest[:12] + (f" ({note})" if note else "")


def differing(before: Json, after: Json) -> list[str]:
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    return [f"{name} from {before.get(name, 'unset')} to {after.get(name, 'unset')}" for name in names]


def what_changed(before: Provenance, after: Provenance) -> list[Change]:
    details: dict[Kind, list[str]] = {kind: [] for kind in ("model", "data", "calibration")}
    if before.model != after.model:
        details["model"] = [f"from {_short(before.model)} to {_short(after.model)}"]
    elif before.reference != after.reference:
        details["model"] = [f"the reference, from {_short(before.reference)} to {_short(after.reference)}"]
    if before.data != after.data:
        details["data"] = [f"from {_short(before.data, before.data_note)} to {_short(after.data, after.data_note)}"]
    if before.calibration != after.calibration:
        old, new = (_short(side.calibration, side.calibration_note) for side in (before, after))
        details["calibration"] = [f"from {old} to {new}"]
    details["settings"] = differing(before.settings, after.settings)
    shared = before.libraries.keys() & after.libraries.keys()  # One that was absent cannot have been used.
    details["libraries"] = differing(*({name: side.libraries[name] for name in shared} for side in (before, after)))
    # Containers get a new name on every start, so the name alone is no change.
    details["host"] = differing(*(side.host.model_dump(exclude={"name"}) for side in (before, after)))
    if before.candidate != after.candidate and not any(details.values()):
        details["model"] = [f"the quantised file, from {_short(before.candidate)} to {_short(after.candidate)}"]
    return [Change(what=kind, detail="; ".join(lines)) for kind, lines in details.items() if lines]
