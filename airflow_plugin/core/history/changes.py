"""Answering "what changed?": how one verdict's provenance differs from another's."""

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.documents.night import Change, ChangeKind, Provenance
from airflow_plugin.core.documents.recipe import Recipe


def what_changed(before: Provenance, after: Provenance) -> list[Change]:
    details: dict[ChangeKind, list[str]] = {
        "model": _model_change(before, after),
        "data": _digest_change(before.data, after.data, before.data_note, after.data_note),
        "calibration": _digest_change(
            before.calibration, after.calibration, before.calibration_note, after.calibration_note
        ),
        "settings": _setting_changes(before, after),
        "libraries": _library_changes(before.libraries, after.libraries),
        "host": describe_differences(before.host.hardware(), after.host.hardware()),
    }
    if not any(details.values()):  # The quantised file follows from all the rest, so it is a cause only on its own.
        details["model"] = [f"the quantised file, {text}" for text in _digest_change(before.candidate, after.candidate)]
    return [Change(what=kind, detail="; ".join(lines)) for kind, lines in details.items() if lines]


def describe_differences(before: Json, after: Json) -> list[str]:
    """Return a line such as "mode from int8 to int16" for each name whose value differs."""
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    return [f"{name} from {before.get(name, 'unset')} to {after.get(name, 'unset')}" for name in names]


def _setting_changes(before: Provenance, after: Provenance) -> list[str]:
    if before.recipe == after.recipe:
        return describe_differences(before.settings, after.settings)
    if after.recipe is None:
        recipe = f"the recipe is dropped ({before.recipe})"
    else:
        recipe = f"a new recipe ({after.recipe})" + (f", in place of ({before.recipe})" if before.recipe else "")
    others = [
        {name: value for name, value in side.settings.items() if name not in Recipe.model_fields}
        for side in (before, after)
    ]
    return [recipe, *describe_differences(*others)]


def _model_change(before: Provenance, after: Provenance) -> list[str]:
    if before.model != after.model:
        return _digest_change(before.model, after.model)
    return [f"the reference, {text}" for text in _digest_change(before.reference, after.reference)]


def _library_changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    shared = before.keys() & after.keys()  # One that was absent cannot have been used.
    return describe_differences({name: before[name] for name in shared}, {name: after[name] for name in shared})


def _digest_change(
    before: str | None, after: str | None, note_before: str | None = None, note_after: str | None = None
) -> list[str]:
    """Return one line if the digests differ, and otherwise none."""
    return [] if before == after else [f"from {_short(before, note_before)} to {_short(after, note_after)}"]


def _short(digest: str | None, note: str | None) -> str:
    if digest is None:
        return "none"
    return f"{digest[:12]} ({note})" if note else digest[:12]
